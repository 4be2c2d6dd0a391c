"""Copies the start of one Session's history into another. The two share no row, so either can be deleted.

Messages keep their positions, and the ids of the Runs that wrote them. Those Runs stay the source's.
"""

import sqlite3

from wisp.records.messages import Compaction
from wisp.store.database import Change, Database
from wisp.text.jsontext import dumps

# In each, ?1 is the fork, ?2 its source, and ?3 the position at which the copy stops.
_COPIES = (
    # An id begins with its time, and the rest of it is random.
    """INSERT INTO messages
        (session_id, position, id, run_id, turn_id, role, unanswered, created_at, text, rest, attachments)
        SELECT ?1, position, substr(id, 1, 15) || lower(hex(randomblob(8))), run_id, turn_id, role,
            unanswered, created_at, text, rest, attachments
        FROM messages WHERE session_id = ?2 AND position < ?3""",
    """INSERT INTO notices SELECT ?1, position, text FROM notices
        WHERE session_id = ?2 AND position <= ?3 ORDER BY rowid""",
    """INSERT INTO accepted_from SELECT ?1, position FROM accepted_from
        WHERE session_id = ?2 AND position < ?3""",
    # An edit rewrites earlier rows of `seen`, so they are true only of a whole history. A fork that lacks
    # the later turns has to read a file again before it may replace it.
    """INSERT INTO seen SELECT ?1, fingerprint, position, turn_id, step, "view", start, "end", size FROM seen
        WHERE session_id = ?2
        AND NOT EXISTS (SELECT 1 FROM messages WHERE session_id = ?2 AND position >= ?3)""",
)
# Retention may erase the source's history just before this commit, and its summary must not outlive that.
_ADD_COMPACTION = """INSERT INTO memories SELECT ?1, ?2, ?3, ?4, ?5, ?6, ?7
    WHERE EXISTS (SELECT 1 FROM messages WHERE session_id = ?1)"""

_ROW_BYTES = 256  # a message's ids, and its entry in the index
_SIZES = """SELECT length(CAST(text AS BLOB)) + coalesce(length(CAST(rest AS BLOB)), 0)
    + coalesce(length(attachments), 0) FROM messages WHERE session_id = ? AND position < ?"""

_END = "SELECT coalesce(max(position) + 1, 0) FROM messages WHERE session_id = ?1"
_FIRST = "SELECT position FROM messages WHERE session_id = ?1 AND {} ORDER BY position LIMIT 1"
_FIRST_UNFINISHED = _FIRST.format(
    "run_id IN (SELECT id FROM runs WHERE session_id = ?1 AND ended_at IS NULL)"
)
_FIRST_OF_TURN = _FIRST.format("turn_id = ?2")
_FIRST_OF_LATER_TURNS = _FIRST.format(
    "turn_id IN (SELECT id FROM runs WHERE session_id = ?1 AND seq > (SELECT seq FROM runs WHERE id = ?2))"
)
# History outlasts the records of Runs, and a fork has none for the turns that it was given.
_TURN = """SELECT turn_id FROM messages WHERE session_id = ?1 AND run_id = ?2
    UNION ALL SELECT coalesce(joined, turn_id) FROM runs WHERE session_id = ?1 AND id = ?2 LIMIT 1"""


async def fork_point(database: Database, session_id: str, before_run_id: str | None) -> int | None:
    """The position at which a copy stops, or None if the Session has no such Run.

    A Run that has not ended is left out. A fork would be told that its open calls never ran, and they may.
    """

    def read(db: sqlite3.Connection) -> int | None:
        db.execute("BEGIN")  # so that each query sees the same commits
        stops = db.execute(_END, (session_id,)).fetchall()
        stops += db.execute(_FIRST_UNFINISHED, (session_id,))
        if before_run_id:
            if not (found := db.execute(_TURN, (session_id, before_run_id)).fetchone()):
                return None
            turn = session_id, found[0]
            # A turn that is queued, or was cancelled in the queue, has no message in history.
            stops += db.execute(_FIRST_OF_TURN, turn).fetchall() or db.execute(_FIRST_OF_LATER_TURNS, turn)
        return int(min(position for (position,) in stops))

    await database.flush()
    return await database.scan(read)


async def size_of_copy(database: Database, session_id: str, stop: int, limit: int) -> int:
    """About how many bytes a copy would take. The count stops once it is past `limit`."""

    def read(db: sqlite3.Connection) -> int:
        total = 0
        for (size,) in db.execute(_SIZES, (session_id, stop)):
            if (total := total + size + _ROW_BYTES) > limit:
                break
        return total

    return await database.scan(read)


def copy_history(fork_id: str, source_id: str, stop: int, compaction: Compaction) -> list[Change]:
    """`compaction` is the source's. A summary that tells of anything from `stop` on is left behind."""
    changes: list[Change] = [(sql, (fork_id, source_id, stop)) for sql in _COPIES]
    if compaction.messages_from <= stop:
        values = (
            fork_id,
            compaction.summary,
            compaction.messages_from,
            compaction.pinned,
            min(compaction.whole_results_from, stop),
            min(compaction.attachments_from, stop),
            dumps([kept for kept in compaction.kept if kept.position < stop]),
        )
        changes.append((_ADD_COMPACTION, values))
    return changes
