"""The step from format 2 to format 3. It is the only code that knows the rows of earlier formats.

It spells out the rows that it writes, and uses no table's own code, which later formats will change.
"""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from wisp.records.clock import rfc3339
from wisp.text.jsontext import Json, dumps
from wisp.text.sanitize import clip

_RUN_COLUMNS = """seq, id, session_id, turn_id, created_at, retry_of, key, fingerprint, model_preference,
    mode, sender, session_creator, status, ended_at, expires_at, last_event_id, restored, outcome,
    diagnostics, spent, options"""

# Columns that can be large come last, so that SQLite need not read them to get at the others.
_NEW_TABLES = """
    CREATE TABLE calls (
        turn_id TEXT NOT NULL,
        number INTEGER NOT NULL,
        step INTEGER NOT NULL,
        run_id TEXT NOT NULL,
        id TEXT NOT NULL DEFAULT '',
        state TEXT NOT NULL,
        wait_id TEXT,
        handover_id TEXT,
        tool TEXT NOT NULL DEFAULT 'unknown',
        argument_types TEXT NOT NULL DEFAULT '{}',
        decision TEXT NOT NULL DEFAULT 'deny',
        started_at INTEGER NOT NULL DEFAULT 0,
        duration_ms INTEGER NOT NULL DEFAULT 0,
        ok INTEGER NOT NULL DEFAULT 0,
        grant INTEGER,
        wait TEXT,
        handover TEXT,
        name TEXT NOT NULL DEFAULT '',
        arguments TEXT,
        refusal TEXT,
        UNIQUE (turn_id, number)
    );
    CREATE TABLE spent_keys (
        digest BLOB PRIMARY KEY,
        ended_at INTEGER NOT NULL,
        random INTEGER NOT NULL
    ) WITHOUT ROWID;
    CREATE INDEX random_spent_keys ON spent_keys (ended_at) WHERE random;
    CREATE TABLE moves (seq INTEGER PRIMARY KEY, old TEXT NOT NULL, new TEXT NOT NULL);
    CREATE TABLE seen (
        session_id TEXT NOT NULL,
        fingerprint TEXT NOT NULL,
        position INTEGER,
        turn_id TEXT,
        step INTEGER,
        "view" TEXT NOT NULL,
        start INTEGER NOT NULL,
        "end" INTEGER NOT NULL,
        size INTEGER NOT NULL
    );
    CREATE INDEX seen_by_session ON seen (session_id, fingerprint);
    CREATE TABLE inbox (
        turn_id TEXT PRIMARY KEY,
        session_id TEXT NOT NULL,
        taint TEXT,
        preview TEXT NOT NULL,
        text TEXT NOT NULL,
        attachments BLOB
    );
    CREATE TABLE records (
        id TEXT PRIMARY KEY,
        project_root TEXT NOT NULL UNIQUE,
        untidy INTEGER NOT NULL DEFAULT 0,
        held_bytes INTEGER NOT NULL DEFAULT 0
    );
    CREATE TABLE record_files (
        record_id TEXT NOT NULL,
        path BLOB NOT NULL,
        mode INTEGER NOT NULL,
        size INTEGER NOT NULL,
        digest TEXT,
        stamp INTEGER NOT NULL,
        PRIMARY KEY (record_id, path)
    ) WITHOUT ROWID;
    CREATE TABLE watches (
        id TEXT PRIMARY KEY,
        record_id TEXT NOT NULL,
        turn_id TEXT NOT NULL,
        path BLOB
    ) WITHOUT ROWID;
    CREATE TABLE changes (
        seq INTEGER PRIMARY KEY,
        record_id TEXT NOT NULL,
        turn_id TEXT NOT NULL,
        path BLOB NOT NULL,
        subject TEXT NOT NULL,
        pinned INTEGER NOT NULL,
        before_mode INTEGER NOT NULL,
        before_size INTEGER NOT NULL,
        before_digest TEXT,
        after_mode INTEGER NOT NULL,
        after_size INTEGER NOT NULL,
        after_digest TEXT
    );
    CREATE INDEX changes_by_turn ON changes (turn_id);
    CREATE INDEX changes_by_path ON changes (turn_id, path);
    CREATE INDEX changes_by_record ON changes (record_id);
    CREATE TABLE notices (session_id TEXT NOT NULL, position INTEGER NOT NULL, text TEXT NOT NULL);
    CREATE INDEX notices_by_session ON notices (session_id);
    CREATE TABLE marks (
        project_root TEXT NOT NULL,
        path BLOB NOT NULL,
        pending TEXT NOT NULL,
        new_names BLOB NOT NULL,
        PRIMARY KEY (project_root, path, pending)
    ) WITHOUT ROWID;
    CREATE TABLE turn_marks (
        turn_id TEXT NOT NULL,
        path BLOB NOT NULL,
        new_names BLOB NOT NULL,
        was_marked INTEGER NOT NULL,
        PRIMARY KEY (turn_id, path)
    ) WITHOUT ROWID;
    CREATE TABLE retention_clocks (
        name TEXT PRIMARY KEY,
        trusted INTEGER NOT NULL,
        highest INTEGER NOT NULL,
        claimed INTEGER NOT NULL,
        claimed_for INTEGER NOT NULL
    ) WITHOUT ROWID;
    CREATE TABLE unreported (what TEXT PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE new_rules (
        project_root TEXT NOT NULL,
        tool TEXT NOT NULL,
        args TEXT NOT NULL,
        decision TEXT NOT NULL,
        trusted_only INTEGER,
        PRIMARY KEY (project_root, tool, args)
    ) WITHOUT ROWID;
    CREATE TABLE new_sessions (
        seq INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        project_root TEXT NOT NULL,
        origin TEXT NOT NULL,
        external_key TEXT,
        title TEXT,
        created_at INTEGER NOT NULL,
        updated_at INTEGER NOT NULL,
        tainted_by TEXT,
        creator TEXT NOT NULL DEFAULT '',
        parent_id TEXT,
        parent_run_id TEXT,
        recency INTEGER NOT NULL DEFAULT 0,
        input_tokens INTEGER NOT NULL DEFAULT 0,
        output_tokens INTEGER NOT NULL DEFAULT 0,
        cached_tokens INTEGER NOT NULL DEFAULT 0,
        reasoning_tokens INTEGER NOT NULL DEFAULT 0,
        cost REAL,
        estimated INTEGER NOT NULL DEFAULT 0,
        metadata TEXT,
        instructions TEXT NOT NULL DEFAULT ''
    );
    CREATE TABLE new_runs (
        seq INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        session_id TEXT NOT NULL,
        turn_id TEXT NOT NULL,
        created_at INTEGER NOT NULL,
        retry_of TEXT,
        key TEXT,
        fingerprint TEXT,
        model_preference TEXT,
        mode TEXT NOT NULL DEFAULT 'policy',
        sender TEXT NOT NULL DEFAULT '',
        session_creator TEXT NOT NULL DEFAULT '',
        external_key TEXT,
        parent_run_id TEXT,
        joined TEXT,
        status TEXT NOT NULL,
        ended_at INTEGER,
        expires_at INTEGER,
        last_event_id INTEGER,
        restored INTEGER,
        outcome TEXT,
        diagnostics TEXT,
        spent TEXT,
        options TEXT
    )"""

