"""The messages that a Session has accepted, and that no Run has taken into its history yet.

A message waits here and not in history, where the Run ahead of its own would see it.
"""

import json

from wisp.records.messages import Content
from wisp.records.runs import Run
from wisp.records.taint import Taint
from wisp.store import parts
from wisp.store.database import Change, Database
from wisp.text.jsontext import dumps
from wisp.text.sanitize import clip

PREVIEW_CHARS = 16_384


class InboxTable:
    def __init__(self, database: Database) -> None:
        self._db = database

    def preview(self, turn_id: str) -> str | None:
        """The message's text, shortened. It is stored apart, so that a listing reads nothing large."""
        row = self._db.row("SELECT preview FROM inbox WHERE turn_id = ?", turn_id)
        return str(row[0]) if row else None

    def message(self, turn_id: str) -> Content | None:
        row = self._db.row("SELECT text, attachments, taint FROM inbox WHERE turn_id = ?", turn_id)
        if not row:
            return None
        text, attachments, taint = row
        return Content(text, parts.decode(attachments), Taint(*json.loads(taint)) if taint else None)


def add(run: Run, content: Content) -> Change:
    sql = """INSERT INTO inbox (turn_id, session_id, taint, preview, text, attachments)
        VALUES (?, ?, ?, ?, ?, ?)"""
    preview, attachments = clip(content.text, PREVIEW_CHARS), parts.encode(content.parts)
    taint = content.taint and dumps(content.taint)
    return sql, (run.turn_id, run.session_id, taint, preview, content.text, attachments)


def remove(turn_id: str) -> Change:
    return "DELETE FROM inbox WHERE turn_id = ?", (turn_id,)
