"""The one thread that writes to the database. Whatever is queued while a commit syncs shares the next."""

import asyncio
import sqlite3
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue

import anyio

from wisp import log
from wisp.failures import StorageError

Change = tuple[str, Sequence[object]]

_RETRY_SECONDS = 0.5


@dataclass(slots=True)
class Write:
    """Changes that land together or not at all. An `owed` one that fails is kept and tried again."""

    changes: Sequence[Change]
    owed: bool = False
    forget: bool = False  # empty the write-ahead log afterwards
    done: asyncio.Event = field(default_factory=asyncio.Event)
    fault: Exception | None = None
    rows: int = 0

    async def wait(self) -> int:
        """How many rows it changed, once they are on disk. A cancel scope stops neither it nor the wait."""
        try:
            await self.done.wait()
        except asyncio.CancelledError:  # the scope raises it again at the next wait; a shield is costly
            with anyio.CancelScope(shield=True):
                await self.done.wait()
        if self.fault:
            raise self.fault
        return self.rows


class Writer:
    """Writes land in the order of their submission."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.owed = 0
        self._connection = connection
        self._loop = asyncio.get_running_loop()
        self._queue: list[Write] = []
        self._busy = self._due = False
        self._retry: asyncio.TimerHandle | None = None
        self._batches: SimpleQueue[list[Write] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._batches.put(None)
        self._thread.join()
        self._connection.close()

    def submit(self, write: Write, *, hurry: bool = True) -> Write:
        self.owed += write.owed
        self._queue.append(write)
        if hurry:
            self._flush()
        return write

    def _flush(self) -> None:
        self._due = self._busy
        if self._queue and not self._busy:
            batch, self._queue, self._busy = self._queue, [], True
            self._batches.put(batch)

    def _settle(self, batch: list[Write], faults: list[Exception | None], log_is_stale: bool) -> None:
        again = [Write((), forget=True)] if log_is_stale else []
        for write, fault in zip(batch, faults, strict=True):
            if write.owed and isinstance(fault, StorageError):
                again.append(write)
            else:
                self.owed -= write.owed
            if not write.done.is_set():
                if fault and write.changes:
                    cause = str(fault) if isinstance(fault, StorageError) else type(fault).__name__
                    log.warning("store.write_failed", cause=cause)
                write.fault = fault
                write.done.set()
        self._queue[:0], self._busy = again, False
        if self._due:
            self._flush()
        elif again:
            if self._retry:
                self._retry.cancel()
            self._retry = self._loop.call_later(_RETRY_SECONDS, self._flush)

    # The rest runs in the thread.

    def _work(self) -> None:
        while batch := self._batches.get():
            faults = self._commit(batch)
            log_is_stale = any(write.forget for write in batch) and not self._empty_log()
            self._loop.call_soon_threadsafe(self._settle, batch, faults, log_is_stale)

    def _commit(self, batch: list[Write]) -> list[Exception | None]:
        """Each write's fault, if it has one. One that is too large or malformed does not fail the others."""
        fault = self._transact(batch)
        if fault is None or len(batch) == 1:
            return [fault] * len(batch)
        faults: list[Exception | None] = []
        for write in batch:
            faults.append(fault := self._transact([write]))
            if write.owed and isinstance(fault, StorageError):  # nothing may land before it
                break
        return faults + [fault] * (len(batch) - len(faults))

    def _transact(self, batch: list[Write]) -> Exception | None:
        try:
            with self._connection:
                self._connection.execute("BEGIN IMMEDIATE")
                for write in batch:
                    write.rows = 0
                    for sql, values in write.changes:
                        write.rows += self._connection.execute(sql, values).rowcount
        except Exception as error:
            # These two are about the file. Every other kind is about the statement.
            if type(error) in (sqlite3.OperationalError, sqlite3.DatabaseError):
                return StorageError(f"the home cannot be written: {error}")
            return error
        return None

    def _empty_log(self) -> bool:
        """Fails at once while a long read is under way, since waiting would hold up every commit."""
        blocked = True
        with suppress(sqlite3.Error):
            self._connection.execute("PRAGMA busy_timeout = 0")
            blocked = self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        self._connection.execute("PRAGMA busy_timeout = 5000")
        return not blocked