_UNKNOWN_TAINT = '["unknown",""]'

_REPLACE_OLD_TABLES = f"""
    INSERT INTO new_rules SELECT project_root, tool, args, decision, nullif(trusted_only, 0) FROM rules;
    INSERT OR IGNORE INTO unreported
        SELECT 'narrowed rules' FROM rules WHERE tool GLOB '[m*]*' OR trusted_only;
    DROP TABLE rules;
    ALTER TABLE new_rules RENAME TO rules;
    INSERT INTO new_sessions (
        seq, id, project_root, origin, external_key, title, created_at, updated_at, tainted_by, creator
    ) SELECT seq, id, project_root, origin, external_key, title, created_at, updated_at,
        CASE WHEN tainted THEN '{_UNKNOWN_TAINT}' END, creator FROM sessions;
    DROP TABLE sessions;
    ALTER TABLE new_sessions RENAME TO sessions;
    CREATE UNIQUE INDEX sessions_by_key ON sessions (external_key, creator) WHERE external_key IS NOT NULL;
    CREATE INDEX sessions_by_parent ON sessions (parent_id) WHERE parent_id IS NOT NULL;
    CREATE INDEX sessions_by_parent_run ON sessions (parent_run_id) WHERE parent_run_id IS NOT NULL;
    CREATE INDEX sessions_by_origin ON sessions (origin);
    CREATE INDEX sessions_by_project ON sessions (project_root);
    CREATE INDEX sessions_by_creator ON sessions (creator) WHERE creator != '';
    INSERT INTO new_runs (external_key, {_RUN_COLUMNS})
        SELECT (SELECT external_key FROM sessions WHERE id = session_id), {_RUN_COLUMNS} FROM runs;
    DROP TABLE runs;
    DROP TABLE open_calls;
    ALTER TABLE usage ADD COLUMN unpriced INTEGER NOT NULL DEFAULT 0;
    UPDATE usage SET unpriced = runs WHERE cost IS NULL AND input + output > 0;
    DROP TABLE waiting_messages;
    ALTER TABLE new_runs RENAME TO runs;
    CREATE INDEX runs_by_session ON runs (session_id);
    CREATE INDEX runs_by_status ON runs (status);
    CREATE INDEX runs_by_key ON runs (key) WHERE key IS NOT NULL;
    CREATE INDEX retries_by_turn ON runs (turn_id) WHERE retry_of IS NOT NULL;
    CREATE INDEX runs_by_parent ON runs (parent_run_id) WHERE parent_run_id IS NOT NULL;
    CREATE INDEX runs_by_joined ON runs (joined) WHERE joined IS NOT NULL;
    CREATE INDEX parked_runs ON runs (session_id, id, expires_at) WHERE status = 'parked';
    CREATE INDEX runs_by_creator ON runs (session_creator) WHERE session_creator != '';
    UPDATE messages SET attachments = CAST(attachments AS BLOB) WHERE typeof(attachments) = 'text'"""

