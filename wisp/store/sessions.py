"""Sessions, and the keys of those that were deleted."""

import json

from wisp.records.keys import key_digest
from wisp.records.model import Usage
from wisp.records.runs import Session
from wisp.records.taint import Taint
from wisp.store.database import Change, Database, Page, Row
from wisp.text.jsontext import dumps

_FIELDS = [name for name in Session._fields if name != "usage"]
_COLUMNS = ", ".join([*_FIELDS, *Usage._fields])
# `recency` ranks Sessions by their latest Run. Unlike a time it has no ties, so it can be a page's cursor.
_MOST_RECENT = "(SELECT coalesce(max(recency), 0) + 1 FROM sessions)"
_ADD = f"INSERT INTO sessions (recency, {', '.join(_FIELDS)}) VALUES ({_MOST_RECENT}{', ?' * len(_FIELDS)})"
_COUNT_RUN = f"""UPDATE sessions SET input_tokens = input_tokens + ?1, output_tokens = output_tokens + ?2,
    cached_tokens = cached_tokens + ?3, reasoning_tokens = reasoning_tokens + ?4,
    cost = coalesce(round(cost + ?5, 10), cost, ?5), estimated = estimated OR ?6,
    updated_at = ?7, recency = {_MOST_RECENT} WHERE id = ?8"""


class SessionTable:
    def __init__(self, database: Database) -> None:
        self._db = database

    def get(self, session_id: str) -> Session | None:
        row = self._db.row(f"SELECT {_COLUMNS} FROM sessions WHERE id = ?", session_id)
        return _session(row) if row else None

    def with_key(self, creator: str, key: str) -> Session | None:
        row = self._db.row(
            f"SELECT {_COLUMNS} FROM sessions WHERE external_key = ? AND creator = ?", key, creator
        )
        return _session(row) if row else None

    def is_retired(self, creator: str, key: str) -> bool:
        return bool(self._db.row("SELECT 1 FROM retired_keys WHERE digest = ?", key_digest(creator, key)))

    def page(
        self,
        page: Page,
        origin: str | None,
        project_root: str | None,
        creator: str | None,
        by_latest_run: bool = False,
        parent_run_id: str | None = None,
    ) -> tuple[list[Session], int | None]:
        # `+` keeps SQLite off the index of a filter that narrows less than another one does.
        where = {
            "creator != '' AND creator = ?": creator,
            "+project_root = ?" if creator else "project_root = ?": project_root,
            "+origin = ?" if creator or project_root else "origin = ?": origin,
            **of_parent(parent_run_id),
        }
        # That index holds each filter's column too. With any other, SQLite would have to sort whole rows.
        key, index = ("recency", "INDEXED BY sessions_by_recency") if by_latest_run else ("seq", "")
        rows, cursor = self._db.page(f"SELECT {key}, {_COLUMNS} FROM sessions {index}", key, where, page)
        return [_session(row) for row in rows], cursor

    def children(self, session_id: str) -> list[Session]:
        rows = self._db.rows(f"SELECT {_COLUMNS} FROM sessions WHERE parent_id = ?", session_id)
        return [_session(row) for row in rows]

    async def idle_with_history(self, since: int, limit: int) -> list[str]:
        sql = """SELECT id FROM sessions WHERE updated_at < ? AND (
            EXISTS (SELECT 1 FROM messages WHERE session_id = sessions.id)
            OR id IN (SELECT session_id FROM inbox))
            AND id NOT IN (SELECT session_id FROM runs WHERE status = 'parked') LIMIT ?"""
        return await self._db.scan_ids(sql, (since, limit))


def of_parent(parent_run_id: str | None) -> dict[str, object]:
    """The condition for a page of Sessions or Runs, which leaves children out unless it asks for them."""
    return {"parent_run_id = ?": parent_run_id} if parent_run_id else {"(parent_run_id IS NULL) = ?": True}


def add(session: Session) -> Change:
    row = session._asdict()
    row["tainted_by"] = dumps(session.tainted_by) if session.tainted_by else None
    row["metadata"] = dumps(session.metadata) if session.metadata else None
    return _ADD, [row[name] for name in _FIELDS]


def rename(session_id: str, title: str, at: int) -> Change:
    return "UPDATE sessions SET title = ?, updated_at = ? WHERE id = ?", (title, at, session_id)


def count_run(session_id: str, ended_at: int, usage: Usage) -> Change:
    return _COUNT_RUN, (*usage, ended_at, session_id)


def taint(session_id: str, by: Taint) -> Change:
    return "UPDATE sessions SET tainted_by = ? WHERE id = ? AND tainted_by IS NULL", (dumps(by), session_id)


def pass_taint_up(child: Session) -> Change:
    sql = """UPDATE sessions SET tainted_by = (SELECT tainted_by FROM sessions WHERE id = ?)
        WHERE id = ? AND tainted_by IS NULL"""
    return sql, (child.id, child.parent_id)


def delete(session: Session) -> list[Change]:
    changes: list[Change] = [("DELETE FROM sessions WHERE id = ?", (session.id,))]
    if session.external_key:
        digest = key_digest(session.creator, session.external_key)
        changes.append(("INSERT OR IGNORE INTO retired_keys VALUES (?)", (digest,)))
    return changes


def _session(row: Row) -> Session:
    fields = dict(zip(_FIELDS, row, strict=False))
    fields["tainted_by"] = Taint(*json.loads(fields["tainted_by"])) if fields["tainted_by"] else None
    fields["metadata"] = json.loads(fields["metadata"]) if fields["metadata"] else {}
    return Session(**fields, usage=Usage(*row[len(_FIELDS) :]))
