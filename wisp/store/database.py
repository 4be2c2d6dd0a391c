"""SQLite, with every commit synced to disk before anyone is told of it.

Reads are indexed and run on the event loop, on a connection of their own, so they see only what has been
committed. A read that is not indexed goes through `scan`, in a thread.

Writes go to the thread of `writer.py`. Nothing is committed once damage has been met, or while the files are
not where they were opened: SQLite would go on writing to them, and the next start would know nothing of it.
"""

import asyncio
import os
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple, TypeVar

import anyio

from wisp import log
from wisp.concurrency.threads import run_abandonable
from wisp.failures import ConfigError, StorageError
from wisp.records.keys import key_digest
from wisp.store.errors import Damage, is_damage, is_disk_fault
from wisp.store.migrations import STEPS, STEPS_AFTER_LOSS, migrate
from wisp.store.writer import Change as Change
from wisp.store.writer import Committer, Write, Writer
from wisp.system import disk
from wisp.system.reserve import Reserve

T = TypeVar("T")
Row = tuple[Any, ...]

FILE = "wisp.db"
COPY_PREFIX = f"{FILE}-backup-"  # of the copy that a backup is making
RESERVE = "reserve"
DAMAGE_MARK = "damaged"  # an empty file, which makes the next start check the database whatever its size
MAX_PAGE_CHARS = 16 * 2**20


class Page(NamedTuple):
    limit: int
    cursor: int | None
    descending: bool = True


def check_integrity(connection: sqlite3.Connection) -> None:
    """For `scan`. Unlike `quick_check`, this finds a key that its index has lost."""
    if connection.execute("PRAGMA integrity_check(1)").fetchall() != [("ok",)]:
        raise Damage("the integrity check failed")


def read_page(
    connection: sqlite3.Connection,
    select: str,
    key: str,
    where: Mapping[str, object],
    page: Page,
    *values: object,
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
    cursor = None
    size = 0
    with closing(connection.execute(sql, (*values, *where.values()))) as found:
        for row in found:
            if len(rows) == page.limit or size > MAX_PAGE_CHARS:
                return rows, cursor
            cursor = row[0]
            rows.append(row[1:])
            size += sum(len(value) for value in row if isinstance(value, str))
    return rows, None


def lost_commits(home_dir: str, evidence: str) -> ConfigError:
    return ConfigError(
        f"{FILE} in {home_dir} has lost commits ({evidence}), and keys and Rules may have gone with them:"
        " restore a backup with `wisp restore`, or go on without them with `wisp serve --accept-loss`"
    )


class Database:
    def __init__(self, home_dir: str, accept_loss: bool = False) -> None:
        self.folder = home_dir
        self.damaged = asyncio.Event()
        # For work on the home's disk. A Project's disk that hangs may hold every thread of a shared limiter.
        self.threads = anyio.CapacityLimiter(40)
        self._path = os.path.join(home_dir, FILE)
        reserve = Reserve(os.path.join(home_dir, RESERVE))
        try:
            # SQLite gives its other files this one's mode.
            os.close(disk.private_opener(self._path, os.O_RDWR | os.O_CREAT))
            writing = self._connect()
            # The reserve is made after the first commit, so a first start that was killed has left none.
            was_used = os.path.exists(reserve.path) or os.path.exists(os.path.join(home_dir, "audit"))
            is_lost = was_used and self._is_empty(writing)
            if is_lost and not accept_loss:
                raise lost_commits(home_dir, "it is empty, though the home has been used")
            writing.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")
            migrate(writing, STEPS_AFTER_LOSS if is_lost else STEPS)
            self._reader = self._connect()
            _ = self._reader.execute("PRAGMA user_version").fetchall()  # a new database has no log until read
            wal = f"{os.path.realpath(self._path)}-wal"  # if wisp.db is a link, it is beside the real file
            self._files = {path: os.stat(path) for path in (self._path, wal)}
        except (OSError, sqlite3.Error) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise ConfigError(f"{self._path} cannot be opened: {cause}") from None
        reserve.grow(self.size())
        self._writer = Writer(Committer(writing, reserve, self.check_usable), self._note_damage)

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
        # For macOS, where a plain sync stops at the drive's cache. Any connection may make a checkpoint.
        connection.executescript("PRAGMA fullfsync = ON; PRAGMA checkpoint_fullfsync = ON")
        connection.create_function("key_digest", 2, key_digest)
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

    def _note_damage(self, error: BaseException | None) -> None:
        """Every error from SQLite passes through here, on the event loop."""
        if is_damage(error) and not self.damaged.is_set():
            self.damaged.set()
            log.error("store.damaged")
            mark = os.path.join(self.folder, DAMAGE_MARK)
            with suppress(OSError):
                os.close(disk.private_opener(mark, os.O_WRONLY | os.O_CREAT))

    # Reading.

    def rows(self, sql: str, *values: object) -> list[Row]:
        try:
            return self._reader.execute(sql, values).fetchall()
        except sqlite3.DatabaseError as error:
            self._note_damage(error)
            raise

    def row(self, sql: str, *values: object) -> Row | None:
        rows = self.rows(sql, *values)
        return rows[0] if rows else None

    def page(
        self, select: str, key: str, where: Mapping[str, object], page: Page, *values: object
    ) -> tuple[list[Row], int | None]:
        """`read_page`, where an index serves each condition."""
        try:
            return read_page(self._reader, select, key, where, page, *values)
        except sqlite3.DatabaseError as error:
            self._note_damage(error)
            raise

    async def scan(self, read: Callable[[sqlite3.Connection], T]) -> T:
        """Run a long read in a thread, on a new connection. A cancel interrupts it. Raises StorageError."""
        connections: list[sqlite3.Connection] = []

        def scan() -> T:
            self.check_usable()  # or connecting could create an empty database
            with closing(self._connect()) as connection:
                connections.append(connection)
                return read(connection)

        try:
            return await run_abandonable(scan, limiter=self.threads)
        except sqlite3.Error as error:
            self._note_damage(error)
            if not is_disk_fault(error):
                raise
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

    def write_with_retry(
        self,
        *changes: Change,
        in_transaction: Callable[[sqlite3.Connection], None] | None = None,
        on_commit: Callable[[], None] | None = None,
    ) -> Write:
        """As `write`, but what the disk refuses is tried again until it succeeds. Waiting is optional."""
        return self._writer.submit(Write(changes, in_transaction, on_commit, retry=True))

    def after_commit(self, sql: str, callback: Callable[[Sequence[object]], None]) -> None:
        """Call back with the values of each `sql` that is committed, once reads see it."""
        self._writer.watchers[sql] = callback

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
            await self._writer.submit(Write(truncate_wal=True)).wait()
