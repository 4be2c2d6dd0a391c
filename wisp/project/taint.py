"""A Session's taint, and how it passes to files and back.

What a tainted Session writes is **marked**, and whoever is shown a marked file is tainted in turn. The mark
is written ahead: before the call runs, a pending one covers all that it could write, which for a command is
the whole Project. Once the record has found what really changed, exact marks take its place. If that never
happens, as after a crash, the wide one stays.
"""

import os
import re
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial

from anyio.from_thread import check_cancelled

from wisp.concurrency.threads import clean_up, in_thread
from wisp.failures import StorageError, ToolError
from wisp.project.changes.record import Findings, refusing_the_call
from wisp.project.changes.repositories import repository_of
from wisp.project.changes.scan import TICK_NS
from wisp.project.folder import Folder
from wisp.records.changes import Subject, with_parents
from wisp.records.clock import new_id
from wisp.records.runs import Run
from wisp.records.taint import Mark, Taint, TaintKind
from wisp.store import sessions
from wisp.store.marks import note_for_undo
from wisp.store.store import Store
from wisp.text.jsontext import fix_surrogates


class SessionTaint:
    def __init__(self, store: Store, run: Run, folder: Folder) -> None:
        self._store = store
        self._run = run
        self._folder = folder
        self._added: Taint | None = None  # by this Run; it may not be on disk yet
        self._writing: str | None = None  # the path of the call that is writing; there is one at a time
        self._pending: list[Mark] = []  # for that call

    @property
    def by(self) -> Taint | None:
        session = self._store.sessions.get(self._run.session_id)
        return (session.tainted_by if session else Taint(TaintKind.UNKNOWN, "")) or self._added

    @property
    def is_set(self) -> bool:
        return self.by is not None

    def add(self, taint: Taint) -> None:
        """This reaches the disk ahead of any later write, such as the result that the model will be shown."""
        if not self.is_set:
            self._added = taint
            self._store.db.write_with_retry(sessions.taint(self._run.session_id, taint))

    async def add_mid_call(self, taint: Taint) -> None:
        """For text that a running command is about to fetch, and may write. Raises StorageError."""
        self.add(taint)
        await self._mark_ahead()

    def _add_from(self, mark: Mark | None) -> None:
        if mark:
            self.add(Taint(TaintKind.FILE, fix_surrogates(mark.path) or "."))

    # From files.

    async def shown(self, path: str, text: str) -> None:
        """The model is given what is at `path`, and a `text` that may name or quote other files."""
        if (marks := self._store.marks.of(self._folder.root)) and not self.is_set:
            self._add_from(await in_thread(self._folder.root, _first_shown, self._folder, marks, path, text))

    @asynccontextmanager
    async def reading_anything(self) -> AsyncIterator[None]:
        """Hold this while a command runs, which may read a marked file that is there only meanwhile."""
        root, additions = self._folder.root, self._store.marks.additions[self._folder.root]
        try:
            yield
            await self.add_from_any_file()
        finally:
            if self._store.marks.additions[root] != additions:
                self._add_from(Mark(""))

    async def add_from_any_file(self) -> None:
        root = self._folder.root
        if (marks := self._store.marks.of(root)) and not self.is_set:
            present = (mark for mark in marks if is_present(self._folder, mark))
            self._add_from(await in_thread(root, next, present, None))

    # To files.

    @asynccontextmanager
    async def writing(self, path: str, findings: Findings) -> AsyncIterator[None]:
        """Hold this around a call that may write at or under `path`, and whose changes go into `findings`."""
        self._writing, self._pending, began = path, [], time.time_ns() - TICK_NS
        try:
            with refusing_the_call():
                await self._mark_ahead()
            yield
        finally:
            self._writing = None
            with suppress(StorageError, ToolError):  # the pending mark stays
                await clean_up(partial(self._settle, path, findings, began, self._pending))

    async def _mark_ahead(self) -> None:
        if self.is_set and self._writing is not None:
            self._pending = self._pending or [Mark(self._writing, self._writing, new_id("mrk"))]
            await self._store.marks.update(self._folder.root, add=self._pending)

    async def _settle(self, path: str, findings: Findings, began: int, pending: Sequence[Mark]) -> None:
        root = self._folder.root
        before = {mark.path for mark in self._store.marks.of(root) if not mark.pending}
        marks: list[Mark] = []
        if self.is_set and findings.is_whole:
            marks = await in_thread(root, _marks_for, self._folder, findings, before, began)
        elif self.is_set:
            marks = [Mark(path, path)]
        # A file that was marked stays so, whoever edits or deletes it. Undo and redo must know that too.
        marks += [Mark(change.path) for change in findings.changes if change.path in before]
        if marks or pending:
            notes = [note_for_undo(self._run.turn_id, mark, mark.path in before) for mark in marks]
            await self._store.marks.update(root, marks, pending, notes)


