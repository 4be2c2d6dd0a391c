"""Keeps what the shell wrote from being obeyed.

The shell must be able to change instructions and skills, because git must. So before a command starts, a
**baseline** of them goes to disk. While a Project has a baseline, its Runs get the baseline's instructions,
and only the skills that still match it. The baseline is deleted when no command is running and the files
equal it, which is at once after most commands, or when the owner accepts the difference.

Nothing has to be noticed in time or written after the fact, so a crash, a full disk or a later edit cannot
make a change pass for the owner's.
"""

import difflib
import hashlib
import json
import os
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from itertools import islice

import anyio
from anyio.to_thread import run_sync

from wisp.failures import Refusal, StorageError, ToolError
from wisp.project import bounds
from wisp.project.folder import Folder, FolderError, Kind
from wisp.project.instructions import Project, read_project
from wisp.project.skills import MAX_SKILL_BYTES, Skill
from wisp.store.projects import ProjectTable
from wisp.text.jsontext import Json, fix_surrogates

MAX_FILES_PER_SKILL = 2000
_UNWATCHED = ("node_modules", ".venv", ".git")  # in a skill's folder; they are too large to read twice a call

Files = dict[str, str]  # by path, a file's text or a line that stands for it


class Trust:
    def __init__(self, table: ProjectTable) -> None:
        self.baselines = table.by_root
        self.calls_ended = Counter[str]()  # by Project
        self._table = table
        self._open_calls = Counter[str]()
        self._locks: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)

    @asynccontextmanager
    async def shell_call(self, folder: Folder) -> AsyncIterator[list[str]]:
        """Hold this while a command can write the Project. Afterwards the list has the untrusted paths."""
        root, changed = folder.root, list[str]()
        with anyio.CancelScope(shield=True):
            async with self._locks[root]:
                try:
                    if root not in self.baselines:
                        await self._table.put(root, await run_sync(_take_baseline, folder))
                except StorageError as error:
                    raise ToolError(f"The command did not run, because {error}.") from None
                self._open_calls[root] += 1
        try:
            yield changed
        finally:
            self._open_calls[root] -= 1
            self.calls_ended[root] += 1
            with anyio.CancelScope(shield=True):
                changed += await self.settle(folder)

    async def settle(self, folder: Folder) -> list[str]:
        """The paths that differ from the baseline. Deletes a baseline that has done its work."""
        async with self._locks[folder.root]:
            if not (baseline := self.baselines.get(folder.root)):
                return []
            idle = not self._open_calls[folder.root]  # before reading, since a call can end meanwhile
            changed = _changed(baseline["files"], await run_sync(_read_files, folder))
            if idle and not changed:
                with suppress(StorageError):  # it stays, and is deleted next time
                    await self._table.delete(folder.root)
            return changed

    async def restrict(self, project: Project) -> Project:
        """`project`, which has a baseline, with only what may be obeyed."""
        baseline = self.baselines[project.folder.root]
        changed = await self.settle(project.folder)

        def is_trusted(skill: Skill) -> bool:
            touched = any(bounds.is_within(path, skill.folder) for path in changed)
            return os.path.isabs(skill.path) or (_digest(skill) in baseline["skills"] and not touched)

        warnings = [{"code": "instructions_untrusted", "name": path} for path in changed[:20]]
        return project._replace(
            instructions=baseline["instructions"],
            skills=tuple(filter(is_trusted, project.skills)),
            warnings=(*project.warnings, *warnings),
        )

    async def difference(self, folder: Folder) -> Json | None:
        """What the owner is asked to accept."""
        if not await self.settle(folder) or not (baseline := self.baselines.get(folder.root)):
            return None
        files = await run_sync(_read_files, folder)
        diff = await run_sync(lambda: fix_surrogates("".join(_diff(folder, baseline["files"], files))))
        return {"paths": _changed(baseline["files"], files), "diff": diff, "digest": _digest(files)}

    async def accept(self, folder: Folder, digest: str) -> None:
        async with self._locks[folder.root]:
            if self._open_calls[folder.root]:
                raise Refusal(
                    409, "trust_conflict", "A shell command is running in the Project: try again later."
                )
            if digest != _digest(await run_sync(_read_files, folder)):
                raise Refusal(
                    409, "trust_conflict", "The files have changed since they were shown: look again."
                )
            await self._table.delete(folder.root)


def _take_baseline(folder: Folder) -> Json:
    project = read_project(folder)
    skills = [*map(_digest, project.skills)]
    return {"instructions": project.instructions, "skills": skills, "files": _read_files(folder)}


def _read_files(folder: Folder) -> Files:
    """Blocks. All that could be obeyed, now or once another file has gone, and what hides any of it."""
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
        files[name] = _content(folder, name, as_text=True)
    for skills in bounds.SKILL_FOLDERS:
        for skill, _ in entries(skills, whole=False):
            for path, kind in entries(skill, whole=True):
                note_link(path)
                if kind is not Kind.FOLDER:
                    files[path] = _content(folder, path, as_text=False)
            if folder.exists(main := f"{skill}/{bounds.SKILL_FILE}"):  # whatever the limit has cut off
                files[main] = _content(folder, main, as_text=True)
    return {fix_surrogates(path): fix_surrogates(content) for path, content in files.items()}


def _content(folder: Folder, path: str, *, as_text: bool) -> str:
    try:
        data = folder.read_bytes(path)
    except FolderError as error:
        return f"[{error}]"
    with suppress(UnicodeDecodeError):
        if as_text and len(data) <= MAX_SKILL_BYTES and b"\0" not in data:
            return data.decode()
    return f"[{len(data)} bytes, sha256 {hashlib.sha256(data).hexdigest()}]"


def _changed(old: Files, new: Files) -> list[str]:
    return sorted({path.removesuffix("/(link)") for path, _ in old.items() ^ new.items()})


def _diff(folder: Folder, old: Files, new: Files) -> Iterator[str]:
    for path in sorted({path for path, _ in old.items() ^ new.items()}):
        before, after = old.get(path, ""), new.get(path, "")
        # Of a skill's other files only a digest is kept, so one that has changed is shown whole.
        if after == _content(folder, path, as_text=False):
            after = _content(folder, path, as_text=True)
        lines = difflib.unified_diff(
            before.split("\n"), after.split("\n"), f"a/{path}", f"b/{path}", lineterm=""
        )
        yield from (f"{line}\n" for line in lines)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
