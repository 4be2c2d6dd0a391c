"""One Project's record: it finds what tool calls change, and says which turn did it.

The record keeps a copy of the Project's files. A call that may change them is **watched**: a scan before it
brings the copies up to date, and a scan after it finds what differs. What any scan finds is put down to the
commands that were open meanwhile:

- to none, if none was: that is the owner's work, which no undo may take;
- to its turn, if one was;
- to each turn, *unpinned*, if several were, or if a crash has left one open for who knows how long.

A file tool holds the record's lock while it writes, so its change is always its own.
"""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import anyio

from wisp.concurrency.threads import clean_up, in_thread, run_abandonable
from wisp.failures import StorageError, ToolError
from wisp.project.changes.repositories import repository_of
from wisp.project.changes.scan import Scan, Scanner
from wisp.project.changes.walk import TooLarge
from wisp.project.folder import Folder
from wisp.project.hiding import Globs
from wisp.project.survey import Sighting
from wisp.records.changes import Entry, FileChange, Subject, Watch
from wisp.records.clock import new_id
from wisp.store import changes as rows
from wisp.store.blobs import Blobs
from wisp.store.database import Change
from wisp.store.store import Store

_FILES_PER_COMMIT = 2000  # so that a first copy holds up no other Run's commit for long
_TIDY_WAIT_SECONDS = 2
_NOTHING_NEW = Scan({}, [], set(), set())
_CANNOT_SCAN = StorageError, OSError, ToolError


@dataclass
class Findings:
    """What the scans have put down to one call."""

    changes: list[FileChange] = field(default_factory=list)
    unseen: set[str] = field(default_factory=set)  # the paths that they left out
    is_whole: bool = True  # False if the call ran, and no scan has followed it