_REPLACE_OUTBOX = """
    CREATE TABLE new_webhooks (
        id TEXT PRIMARY KEY,
        url TEXT NOT NULL,
        secret TEXT NOT NULL,
        project_root TEXT,
        created_at INTEGER NOT NULL,
        events TEXT NOT NULL,
        pending INTEGER NOT NULL DEFAULT 0,
        failed INTEGER NOT NULL DEFAULT 0,
        last_error TEXT,
        paused_ms INTEGER NOT NULL DEFAULT 0,
        headers TEXT NOT NULL DEFAULT '{}'
    );
    CREATE TABLE new_deliveries (
        id TEXT PRIMARY KEY,
        webhook_id TEXT NOT NULL,
        session_id TEXT NOT NULL,
        paused_before INTEGER NOT NULL DEFAULT 0,
        tries INTEGER NOT NULL DEFAULT 0,
        due_at INTEGER NOT NULL DEFAULT 0,
        body BLOB NOT NULL
    );
    INSERT INTO new_webhooks
        SELECT id, url, secret, project_root, created_at, events, pending, failed, last_error, 0, '{}'
        FROM webhooks;
    INSERT INTO new_deliveries
        SELECT id, webhook_id, session_id, 0, tries, due_at, body FROM deliveries ORDER BY rowid;
    DROP TABLE deliveries;
    DROP TABLE webhooks;
    ALTER TABLE new_webhooks RENAME TO webhooks;
    ALTER TABLE new_deliveries RENAME TO deliveries;
    CREATE INDEX deliveries_by_due ON deliveries (webhook_id, due_at);
    CREATE INDEX deliveries_by_pause ON deliveries (webhook_id, paused_before);
    CREATE INDEX deliveries_by_session ON deliveries (session_id)"""
