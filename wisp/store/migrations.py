"""The database's format. A released step is never edited: a change is one more step at the end."""

import sqlite3
from collections.abc import Callable, Sequence

from wisp.failures import ConfigError
from wisp.store import format3

Step = str | Callable[[sqlite3.Connection], None]  # a script, or a function where SQL is not enough

STEPS: Sequence[Step] = (
    """
    CREATE TABLE sessions (
        seq INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        project_root TEXT NOT NULL,
        origin TEXT NOT NULL,
        external_key TEXT UNIQUE,
        title TEXT,
        created_at INTEGER NOT NULL,
        updated_at INTEGER NOT NULL
    );
    CREATE INDEX sessions_by_origin ON sessions (origin);
    CREATE INDEX sessions_by_project ON sessions (project_root);
    CREATE TABLE retired_keys (digest BLOB PRIMARY KEY) WITHOUT ROWID;

    CREATE TABLE messages (
        session_id TEXT NOT NULL,
        position INTEGER NOT NULL,
        id TEXT NOT NULL,
        run_id TEXT NOT NULL,
        turn_id TEXT NOT NULL,
        role TEXT NOT NULL,
        unanswered INTEGER NOT NULL DEFAULT 0,
        created_at INTEGER NOT NULL,
        text TEXT NOT NULL,
        rest TEXT,
        UNIQUE (session_id, position)
    );
    CREATE TABLE memories (
        session_id TEXT PRIMARY KEY,
        summary TEXT NOT NULL,
        start INTEGER NOT NULL,
        pinned INTEGER NOT NULL,
        clipped INTEGER NOT NULL,
        bare INTEGER NOT NULL
    );

    CREATE TABLE runs (
        seq INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        session_id TEXT NOT NULL,
        turn_id TEXT NOT NULL,
        created_at INTEGER NOT NULL,
        retry_of TEXT,
        key TEXT,
        fingerprint TEXT,
        model_preference TEXT,
        status TEXT NOT NULL,
        ended_at INTEGER,
        last_event_id INTEGER,
        outcome TEXT
    );
    CREATE INDEX runs_by_session ON runs (session_id);
    CREATE INDEX runs_by_status ON runs (status);
    CREATE INDEX runs_by_key ON runs (key) WHERE key IS NOT NULL;
    CREATE INDEX retries_by_turn ON runs (turn_id) WHERE retry_of IS NOT NULL;
    CREATE TABLE waiting_messages (turn_id TEXT PRIMARY KEY, session_id TEXT NOT NULL, content TEXT NOT NULL);
    CREATE TABLE open_calls (run_id TEXT NOT NULL, call_id TEXT NOT NULL, record TEXT NOT NULL);

    CREATE TABLE rules (
        project_root TEXT NOT NULL,
        tool TEXT NOT NULL,
        decision TEXT NOT NULL,
        PRIMARY KEY (project_root, tool)
    ) WITHOUT ROWID;
    INSERT INTO rules VALUES ('', 'fs_read', 'allow'), ('', 'fs_list', 'allow'), ('', 'fs_glob', 'allow'),
        ('', 'fs_grep', 'allow'), ('', 'skill_load', 'allow');

    CREATE TABLE audit (seq INTEGER PRIMARY KEY, session_id TEXT NOT NULL, line TEXT NOT NULL);
    CREATE INDEX audit_by_session ON audit (session_id);
    CREATE TABLE audit_written (seq INTEGER NOT NULL);
    INSERT INTO audit_written VALUES (0);
    """,
    """
    ALTER TABLE runs ADD COLUMN diagnostics TEXT;
    CREATE TABLE accepted_from (session_id TEXT PRIMARY KEY, position INTEGER NOT NULL) WITHOUT ROWID;
    ALTER TABLE runs ADD COLUMN mode TEXT NOT NULL DEFAULT 'policy';
    ALTER TABLE runs ADD COLUMN expires_at INTEGER;
    ALTER TABLE runs ADD COLUMN confirmations TEXT;
    ALTER TABLE runs ADD COLUMN restored INTEGER;
    CREATE INDEX parked_runs ON runs (session_id, id, expires_at) WHERE status = 'parked';
    ALTER TABLE runs ADD COLUMN sender TEXT NOT NULL DEFAULT '';
    ALTER TABLE runs ADD COLUMN session_creator TEXT NOT NULL DEFAULT '';
    ALTER TABLE runs ADD COLUMN options TEXT;
    ALTER TABLE runs ADD COLUMN spent TEXT;
    CREATE INDEX runs_by_creator ON runs (session_creator) WHERE session_creator != '';

    ALTER TABLE sessions RENAME TO old_sessions;
    CREATE TABLE sessions (
        seq INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        project_root TEXT NOT NULL,
        origin TEXT NOT NULL,
        external_key TEXT,
        title TEXT,
        created_at INTEGER NOT NULL,
        updated_at INTEGER NOT NULL,
        tainted INTEGER NOT NULL DEFAULT 1,
        creator TEXT NOT NULL DEFAULT ''
    );
    INSERT INTO sessions SELECT *, 1, '' FROM old_sessions;
    DROP TABLE old_sessions;
    CREATE UNIQUE INDEX sessions_by_key ON sessions (external_key, creator) WHERE external_key IS NOT NULL;
    CREATE INDEX sessions_by_origin ON sessions (origin);
    CREATE INDEX sessions_by_project ON sessions (project_root);
    CREATE INDEX sessions_by_creator ON sessions (creator) WHERE creator != '';

    CREATE TABLE tokens (
        id TEXT PRIMARY KEY,
        document TEXT NOT NULL,
        spent_on INTEGER NOT NULL DEFAULT 0,
        spent INTEGER NOT NULL DEFAULT 0
    );
    CREATE TABLE usage (
        grouping TEXT NOT NULL,
        day TEXT NOT NULL,
        key TEXT NOT NULL,
        runs INTEGER NOT NULL,
        input INTEGER NOT NULL,
        output INTEGER NOT NULL,
        cached INTEGER NOT NULL,
        reasoning INTEGER NOT NULL,
        cost REAL,
        PRIMARY KEY (grouping, day, key)
    ) WITHOUT ROWID;

    ALTER TABLE rules RENAME TO old_rules;
    CREATE TABLE rules (
        project_root TEXT NOT NULL,
        tool TEXT NOT NULL,
        args TEXT NOT NULL,
        decision TEXT NOT NULL,
        trusted_only INTEGER NOT NULL,
        PRIMARY KEY (project_root, tool, args)
    ) WITHOUT ROWID;
    INSERT INTO rules SELECT project_root, tool, '', decision, 0 FROM old_rules;
    DROP TABLE old_rules;
    ALTER TABLE messages ADD COLUMN attachments TEXT;
    ALTER TABLE memories ADD COLUMN kept TEXT NOT NULL DEFAULT '[]';
    CREATE TABLE project_settings (project_root TEXT PRIMARY KEY, document TEXT NOT NULL);
    CREATE TABLE baselines (project_root TEXT PRIMARY KEY, document TEXT NOT NULL);

    CREATE TABLE webhooks (
        id TEXT PRIMARY KEY,
        url TEXT NOT NULL,
        secret TEXT NOT NULL,
        project_root TEXT,
        created_at INTEGER NOT NULL,
        events TEXT NOT NULL,
        pending INTEGER NOT NULL DEFAULT 0,
        failed INTEGER NOT NULL DEFAULT 0,
        last_error TEXT,
        failing_since INTEGER
    );
    CREATE TABLE deliveries (
        id TEXT PRIMARY KEY,
        webhook_id TEXT NOT NULL,
        session_id TEXT NOT NULL,
        created_at INTEGER NOT NULL,
        tries INTEGER NOT NULL DEFAULT 0,
        first_tried_at INTEGER,
        due_at INTEGER NOT NULL DEFAULT 0,
        body BLOB NOT NULL
    );
    CREATE INDEX deliveries_by_due ON deliveries (webhook_id, due_at);
    CREATE INDEX deliveries_by_age ON deliveries (webhook_id, created_at);
    CREATE INDEX deliveries_by_session ON deliveries (session_id);
    CREATE TRIGGER delivery_added AFTER INSERT ON deliveries
        BEGIN UPDATE webhooks SET pending = pending + 1 WHERE id = new.webhook_id; END;
    CREATE TRIGGER delivery_deleted AFTER DELETE ON deliveries
        BEGIN UPDATE webhooks SET pending = pending - 1 WHERE id = old.webhook_id; END;
    """,
    format3.migrate,
)
# An upgrade allows no new tool behind its owner's back.
_FOR_NEW_HOMES = "INSERT INTO rules VALUES ('', 'agent_run', '', 'allow', NULL)"
# The Rules of a new home could allow what the lost ones denied, so they are never committed.
STEPS_AFTER_LOSS: Sequence[Step] = (f"{STEPS[0]} DELETE FROM rules;", *STEPS[1:])


def migrate(connection: sqlite3.Connection, steps: Sequence[Step] = STEPS) -> None:
    """Bring a database up to date. Each step and its version number commit together or not at all."""
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version > len(steps):
        raise ConfigError(
            f"the home was written by a newer release of Wisp (format {version}; this one reads up to"
            f" {len(steps)}): upgrade, or use another WISP_HOME"
        )
    if sqlite3.sqlite_version_info < (3, 24):  # for ON CONFLICT DO UPDATE
        raise ConfigError(f"this Python has SQLite {sqlite3.sqlite_version}, and Wisp needs 3.24 or later")
    if connection.execute("PRAGMA journal_mode = WAL").fetchone() != ("wal",):
        raise ConfigError("SQLite cannot keep a write-ahead log in the home: put WISP_HOME on a local disk")
    for number, step in enumerate(steps[version:], version + 1):
        with connection:
            connection.executescript(f"BEGIN; {step if isinstance(step, str) else ''}")
            if callable(step):
                step(connection)
            if version == 0 and number == len(steps) and steps is STEPS:
                connection.execute(_FOR_NEW_HOMES)
            connection.execute(f"PRAGMA user_version = {number}")
