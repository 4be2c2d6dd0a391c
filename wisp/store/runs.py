"""Runs, the messages that wait for theirs to start, and the tool calls that are under way."""

import json

from wisp.records.callers import OWNER, Caller, Scope
from wisp.records.clock import now
from wisp.records.messages import Content
from wisp.records.runs import CallRecord, Run
from wisp.store.database import Change, Database, Page, Row
from wisp.store.history import decode_part, encode_part
from wisp.text import jsontext

_COLUMNS = ", ".join(Run._fields)
_SAVE = f"""INSERT INTO runs ({_COLUMNS}) VALUES ({", ".join("?" * len(Run._fields))})
    ON CONFLICT (id) DO UPDATE SET status = excluded.status, ended_at = excluded.ended_at,
    last_event_id = excluded.last_event_id, outcome = excluded.outcome, diagnostics = excluded.diagnostics,
    expires_at = excluded.expires_at, confirmations = excluded.confirmations, spent = excluded.spent"""

# A turn's Runs go together, once the last has ended. Rows are in order of creation, so the search stops
# at the first that is too young, unless that was made while the clock was ahead. ?1 is the cutoff, ?3 is now.
_EXPIRED = """SELECT id FROM runs WHERE ended_at < ?1
    AND seq < coalesce(
        (SELECT seq FROM runs WHERE created_at BETWEEN ?1 AND ?3 ORDER BY seq LIMIT 1), 1 << 62)
    AND NOT EXISTS (SELECT 1 FROM runs AS retry WHERE retry.turn_id = runs.turn_id
        AND retry.retry_of IS NOT NULL AND coalesce(retry.ended_at, ?1) >= ?1)
    ORDER BY seq LIMIT ?2"""


class Runs:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._unwritten: dict[str, Run] = {}

    def get(self, run_id: str) -> Run | None:
        return self._newest("id = ?", run_id)

    def with_key(self, sender: str, key: str) -> Run | None:
        """The first Run of the newest turn that was sent with this key."""
        return self._newest("key = ? AND sender = ?", key, sender)

    def latest_of_turn(self, turn_id: str) -> Run | None:
        return self._newest("turn_id = ? AND retry_of IS NOT NULL", turn_id) or self.get(turn_id)

    def unfinished(self) -> list[Run]:
        rows = self._db.rows(f"SELECT {_COLUMNS} FROM runs WHERE status IN ('queued', 'running')")
        return [Run(*row) for row in rows]

    def parked(self) -> dict[str, tuple[str, int]]:
        """By Session, the parked Run's id and when it times out. The Runs themselves are not read."""
        sql = "SELECT session_id, id, expires_at FROM runs INDEXED BY parked_runs WHERE status = 'parked'"
        return {session_id: (run_id, expires_at) for session_id, run_id, expires_at in self._db.rows(sql)}

    def sessions_awaited_by(self, sender: str) -> set[str]:
        sql = "SELECT session_id FROM runs WHERE status IN ('queued', 'running', 'parked') AND sender = ?"
        return {session_id for (session_id,) in self._db.rows(sql, sender)}

    def page(
        self, page: Page, session_id: str | None, status: str | None, reader: Caller
    ) -> tuple[list[Run], int | None]:
        # With other filters, `+` keeps SQLite off the status's index, which narrows almost nothing.
        narrowed = session_id or reader is not OWNER
        where = {"session_id = ?": session_id, "+status = ?" if narrowed else "status = ?": status}
        source, values = ("runs", []) if reader is OWNER else _visible_to(reader)
        rows, cursor = self._db.page(f"SELECT seq, {_COLUMNS} FROM {source}", "seq", where, page, *values)
        return list(map(self._run, rows)), cursor

    def save_with_retry(self, run: Run, *along: Change) -> None:
        """Keep trying to store an ending that the disk would not take. Meanwhile reads show it already."""
        if not self._db.has_pending:
            self._unwritten.clear()
        self._unwritten[run.id] = run
        self._db.write_with_retry(save(run), *along)

    def may_be_parked_on_disk(self, session_id: str) -> bool:
        """Whether a Run that has ended might be parked again after a restart, as its ending is unwritten."""
        return any(run.session_id == session_id and run.confirmations for run in self._unwritten.values())

    def is_restored(self, run: Run) -> bool:
        """Whether a failed Run came from a backup."""
        return bool(self._db.row("SELECT 1 FROM runs WHERE id = ? AND restored", run.id))

    def has_waiting_message(self, turn_id: str) -> bool:
        return bool(self._db.row("SELECT 1 FROM waiting_messages WHERE turn_id = ?", turn_id))

    def waiting_message(self, turn_id: str) -> Content | None:
        row = self._db.row("SELECT content FROM waiting_messages WHERE turn_id = ?", turn_id)
        if not row:
            return None
        content = json.loads(row[0])
        return Content(
            content["text"], list(map(decode_part, content["parts"])), content.get("third_party", True)
        )

    def open_calls(self, run_id: str) -> list[tuple[str, CallRecord]]:
        rows = self._db.rows("SELECT call_id, record FROM open_calls WHERE run_id = ? ORDER BY rowid", run_id)
        return [(call_id, CallRecord(**json.loads(record))) for call_id, record in rows]

    async def expired(self, cutoff: int, limit: int) -> list[str]:
        return await self._db.scan_ids(_EXPIRED, (cutoff, limit, now()))

    def _newest(self, condition: str, *values: str) -> Run | None:
        row = self._db.row(
            f"SELECT {_COLUMNS} FROM runs WHERE {condition} ORDER BY seq DESC LIMIT 1", *values
        )
        return self._run(row) if row else None

    def _run(self, row: Row) -> Run:
        return self._unwritten.get(row[0]) or Run(*row)