_OUTBOX_TRIGGERS = (
    """CREATE TRIGGER delivery_added AFTER INSERT ON deliveries
        BEGIN UPDATE webhooks SET pending = pending + 1 WHERE id = new.webhook_id; END""",
    """CREATE TRIGGER delivery_deleted AFTER DELETE ON deliveries
        BEGIN UPDATE webhooks SET pending = pending - 1 WHERE id = old.webhook_id; END""",
)


class _Confirmation(NamedTuple):
    """An item of format 2's `runs.confirmations`."""

    id: str
    call_id: str
    tool: str
    arguments: Json | None  # None once its Run had left that park
    decision: str | None
    reason: str | None
    by: str | None
    event_id: int


def migrate(db: sqlite3.Connection) -> None:
    _execute_each(db, _NEW_TABLES)
    _rewrite_messages(db)
    _fill_inbox(db)
    calls_so_far = Counter[str]()  # by turn
    needs_work = (
        "status NOT IN ('completed', 'cancelled') OR coalesce(confirmations, options, spent) NOT NULL"
    )
    for run in _each_row(db, "runs", needs_work):
        _add_calls(db, run, calls_so_far)
        _rewrite_run(db, run)
    _execute_each(db, _REPLACE_OLD_TABLES)
    _rank_sessions(db)
    _sum_usage(db)
    _extend_outcomes(db)
    _execute_each(db, _REPLACE_OUTBOX)
    for trigger in _OUTBOX_TRIGGERS:
        db.execute(trigger)


def _execute_each(db: sqlite3.Connection, script: str) -> None:
    for statement in script.split(";"):  # `executescript` would commit what has been done so far
        db.execute(statement)


def _each_row(db: sqlite3.Connection, table: str, condition: str = "1") -> Iterator[sqlite3.Row]:
    """Oldest first, and one at a time, since a row may be large and the caller may change it."""
    reader = db.cursor()
    reader.row_factory = sqlite3.Row
    for rowid in db.execute(f"SELECT rowid FROM {table} WHERE {condition} ORDER BY rowid").fetchall():
        yield reader.execute(f"SELECT rowid AS rowid, * FROM {table} WHERE rowid = ?", rowid).fetchall()[0]


def _blob(parts: list[Json]) -> bytes | None:
    return dumps(parts).encode() if parts else None


def _rewrite_messages(db: sqlite3.Connection) -> None:
    for message in _each_row(db, "messages", "rest IS NOT NULL"):
        old = json.loads(message["rest"])
        new = {name: old[name] for name in ("call_id", "ended", "native") if name in old}
        calls = old.get("calls", [])
        if calls:
            new["calls"] = [{name: call[name] for name in ("id", "name", "arguments")} for call in calls]
        if "model" in old:  # format 1 spoke one API, and kept its native items in several places
            items = [old.get("reasoning", {}), *(call["extra"] for call in calls)]
            new["native"] = {"api": "chat", "model": old["model"], "items": items}
        if "call_id" in old and "ended" not in old:  # in format 1 the text of every failure began this way
            new["ended"] = "failed" if message["text"].startswith("Error: ") else "ok"
        if new != old:
            sql = "UPDATE messages SET rest = ?, attachments = coalesce(?, attachments) WHERE rowid = ?"
            db.execute(sql, (dumps(new) if new else None, _blob(old.get("parts", [])), message["rowid"]))


def _rank_sessions(db: sqlite3.Connection) -> None:
    oldest_first = [seq for (seq,) in db.execute("SELECT seq FROM sessions ORDER BY updated_at, seq")]
    db.executemany("UPDATE sessions SET recency = ? WHERE seq = ?", enumerate(oldest_first, 1))
    db.execute("CREATE INDEX sessions_by_recency ON sessions (recency, creator, origin, project_root)")


