"""A Project as one Run sees it: its folder, its instructions and its skills."""

import os
from typing import NamedTuple

from wisp.project.bounds import instruction_files
from wisp.project.errors import FolderError
from wisp.project.folder import MAX_FILE_BYTES, Folder
from wisp.project.skills import Skill, find_skills
from wisp.system.paths import resolved
from wisp.text.jsontext import Json

MAX_INSTRUCTION_BYTES = 256 * 2**10
MEMORY_FILE = "MEMORY.md"
MAX_MEMORY_BYTES = 16 * 2**10
MAX_SKILL_WARNINGS = 20


class Project(NamedTuple):
    folder: Folder
    instructions: str = ""
    skills: tuple[Skill, ...] = ()
    warnings: tuple[Json, ...] = ()
    exists: bool = True  # its root is a folder, and no link leads there
    unreadable: str = ""  # why its instructions cannot be read, which no Run may go without


def read_project(folder: Folder) -> Project:
    """Blocks. This does not fail: the Project says what could not be read."""
    if resolved(folder.root) != folder.root or not os.path.isdir(folder.root):
        return Project(folder, warnings=({"code": "project_missing", "name": folder.root},), exists=False)
    reader = folder.for_batch()  # the Run gets `folder`, so its tools notice paths that become private
    instructions = unreadable = ""
    try:
        instructions = _read_instructions(reader)
    except FolderError as error:
        unreadable = str(error)
    skills, broken = find_skills(reader)
    warnings = [{"code": "skill_unreadable", "name": skill.name} for skill in broken if skill.exists]
    return Project(
        folder, instructions, tuple(skills), tuple(warnings[:MAX_SKILL_WARNINGS]), unreadable=unreadable
    )


def _read_instructions(folder: Folder) -> str:
    for name in instruction_files(folder.root):
        if text := folder.read_text(name, MAX_INSTRUCTION_BYTES).strip():
            return text
    return ""


def read_memory(folder: Folder) -> str:
    """Blocks. The start of the agent's notes. Raises FolderError if they exist and cannot be read."""
    if not folder.exists(MEMORY_FILE):
        return ""
    text = folder.read_text(MEMORY_FILE, MAX_FILE_BYTES).strip()
    if len(data := text.encode()) <= MAX_MEMORY_BYTES:
        return text
    start = data[:MAX_MEMORY_BYTES].decode(errors="ignore")  # the cut may fall inside a character
    return f"{start}\n[Cut at {MAX_MEMORY_BYTES >> 10} KiB. Read the rest, and shorten the file.]"
