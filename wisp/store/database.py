"""SQLite, with every commit synced and shared by all who are waiting for one.

Stores describe their writes as `Change`s, so that a caller can commit several stores' changes as one.
Reads are indexed, see only what is on disk, and run on the event loop; `scan` is for those that are not.
"""

import os
import sqlite3
from collections.abc import Callable, Sequence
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
class _Write:
    changes: Sequence[Change]
    owed: bool
    done: anyio.Event = field(default_factory=anyio.Event)
    error: Exception | None = None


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
        self._queue: list[_Write] = []
        self._owing = 0
        self._wake = anyio.Event()
        # Its own limiter, so that commits never wait for threads that are stuck in a Project.
        self._thread = anyio.CapacityLimiter(1)

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)

    def close(self) -> None:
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
        await self._submit(_Write(changes, owed=False))

    async def owe(self, *changes: Change) -> None:
        """As `write`, for the record of something that has happened.

        If the commit fails, the changes are kept and tried again, and no later write lands before them.
        """
        self._owing += 1
        await self._submit(_Write(changes, owed=True))

    def owe_later(self, *changes: Change) -> None:
        """As `owe`, without waiting."""
        self._owing += 1
        self._queue.append(_Write(changes, owed=True))
        self._wake.set()

    async def catch_up(self) -> None:
        """Make reads see all that is owed, or raise StorageError."""
        if self._owing:
            await self.write()

    def write_later(self, *changes: Change) -> None:
        """Let changes that are safe to lose go along with the next commit."""
        self._queue.append(_Write(changes, owed=False))

    async def forget(self) -> None:
        """Empty the write-ahead log, where copies of deleted rows would otherwise stay."""
        with suppress(sqlite3.OperationalError):
            await self._in_thread(lambda: self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall())

    async def run(self) -> None:
        """The one writer. Whatever is queued while a commit syncs shares the next."""
        while True:
            if self._owing:
                with anyio.move_on_after(_RETRY_SECONDS):
                    await self._wake.wait()
            else:
                await self._wake.wait()
            batch, self._queue, self._wake = self._queue, [], anyio.Event()
            await self._commit(batch)

    async def _submit(self, write: _Write) -> None:
        self._queue.append(write)
        self._wake.set()
        with anyio.CancelScope(shield=True):
            await write.done.wait()
        if write.error:
            raise write.error

    async def _commit(self, batch: list[_Write]) -> None:
        try:
            await self._in_thread(lambda: self._transact(batch))
        except sqlite3.OperationalError as error:
            if any(not write.done.is_set() for write in batch):
                log.error("store.write_failed", code=error.sqlite_errorname)
            self._queue[:0] = [write for write in batch if write.owed]
            self._finish(batch, StorageError("the home cannot be written: is its disk full or read-only?"))
        except Exception as error:
            if len(batch) == 1:
                self._owing -= batch[0].owed
                self._finish(batch, error)
            else:  # one write's own fault must not fail the others
                for write in batch:
                    await self._commit([write])
        else:
            self._owing -= sum(write.owed for write in batch)
            self._finish(batch, None)

    def _transact(self, batch: list[_Write]) -> None:
        with self._writer:
            self._writer.execute("BEGIN IMMEDIATE")
            for write in batch:
                for sql, values in write.changes:
                    self._writer.execute(sql, values)

    @staticmethod
    def _finish(batch: list[_Write], error: Exception | None) -> None:
        for write in batch:
            if not write.done.is_set():
                write.error = error
                write.done.set()

    async def _in_thread(self, work: Callable[[], object]) -> None:
        await anyio.to_thread.run_sync(work, limiter=self._thread)
