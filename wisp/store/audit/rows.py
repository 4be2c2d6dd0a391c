"""The audit: one row for each tool call.

A row is first committed to the database, together with the call's result, and then appended to the
files. So a crash at any point leaves exactly one row, and the database's copies serve as the index.
"""

import json
import os
import sqlite3
from collections.abc import Callable, Sequence
from itertools import islice
from typing import TypeVar

import anyio

from wisp import log
from wisp.failures import StorageError
from wisp.records.clock import rfc3339
from wisp.records.runs import CallRecord
from wisp.store.audit.files import GENESIS, AuditFiles, digest, parse
from wisp.store.database import Change, Database, Page, lost_commits
from wisp.text import jsontext
from wisp.text.jsontext import Json

T = TypeVar("T")

_INSERT = "INSERT OR REPLACE INTO audit VALUES (?, ?, ?)"
_SET_WRITTEN = "UPDATE audit_written SET seq = ?"


class Audit:
    def __init__(self, database: Database, home_dir: str) -> None:
        self._db = database
        self._files = AuditFiles(os.path.join(home_dir, "audit"))
        self._lock = anyio.Lock(fast_acquire=True)
        self.has_failed = False  # the latest use of the files did
        self._written: int = database.rows("SELECT seq FROM audit_written")[0][0]
        self._seq, self._hash = self._newest()

    async def reconcile(self, accept_loss: bool = False) -> None:
        """At start: write the rows that only the database has.

        No crash leaves rows that only the files have, so those prove that the database has lost commits.
        """
        if (newest := await self._in_thread(self._files.newest_seq)) > self._seq:
            if not accept_loss:
                evidence = f"the audit's files reach row {newest}, and its own copy row {self._seq}"
                raise lost_commits(self._db.folder, evidence)
            log.warning("audit.rows_adopted", after=self._seq)
            lines = self._files.lines_after(self._seq)
            while batch := await self._in_thread(lambda: list(islice(lines, 5000))):
                rows = [
                    (_INSERT, (seq, str(parse(line).get("sessionId")), line.decode(errors="replace")))
                    for seq, line in batch
                ]
                await self._db.write(*rows, (_SET_WRITTEN, (batch[-1][0],)))
                self._seq, self._hash = self._newest()
                self._written = self._seq
        await self._flush()

    async def check_writable(self) -> None:
        """Raise StorageError unless a call that ran now could be audited."""
        await self._flush()
        if self.has_failed or not self._files.is_ready(self._seq + 1):
            await self._in_thread(lambda: self._files.open(self._seq + 1).close())

    async def append(self, records: Sequence[CallRecord], with_changes: Sequence[Change]) -> None:
        """Audit calls, in one commit with `with_changes`. After a StorageError both are retried."""
        changes = list(with_changes)
        for record in records:
            self._seq += 1
            row = {"seq": self._seq, "at": rfc3339(record.at), **_describe(record), "prevHash": self._hash}
            line = jsontext.dumps(row)
            self._hash = digest(line.encode())
            changes.append((_INSERT, (self._seq, record.session_id, line)))
        with anyio.CancelScope(shield=True):
            await self._db.write_with_retry(*changes).wait()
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
        def first_bad_row(connection: sqlite3.Connection) -> tuple[int, str] | None:
            copies = connection.execute("SELECT line FROM audit WHERE seq <= ? ORDER BY seq", (rows,))
            bad = self._files.first_bad_row(line.encode() for (line,) in copies)
            return None if bad and rows < bad[0] <= self._seq else bad  # appended since we began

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
            "firstBad": self._locate(*bad) if bad else None,
        }

    def _locate(self, seq: int, problem: str) -> Json:
        return {"seq": seq, "file": os.path.basename(self._files.path(seq)), "problem": problem}

    def _newest(self) -> tuple[int, str]:
        row = self._db.row("SELECT seq, line FROM audit ORDER BY seq DESC LIMIT 1")
        return (row[0], digest(row[1].encode())) if row else (0, GENESIS)

    async def _flush(self) -> None:
        if self._written == self._seq:
            return
        async with self._lock:
            if rows := self._db.rows("SELECT seq, line FROM audit WHERE seq > ? ORDER BY seq", self._written):
                await self._in_thread(
                    lambda: self._files.append([(seq, line.encode()) for seq, line in rows])
                )
                self._written = rows[-1][0]
                self._db.write_later((_SET_WRITTEN, (self._written,)))

    async def _in_thread(self, work: Callable[[], T]) -> T:
        self._db.check_usable()  # or a second audit would begin where the home used to be
        try:
            result = await anyio.to_thread.run_sync(work)
        except OSError as error:
            self.has_failed = True
            raise _storage_error(error) from None
        self.has_failed = False
        return result


def _describe(record: CallRecord) -> Json:
    return {
        "sessionId": record.session_id,
        "runId": record.run_id,
        "tool": record.tool,
        "ok": record.ok,
        "durationMs": record.duration_ms,
        "decision": record.decision,
        "args": record.args,
        **({"confirmation": record.confirmation} if record.confirmation else {}),
    }


def _storage_error(error: OSError) -> StorageError:
    log.error("audit.files_failed", errno=error.errno)
    return StorageError(f"the audit's files cannot be used: {error.strerror}")
