"""SQLite, with every commit synced to disk before anyone is told of it.

Reads are indexed and run on the event loop, on a connection of their own, so they see only what has been
committed. A read that is not indexed goes through `scan`, in a thread.

A sync is too slow for the event loop, so one thread makes every write. Tables describe their writes as
`Change`s, and a caller passes several at once to commit them together. Writes that arrive in one pass of the
event loop, or while the thread is syncing, share one transaction (a group commit), in the order of arrival.

A write that fails is normally dropped, and its caller told. The record of something that has already
happened, such as a tool's result, must not be dropped. `write_with_retry` keeps it at the head of the queue
until the disk takes it, and no later write is committed before it.

Even a delete needs room, since it goes through the write-ahead log. So some is held back in a file, which
`erase` may use. Nothing is committed once damage has been met, or while the files are not where they were
opened: SQLite would go on writing to them, and the next start would know nothing of it.
"""

import asyncio
import os
import sqlite3
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

import anyio

from wisp import log
from wisp.concurrency.threads import run_abandonable
from wisp.failures import ConfigError, StorageError
from wisp.store.migrations import STEPS, migrate
from wisp.system import disk
from wisp.system.reserve import Reserve

T = TypeVar("T")
Row = tuple[Any, ...]
Change = tuple[str, Sequence[object]]  # a statement and its values

FILE = "wisp.db"
RESERVE = "reserve"
DAMAGE_MARK = "damaged"  # an empty file, which makes the next start check the database whatever its size
MAX_PAGE_CHARS = 16 * 2**20
_RETRY_SECONDS = 0.5


class Page(NamedTuple):
    limit: int
    cursor: int | None
    descending: bool = True


@dataclass(slots=True)
class Write:
    """Changes that are committed together or not at all."""

    changes: Sequence[Change]
    retry: bool = False
    truncate_wal: bool = False
    may_use_reserve: bool = False
    done: asyncio.Event = field(default_factory=asyncio.Event)
    error: Exception | None = None
    rows: int = 0

    async def wait(self) -> int:
        """How many rows it changed, once they are on disk. A cancel takes effect only after that."""
        try:
            await self.done.wait()
        except asyncio.CancelledError:  # a shield is costly, so it is put up only when there is a cancel
            with anyio.CancelScope(shield=True):
                await self.done.wait()
        if self.error:
            raise self.error
        return self.rows


class Damage(sqlite3.DatabaseError):
    """What a check has found, where SQLite raised nothing."""


def is_damage(error: BaseException) -> bool:
    return isinstance(error, Damage) or _code(error) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _code(error: BaseException | None) -> int:
    return getattr(error, "sqlite_errorcode", 0)


def check_integrity(connection: sqlite3.Connection) -> None:
    """For `scan`. Unlike `quick_check`, this finds a key that its index has lost."""
    if connection.execute("PRAGMA integrity_check(1)").fetchall() != [("ok",)]:
        raise Damage("the integrity check failed")


def lost_commits(home_dir: str, evidence: str) -> ConfigError:
    return ConfigError(
        f"{FILE} in {home_dir} has lost commits ({evidence}), and keys and Rules may have gone with them:"
        " restore a backup with `wisp restore`, or go on without them with `wisp serve --accept-loss`"
    )


