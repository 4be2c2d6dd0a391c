"""A Project as one Run sees it: its folder, its instructions and its skills."""

import os
from typing import NamedTuple

from wisp.jsontext import Json
from wisp.project.bounds import INSTRUCTION_FILES, SKILL_FOLDERS
from wisp.project.folder import Folder, FolderError
from wisp.project.skills import Skill, find_skills

MAX_INSTRUCTION_BYTES = 256 * 2**10


class Project(NamedTuple):
    folder: Folder
    instructions: str = ""
    skills: tuple[Skill, ...] = ()
    warnings: tuple[Json, ...] = ()


def is_bare(folder: Folder) -> bool:
    """Whether the Project exists and has nothing for `read_project` to read. It opens nothing."""
    inside = folder.root + "/"
    return (
        _exists(inside + ".")
        and not any(_exists(inside + name) for name in INSTRUCTION_FILES + SKILL_FOLDERS)
        and not any(map(folder.has, folder.skill_paths))
    )


def _exists(path: str) -> bool:
    return os.access(path, os.F_OK, follow_symlinks=False)  # as lstat, without the cost of an exception


def read_project(folder: Folder) -> Project:
    """Blocks. Whatever cannot be read is left out, so this does not fail."""
    reader = folder.surveyed()  # not for the Run to keep: its tools must see the disk as it then stands
    instructions = ""
    warnings: tuple[Json, ...] = ()
    if name := next(filter(folder.has, INSTRUCTION_FILES), None):
        try:
            instructions = reader.read_text(name, MAX_INSTRUCTION_BYTES).strip()
        except FolderError:
            warnings = ({"code": "instructions_unreadable", "name": name},)
    elif not folder.has("."):
        warnings = ({"code": "project_missing", "name": folder.root},)
    skills, _ = find_skills(reader)
    return Project(folder, instructions, tuple(skills), warnings)
