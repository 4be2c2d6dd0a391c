"""Tool calls, put together from a stream's fragments. No I/O.

Providers differ in what they repeat and what they leave out, so `index` is a hint and never a position.
"""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from wisp import jsontext
from wisp.jsontext import Json
from wisp.records import ToolCall

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


@dataclass
class _Draft:
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    extra: object = None
    echo: bool = False  # may be no more than its forerunner's name, said again

    @property
    def whole(self) -> bool:
        return bool(self.pieces) and self.pieces[-1].rstrip().endswith("}") and self.arguments() is not None

    def arguments(self) -> str | None:
        try:
            value = jsontext.loads(jsontext.mend("".join(self.pieces)).strip() or "{}")
        except ValueError:
            return None
        return jsontext.dumps(value or {}) if value is None or isinstance(value, dict) else None


class Calls:
    def __init__(self) -> None:
        self._drafts: list[_Draft] = []
        self._by_id: dict[str, _Draft] = {}
        self._by_index: dict[Any, _Draft] = {}

    def feed(self, fragment: Json) -> None:
        function = fragment.get("function") or {}
        call_id, index = str(fragment.get("id") or ""), fragment.get("index")
        name, piece = str(function.get("name") or ""), function.get("arguments")
        if not isinstance(piece, str):
            piece = "" if piece is None else jsontext.dumps(piece)
        draft = self._by_index[index] = self._owner(call_id, index, name, piece)
        draft.id, draft.name = draft.id or call_id, draft.name or name
        draft.extra = fragment.get("extra_content") or draft.extra
        self._by_id[call_id] = draft
        if piece.startswith("{") and draft.whole and "".join(draft.pieces) in ("{}", piece):
            draft.pieces.clear()  # a placeholder, or the same arguments once more
        if piece:
            draft.pieces.append(piece)

    def _owner(self, call_id: str, index: object, name: str, piece: str) -> _Draft:
        """The call that a fragment belongs to, opened if it is a new one."""
        last = self._drafts[-1] if self._drafts else None
        current = last if index is None else self._by_index.get(index)
        echo = False
        if known := call_id and self._by_id.get(call_id):
            if current and current.id == call_id and index is not None:
                return current
            if index is None or current or not name:  # else parallel calls share one id
                return known
        elif call_id:
            if current and not name and (not current.id or (piece and not current.whole)):
                return current
        elif current:
            if not name or not current.name or (name == current.name and not current.whole):
                return current
            echo = name == current.name
        elif last and not name and piece and not last.whole:
            return last
        self._drafts.append(_Draft(echo=echo))
        return self._drafts[-1]

    def finish(self, cut_off: bool) -> list[ToolCall]:
        """Calls that any provider will take back: each has its own id and a well-formed name."""
        calls: dict[str, ToolCall] = {}
        for draft in self._drafts:
            if not draft.pieces and (draft.echo or not draft.name):
                continue
            call_id = jsontext.mend(draft.id)
            if not call_id or call_id in calls:
                call_id = os.urandom(5).hex()[:9]  # Mistral takes nine letters and digits, and nothing else
            lost = cut_off and draft is self._drafts[-1] and not draft.pieces
            name = draft.name if _NAME.fullmatch(draft.name) else "unknown"
            calls[call_id] = ToolCall(
                call_id, name, None if lost else draft.arguments(), jsontext.mend_all(draft.extra)
            )
        return list(calls.values())
