"""The one thread that writes to the database, since a sync is too slow for the event loop.

Tables describe their writes as `Change`s, and a `Write` holds those that are committed together. Writes that
arrive in one pass of the event loop, or while the thread is syncing, share one transaction (a group commit),
in the order of arrival.

A write that fails is normally dropped, and its caller told. The record of something that has already
happened, such as a tool's result, must not be dropped. Such a write has `retry`: it stays at the head of the
queue until the disk takes it, and no later write is committed before it. A bad statement is another matter.
It would fail for ever, so its write is always dropped, and it fails no other.

Even a delete needs room, since it goes through the write-ahead log. So some is held back in a file, the
reserve, which a write that erases may use.
"""

import asyncio
import sqlite3
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue

import anyio

from wisp import log
from wisp.failures import StorageError
from wisp.store.errors import is_disk_fault, may_be_full
from wisp.system.reserve import Reserve

Change = tuple[str, Sequence[object]]  # a statement and its values

_RETRY_SECONDS = 0.5


@dataclass(slots=True)
class Write:
    """Changes that are committed together or not at all.

    `in_transaction` is for statements that depend on what is stored. It runs in the thread, after `changes`,
    at every attempt. `on_commit` runs on the event loop, once, when the write is on disk and reads see it.
    """

    changes: Sequence[Change] = ()
    in_transaction: Callable[[sqlite3.Connection], None] | None = None
    on_commit: Callable[[], None] | None = None
    retry: bool = False
    truncate_wal: bool = False
    may_use_reserve: bool = False
    attempted: asyncio.Event = field(default_factory=asyncio.Event)
    error: Exception | None = None  # of the first attempt
    rows: int = 0

    @property
    def is_empty(self) -> bool:
        return not self.changes and not self.in_transaction

    async def wait(self) -> int:
        """How many rows its changes touched, once they are on disk. A cancel takes effect only after that."""
        try:
            await self.attempted.wait()
        except asyncio.CancelledError:  # a shield is costly, so it is put up only when there is a cancel
            with anyio.CancelScope(shield=True):
                await self.attempted.wait()
        if self.error:
            raise self.error
        return self.rows


class Writer:
    """The event loop's side: it queues writes, hands them to the thread in batches, and tells the callers."""

    def __init__(self, committer: "Committer", note_error: Callable[[BaseException | None], None]) -> None:
        self.has_failed = False  # the disk refused the latest commit
        self.pending = 0  # writes with `retry` that are not on disk yet
        self.watchers: dict[str, Callable[[Sequence[object]], None]] = {}  # by statement
        self._committer = committer
        self._note_error = note_error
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
        self._committer.close()

    def submit(self, write: Write, *, flush: bool = True) -> Write:
        if write.retry:
            self.pending += 1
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
        self._batches.put(self._queue)
        self._queue = []
        self._flush_wanted = False

    def _work(self) -> None:
        """The only method that runs in the thread."""
        while batch := self._batches.get():
            errors = self._committer.commit(batch)
            wal_in_use = any(write.truncate_wal for write in batch) and not self._committer.truncate_wal()
            self._loop.call_soon_threadsafe(self._end_commit, batch, errors, wal_in_use)
            del batch, errors  # or an idle Runtime would hold its last message in memory

    def _end_commit(self, batch: list[Write], errors: list[Exception | None], wal_in_use: bool) -> None:
        again = [Write(truncate_wal=True)] if wal_in_use else []
        for write, error in zip(batch, errors, strict=True):
            if write.retry and isinstance(error, StorageError):
                again.append(write)
            elif write.retry:
                self.pending -= 1
            if error:
                self._failed(write, error)
            else:
                self._committed(write)
            write.attempted.set()
        self._queue = again + self._queue
        self._committing = False
        if self._flush_wanted:
            self._flush()
        elif again:
            if self._retry_timer:
                self._retry_timer.cancel()
            self._retry_timer = self._loop.call_later(_RETRY_SECONDS, self._flush)

    def _committed(self, write: Write) -> None:
        if not write.is_empty:  # an empty one succeeds without touching the disk
            self.has_failed = False
        try:
            for sql, values in write.changes:
                if sql in self.watchers:
                    self.watchers[sql](values)
            if write.on_commit:
                write.on_commit()
        except Exception as error:  # or no write would ever be answered again
            log.error("store.callback_crashed", error)

    def _failed(self, write: Write, error: Exception) -> None:
        is_first_attempt = not write.attempted.is_set()
        if is_first_attempt:
            write.error = error
        self._note_error(error.__cause__)
        if not isinstance(error, StorageError):
            log.warning("store.write_failed", cause=type(error).__name__)
        elif not write.is_empty:
            self.has_failed = True
            if is_first_attempt:
                log.warning("store.write_failed", cause=str(error))


class Committer:
    """The thread's side: it makes a batch's transaction. Everything here blocks.

    `check_usable` gives the size of the database's files, or raises StorageError if they must not be written.
    """

    def __init__(
        self, connection: sqlite3.Connection, reserve: Reserve, check_usable: Callable[[], int]
    ) -> None:
        self._connection = connection
        self._reserve = reserve
        self._check_usable = check_usable
        self._size = 0  # before the latest transaction

    def close(self) -> None:
        self._connection.close()

    def commit(self, batch: list[Write]) -> list[Exception | None]:
        """Each write's error, or None."""
        erases = any(write.may_use_reserve for write in batch)
        error = self._transact(batch)
        if error and may_be_full(error.__cause__) and self.truncate_wal():
            error = self._transact(batch)
        if error and may_be_full(error.__cause__) and erases:
            self._reserve.release()
            error = self._transact(batch)
        if error:
            return self._commit_singly(batch) if len(batch) > 1 else [error]
        # What is left of the reserve after an erasure is needed for emptying the log.
        if self._size > self._reserve.enough_for and not erases:
            self._reserve.grow(self._size)
        return [None] * len(batch)

    def truncate_wal(self) -> bool:
        """Fails at once while a long read is under way, since waiting would hold up every commit."""
        blocked = True
        with suppress(sqlite3.Error):
            self._connection.execute("PRAGMA busy_timeout = 0")
            blocked = self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        self._connection.execute("PRAGMA busy_timeout = 5000")
        return not blocked

    def _commit_singly(self, batch: list[Write]) -> list[Exception | None]:
        """So that a bad write fails alone. But none is committed ahead of one that will be tried again."""
        errors: list[Exception | None] = []
        holding_up: StorageError | None = None
        for write in batch:
            error = holding_up or self._transact([write])
            if write.retry and isinstance(error, StorageError):
                holding_up = error
            errors.append(error)
        return errors

    def _transact(self, batch: list[Write]) -> Exception | None:
        try:
            self._size = self._check_usable()
            with self._connection:
                self._connection.execute("BEGIN IMMEDIATE")
                for write in batch:
                    self._execute(write)
        except Exception as error:
            if not is_disk_fault(error):
                return error
            failure = StorageError(f"the home cannot be written: {error}")
            failure.__cause__ = error.with_traceback(None)  # its frames hold what was to be written
            return failure
        return None

    def _execute(self, write: Write) -> None:
        write.rows = sum(self._connection.execute(sql, values).rowcount for sql, values in write.changes)
        if write.in_transaction:
            write.in_transaction(self._connection)