# What follows blocks.


def is_present(folder: Folder, mark: Mark) -> bool:
    """Whether its file is there, or a folder that was made and named for that file.

    Other marks are kept too, in case the file comes back, but the owner is not shown them.
    """
    made = with_parents(mark.path)[-len(mark.new_names.split("/")) :]
    return bool(mark.pending) or folder.exists(made[0])


def mark_for_new(folder: Folder, path: str) -> Mark:
    """For a file that is about to be written, with the folders that it lacks."""
    new = (each for each in with_parents(path) if not folder.exists(each))
    return Mark(path, "/".join(each.rpartition("/")[2] for each in new))


def _first_shown(folder: Folder, marks: Sequence[Mark], path: str, text: str) -> Mark | None:
    covering = {""}
    with suppress(ToolError):
        covering |= set(with_parents(folder.resolve(path)))
    for mark in marks:
        # Content that has been read counts, even if its file has gone since.
        if _quotes(text, mark) or (mark.path in covering and not text):
            return mark
        if (mark.path in covering or _names(text, mark)) and is_present(folder, mark):
            return mark
    return None


def _quotes(text: str, mark: Mark) -> bool:
    """Whether a line of a search is from that file or folder."""
    path = fix_surrogates(mark.path)
    return path in text and bool(re.search(rf"(?m)^{re.escape(path)}(?:[:-][0-9]|/.)", text))


def _names(text: str, mark: Mark) -> bool:
    names = filter(None, fix_surrogates(mark.new_names).split("/"))
    return any(
        name in text and re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w-]|\.\w)", text) for name in names
    )


def _marks_for(folder: Folder, findings: Findings, marked: set[str], began: int) -> list[Mark]:
    changes = [change for change in findings.changes if change.subject == Subject.FILE and change.after.mode]
    new = {change.path for change in changes if not change.before.mode}
    parents = {parent for path in new for parent in with_parents(path)[:-1]}
    marks = []
    for change in changes:
        if change.after.has_bytes or (change.path in new and change.path not in parents):
            new_names = [each.rpartition("/")[2] for each in with_parents(change.path) if each in new]
            marks.append(Mark(change.path, "/".join(new_names)))
    # Git rewrites its index when it only looks.
    in_git = (c.path for c in findings.changes if c.subject == Subject.GIT_FILE and c.after.has_bytes)
    repositories = {repository_of(path) or "" for path in in_git if not path.endswith(".git/index")}
    hidden = folder.hidden()
    unseen = (path for path in findings.unseen - marked if os.path.join(folder.root, path) not in hidden)
    touched = [path for path in unseen if _has_changed(os.path.join(folder.root, path), began)]
    return marks + [Mark(path) for path in (*repositories, *touched)]


def _has_changed(top: str, since: int) -> bool:
    """For what the record leaves out, such as `node_modules`."""
    paths = [top]
    while paths:
        check_cancelled()
        with suppress(OSError):
            if os.lstat(path := paths.pop()).st_ctime_ns >= since:
                return True
            if not os.path.islink(path):
                paths += [os.path.join(path, name) for name in os.listdir(path)]
    return False
