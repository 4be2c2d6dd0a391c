"""A Session's messages, and its Compaction.

What most messages lack is one JSON object in the column `rest`: `parts`, `calls`, `call_id`, `ended` and
`native`. Rows from format 1 hold their native items as `model`, `reasoning` and each call's `extra`.
The images and files of a tool's result have a column of their own, so that they can be left unread.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

from wisp.prefix_cache import MAX_CHARS, PrefixCache, memory_size
from wisp.records.clock import new_id
from wisp.records.messages import Compaction, File, Image, Kept, Message, Native, Part, Role, ToolCall
from wisp.records.runs import Run
from wisp.store.database import Change, Database, Page, Row
from wisp.text.jsontext import Json, dumps

MAX_CACHED_SESSIONS = 16
_MIN_CACHED_MESSAGES = 32  # fewer are read quickly enough

_SELECT = "SELECT position, role, text, created_at, rest, attachments FROM messages WHERE session_id = ?"
# Attachments before position ?3 are not sent, so they are not read either.
_LOAD = """SELECT position, role, text, created_at,
    CASE WHEN position >= ?3 OR role NOT IN ('user', 'note') THEN rest END,
    CASE WHEN position >= ?3 THEN attachments END
    FROM messages WHERE session_id = ?1"""
_COMPACTION = "SELECT summary, start, pinned, clipped, bare, kept FROM memories WHERE session_id = ?"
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


class _Cached(NamedTuple):
    compaction: Compaction
    messages: list[Message]
    last_id: Row | None
    size: int
    derived: PrefixCache


class History:
    """`load` keeps long Sessions in memory, and then reads only the messages that were added since."""

    def __init__(self, database: Database) -> None:
        self._db = database
        self._cache: dict[str, _Cached] = {}  # by Session, least recently used first

    def load(self, session_id: str) -> tuple[Compaction, list[Message]]:
        """The Session's Compaction, and the messages that its summary does not replace."""
        compaction = Compaction()
        if row := self._db.row(_COMPACTION, session_id):
            compaction = Compaction(*row[:5])._replace(kept=tuple(Kept(*each) for each in json.loads(row[5])))
        start, attachments_from = compaction.messages_from, compaction.attachments_from
        messages, size, rows = [], 0, []
        if (cached := self._cache.pop(session_id, None)) and self._is_current(session_id, cached, compaction):
            messages, size, start = cached.messages, cached.size, cached.messages[-1].position + 1
        elif compaction.pinned >= 0:
            rows = self._db.rows(
                f"{_LOAD} AND position = ?2", session_id, compaction.pinned, attachments_from
            )
        sql = f"{_LOAD} AND position >= ?2 AND NOT unanswered ORDER BY position"
        rows += self._db.rows(sql, session_id, start, attachments_from)
        messages += map(_message, rows)
        size += memory_size(messages[len(messages) - len(rows) : -1])
        if len(messages) > _MIN_CACHED_MESSAGES and size <= MAX_CHARS:
            # The last message is left out, because it may yet be marked as unanswered.
            last_id = self._id_at(session_id, messages[-2].position)
            derived = cached.derived if cached else PrefixCache()
            self._cache[session_id] = _Cached(compaction, messages[:-1], last_id, size, derived)
            if len(self._cache) > MAX_CACHED_SESSIONS:
                del self._cache[next(iter(self._cache))]
        return compaction, messages

    def prefix_cache(self, session_id: str) -> PrefixCache:
        """For what is worked out from the messages that `load` gave. It stays in memory while they do."""
        return cached.derived if (cached := self._cache.get(session_id)) else PrefixCache()

    def evict(self, session_id: str) -> None:
        """Drop an erased conversation from memory. `load` is right without this."""
        self._cache.pop(session_id, None)

    def _is_current(self, session_id: str, cached: _Cached, compaction: Compaction) -> bool:
        """Messages are only ever added, or erased all together. After that a position has another id."""
        same_id = self._id_at(session_id, cached.messages[-1].position) == cached.last_id
        return same_id and cached.compaction == compaction

    def _id_at(self, session_id: str, position: int) -> Row | None:
        return self._db.row(
            "SELECT id FROM messages WHERE session_id = ? AND position = ?", session_id, position
        )

    def after(self, session_id: str, position: int) -> list[Message]:
        rows = self._db.rows(f"{_SELECT} AND position > ? ORDER BY position", session_id, position)
        return list(map(_message, rows))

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

    def pending_calls(self, run: Run) -> Sequence[ToolCall]:
        """The calls of this Run's last step that have no result yet.

        An earlier Run's do not count. The world may have changed since it ended, so the model is told that
        they did not run, and decides again.
        """
        sql = f"""SELECT CASE WHEN role = 'assistant' AND run_id = ?2 THEN rest END,
            (SELECT max(position) FROM messages WHERE session_id = ?1) - position
            FROM messages WHERE session_id = ?1 AND role != 'tool' {_NEWEST}"""
        rest, results = self._db.row(sql, run.session_id, run.id) or (None, 0)
        return _calls(json.loads(rest))[results:] if rest else ()

    def progress(self, run: Run) -> tuple[int, int]:
        """How many replies and how many results a Run has had."""
        sql = "SELECT role, count(*) FROM messages WHERE session_id = ? AND run_id = ? GROUP BY role"
        counts = {row[0]: row[1] for row in self._db.rows(sql, run.session_id, run.id)}
        return counts.get(Role.ASSISTANT, 0), counts.get(Role.TOOL, 0)

    def page(self, page: Page, session_id: str) -> tuple[list[HistoryItem], int | None]:
        select = """SELECT position, id, run_id, position, role, text, created_at,
            CASE WHEN role != 'user' THEN rest END, NULL FROM messages"""
        where = {"session_id = ?": session_id, "role != ?": Role.NOTE}
        rows, cursor = self._db.page(select, "position", where, page)
        return [HistoryItem(row[0], row[1], _message(row[2:])) for row in rows], cursor