def _sum_usage(db: sqlite3.Connection) -> None:
    """Of the Runs whose records are still kept."""
    sql = """UPDATE sessions SET input_tokens = input_tokens + ?, output_tokens = output_tokens + ?,
        cached_tokens = cached_tokens + ?, reasoning_tokens = reasoning_tokens + ?,
        cost = coalesce(cost + ?5, cost, ?5), estimated = estimated OR ? WHERE id = ?"""
    names = "inputTokens", "outputTokens", "cachedInputTokens", "reasoningTokens"
    for session_id, outcome in db.execute("SELECT session_id, outcome FROM runs WHERE ended_at NOT NULL"):
        usage = json.loads(outcome)["usage"]
        counts = [usage.get(name, 0) for name in names]
        db.execute(sql, (*counts, usage.get("cost"), usage.get("estimated", False), session_id))


def _extend_outcomes(db: sqlite3.Connection) -> None:
    for run in _each_row(db, "runs", "ended_at NOT NULL"):
        added = {
            "token": run["sender"].partition("/")[0] or "owner",
            "externalKey": run["external_key"],
            "endedAt": rfc3339(run["ended_at"]),
        }
        outcome = dumps(json.loads(run["outcome"]) | added)
        db.execute("UPDATE runs SET outcome = ? WHERE seq = ?", (outcome, run["seq"]))


def _fill_inbox(db: sqlite3.Connection) -> None:
    for waiting in _each_row(db, "waiting_messages"):
        content = json.loads(waiting["content"])
        third_party = content.get("third_party", True)  # format 1 did not say, so nobody vouches for it
        message = (
            _UNKNOWN_TAINT if third_party else None,
            clip(content["text"], 16_384),
            content["text"],
            _blob(content["parts"]),
        )
        sql = "INSERT INTO inbox VALUES (?, ?, ?, ?, ?, ?)"
        db.execute(sql, (waiting["turn_id"], waiting["session_id"], *message))


def _rewrite_run(db: sqlite3.Connection, run: sqlite3.Row) -> None:
    outcome, last_event_id, spent, options = run["outcome"], run["last_event_id"], None, None
    if run["ended_at"] is None:  # in an outcome that has been given, no value changes
        so_far = json.loads(outcome)
        usage = {"cachedInputTokens": 0, "reasoningTokens": 0} | so_far["usage"]
        outcome = dumps(so_far | {"usage": usage, "toolCalls": [], "artifacts": []})
    if run["status"] == "parked":
        # It now names the event of the park itself, and each decision names its own.
        last_event_id -= sum(
            each.arguments is not None and bool(each.decision) for each in _confirmations(run)
        )
        counts = json.loads(run["spent"] or "[0, 0, 0, 0]")
        sql = """SELECT total(role = 'assistant'), total(role = 'tool') FROM messages
            WHERE session_id = ? AND run_id = ?"""
        counts += map(int, db.execute(sql, (run["session_id"], run["id"])).fetchone())
        names = "requests", "tokens", "misses", "seconds", "replies", "calls"
        spent = dumps({name: count for name, count in zip(names, counts, strict=True) if name != "tokens"})
    if run["options"]:
        old = json.loads(run["options"])
        limits = old.get("limits", {})
        new = {
            "output_schema": old.get("outputSchema"),
            "model_params": old.get("modelParams"),
            "max_steps": limits.get("maxSteps"),
            "max_total_tokens": limits.get("maxTotalTokens"),
            "timeout_ms": limits.get("timeoutMs"),
        }
        options = dumps(new)
    sql = "UPDATE runs SET outcome = ?, last_event_id = ?, spent = ?, options = ? WHERE seq = ?"
    db.execute(sql, (outcome, last_event_id, spent, options, run["seq"]))


def _confirmations(run: sqlite3.Row) -> list[_Confirmation]:
    return [_Confirmation(*each) for each in json.loads(run["confirmations"] or "[]")]