class Database:
    def __init__(self, home_dir: str, accept_loss: bool = False) -> None:
        self.folder = home_dir
        self.damaged = asyncio.Event()
        self._path = os.path.join(home_dir, FILE)
        reserve = Reserve(os.path.join(home_dir, RESERVE))
        try:
            # SQLite gives its other files this one's mode.
            os.close(disk.private_opener(self._path, os.O_RDWR | os.O_CREAT))
            writing = self._connect()
            # The reserve is made after the first commit, so a first start that was killed has left none.
            if os.path.exists(reserve.path) and not accept_loss and self._is_empty(writing):
                raise lost_commits(home_dir, "it is empty, though the home has been used")
            writing.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")
            migrate(writing)
            self._reader = self._connect()
            _ = self._reader.execute("PRAGMA user_version").fetchall()  # a new database has no log until read
            wal = f"{os.path.realpath(self._path)}-wal"  # if wisp.db is a link, it is beside the real file
            self._files = {path: os.stat(path) for path in (self._path, wal)}
        except (OSError, sqlite3.Error) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise ConfigError(f"{self._path} cannot be opened: {cause}") from None
        reserve.grow(self.size())
        self._writer = _Writer(writing, self, reserve)

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
        # For macOS, where a plain sync stops at the drive's cache. Any connection may make a checkpoint.
        connection.executescript("PRAGMA fullfsync = ON; PRAGMA checkpoint_fullfsync = ON")
        return connection

    def _is_empty(self, connection: sqlite3.Connection) -> bool:
        # Reading an empty file makes SQLite delete the log, which is needed if the real file is put back.
        return not (os.path.getsize(self._path) and connection.execute("PRAGMA user_version").fetchone()[0])

    def close(self) -> None:
        """A write that is still queued is dropped, so wait for it first, or `flush`."""
        self._reader.close()
        self._writer.close()

    # Its health.

    def size(self) -> int:
        """The bytes of the database and its log. Raises StorageError if either is not where it was."""
        size = 0
        for path, opened in self._files.items():
            try:
                found = os.stat(path)
            except OSError:
                found = None
            if not (found and os.path.samestat(found, opened)):
                raise StorageError("the home has been moved or deleted")
            size += found.st_size
        return size

    def check_usable(self) -> int:
        """As `size`, but it also raises once damage has been met."""
        if self.damaged.is_set():
            raise StorageError("the home's database is damaged")
        return self.size()

    @property
    def has_failed(self) -> bool:
        """Whether the disk refused the latest commit."""
        return self._writer.has_failed

    def note_damage(self, error: BaseException | None) -> None:
        """Every error from SQLite passes through here, on the event loop."""
        if error and is_damage(error) and not self.damaged.is_set():
            self.damaged.set()
            log.error("store.damaged")
            with suppress(OSError):
                os.close(
                    disk.private_opener(os.path.join(self.folder, DAMAGE_MARK), os.O_WRONLY | os.O_CREAT)
                )

    # Reading.

    def rows(self, sql: str, *values: object) -> list[Row]:
        try:
            return self._reader.execute(sql, values).fetchall()
        except sqlite3.DatabaseError as error:
            self.note_damage(error)
            raise

    def row(self, sql: str, *values: object) -> Row | None:
        rows = self.rows(sql, *values)
        return rows[0] if rows else None

    def page(
        self, select: str, key: str, where: Mapping[str, object], page: Page, *values: object
    ) -> tuple[list[Row], int | None]:
        """Rows in the order of `key`, which `select` names first, and the cursor to go on from.

        `values` are for `select`. `where` maps a condition to its value, and None drops the condition.
        Large rows end a page early.
        """
        beyond, order = ("<", "DESC") if page.descending else (">", "ASC")
        where = {**where, f"{key} {beyond} ?": page.cursor}
        where = {condition: value for condition, value in where.items() if value is not None}
        sql = f"{select} WHERE {' AND '.join(where) or 1} ORDER BY {key} {order}"
        rows: list[Row] = []
        size = 0
        try:
            with closing(self._reader.execute(sql, (*values, *where.values()))) as found:
                for row in found:
                    if len(rows) == page.limit or size > MAX_PAGE_CHARS:
                        return [row[1:] for row in rows], rows[-1][0]
                    rows.append(row)
                    size += sum([len(value) for value in row if isinstance(value, str)])
        except sqlite3.DatabaseError as error:
            self.note_damage(error)
            raise
        return [row[1:] for row in rows], None

    async def scan(self, read: Callable[[sqlite3.Connection], T]) -> T:
        """Run a long read in a thread, on a new connection. A cancel interrupts it. Raises StorageError."""
        connections: list[sqlite3.Connection] = []

        def scan() -> T:
            self.check_usable()  # or connecting could create an empty database
            with closing(self._connect()) as connection:
                connections.append(connection)
                return read(connection)

        try:
            return await run_abandonable(scan)
        except sqlite3.Error as error:
            self.note_damage(error)
            raise StorageError(f"the home cannot be read: {error}") from error
        except asyncio.CancelledError:
            with suppress(IndexError, sqlite3.ProgrammingError):  # it has not begun, or has just ended
                connections[0].interrupt()
            raise

    async def scan_ids(self, sql: str, values: Sequence[object]) -> list[str]:
        return await self.scan(lambda connection: [row[0] for row in connection.execute(sql, values)])

    # Writing.

    async def write(self, *changes: Change) -> int:
        """Commit all of `changes` or none, and count their rows. Raises StorageError."""
        return await self._writer.submit(Write(changes)).wait()

    async def erase(self, *changes: Change) -> int:
        """As `write`, for changes that delete. They are committed on a full disk too."""
        return await self._writer.submit(Write(changes, may_use_reserve=True)).wait()

    async def sync(self) -> None:
        """Make a commit that changes nothing, but that has to reach the disk. Raises StorageError."""
        await self.write((f"PRAGMA user_version = {len(STEPS)}", ()))

    def write_later(self, *changes: Change) -> None:
        """Let changes that are safe to lose go along with the next commit."""
        self._writer.submit(Write(changes), flush=False)

    def write_with_retry(self, *changes: Change) -> Write:
        """As `write`, but if the commit fails it is tried again until it succeeds. Waiting is optional."""
        return self._writer.submit(Write(changes, retry=True))

    def after_commit(self, sql: str, callback: Callable[[Sequence[object]], None]) -> None:
        """Call back with the values of each `sql` that is committed, once reads see it. It must not raise."""
        self._writer.callbacks[sql] = callback

    @property
    def has_pending(self) -> bool:
        """Whether a `write_with_retry` has yet to be committed."""
        return bool(self._writer.pending)

    async def flush(self) -> None:
        """Wait until reads see every `write_with_retry` so far. Raises StorageError."""
        if self.has_pending:
            await self.write()

    async def truncate_wal(self) -> None:
        """Empty the write-ahead log, which holds copies of deleted rows: now, or once no `scan` reads it."""
        with suppress(StorageError):
            await self._writer.submit(Write((), truncate_wal=True)).wait()


