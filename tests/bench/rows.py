"""Growing a stopped Runtime's home by copying its real rows, since making as many by requests takes hours.

This is all that the benchmark knows of the database. A copy keeps every column that is not named here.
"""

import hashlib
import json
import sqlite3
from contextlib import closing, contextmanager
from datetime import date, timedelta

AUDIT_FILE_ROWS = 100_000


@contextmanager
def database(home):
    with closing(sqlite3.connect(home / "wisp.db")) as db, db:
        yield db


def columns(db, table):
    """Their names, less the row's own number, which SQLite gives to each copy."""
    listed = db.execute("SELECT name, type, pk FROM pragma_table_info(?)", (table,)).fetchall()
    keys = [(name, kind) for name, kind, place_in_key in listed if place_in_key]
    return [name for name, kind, _ in listed if not (kind == "INTEGER" and keys == [(name, kind)])]


def copy(db, table, copies, changes, where="true", parameters=()):
    """`changes` holds SQL for some columns' values, in which `i` is the number of the copy."""
    names = columns(db, table)
    targets = ", ".join(f'"{name}"' for name in names)
    values = ", ".join(changes.get(name, f'"{name}"') for name in names)
    db.execute(
        f"""WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {copies})
        INSERT INTO {table} ({targets}) SELECT {values} FROM n CROSS JOIN {table} WHERE {where}""",
        parameters,
    )


def copy_session(home, session, copies):
    """With its rows in each table that names a Session or a Run. Ids and keys get the copy's number."""
    with database(home) as db:
        tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND name != 'audit'"
        for (table,) in db.execute(tables).fetchall():
            names = columns(db, table)
            if table == "sessions":
                where = "id = ?"
            elif "session_id" in names:
                where = "session_id = ?"
            elif "run_id" in names:
                where = "run_id IN (SELECT id FROM runs WHERE session_id = ?)"
            else:
                continue
            changes = {name: f"{name} || i" for name in names if name.split("_")[-1] in ("id", "key")}
            copy(db, table, copies, changes, where, (session,))


def fill(home, sessions, audit_rows):
    """Copy the home's one audit row, in a chain that verifies, and the Session that made it."""
    with database(home) as db:
        session, line = db.execute("SELECT session_id, line FROM audit").fetchone()
        for first in range(0, audit_rows, AUDIT_FILE_ROWS):
            with open(home / f"audit/{first // AUDIT_FILE_ROWS + 1:06}.jsonl", "a") as file:
                for seq in range(max(first + 1, 2), min(first + AUDIT_FILE_ROWS, audit_rows) + 1):
                    owner, previous = f"{session}{seq % sessions + 1}", hashlib.sha256(line.encode())
                    changes = {"seq": seq, "sessionId": owner, "prevHash": previous.hexdigest()}
                    line = json.dumps(json.loads(line) | changes)
                    db.execute(
                        "INSERT INTO audit (seq, session_id, line) VALUES (?, ?, ?)", (seq, owner, line)
                    )
                    print(line, file=file)
        db.execute("UPDATE audit_written SET seq = ?", (audit_rows,))
    copy_session(home, session, sessions)


def fill_ledger(home, runs):
    """Spread `runs` over the year before the home's one real Run, and over models, Projects and tokens."""
    with database(home) as db:
        (today,) = db.execute("SELECT day FROM usage").fetchone()
        real = "grouping = 'day' AND day = ?"
        for age in range(1, 366):
            day = f"'{date.fromisoformat(today) - timedelta(age)}'"
            for grouping, keys in {"day": 1, "model": 5, "project": 100, "token": 100}.items():
                changes = {"grouping": f"'{grouping}'", "day": day, "runs": str(runs // 365 // keys)}
                changes["key"] = day if grouping == "day" else "'t' || i"
                copy(db, "usage", keys, changes, real, (today,))


def copy_delivery(home, copies):
    """Each copy is due at once."""
    with database(home) as db:
        copy(db, "deliveries", copies, {"id": "id || i", "session_id": "session_id || i", "due_at": "0"})
