"""What each Session knows of files. A row is committed with the result that it stands for.

Rows are erased with history, and outlast a compaction: otherwise a file that is larger than the context
window could never be replaced.
"""

from wisp.records.calls import Call
from wisp.records.seen import Edited, Seen, Shown, Written, covers_all
from wisp.store.database import Change, Database

_COLUMNS = ", ".join(f'"{name}"' for name in Shown._fields)
_ADD = (
    f"INSERT INTO seen (session_id, position, turn_id, step, {_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
)


class SeenTable:
    def __init__(self, database: Database) -> None:
        self._db = database

    def knows(self, session_id: str, call: Call, fingerprint: str) -> bool:
        """Whether the model knew the whole file when it made `call`, so before its step's other results."""
        sql = f"""SELECT {_COLUMNS} FROM seen
            WHERE session_id = ? AND fingerprint = ? AND (turn_id, step) IS NOT (?, ?)"""
        rows = self._db.rows(sql, session_id, fingerprint, call.turn_id, call.step)
        return covers_all(Shown(*row) for row in rows)


def add(session_id: str, position: int, call: Call, seen: Seen) -> Change:
    """`position` is that of the call's result in history."""
    match seen:
        case Shown():
            return _ADD, (session_id, position, call.turn_id, call.step, *seen)
        case Written():  # the model knows this without being shown any result
            return _ADD, (session_id, None, None, None, *Shown(seen.fingerprint, "", 0, 0, 0))
        case Edited():
            sql = "UPDATE seen SET fingerprint = ? WHERE session_id = ? AND fingerprint = ?"
            return sql, (seen.after, session_id, seen.before)


def forget(session_id: str, position: int) -> Change:
    """For a result that did not reach the model whole."""
    return "DELETE FROM seen WHERE session_id = ? AND position = ?", (session_id, position)