def add(run: Run, message: Message) -> Change:
    sql = """INSERT INTO messages (session_id, id, run_id, turn_id, position, role, text, created_at, rest,
        attachments) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"""
    attachments = None
    if message.call_id and message.parts:
        attachments, message = dumps(list(map(encode_part, message.parts))), message._replace(parts=())
    return sql, (
        run.session_id,
        new_id("msg"),
        run.id,
        run.turn_id,
        *message[:4],
        _rest(message),
        attachments,
    )


def mark_unanswered(session_id: str, position: int) -> Change:
    """Spare later Runs from loading a message that got no reply, which the model is never sent again."""
    return "UPDATE messages SET unanswered = 1 WHERE session_id = ? AND position = ?", (session_id, position)


def save_compaction(session_id: str, compaction: Compaction) -> Change:
    values = (session_id, *compaction[:5], dumps(compaction.kept))
    return "INSERT OR REPLACE INTO memories VALUES (?, ?, ?, ?, ?, ?, ?)", values


def save_accepted_from(session_id: str, position: int) -> Change:
    return "INSERT OR REPLACE INTO accepted_from VALUES (?, ?)", (session_id, position)


def erase(session_id: str) -> list[Change]:
    tables = ("messages", "memories", "accepted_from", "waiting_messages")
    return [(f"DELETE FROM {table} WHERE session_id = ?", (session_id,)) for table in tables]


def _rest(message: Message) -> str | None:
    rest = {
        "parts": list(map(encode_part, message.parts)),
        "calls": [call._asdict() for call in message.calls],
        "call_id": message.call_id,
        "ended": message.call_id and ("failed" if message.failed else "ok"),
        "native": message.native and message.native._asdict(),
    }
    return dumps(rest) if (rest := {name: value for name, value in rest.items() if value}) else None


def _message(row: Row) -> Message:
    position, role, text, created_at, stored, attachments = row
    if stored is None:
        return Message(position, role, text, created_at)
    rest = json.loads(stored)
    native = Native(**rest["native"]) if "native" in rest else None
    if "model" in rest:
        extras = [call["extra"] for call in rest.get("calls", ())]
        native = Native("chat", rest["model"], [rest.get("reasoning", {}), *extras])
    parts = list(map(decode_part, json.loads(attachments) if attachments else rest.get("parts", ())))
    # Format 1 did not store how a call ended, but the text of every failure began this way.
    failed = (
        rest["ended"] == "failed" if "ended" in rest else "call_id" in rest and text.startswith("Error: ")
    )
    return Message(position, role, text, created_at, parts, _calls(rest), rest.get("call_id"), native, failed)


def _calls(rest: Json) -> list[ToolCall]:
    return [ToolCall(call["id"], call["name"], call["arguments"]) for call in rest.get("calls", ())]


def encode_part(part: Part) -> Json:
    """Parts are stored in the form in which the HTTP API takes them."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Image):
        detail = {"detail": part.detail} if part.detail else {}
        return {"type": "image_url", "image_url": {"url": part.url, **detail}}
    return {"type": "file", "file": {"filename": part.name, "file_data": part.url}}


def decode_part(part: Json) -> Part:
    if image := part.get("image_url"):
        return Image(image["url"], image.get("detail"))
    if file := part.get("file"):
        return File(file["file_data"], file["filename"])
    return str(part["text"])
