"""Runs."""

import json
from dataclasses import asdict
from typing import NamedTuple

from wisp.records.callers import OWNER, Caller, Scope
from wisp.records.clock import now
from wisp.records.keys import RANDOM_KEY_GLOB, key_digest
from wisp.records.rules import Grant
from wisp.records.runs import CallerTool, Options, Run, Spent
from wisp.store import changes, inbox, sessions
from wisp.store.database import Change, Database, Page, Row, read_page
from wisp.text.jsontext import Json, dumps

_COLUMNS = ", ".join(Run._fields)
_SAVE = f"""INSERT INTO runs ({_COLUMNS}) VALUES ({", ".join("?" * len(Run._fields))})
    ON CONFLICT (id) DO UPDATE SET status = excluded.status, ended_at = excluded.ended_at,
    last_event_id = excluded.last_event_id, outcome = excluded.outcome, diagnostics = excluded.diagnostics,
    expires_at = excluded.expires_at, spent = excluded.spent, joined = excluded.joined"""

# A turn's Runs go together, once the last has ended. Rows are in order of creation, so the search stops
# at the first that is too young, unless that was made while the clock was ahead. ?1 is the cutoff, ?3 is now.
_EXPIRED = """SELECT id FROM runs WHERE ended_at < ?1
    AND seq < coalesce(
        (SELECT seq FROM runs WHERE created_at BETWEEN ?1 AND ?3 ORDER BY seq LIMIT 1), 1 << 62)
    AND NOT EXISTS (SELECT 1 FROM runs AS retry WHERE retry.turn_id = runs.turn_id
        AND retry.retry_of IS NOT NULL AND coalesce(retry.ended_at, ?1) >= ?1)
    ORDER BY seq LIMIT ?2"""
# Keeps the hashes of the keys of the Runs that are about to go, with the time when each turn last ended.
_SPEND_KEYS = f"""INSERT INTO spent_keys SELECT key_digest(sender, key),
    coalesce(
        (SELECT max(ended_at) FROM runs AS retry WHERE turn_id = runs.turn_id AND retry_of IS NOT NULL),
        ended_at, created_at),
    key GLOB '{RANDOM_KEY_GLOB}'
    FROM runs WHERE key IS NOT NULL AND {{}} = ?
    ON CONFLICT (digest) DO UPDATE SET ended_at = max(ended_at, excluded.ended_at)"""
_CHANGED_IN = """session_id IN (SELECT id FROM sessions WHERE project_root = ?)
    AND EXISTS (SELECT 1 FROM changes WHERE turn_id = runs.turn_id AND subject IN ('file', 'git_file') {}
        AND (before_digest IS NOT after_digest OR before_digest IS NULL
            OR (before_mode != after_mode AND before_digest != '')))"""


class Park(NamedTuple):
    run_id: str
    expires_at: int


class RunFilter(NamedTuple):
    session_id: str | None
    status: str | None
    parent_run_id: str | None
    changed_in: str | None  # a Project's root
    token: str | None  # the sender's name
    since: int | None
    before: int | None


