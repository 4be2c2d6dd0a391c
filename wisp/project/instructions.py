"""A Project as one Run sees it: its folder, its instructions and its skills."""

import os
from typing import NamedTuple

from wisp.project.bounds import instruction_files
from wisp.project.folder import Folder, FolderError
from wisp.project.skills import Skill, find_skills
from wisp.system.paths import resolved
from wisp.text.decoding import decode
from wisp.text.jsontext import Json

MAX_INSTRUCTION_BYTES = 256 * 2**10
MEMORY_FILE = "MEMORY.md"
MAX_MEMORY_BYTES = 16 * 2**10


class Project(NamedTuple):
    folder: Folder
    instructions: str = ""
    skills: tuple[Skill, ...] = ()
    warnings: tuple[Json, ...] = ()
    exists: bool = True  # its root is a folder, and no link leads there


def read_project(folder: Folder) -> Project:
    """Blocks. Whatever cannot be read is left out, so this does not fail."""
    if resolved(folder.root) != folder.root or not os.path.isdir(folder.root):
        return Project(folder, warnings=({"code": "project_missing", "name": folder.root},), exists=False)
    reader = folder.for_batch()  # the Run gets `folder`, so its tools notice paths that become private
    instructions = ""
    warnings: tuple[Json, ...] = ()
    for name in instruction_files(folder.root):
        try:
            instructions = reader.read_text(name, MAX_INSTRUCTION_BYTES).strip()
        except FolderError:
            warnings = ({"code": "instructions_unreadable", "name": name},)
        if instructions or warnings:
            break
    skills, _ = find_skills(reader)
    return Project(folder, instructions, tuple(skills), warnings)


def read_memory(folder: Folder) -> str:
    """Blocks. The start of the agent's notes, or why they cannot be read."""
    try:
        data = folder.read_bytes(MEMORY_FILE)
    except FolderError as error:
        return "" if error.missing else f"[{error}]"
    text = decode(data[:MAX_MEMORY_BYTES], "ignore").strip()
    if len(data) > MAX_MEMORY_BYTES:
        return f"{text}\n[Cut at {MAX_MEMORY_BYTES >> 10} KiB. Read the rest, and shorten the file.]"
    return text
