"""The audit: one row for each tool call.

A row is first committed to the database, together with the call's result, and then appended to the
files. So a crash at any point leaves exactly one row, and the database's copies serve as the index.

A row gets its number, and the hash of the row before, inside its transaction. The chain's end is kept
nowhere else, so a write that is dropped leaves no gap.
"""

import json
import os
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import TypeVar

import anyio

from wisp import log
from wisp.failures import StorageError
from wisp.records.calls import Call
from wisp.records.clock import rfc3339
from wisp.store.audit.files import GENESIS, AuditFiles, BadRow, Line, digest, parse
from wisp.store.database import Change, Database, Page, lost_commits
from wisp.text import jsontext
from wisp.text.jsontext import Json

T = TypeVar("T")

_INSERT = "INSERT INTO audit VALUES (?, ?, ?)"
_SET_WRITTEN = "UPDATE audit_written SET seq = ?"
_NEWEST = "SELECT seq, line FROM audit ORDER BY seq DESC LIMIT 1"
_LAST_SEQ = "SELECT coalesce(max(seq), 0) FROM audit"


class Audit:
    def __init__(self, database: Database, home_dir: str) -> None:
        self._db = database
        self._files = AuditFiles(os.path.join(home_dir, "audit"))
        self._lock = anyio.Lock(fast_acquire=True)
        self._thread = anyio.CapacityLimiter(1)  # its own, so that no other work can keep a call unaudited
        self.has_failed = False  # the latest use of the files did
        self._written: int = database.rows("SELECT seq FROM audit_written")[0][0]  # the files' last row

    async def reconcile(self, accept_loss: bool = False) -> None:
        """At start: write the rows that only the database has.

        No crash leaves rows that only the files have, so those prove that the database has lost commits.
        """
        in_files = await self._in_thread(self._files.newest_seq)
        in_database = self._db.rows(_LAST_SEQ)[0][0]
        if in_files > in_database:
            if not accept_loss:
                evidence = f"the audit's files reach row {in_files}, and its own copy row {in_database}"
                raise lost_commits(self._db.folder, evidence)
            await self._adopt_rows(after=in_database)
        await self._flush()

    async def _adopt_rows(self, after: int) -> None:
        """Copy rows from the files to the database."""
        log.warning("audit.rows_adopted", after=after)
        lines = self._files.lines_after(after)
        while batch := await self._in_thread(lambda: list(islice(lines, 5000))):
            changes: list[Change] = []
            for line in batch:
                session_id = str(parse(line.data).get("sessionId"))
                changes.append((_INSERT, (line.seq, session_id, line.data.decode(errors="replace"))))
            await self._db.write(*changes, (_SET_WRITTEN, (batch[-1].seq,)))
            self._written = batch[-1].seq

    async def check_writable(self) -> None:
        """Raise StorageError unless a call that ran now could be audited."""
        await self._flush()
        if self.has_failed or not self._files.is_ready(self._written + 1):
            await self._in_thread(lambda: self._files.open(self._written + 1).close())

    async def append(
        self,
        session_id: str,
        calls: Sequence[Call],
        with_changes: Sequence[Change],
        on_commit: Callable[[], None] | None = None,
    ) -> None:
        """Audit calls, in one commit with `with_changes`. After a StorageError both are retried.

        `on_commit` is called on the event loop once they are on disk, even if that takes a retry.
        """
        add_rows = partial(_extend_chain, session_id, tuple(calls))
        with anyio.CancelScope(shield=True):
            write = self._db.write_with_retry(*with_changes, in_transaction=add_rows, on_commit=on_commit)
            await write.wait()
            await self._flush()

    async def sizes_at(self, moment: Callable[[], None]) -> dict[str, int]:
        """Each file's size, by path, when `moment` is called. They then hold no row that is not committed."""
        async with self._lock:
            moment()
            return self._files.sizes()

    def page(self, page: Page, session_id: str | None) -> tuple[list[Json], int | None]:
        where = {"session_id = ?": session_id}
        rows, cursor = self._db.page("SELECT seq, line FROM audit", "seq", where, page)
        return [json.loads(line) for (line,) in rows if parse(line.encode())], cursor

    async def verify(self) -> Json:
        def first_bad_row(connection: sqlite3.Connection) -> BadRow | None:
            sql = "SELECT line FROM audit WHERE seq <= ? ORDER BY seq"
            with closing(connection.execute(sql, (rows,))) as copies:
                bad = self._files.first_bad_row(line.encode() for (line,) in copies)
            (committed,) = connection.execute(_LAST_SEQ).fetchone()
            was_appended_meanwhile = bad and rows < bad.seq <= committed
            return None if was_appended_meanwhile else bad

        await self._flush()
        rows = self._written
        newest = self._db.row("SELECT line FROM audit WHERE seq = ?", rows)
        try:
            bad = await self._db.scan(first_bad_row)
        except OSError as error:
            raise _storage_error(error) from None
        return {
            "ok": bad is None,
            "rows": rows,
            "newestHash": digest(newest[0].encode()) if newest else None,
            "firstBad": self._locate(bad) if bad else None,
        }

    def _locate(self, bad: BadRow) -> Json:
        return {"seq": bad.seq, "file": os.path.basename(self._files.path(bad.seq)), "problem": bad.problem}

    async def _flush(self) -> None:
        """Append to the files what has been committed since the last time."""
        if not self._db.row("SELECT 1 FROM audit WHERE seq > ? LIMIT 1", self._written):
            return
        async with self._lock:
            rows = self._db.rows("SELECT seq, line FROM audit WHERE seq > ? ORDER BY seq", self._written)
            if lines := [Line(seq, text.encode()) for seq, text in rows]:
                await self._in_thread(lambda: self._files.append(lines))
                self._written = lines[-1].seq
                self._db.write_later((_SET_WRITTEN, (self._written,)))

    async def _in_thread(self, work: Callable[[], T]) -> T:
        self._db.check_usable()  # or a second audit would begin where the home used to be
        try:
            result = await anyio.to_thread.run_sync(work, limiter=self._thread)
        except OSError as error:
            self.has_failed = True
            raise _storage_error(error) from None
        self.has_failed = False
        return result


def _extend_chain(session_id: str, calls: Sequence[Call], connection: sqlite3.Connection) -> None:
    for call in calls:
        seq, last_line = connection.execute(_NEWEST).fetchone() or (0, None)
        previous = GENESIS if last_line is None else digest(last_line.encode())
        line = jsontext.dumps({"seq": seq + 1, **_describe(session_id, call), "prevHash": previous})
        connection.execute(_INSERT, (seq + 1, session_id, line))


def _describe(session_id: str, call: Call) -> Json:
    row: Json = {
        "at": rfc3339(call.started_at),
        "sessionId": session_id,
        "runId": call.run_id,
        "tool": call.tool,
        "ok": call.ok,
        "durationMs": call.duration_ms,
        "decision": call.decision,
        "args": call.argument_types,
    }
    if call.grant is not None:
        row["granted"] = True
    if call.wait:
        row["confirmation"] = call.wait.decided()
    return row


def _storage_error(error: OSError) -> StorageError:
    log.error("audit.files_failed", errno=error.errno)
    return StorageError(f"the audit's files cannot be used: {error.strerror}")