class RunTable:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._unwritten: dict[str, Run] = {}

    def get(self, run_id: str) -> Run | None:
        return self._newest("id = ?", run_id)

    def with_key(self, sender: str, key: str) -> Run | None:
        """The first Run of the newest turn that was sent with this key."""
        return self._newest("key = ? AND sender = ?", key, sender)

    def key_spent_at(self, sender: str, key: str) -> int | None:
        """When the last turn ended that was sent with this key and whose record is gone."""
        row = self._db.row("SELECT ended_at FROM spent_keys WHERE digest = ?", key_digest(sender, key))
        return int(row[0]) if row else None

    def latest_of_turn(self, turn_id: str) -> Run | None:
        return self._newest("turn_id = ? AND retry_of IS NOT NULL", turn_id) or self.get(turn_id)

    def standing_for(self, run: Run) -> Run:
        """The Run itself or, if it has joined another turn, the latest Run of that."""
        return (run.joined and self.latest_of_turn(run.joined)) or run

    def unfinished(self) -> list[Run]:
        sql = f"SELECT {_COLUMNS} FROM runs WHERE status IN ('queued', 'running') AND joined IS NULL"
        return [self._run(row) for row in self._db.rows(sql)]

    def parked(self) -> dict[str, Park]:
        """By Session. The Runs themselves are not read."""
        sql = "SELECT session_id, id, expires_at FROM runs INDEXED BY parked_runs WHERE status = 'parked'"
        return {session_id: Park(run_id, expires_at) for session_id, run_id, expires_at in self._db.rows(sql)}

    def parked_by_tokens(self) -> list[tuple[str, str]]:
        """Each one's sender and id. With no token, none is read."""
        sql = """SELECT sender, runs.id FROM runs WHERE (SELECT count(*) FROM tokens) AND status = 'parked'
            AND sender != '' AND parent_run_id IS NULL"""
        return [(sender, run_id) for sender, run_id in self._db.rows(sql)]

    def parked_for_revoked_tokens(self) -> list[Run]:
        sql = f"""SELECT {_COLUMNS} FROM runs WHERE status = 'parked'
            AND sender != '' AND sender NOT IN (SELECT id FROM tokens)"""
        return [self._run(row) for row in self._db.rows(sql)]

    def sessions_awaited_by(self, sender: str) -> set[str]:
        sql = "SELECT session_id FROM runs WHERE status IN ('queued', 'running', 'parked') AND sender = ?"
        return {session_id for (session_id,) in self._db.rows(sql, sender)}

    async def page(self, page: Page, wanted: RunFilter, reader: Caller) -> tuple[list[Run], int | None]:
        # Which files a Run changed is not for `monitor` to find out.
        sees_all = reader is OWNER or (Scope.MONITOR in reader.scopes and not wanted.changed_in)
        # With other filters, `+` keeps SQLite off the status's index, which narrows almost nothing.
        narrowed = wanted.session_id or not sees_all
        unindexed = {
            "created_at >= ?": wanted.since,
            "created_at < ?": wanted.before,
            "coalesce(nullif(substr(sender, 1, instr(sender, '/') - 1), ''), 'owner') = ?": wanted.token,
        }
        where: dict[str, object] = {
            "session_id = ?": wanted.session_id,
            "+status = ?" if narrowed else "status = ?": wanted.status,
            _CHANGED_IN.format("" if reader is OWNER else "AND pinned"): wanted.changed_in,
            **unindexed,
        }
        if wanted.parent_run_id or not wanted.session_id:
            where |= sessions.of_parent(wanted.parent_run_id)
        source, values = ("runs", []) if sees_all else _visible_to(reader)
        select = f"SELECT seq, {_COLUMNS} FROM {source}"
        if any(value is not None for value in unindexed.values()):
            rows, cursor = await self._db.scan(lambda db: read_page(db, select, "seq", where, page, *values))
        else:
            rows, cursor = self._db.page(select, "seq", where, page, *values)
        return list(map(self._run, rows)), cursor

    def save_with_retry(self, run: Run, *along: Change) -> None:
        """Keep trying to store an ending that the disk would not take. Meanwhile reads show it already."""
        if not self._db.has_pending:
            self._unwritten.clear()
        self._unwritten[run.id] = run
        self._db.write_with_retry(save(run), *along)

    def may_be_parked_on_disk(self, session_id: str) -> bool:
        """Whether a Run that has ended might be parked again after a restart, as its ending is unwritten."""
        return any(run.session_id == session_id and run.expires_at for run in self._unwritten.values())

    def is_restored(self, run: Run) -> bool:
        """Whether a failed Run came from a backup."""
        return bool(self._db.row("SELECT 1 FROM runs WHERE id = ? AND restored", run.id))

    async def expired(self, cutoff: int, limit: int) -> list[str]:
        return await self._db.scan_ids(_EXPIRED, (cutoff, limit, now()))

    def _newest(self, condition: str, *values: str) -> Run | None:
        row = self._db.row(
            f"SELECT {_COLUMNS} FROM runs WHERE {condition} ORDER BY seq DESC LIMIT 1", *values
        )
        return self._run(row) if row else None

    def _run(self, row: Row) -> Run:
        fields = dict(zip(Run._fields, row, strict=True))
        fields["spent"] = Spent(**json.loads(fields["spent"])) if fields["spent"] else None
        fields["options"] = _options(json.loads(fields["options"])) if fields["options"] else Options()
        return self._unwritten.get(fields["id"]) or Run(**fields)


def _options(fields: Json) -> Options:
    grants = tuple(Grant(*grant) for grant in fields.pop("grants", ()))
    tools = tuple(CallerTool(*tool) for tool in fields.pop("tools", ()))
    return Options(**fields, grants=grants, tools=tools)


def _visible_to(token: Caller) -> tuple[str, list[object]]:
    """A subquery, and its values, for the Runs of a token's own Sessions and those that it may confirm."""
    own = token.id if Scope.RUN in token.scopes else None
    projects = token.projects if Scope.CONFIRM in token.scopes else ()
    marks = ", ".join("?" * len(projects))
    sql = f"""(SELECT * FROM runs WHERE session_creator != '' AND session_creator = ?
        UNION ALL SELECT * FROM runs WHERE status = 'parked' AND session_creator IS NOT ?
        AND NOT EXISTS (SELECT 1 FROM calls WHERE turn_id = runs.turn_id AND state = 'handed_over')
        AND (SELECT project_root FROM sessions WHERE id = session_id) IN ({marks})) AS runs"""
    return sql, [own, own, *projects]


def save(run: Run) -> Change:
    row = run._asdict()
    row["spent"] = dumps(asdict(run.spent)) if run.spent else None
    row["options"] = dumps(run.options._asdict()) if run.options != Options() else None
    return _SAVE, tuple(row.values())


def end_joined(run: Run) -> Change:
    """For listings and retention, the Runs that have joined a turn end when its Run does."""
    sql = "UPDATE runs SET status = ?, ended_at = ? WHERE joined = ?"
    return sql, (run.status, run.ended_at, run.turn_id)


def make_failures_final() -> Change:
    return "UPDATE runs SET restored = 1 WHERE status = 'failed'", ()


def forget_keys(cutoff: int, only_random: bool) -> Change:
    return f"DELETE FROM spent_keys WHERE ended_at < ? {'AND random' if only_random else ''}", (cutoff,)


def delete(run_id: str) -> list[Change]:
    """With a turn's first Run go its calls, its changes, its message in the inbox and its steers."""
    return [
        (_SPEND_KEYS.format("id"), (run_id,)),
        (_SPEND_KEYS.format("joined"), (run_id,)),
        ("DELETE FROM runs WHERE id = ?1 OR joined = ?1", (run_id,)),
        ("DELETE FROM calls WHERE turn_id = ?", (run_id,)),
        inbox.remove(run_id),
        *changes.delete_of_turns("?", run_id),
    ]


def delete_all(session_id: str) -> list[Change]:
    turns = "SELECT turn_id FROM runs WHERE session_id = ?"
    return [
        (f"DELETE FROM calls WHERE turn_id IN ({turns})", (session_id,)),
        *changes.delete_of_turns(turns, session_id),
        (_SPEND_KEYS.format("session_id"), (session_id,)),
        ("DELETE FROM runs WHERE session_id = ?", (session_id,)),
    ]
