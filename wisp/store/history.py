"""A Session's messages, and its Compaction.

What most messages lack is one JSON object in the column `rest`: `calls`, `native`, and for a tool's result
`call_id` and `ended`, which a stopped answer has too. A message is read without its images and files,
which `parts_of` fetches.
"""

import json
from typing import NamedTuple

from wisp.records.clock import new_id
from wisp.records.messages import Compaction, Kept, Message, Native, Part, Role, ToolCall
from wisp.records.runs import Run
from wisp.store import parts
from wisp.store.database import Change, Database, Page, Row
from wisp.text.jsontext import Json, dumps

_COLUMNS = "position, role, text, created_at, turn_id, rest, length(attachments)"
_SELECT = f"SELECT {_COLUMNS} FROM messages WHERE session_id = ?"
_NEWEST = "ORDER BY position DESC LIMIT 1"


class HistoryItem(NamedTuple):
    """A message as its owner reads it."""

    id: str
    run_id: str
    message: Message


class LastMessage(NamedTuple):
    position: int
    turn_id: str
    role: str


class History:
    def __init__(self, database: Database) -> None:
        self._db = database

    def compaction(self, session_id: str) -> Compaction:
        sql = "SELECT summary, start, pinned, clipped, bare, kept FROM memories WHERE session_id = ?"
        if not (row := self._db.row(sql, session_id)):
            return Compaction()
        summary, messages_from, pinned, whole_results_from, attachments_from, kept_json = row
        kept = tuple(Kept(*each) for each in json.loads(kept_json))
        return Compaction(summary, messages_from, pinned, whole_results_from, attachments_from, kept)

    def at(self, session_id: str, position: int) -> list[Message]:
        """The message at that position, if there is one."""
        return [_message(row) for row in self._db.rows(f"{_SELECT} AND position = ?", session_id, position)]

    def since(self, session_id: str, position: int) -> list[Message]:
        sql = f"{_SELECT} AND position >= ? AND NOT unanswered ORDER BY position"
        return [_message(row) for row in self._db.rows(sql, session_id, position)]

    def parts_of(self, session_id: str, message: Message) -> list[Part]:
        sql = "SELECT attachments FROM messages WHERE session_id = ? AND position = ?"
        row = self._db.row(sql, session_id, message.position)
        return parts.decode(row[0] if row else None)

    def notices(self, session_id: str) -> list[tuple[int, str]]:
        """The latest few, oldest first, each with the position of the message that it comes before."""
        sql = "SELECT position, text FROM notices WHERE session_id = ? ORDER BY rowid DESC LIMIT 10"
        return [(position, text) for position, text in reversed(self._db.rows(sql, session_id))]

    def accepted_from(self, session_id: str) -> int:
        """Where history began in the last request that had to go without its older turns, or 0."""
        row = self._db.row("SELECT position FROM accepted_from WHERE session_id = ?", session_id)
        return int(row[0]) if row else 0

    def last(self, session_id: str) -> LastMessage | None:
        sql = f"SELECT position, turn_id, role FROM messages WHERE session_id = ? {_NEWEST}"
        return LastMessage(*row) if (row := self._db.row(sql, session_id)) else None

    def opening_message(self, run: Run) -> Message | None:
        """The user's message of a Run's turn, if it is in history."""
        sql = f"{_SELECT} AND turn_id = ? AND role = 'user' {_NEWEST}"
        return _message(row) if (row := self._db.row(sql, run.session_id, run.turn_id)) else None

    def latest_calls(self, run: Run) -> list[ToolCall]:
        """The calls in the last few replies of a Run's turn, oldest first."""
        opening = self.opening_message(run)
        replies = f"{_SELECT} AND position > ? AND turn_id = ? AND role = 'assistant'"
        sql = f"{replies} ORDER BY position DESC LIMIT 8"
        rows = self._db.rows(sql, run.session_id, opening.position if opening else 0, run.turn_id)
        return [call for row in reversed(rows) for call in _message(row).calls]

    def steers(self, run: Run, opening: Message) -> list[Message]:
        """The further messages that a Run's turn has taken in."""
        sql = f"{_SELECT} AND position > ? AND turn_id = ? AND role = 'steer' ORDER BY position"
        return [_message(row) for row in self._db.rows(sql, run.session_id, opening.position, run.turn_id)]

    def page(self, page: Page, session_id: str) -> tuple[list[HistoryItem], int | None]:
        where = {"session_id = ?": session_id, "role != ?": Role.NOTE}
        select = f"SELECT position, id, run_id, {_COLUMNS} FROM messages"
        rows, cursor = self._db.page(select, "position", where, page)
        return [HistoryItem(row[0], row[1], _message(row[2:])) for row in rows], cursor


def add(run: Run, message: Message) -> Change:
    sql = """INSERT INTO messages (session_id, id, run_id, turn_id, position, role, text, created_at, rest,
        attachments) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"""
    where = run.session_id, new_id("msg"), run.id, run.turn_id, message.position
    what = message.role, message.text, message.created_at, _rest(message), parts.encode(message.parts)
    return sql, where + what


def add_notice(session_id: str, text: str) -> Change:
    """Something for the model to know, which has happened after the Session's messages so far."""
    sql = """INSERT INTO notices
        SELECT ?1, max(position) + 1, ?2 FROM messages WHERE session_id = ?1 GROUP BY session_id"""
    return sql, (session_id, text)


def mark_unanswered(session_id: str, position: int) -> Change:
    """Spare later Runs from loading a message that got no reply, which the model is never sent again."""
    return "UPDATE messages SET unanswered = 1 WHERE session_id = ? AND position = ?", (session_id, position)


def save_compaction(session_id: str, compaction: Compaction) -> Change:
    return "INSERT OR REPLACE INTO memories VALUES (?, ?, ?, ?, ?, ?, ?)", (
        session_id,
        compaction.summary,
        compaction.messages_from,
        compaction.pinned,
        compaction.whole_results_from,
        compaction.attachments_from,
        dumps(compaction.kept),
    )


def save_accepted_from(session_id: str, position: int) -> Change:
    return "INSERT OR REPLACE INTO accepted_from VALUES (?, ?)", (session_id, position)


def erase(session_id: str) -> list[Change]:
    tables = ("messages", "memories", "accepted_from", "inbox", "notices", "seen")
    return [(f"DELETE FROM {table} WHERE session_id = ?", (session_id,)) for table in tables]


def _rest(message: Message) -> str | None:
    rest: Json = {}
    if message.calls:
        rest["calls"] = [call._asdict() for call in message.calls]
    if message.call_id:
        rest |= {"call_id": message.call_id, "ended": "failed" if message.failed else "ok"}
    elif message.failed:
        rest["ended"] = "failed"
    if message.native:
        rest["native"] = message.native._asdict()
    return dumps(rest) if rest else None


def _message(row: Row) -> Message:
    position, role, text, created_at, turn_id, rest_json, parts_bytes = row
    if not (rest_json or parts_bytes):  # as most are, and a long Session has hundreds
        return Message(position, role, text, created_at, (), (), None, None, False, turn_id)
    rest = json.loads(rest_json) if rest_json else {}
    return Message(
        position,
        role,
        text,
        created_at,
        calls=[ToolCall(**call) for call in rest["calls"]] if "calls" in rest else (),
        call_id=rest.get("call_id"),
        native=Native(**rest["native"]) if "native" in rest else None,
        failed=rest.get("ended") == "failed",
        turn_id=turn_id,
        parts_bytes=parts_bytes or 0,
    )
