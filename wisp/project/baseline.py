"""Reading and comparing all that a Project's Runs could obey, for trust.py. The reads block."""

import hashlib
import json
import os
from contextlib import suppress
from itertools import islice

from wisp.project import bounds
from wisp.project.errors import FolderError
from wisp.project.folder import Folder
from wisp.project.instructions import read_project
from wisp.project.listing import Kind
from wisp.project.skills import MAX_SKILL_BYTES
from wisp.text.decoding import as_text
from wisp.text.diff import hunks
from wisp.text.jsontext import Json, fix_surrogates

MAX_FILES_PER_SKILL = 2000
_UNWATCHED = ("node_modules", ".venv", ".git")  # in a skill's folder; they are too large to read twice a call

Files = dict[str, str]  # by path, a file's text or a line that stands for it


def take_baseline(folder: Folder) -> Json:
    project = read_project(folder := folder.for_batch())
    return {
        "instructions": project.instructions,
        "unreadable": project.unreadable,
        "skills": [*map(digest_of, project.skills)],
        "files": read_files(folder),
    }


def read_files(folder: Folder) -> Files:
    """All that could be obeyed, now or once another file has gone, and what hides any of it."""
    folder, files = folder.for_batch(), Files()

    def note_link(path: str) -> None:  # the same text is not as safe in a file that others write
        if (real := os.path.realpath(full := os.path.join(folder.root, path))) != full:
            files[f"{path}/(link)"] = os.path.relpath(real, folder.root)
        with suppress(OSError):
            if os.path.isfile(real) and os.stat(real).st_nlink > 1:
                files[f"{path}/(link)"] = f"{os.path.relpath(real, folder.root)}, which has a hard link"

    def entries(path: str, whole: bool) -> list[tuple[str, Kind]]:
        note_link(path)
        try:
            start = folder.resolve(path)
            found = folder.walk(path, lambda entry: whole and entry.name not in _UNWATCHED)
            listed = islice(found, MAX_FILES_PER_SKILL if whole else None)
            return [(path + e.path.removeprefix(start), e.kind) for e in listed]
        except FolderError as error:
            if not error.missing:
                files[path] = f"[{error}]"
            return []

    for name in bounds.instruction_files(folder.root):
        note_link(name)
        files[name] = _content(folder, name, show_text=True)
    for skills in bounds.SKILL_FOLDERS:
        for skill, _ in entries(skills, whole=False):
            for path, kind in entries(skill, whole=True):
                note_link(path)
                if kind is not Kind.FOLDER:
                    files[path] = _content(folder, path, show_text=False)
            if folder.exists(main := f"{skill}/{bounds.SKILL_FILE}"):  # whatever the limit has cut off
                files[main] = _content(folder, main, show_text=True)
    return {fix_surrogates(path): fix_surrogates(content) for path, content in files.items()}


def _content(folder: Folder, path: str, *, show_text: bool) -> str:
    try:
        data = folder.read_bytes(path)
    except FolderError as error:
        return f"[{error}]"
    if show_text and len(data) <= MAX_SKILL_BYTES and (text := as_text(data)) is not None:
        return text
    return f"[{len(data)} bytes, sha256 {hashlib.sha256(data).hexdigest()}]"


def changed_paths(old: Files, new: Files) -> list[str]:
    return sorted({path.removesuffix("/(link)") for path, _ in old.items() ^ new.items()})


def diff(folder: Folder, old: Files, new: Files) -> str:
    parts = []
    for path in sorted({path for path, _ in old.items() ^ new.items()}):
        before, after = old.get(path, ""), new.get(path, "")
        # Of a skill's other files only a digest is kept, so one that has changed is shown whole.
        if after == _content(folder, path, show_text=False):
            after = fix_surrogates(_content(folder, path, show_text=True))
        if changed := hunks(before.encode(), after.encode()):
            parts.append(f"--- a/{path}\n+++ b/{path}\n{changed.decode()}")
    return "".join(parts)


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