class _Writer:
    def __init__(self, connection: sqlite3.Connection, database: Database, reserve: Reserve) -> None:
        self.has_failed = False
        self.pending = 0  # writes with `retry` that are not on disk yet
        self.callbacks: dict[str, Callable[[Sequence[object]], None]] = {}  # by statement
        self._connection = connection
        self._database = database
        self._reserve = reserve
        self._size = 0  # of the database's files, before the latest commit
        self._loop = asyncio.get_running_loop()
        self._queue: list[Write] = []
        self._committing = False
        self._flush_wanted = False  # once the commit that is under way has ended
        self._retry_timer: asyncio.TimerHandle | None = None
        self._batches: SimpleQueue[list[Write] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._batches.put(None)
        self._thread.join()
        self._connection.close()

    def submit(self, write: Write, *, flush: bool = True) -> Write:
        self.pending += write.retry
        self._queue.append(write)
        if flush:
            self._flush()
        return write

    def _flush(self) -> None:
        self._flush_wanted = self._committing
        if self._queue and not self._committing:
            self._committing = True
            self._loop.call_soon(self._start_commit)  # after the other ready tasks, which may write too

    def _start_commit(self) -> None:
        batch, self._queue, self._flush_wanted = self._queue, [], False
        self._batches.put(batch)

    def _finish(self, batch: list[Write], errors: list[Exception | None], wal_in_use: bool) -> None:
        """Back on the event loop: wake the batch's callers, and queue what is to be tried again."""
        again = [Write((), truncate_wal=True)] if wal_in_use else []
        for write, error in zip(batch, errors, strict=True):
            if write.changes:
                self.has_failed = isinstance(error, StorageError)
            if error:
                self._database.note_damage(error.__cause__)
            if write.retry and isinstance(error, StorageError):
                again.append(write)
            else:
                self.pending -= write.retry
            if self.callbacks and not error:
                for sql, values in write.changes:
                    if sql in self.callbacks:
                        self.callbacks[sql](values)
            if not write.done.is_set():
                if error and write.changes:
                    cause = str(error) if isinstance(error, StorageError) else type(error).__name__
                    log.warning("store.write_failed", cause=cause)
                write.error = error
                write.done.set()
        self._queue[:0], self._committing = again, False
        if self._flush_wanted:
            self._flush()
        elif again:
            if self._retry_timer:
                self._retry_timer.cancel()
            self._retry_timer = self._loop.call_later(_RETRY_SECONDS, self._flush)

    # The rest runs in the thread.

    def _work(self) -> None:
        while batch := self._batches.get():
            errors = self._commit(batch)
            wal_in_use = any(write.truncate_wal for write in batch) and not self._truncate_wal()
            # What is left of the reserve after an erasure is needed for emptying the log.
            if self._size > self._reserve.enough_for and not any(errors) and not _may_use_reserve(batch):
                self._reserve.grow(self._size)
            self._loop.call_soon_threadsafe(self._finish, batch, errors, wal_in_use)
            del batch, errors  # or an idle Runtime would hold its last message in memory

    def _commit(self, batch: list[Write]) -> list[Exception | None]:
        """Each write's error, or None. If the batch fails, they go one by one, so a bad one fails alone."""
        if not (error := self._transact(batch)):
            return [None] * len(batch)
        if _may_be_full(error) and self._truncate_wal():
            error = self._transact(batch)
        if _may_be_full(error) and _may_use_reserve(batch):
            self._reserve.release()
            error = self._transact(batch)
        if error is None or len(batch) == 1:
            return [error] * len(batch)
        errors: list[Exception | None] = []
        for write in batch:
            errors.append(error := self._transact([write]))
            if write.retry and isinstance(error, StorageError):  # nothing may be committed ahead of it
                break
        return errors + [error] * (len(batch) - len(errors))

    def _transact(self, batch: list[Write]) -> Exception | None:
        try:
            self._size = self._database.check_usable()
            with self._connection:
                self._connection.execute("BEGIN IMMEDIATE")
                for write in batch:
                    write.rows = 0
                    for sql, values in write.changes:
                        write.rows += self._connection.execute(sql, values).rowcount
        except Exception as error:
            # These two mean trouble with the file. Every other type means a bad statement.
            if type(error) in (sqlite3.OperationalError, sqlite3.DatabaseError):
                failure = StorageError(f"the home cannot be written: {error}")
                failure.__cause__ = error.with_traceback(None)  # its frames hold what was to be written
                return failure
            return error
        return None

    def _truncate_wal(self) -> bool:
        """Fails at once while a long read is under way, since waiting would hold up every commit."""
        blocked = True
        with suppress(sqlite3.Error):
            self._connection.execute("PRAGMA busy_timeout = 0")
            blocked = self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        self._connection.execute("PRAGMA busy_timeout = 5000")
        return not blocked


def _may_use_reserve(batch: list[Write]) -> bool:
    return any(write.may_use_reserve for write in batch)


def _may_be_full(error: Exception | None) -> bool:
    """To SQLite, a quota that is used up is an error in writing like any other."""
    codes = sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE
    return error is not None and _code(error.__cause__) in codes