def _visible_to(token: Caller) -> tuple[str, list[object]]:
    """A subquery, and its values, for the Runs of a token's own Sessions and those that it may confirm."""
    own = token.id if Scope.RUN in token.scopes else None
    projects = token.projects if Scope.CONFIRM in token.scopes else ()
    marks = ", ".join("?" * len(projects))
    sql = f"""(SELECT * FROM runs WHERE session_creator != '' AND session_creator = ?
        UNION ALL SELECT * FROM runs WHERE status = 'parked' AND session_creator IS NOT ?
        AND (SELECT project_root FROM sessions WHERE id = session_id) IN ({marks}))"""
    return sql, [own, own, *projects]


def save(run: Run) -> Change:
    return _SAVE, run


def make_failures_final() -> Change:
    return "UPDATE runs SET restored = 1 WHERE status = 'failed'", ()


def save_waiting_message(run: Run, content: Content) -> Change:
    stored = {
        "text": content.text,
        "parts": list(map(encode_part, content.parts)),
        "third_party": content.third_party,
    }
    values = (run.turn_id, run.session_id, jsontext.dumps(stored))
    return "INSERT OR IGNORE INTO waiting_messages VALUES (?, ?, ?)", values


def delete_waiting_message(turn_id: str) -> Change:
    return "DELETE FROM waiting_messages WHERE turn_id = ?", (turn_id,)


def open_call(call_id: str, record: CallRecord) -> Change:
    values = (record.run_id, call_id, jsontext.dumps(record._asdict()))
    return "INSERT INTO open_calls VALUES (?, ?, ?)", values


def close_calls(run_id: str) -> Change:
    return "DELETE FROM open_calls WHERE run_id = ?", (run_id,)


def delete(run_id: str) -> list[Change]:
    return [("DELETE FROM runs WHERE id = ?", (run_id,)), delete_waiting_message(run_id)]


def delete_all(session_id: str) -> Change:
    return "DELETE FROM runs WHERE session_id = ?", (session_id,)
