"""Keeps what the shell wrote from being obeyed.

The shell must be able to change instructions and skills, because git must. So before a command starts, a
**baseline** of them goes to disk. While a Project has a baseline, its Runs get the baseline's instructions,
and only the skills that still match it. The baseline is deleted when no command is running and the files
equal it, which is at once after most commands, or when the owner accepts the difference.

Nothing has to be noticed in time or written after the fact, so a crash, a full disk or a later edit cannot
make a change pass for the owner's.
"""

import os
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

import anyio

from wisp.concurrency.threads import clean_up, in_thread
from wisp.failures import Refusal, StorageError, ToolError
from wisp.project import bounds
from wisp.project.baseline import changed_paths, diff, digest_of, read_files, take_baseline
from wisp.project.folder import Folder
from wisp.project.instructions import Project
from wisp.project.skills import Skill
from wisp.store.projects import ProjectTable
from wisp.text.jsontext import Json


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
        async with self._locks[root]:
            if root not in self.baselines:
                baseline = await in_thread(root, take_baseline, folder)
                try:
                    with anyio.CancelScope(shield=True):
                        await self._table.put(root, baseline)
                except StorageError as error:
                    raise ToolError(f"The command did not run, because {error}.") from None
            self._open_calls[root] += 1
        try:
            yield changed
        finally:
            self._open_calls[root] -= 1
            self.calls_ended[root] += 1
            changed += await clean_up(partial(self.settle, folder))

    async def settle(self, folder: Folder) -> list[str]:
        """The paths that differ from the baseline. Deletes a baseline that has done its work."""
        async with self._locks[folder.root]:
            if not (baseline := self.baselines.get(folder.root)):
                return []
            idle = not self._open_calls[folder.root]  # before reading, since a call can end meanwhile
            changed = changed_paths(baseline["files"], await in_thread(folder.root, read_files, folder))
            if idle and not changed:
                with anyio.CancelScope(shield=True), suppress(StorageError):  # it is then deleted next time
                    await self._table.delete(folder.root)
            return changed

    async def restrict(self, project: Project) -> Project:
        """`project`, which has a baseline, with only what may be obeyed."""
        baseline = self.baselines[project.folder.root]
        changed = await self.settle(project.folder)

        def is_trusted(skill: Skill) -> bool:
            touched = any(bounds.is_within(path, skill.folder) for path in changed)
            return os.path.isabs(skill.path) or (digest_of(skill) in baseline["skills"] and not touched)

        warnings = [{"code": "instructions_untrusted", "name": path} for path in changed[:20]]
        if (unreadable := baseline.get("unreadable", "")) and changed:
            unreadable += " If that has been mended since, accept the change with `wisp projects trust`."
        return project._replace(
            instructions=baseline["instructions"],
            unreadable=unreadable,
            skills=tuple(filter(is_trusted, project.skills)),
            warnings=(*project.warnings, *warnings),
        )

    async def difference(self, folder: Folder) -> Json | None:
        """What the owner is asked to accept."""
        if not await self.settle(folder) or not (baseline := self.baselines.get(folder.root)):
            return None
        files = await in_thread(folder.root, read_files, folder)
        shown = await in_thread(folder.root, diff, folder, baseline["files"], files)
        return {"paths": changed_paths(baseline["files"], files), "diff": shown, "digest": digest_of(files)}

    async def accept(self, folder: Folder, digest: str) -> None:
        async with self._locks[folder.root]:
            if self._open_calls[folder.root]:
                raise Refusal(
                    409, "trust_conflict", "A shell command is running in the Project: try again later."
                )
            if digest != digest_of(await in_thread(folder.root, read_files, folder)):
                raise Refusal(
                    409, "trust_conflict", "The files have changed since they were shown: look again."
                )
            await self._table.delete(folder.root)