def _add_calls(db: sqlite3.Connection, run: sqlite3.Row, calls_so_far: Counter[str]) -> None:
    turn_id = run["turn_id"]
    # The decisions of earlier parks are kept, to answer one that comes again.
    steps = [[_with_wait(each) | {"state": "void"} for each in _confirmations(run) if each.arguments is None]]
    find_retry = "SELECT 1 FROM runs WHERE turn_id = ? AND retry_of = ?"
    retried = db.execute(find_retry, (turn_id, run["id"])).fetchone()
    if run["status"] not in ("completed", "cancelled") and not retried:  # its turn may go on
        _add_artifacts(db, run)
        started = _started_calls(db, run)
        listed = json.loads(run["outcome"])["toolCalls"]  # those of the whole turn, the started ones last
        steps.append([_done(call) for call in listed[: len(listed) - len(started)]])
        steps.append(_parked_calls(db, run) if run["status"] == "parked" else started)
    for calls in steps:
        step = calls_so_far[turn_id]
        for call in calls:
            row = {
                "turn_id": turn_id,
                "number": calls_so_far[turn_id],
                "step": step,
                "run_id": run["id"],
                **call,
            }
            sql = f"INSERT INTO calls ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
            db.execute(sql, tuple(row.values()))
            calls_so_far[turn_id] += 1


def _add_artifacts(db: sqlite3.Connection, run: sqlite3.Row) -> None:
    """As changes to a plain file whose bytes were not kept."""
    sql = "INSERT INTO changes VALUES (NULL, '', ?, ?, 'file', 1, 33188, 0, NULL, 33188, 0, NULL)"
    db.executemany(sql, [(run["turn_id"], path.encode()) for path in json.loads(run["outcome"])["artifacts"]])


def _done(call: Json) -> Json:
    return {
        "state": "done",
        "tool": call["name"],
        "argument_types": dumps(call["args"]),
        "decision": call["decision"],
        "duration_ms": call["durationMs"],
        "ok": call["ok"],
        "wait": _ended_wait(call.get("confirmation")),
    }


def _started_calls(db: sqlite3.Connection, run: sqlite3.Row) -> list[Json]:
    rows = db.execute("SELECT call_id, record FROM open_calls WHERE run_id = ? ORDER BY rowid", (run["id"],))
    records = [(call_id, json.loads(record)) for call_id, record in rows]
    return [
        {
            "id": call_id,
            "state": "started",
            "tool": record["tool"],
            "argument_types": dumps(record["args"]),
            "decision": record["decision"],
            "started_at": record["at"],
            "wait": _ended_wait(record.get("confirmation")),
        }
        for call_id, record in records
    ]


def _parked_calls(db: sqlite3.Connection, run: sqlite3.Row) -> list[Json]:
    """Format 2 parked before any call of a step ran, so they are all those of the last message."""
    sql = "SELECT rest FROM messages WHERE session_id = ? ORDER BY position DESC LIMIT 1"
    (rest,) = db.execute(sql, (run["session_id"],)).fetchone()
    asked = {each.call_id: each for each in _confirmations(run) if each.arguments is not None}
    calls = []
    for made in json.loads(rest)["calls"]:
        call = {**made, "state": "ready"}
        if confirmation := asked.get(made["id"]):
            call |= _with_wait(confirmation) | {"arguments": dumps(confirmation.arguments)}
            call["state"] = "ready" if confirmation.decision else "waiting"
        calls.append(call)
    return calls


def _with_wait(confirmation: _Confirmation) -> Json:
    wait = {
        "reason": "person",
        "id": confirmation.id,
        "answer": confirmation.decision,
        "note": confirmation.reason,
        "by": confirmation.by,
        "event_id": confirmation.event_id,
    }
    return {"id": confirmation.call_id, "tool": confirmation.tool, "wait_id": wait["id"], "wait": dumps(wait)}


def _ended_wait(decided: Any) -> str | None:
    """From the `confirmation` of a call in an outcome, which has no id."""
    if not decided:
        return None
    return dumps({"reason": "person", "id": "", "answer": decided["decision"], "by": decided["by"]})
