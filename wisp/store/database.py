"""SQLite, with every commit synced and shared by all who are waiting for one.

Stores describe their writes as `Change`s, so that a caller can commit several stores' changes as one.
Reads are indexed, see only what is on disk, and run on the event loop; `scan` is for those that are not.
"""

import asyncio
import os
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import anyio

from wisp import home, log
from wisp.failures import ConfigError, StorageError
from wisp.store.migrations import migrate

T = TypeVar("T")
Row = tuple[Any, ...]
Change = tuple[str, Sequence[object]]

FILE = "wisp.db"
MAX_PAGE_CHARS = 16 * 2**20
_RETRY_SECONDS = 0.5


class Page(NamedTuple):
    limit: int
    cursor: int | None
    descending: bool = True


@dataclass(slots=True)
class Write:
    changes: Sequence[Change]
    owed: bool
    done: anyio.Event = field(default_factory=anyio.Event)
    fault: Exception | None = None

    async def wait(self) -> None:
        """Return once it is on disk, or raise why it is not."""
        with anyio.CancelScope(shield=True):
            await self.done.wait()
        if self.fault:
            raise self.fault


class Database:
    def __init__(self, home_dir: str) -> None:
        self._path = os.path.join(home_dir, FILE)
        try:
            # SQLite gives its other files this one's mode.
            os.close(home.private_opener(self._path, os.O_RDWR | os.O_CREAT))
            self._writer = self._connect()
            self._writer.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")
            migrate(self._writer)
            self._reader = self._connect()
        except (OSError, sqlite3.Error) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise ConfigError(f"{self._path} cannot be opened: {cause}") from None
        self._queue: list[Write] = []
        self.owed = 0
        self._forgetting = False
        self._wake = anyio.Event()
        # Its own, so that commits never wait for threads that are stuck in a Project.
        self._thread = ThreadPoolExecutor(1)

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)

    def close(self) -> None:
        self._thread.shutdown()
        self._reader.close()
        self._writer.close()

    def rows(self, sql: str, *values: object) -> list[Row]:
        return self._reader.execute(sql, values).fetchall()

    def row(self, sql: str, *values: object) -> Row | None:
        rows = self.rows(sql, *values)
        return rows[0] if rows else None

    def page(
        self, select: str, key: str, where: dict[str, object], page: Page
    ) -> tuple[list[Row], int | None]:
        """Rows in the order of `key`, which `select` names first, and the cursor to go on from.

        `where` maps a condition to its value, and None drops the condition. Large rows end a page early.
        """
        where = where | {f"{key} {'<' if page.descending else '>'} ?": page.cursor}
        where = {condition: value for condition, value in where.items() if value is not None}
        sql = f"{select} WHERE {' AND '.join(where) or 1} ORDER BY {key} {'DESC' * page.descending}"
        rows: list[Row] = []
        size = 0
        with closing(self._reader.execute(sql, tuple(where.values()))) as found:
            for row in found:
                if len(rows) == page.limit or size > MAX_PAGE_CHARS:
                    return [row[1:] for row in rows], rows[-1][0]
                rows.append(row)
                size += len(row[-1] or "") if isinstance(row[-1], str) else 0
        return [row[1:] for row in rows], None

    async def scan(self, read: Callable[[sqlite3.Connection], T]) -> T:
        """Run a long read in a thread."""

        def scan() -> T:
            with closing(self._connect()) as connection:
                return read(connection)

        return await anyio.to_thread.run_sync(scan, abandon_on_cancel=True)

    async def write(self, *changes: Change) -> None:
        """Commit all of `changes` or none. Writes land in the order of the calls; a cancel stops none."""
        await self._enqueue(changes, owed=False).wait()

    def owe(self, *changes: Change) -> Write:
        """As `write`, for the record of something that has happened. Waiting for it is optional.

        If the commit fails, the changes are kept and tried again, and no later write lands before them.
        """
        self.owed += 1
        return self._enqueue(changes, owed=True)

    async def catch_up(self) -> None:
        """Make reads see all that is owed, or raise StorageError."""
        if self.owed:
            await self.write()

    def write_later(self, *changes: Change) -> None:
        """Let changes that are safe to lose go along with the next commit."""
        self._queue.append(Write(changes, owed=False))

    async def forget(self) -> None:
        """Empty the write-ahead log of its copies of deleted rows: now, or once no `scan` is reading it."""
        self._forgetting = True
        with suppress(StorageError):
            await self.write()

    async def run(self) -> None:
        """The one writer. Whatever is queued while a commit syncs shares the next."""
        while True:
            if self.owed or self._forgetting:
                with anyio.move_on_after(_RETRY_SECONDS):
                    await self._wake.wait()
            else:
                await self._wake.wait()
            batch, self._queue, self._wake = self._queue, [], anyio.Event()
            forget, self._forgetting = self._forgetting, False
            faults = await self._in_thread(self._commit, batch)
            if forget and not await self._in_thread(self._empty_log):
                self._forgetting = True
            self._settle(batch, faults)

    def _enqueue(self, changes: Sequence[Change], owed: bool) -> Write:
        self._queue.append(write := Write(changes, owed))
        self._wake.set()
        return write

    def _settle(self, batch: list[Write], faults: list[Exception | None]) -> None:
        kept = []
        for write, fault in zip(batch, faults, strict=True):
            if write.owed and isinstance(fault, StorageError):
                kept.append(write)
            else:
                self.owed -= write.owed
            if not write.done.is_set():
                if fault:
                    log.warning(
                        "store.write_failed",
                        cause=str(fault) if isinstance(fault, StorageError) else type(fault).__name__,
                    )
                write.fault = fault
                write.done.set()
        self._queue[:0] = kept

    async def _in_thread(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.wrap_future(self._thread.submit(work, *arguments))

    def _commit(self, batch: list[Write]) -> list[Exception | None]:
        """Each write's fault, if it has one. One that is too large or malformed does not fail the others."""
        fault = self._transact(batch)
        if fault is None or len(batch) == 1:
            return [fault] * len(batch)
        faults: list[Exception | None] = []
        for write in batch:
            faults.append(fault := self._transact([write]))
            if write.owed and isinstance(fault, StorageError):
                break
        return faults + [fault] * (len(batch) - len(faults))

    def _transact(self, batch: list[Write]) -> Exception | None:
        try:
            with self._writer:
                self._writer.execute("BEGIN IMMEDIATE")
                for write in batch:
                    for sql, values in write.changes:
                        self._writer.execute(sql, values)
        except Exception as error:
            # These two are about the file. Every other kind is about the statement.
            if type(error) in (sqlite3.OperationalError, sqlite3.DatabaseError):
                return StorageError(f"the home cannot be written: {error}")
            return error
        return None

    def _empty_log(self) -> bool:
        with suppress(sqlite3.Error), closing(self._connect()) as connection:
            connection.executescript("PRAGMA synchronous = FULL; PRAGMA busy_timeout = 0")
            return not connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        return False
