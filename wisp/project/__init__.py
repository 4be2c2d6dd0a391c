"""A Project as one Run sees it: its folder, its instructions and its skills."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from wisp.jsontext import Json
from wisp.project.bounds import INSTRUCTION_FILES
from wisp.project.folder import Folder, FolderError
from wisp.project.skills import Skill, find_skills

MAX_INSTRUCTION_BYTES = 256 * 2**10


@dataclass(frozen=True, slots=True)
class Project:
    folder: Folder
    instructions: str
    skills: tuple[Skill, ...]
    warnings: tuple[Json, ...]


def read_project(folder: Folder, skill_paths: Sequence[str]) -> Project:
    """Blocks. Whatever cannot be read is left out, so this does not fail."""
    # Wherever skills are read from, this Run cannot write.
    folder = replace(folder, skill_paths=tuple(dict.fromkeys([*folder.skill_paths, *skill_paths])))
    instructions = ""
    warnings: tuple[Json, ...] = ()
    if name := next(filter(folder.has, INSTRUCTION_FILES), None):
        try:
            instructions = folder.read_text(name, MAX_INSTRUCTION_BYTES).strip()
        except FolderError:
            warnings = ({"code": "instructions_unreadable", "name": name},)
    elif not folder.has("."):
        warnings = ({"code": "project_missing", "name": folder.root},)
    skills, _ = find_skills(folder, skill_paths)
    return Project(folder, instructions, tuple(skills), warnings)