class Record:
    def __init__(self, store: Store, record_id: str, max_bytes: int) -> None:
        self.id = record_id
        self.was_used = False  # since the last sweep
        self._store = store
        self._max_bytes = max_bytes
        self._lock = anyio.Lock(fast_acquire=True)
        self._files: dict[str, Entry] | None = None  # a copy of their rows, while the record is in use
        self._caches: set[str] | None = None  # the folders that the last whole scan took for caches
        self._sighting: Sighting | None = None  # of the last whole scan
        self._globs: Globs | None = None  # if they have changed, since a live Run has the earlier ones
        self._open: dict[Watch, Findings] = {}
        self._abandoned = set(store.changes.watches(record_id))  # their calls have ended, with no scan after
        self._scans_begun = 0
        self._last_whole_scan = 0

    @property
    def blobs(self) -> Blobs:
        return Blobs(self._store.db.folder, self.id)

    # Watching a call. Each of these raises ToolError if the earlier bytes cannot be kept.

    @asynccontextmanager
    async def command(
        self, folder: Folder, turn_id: str, findings: Findings
    ) -> AsyncIterator[Sighting | None]:
        """Hold this while a command runs."""
        watch = Watch(new_id("wch"), turn_id, None)
        if not await self._open_command(folder, watch):
            findings.is_whole = False
            yield None
            return
        self._open[watch] = findings
        try:
            yield self._sighting
        finally:
            try:
                with suppress(TooLarge, *_CANNOT_SCAN):
                    await clean_up(partial(self._close_command, folder, watch))
            finally:
                self._abandon(watch)

    @asynccontextmanager
    async def write(self, folder: Folder, turn_id: str, path: str, findings: Findings) -> AsyncIterator[None]:
        """Hold this while a file tool writes `path`, which is resolved."""
        watch = Watch(new_id("wch"), turn_id, path)
        async with self._lock:
            with refusing_the_call():
                await self._settle(folder)
                await self._scan(folder, [path], self._commands, opening=watch)
            self._open[watch] = findings
            try:
                yield
            finally:
                try:
                    with suppress(*_CANNOT_SCAN):
                        await clean_up(partial(self._close, folder, watch))
                finally:
                    self._abandon(watch)

    @asynccontextmanager
    async def outside_a_turn(self, folder: Folder, paths: Sequence[str]) -> AsyncIterator[None]:
        """Hold this while an undo or an upload changes `paths`, so that no call is blamed for it."""
        async with self._lock:
            await self._settle(folder)
            if commands := self._commands:
                await self._scan(folder, paths, commands)
            try:
                yield
            finally:
                if commands:
                    with suppress(*_CANNOT_SCAN):
                        await self._scan(folder, paths, [])

    async def settle(self, folder: Folder) -> None:
        """Find what the calls that were abandoned have changed, if the Project can be read now."""
        if self._abandoned:
            async with self._lock:
                with suppress(*_CANNOT_SCAN):
                    await self._settle(folder)

    @property
    def _commands(self) -> list[Watch]:
        return [watch for watch in self._open.keys() | self._abandoned if watch.path is None]

    async def _open_command(self, folder: Folder, watch: Watch) -> bool:
        """Commands that start together share one scan, as long as it began after each of them asked."""
        begun_before = self._scans_begun
        async with self._lock:
            with refusing_the_call():
                await self._settle(folder)
                if self._last_whole_scan > begun_before:
                    await self._commit(_NOTHING_NEW, [], opening=watch)
                    return True
                with suppress(TooLarge):
                    await self._scan(folder, None, self._commands, opening=watch)
                    return True
        return False

    async def _close_command(self, folder: Folder, watch: Watch) -> None:
        begun_before = self._scans_begun
        async with self._lock:
            if self._last_whole_scan > begun_before:
                await self._commit(_NOTHING_NEW, [], closing=watch)
            else:
                await self._close(folder, watch)

    async def _close(self, folder: Folder, watch: Watch) -> None:
        if watch not in self._open.keys() | self._abandoned:
            return
        if watch.path is None:
            await self._scan(folder, None, self._commands, closing=watch)
        else:
            await self._scan(folder, [watch.path], [watch], closing=watch)

    def _abandon(self, watch: Watch) -> None:
        """If it is still open."""
        if findings := self._open.pop(watch, None):
            findings.is_whole = False
            self._abandoned.add(watch)

    async def _settle(self, folder: Folder) -> None:
        for watch in sorted(self._abandoned, key=lambda watch: watch.path is None):  # file tools' first
            try:
                await self._close(folder, watch)
            except TooLarge:
                await self._commit(_NOTHING_NEW, [], closing=watch)

    # Scanning, with the lock held.

    async def _scan(
        self,
        folder: Folder,
        paths: Sequence[str] | None,
        blamed: Sequence[Watch],
        opening: Watch | None = None,
        closing: Watch | None = None,
    ) -> None:
        self._scans_begun += 1
        # Old changes take from the room, but never all of it, or the smallest file could not be undone.
        room = max(self._max_bytes - self._store.changes.held_bytes(self.id), self._max_bytes // 16)
        folder = folder._replace(globs=self._globs or folder.globs)
        scanner = Scanner(folder, await self._load(), self.blobs, room)
        scan = await in_thread(folder.root, scanner.scan, paths, self._caches if self._commands else None)
        await self._commit(scan, blamed, opening, closing)
        if paths is None:
            self._last_whole_scan, self._caches = self._scans_begun, scan.caches
            self._sighting = scan.sighting

    async def _load(self) -> dict[str, Entry]:
        self.was_used = True
        if self._files is None:
            self._files = await self._store.changes.files(self.id)
        return self._files

    async def _commit(
        self, scan: Scan, blamed: Sequence[Watch], opening: Watch | None = None, closing: Watch | None = None
    ) -> None:
        turns = {watch.turn_id for watch in blamed}
        pinned = len(turns) == 1 and self._abandoned.isdisjoint(blamed)
        changes = [row for turn_id in turns for row in self._rows_for(turn_id, scan.changes, pinned)]
        updates = iter(scan.updates.items())
        if not turns:  # a turn's changes go in one commit with the files, or a crash would find them twice
            for _ in range(len(scan.updates) // _FILES_PER_COMMIT):
                await self._save(dict(islice(updates, _FILES_PER_COMMIT)), [])
        if scan.updates:
            held = sum(change.before.size for change in scan.changes if turns and change.before.digest)
            changes.append(rows.mark_untidy(self.id, held))
        if opening:
            changes.append(rows.open_watch(self.id, opening))
        if closing:
            changes.append(rows.close_watch(closing))
        if scan.updates or opening:
            await self._save(dict(updates), changes)
        else:  # the call's result is committed next, and takes this along
            self._store.db.write_later(*changes)
        for findings in filter(None, map(self._open.get, blamed)):
            findings.changes += scan.changes
            findings.unseen |= scan.unseen
        if opening:
            self._open[opening] = Findings()
        if closing:
            self._open.pop(closing, None)
            self._abandoned.discard(closing)

    async def _save(self, updates: dict[str, Entry | None], along: Sequence[Change]) -> None:
        files = await self._load()
        await self._store.db.write(*(rows.save_file(self.id, *update) for update in updates.items()), *along)
        for path, entry in updates.items():
            if entry:
                files[path] = entry
            else:
                files.pop(path, None)

    def _rows_for(self, turn_id: str, changes: Sequence[FileChange], pinned: bool) -> list[Change]:
        """The files of a repository count only if the turn has destroyed it, and had not made it."""
        fates: dict[str | None, str | None] = {}
        found = []
        for change in changes:
            repository = repository_of(change.path)
            if repository and repository not in fates:
                fates[repository] = self._store.changes.repository_fate(turn_id, repository)
            if change.subject in (Subject.NEW_REPOSITORY, Subject.LOST_REPOSITORY):
                if fates[repository]:
                    continue
                fates[repository] = change.subject
            if change.subject != Subject.GIT_FILE or fates[repository] == Subject.LOST_REPOSITORY:
                found += rows.add(self.id, turn_id, change._replace(pinned=pinned))
        return found

    # Tidying.

    async def erase_hidden(self, folder: Folder) -> None:
        """Forget the bytes of all that is now hidden. The changes to it stay listed, and cannot be undone."""
        async with self._lock:
            self._globs = folder.globs
            paths = {*await self._load(), *await self._store.changes.changed_paths(self.id)}
            hidden = await in_thread(folder.root, folder.hidden_among, paths)
            await self._store.db.erase(rows.mark_untidy(self.id, 0), *rows.erase_bytes(self.id, hidden))
            self._files = None
        await self.tidy()

    def unload(self) -> None:
        if not self._lock.locked():
            self._files = None

    async def tidy(self) -> None:
        """Remove the blobs that nothing refers to, and all the copies once the Project has no Run left."""
        store = self._store
        with anyio.move_on_after(_TIDY_WAIT_SECONDS) as waiting:
            await self._lock.acquire()
        if waiting.cancelled_caught:  # the Project's disk may have hung; a later sweep comes back
            return
        try:
            await store.db.erase(rows.mark_tidy(self.id))
            if not store.changes.has_runs(self.id):
                await store.db.erase(rows.forget_files(self.id))
                self._files = None
                self._abandoned.clear()
            files = self._files or await store.changes.files(self.id)
            copies = {entry.version.digest or "" for entry in files.values()}
            in_changes = await store.changes.sizes_in_changes(self.id)
            await run_abandonable(self.blobs.keep_only, copies | in_changes.keys())
            held = sum(size for digest, size in in_changes.items() if digest not in copies)
            store.db.write_later(rows.set_held_bytes(self.id, held))
        finally:
            self._lock.release()


@contextmanager
def refusing_the_call() -> Iterator[None]:
    try:
        yield
    except (StorageError, OSError) as error:
        cause = error if isinstance(error, StorageError) else f"the Project cannot be read: {error.strerror}"
        raise ToolError(f"The call did not run. It could not have been undone, because {cause}.") from None
