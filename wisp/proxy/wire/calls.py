"""Tool calls, from what a model has written to what can be stored and sent back to any provider."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from wisp.records.clock import new_call_id
from wisp.records.messages import ToolCall
from wisp.records.model import ToolSpec
from wisp.text import jsontext
from wisp.text.jsontext import Json

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_DECORATED = re.compile(r"(?:<\|\w+\|>|to=)?(?:\w+[.:/])*?([\w-]+)(?::\d+)?(?:\s*<.*)?", re.DOTALL)
_ESCAPE = re.compile(r"\\.", re.DOTALL)


@dataclass(slots=True)
class Draft:
    """A call as it came."""

    id: str = ""
    name: str = ""
    extra: object = None
    index: object = None  # of its first fragment
    pieces: list[str] = field(default_factory=list)
    earlier: set[str] = field(default_factory=set)  # whole objects that came before `pieces`
    _counted: int = 0
    _in_string: bool = False

    @classmethod
    def of(cls, call_id: object, name: object, arguments: object) -> "Draft":
        """One that came whole."""
        return cls(str(call_id or ""), str(name or ""), pieces=[_as_text(arguments)])

    def repeats(self, others: Sequence["Draft"]) -> bool:
        """Whether this is one of `others` again: neither its id nor its index tells them apart."""
        marks = self.id, self.index, self.name
        alike = [other for other in others if (other.id, other.index, other.name) == marks]
        return any(other.pieces == self.pieces for other in alike)

    def ends_before(self, piece: str) -> bool:
        """Whether `piece` starts another object: only inside a string does JSON have `{` after `}`."""
        if not (piece.startswith("{") and self.pieces and self.pieces[-1].endswith("}")):
            return False
        fresh, self._counted = "".join(self.pieces[self._counted :]), len(self.pieces)
        self._in_string ^= _ESCAPE.sub("", fresh).count('"') % 2 == 1
        return not self._in_string

    def add(self, piece: str) -> None:
        if self.ends_before(piece):
            self.earlier.add("".join(self.pieces))
            self.pieces, self._counted = [], 0
        if piece:
            self.pieces.append(piece)

    def arguments(self) -> str | None:
        # Some providers send `{}` as a placeholder, and some repeat the whole object at the end.
        texts = {text.strip() for text in (*self.earlier, "".join(self.pieces))} - {"", "{}", "null"}
        try:
            (text,) = texts or {"{}"}
            value = jsontext.loads(jsontext.fix_surrogates(text))
        except ValueError:
            return None
        return jsontext.dumps(value) if isinstance(value, dict) else None


def finish_calls(drafts: Sequence[Draft], cut_off: bool, tools: Sequence[ToolSpec] = ()) -> list[ToolCall]:
    """Ids are made unique, and names well-formed."""
    calls: dict[str, ToolCall] = {}
    for draft in drafts:
        call_id = jsontext.fix_surrogates(draft.id)
        if not call_id or call_id in calls:
            call_id = new_call_id()
        # No arguments means `{}`, unless the model was stopped before it could write them.
        lost = cut_off and draft is drafts[-1] and not "".join(draft.pieces).strip()
        name = draft.name if _NAME.fullmatch(draft.name) else _mend_name(draft.name, tools)
        calls[call_id] = ToolCall(call_id, name, None if lost else draft.arguments())
    return list(calls.values())


def _mend_name(written: str, tools: Sequence[ToolSpec]) -> str:
    """An offered tool's name, with a namespace before it or a template's token after it, is that name."""
    found = _DECORATED.fullmatch(written[:200].strip())
    return found[1] if found and any(tool.name == found[1] for tool in tools) else "unknown"


class ChatCalls:
    """Puts the chat API's calls together from a stream's fragments.

    Providers differ in what they repeat and what they leave out, so `index` is a hint and never a position.
    Where fragments can be read as one call or as two alike, they are one: an action is never doubled.
    """

    def __init__(self, max_calls: int) -> None:
        self._max_calls = max_calls
        self._overflowed = False
        self._drafts: list[Draft] = []
        # The latest call seen with each id and index. An id of "" and an index of None stand for any.
        self._latest: dict[tuple[str, object], Draft] = {}

    @property
    def drafts(self) -> list[Draft]:
        drafts: list[Draft] = []
        for draft in self._drafts:
            if (draft.name or draft.pieces) and not draft.repeats(drafts):
                drafts.append(draft)
        return drafts

    def feed(self, fragment: Json) -> None:
        if self._overflowed:
            return
        function = fragment.get("function") or {}
        call_id, index = str(fragment.get("id") or ""), fragment.get("index")
        name, piece = str(function.get("name") or ""), _as_text(function.get("arguments"))
        draft = self._named(call_id, index, name, piece) if name else self._nameless(call_id, index, piece)
        if draft is None:
            if len(self._drafts) == self._max_calls:
                self._overflowed = True
                return
            self._drafts.append(draft := Draft(index=index))
        for key in (call_id, index), (call_id, None), ("", index), ("", None):
            self._latest[key] = draft
        draft.id, draft.name = draft.id or call_id, draft.name or name
        draft.extra = fragment.get("extra_content") or draft.extra
        draft.add(piece)

    def _named(self, call_id: str, index: object, name: str, piece: str) -> Draft | None:
        """A fragment with a name opens a call, unless its id, name and arguments fit an open one."""
        draft = self._latest.get((call_id, index)) or self._latest.get(("", index))
        if draft is None or _differ(draft.id, call_id) or _differ(draft.name, name):
            return None
        if not call_id and draft.ends_before(piece) and piece != "".join(draft.pieces):
            return None  # with no ids, other arguments are the only sign of another call
        return draft

    def _nameless(self, call_id: str, index: object, piece: str) -> Draft | None:
        """A fragment with no name goes on with a call, even if its id or its index has changed."""
        if draft := self._latest.get((call_id, index)):
            return draft
        draft = self._latest.get((call_id, None)) or self._latest.get(("", index))
        return None if draft is None or draft.ends_before(piece) else draft


def _as_text(arguments: object) -> str:
    return arguments if isinstance(arguments, str) else "" if arguments is None else jsontext.dumps(arguments)


def _differ(known: str, new: str) -> bool:
    return bool(known and new) and known != new
