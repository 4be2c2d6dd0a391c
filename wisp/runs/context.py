"""What the model sees of a Session: the one place where stored messages become a provider's. No I/O.

History is kept as it happened, with failed turns and calls that never got a result. A request is made
well-formed here, each time, so no way of ending a Run can leave a Session that providers refuse.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from wisp.jsontext import Json, dumps
from wisp.records import Memory, Message, Role, ToolCall
from wisp.runs.tokens import BYTES_PER_TOKEN, weight
from wisp.sanitize import clip, frame

OLD_RESULT_CHARS = 400
MAX_EARLIER_ATTACHMENT_CHARS = 16 * 2**20
_ABANDONED = "(This turn was abandoned before I finished it. The results above say what was done.)"
_NEVER_RAN = "Error: this call did not run, because the Run was interrupted first."
_WITHHELD = "[This result is withheld, because the provider refused it. The call may have acted.]"
_SILENCE = "(no reply)"  # providers refuse an empty message, and some refuse two from the user in a row


class Encoded(NamedTuple):
    """A provider's messages as JSON, without the array's brackets, and their `weight`."""

    json: str = ""
    weight: int = 0

    def plus(self, messages: Sequence[Json]) -> "Encoded":
        more = dumps(messages)[1:-1]
        comma = "," if self.json and more else ""
        return Encoded(f"{self.json}{comma}{more}", self.weight + weight(messages))

    @property
    def tokens(self) -> int:
        return self.weight // BYTES_PER_TOKEN


@dataclass(slots=True)
class Context:
    memory: Memory
    messages: list[Message]
    system: str = ""
    model: str = ""
    squeeze: int | None = None  # a limit on the summary and the latest results, for one request
    faithful: bool = True  # whether the store would give the same, with nothing withheld or stood in for
    _encoded: Encoded = field(default_factory=Encoded)
    _encoded_from: tuple[object, Sequence[Message]] = (None, ())

    @property
    def chars(self) -> int:
        """Roughly what it holds in memory."""
        return 2 * len(self._encoded.json) + sum([len(message.text) for message in self.messages])

    def limit_attachments(self) -> None:
        """A large image counts few tokens, so the window alone would let them pile up without bound."""
        earlier = [message.parts for message in self.messages[: self.opening] if message.parts]
        if earlier and len(dumps(earlier)) > MAX_EARLIER_ATTACHMENT_CHARS:
            self.drop_attachments()
            self.memory = self.memory._replace(bare=self.messages[self.opening].position)

    @property
    def opening(self) -> int:
        """The index of the message that opened the live turn."""
        return next(i for i in reversed(range(len(self.messages))) if self.messages[i].opens_turn)

    def drop_attachments(self) -> bool:
        """Use placeholders for earlier turns' images and files. False if there are none."""
        found = [index for index in range(self.opening) if self.messages[index].parts]
        for index in found:
            self.messages[index] = self.messages[index]._replace(parts=())
        return bool(found)

    def drop_abandoned_results(self) -> bool:
        """Withhold the results of abandoned turns, which may be why they failed. False if there are none."""
        found = abandoned = False
        for index, message in reversed(list(enumerate(self.messages))):
            abandoned = message.text is _ABANDONED or (abandoned and not message.opens_turn)
            if abandoned and message.role == Role.TOOL and message.text is not _WITHHELD:
                self.messages[index], found = message._replace(text=_WITHHELD), True
        return found

    def encode(self) -> Encoded:
        """`render`, serialised. While messages are only added, each is serialised once."""
        terms, (before, done) = (self.system, self.model, self.memory, self.squeeze), self._encoded_from
        if terms == before and done == self.messages[: len(done)]:
            self._encoded = self._encoded.plus(self._convert(self.messages[len(done) :]))
        else:
            self._encoded = Encoded().plus(self.render())
        self._encoded_from = terms, self.messages.copy()
        return self._encoded

    def render(self) -> list[Json]:
        """The request's messages: the system prompt, then one for each of `messages`."""
        summary = clip(self.memory.summary, self.squeeze) if self.squeeze else self.memory.summary
        system = {"role": "system", "content": self.system}
        return [system, _user(self.messages[0], summary), *self._convert(self.messages[1:])]

    def _convert(self, messages: Sequence[Message]) -> list[Json]:
        converter = {Role.ASSISTANT.value: self._assistant, Role.TOOL.value: self._result}.get
        return [converter(message.role, _user)(message) for message in messages]

    def _assistant(self, message: Message) -> Json:
        own = message.model == self.model
        wire: Json = {"role": "assistant", "content": message.text or (None if message.calls else _SILENCE)}
        if message.calls:
            wire["tool_calls"] = [_call(call, own) for call in message.calls]
        return wire | message.reasoning if own and message.reasoning else wire

    def _result(self, message: Message) -> Json:
        limit = OLD_RESULT_CHARS if message.position < self.memory.clipped else self.squeeze
        content = frame("result", clip(message.text, limit) if limit else message.text)
        return {"role": "tool", "tool_call_id": message.call_id, "content": content}


def _user(message: Message, summary: str = "") -> Json:
    lead = _stamp(message.created_at // 60_000)
    if summary:
        lead = f"{frame('summary', summary, of='the conversation before this message')}\n{lead}"
    if message.parts:
        return {"role": "user", "content": [{"type": "text", "text": lead}, *message.parts]}
    return {"role": "user", "content": f"{lead}\n{message.text}"}


@lru_cache(maxsize=1024)
def _stamp(minute: int) -> str:
    return time.strftime('<wisp:sent at="%a %Y-%m-%dT%H:%MZ"/>', time.gmtime(60 * minute))


def _call(call: ToolCall, with_extra: bool) -> Json:
    wire = {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments or "{}"},
    }
    return wire | {"extra_content": call.extra} if with_extra and call.extra else wire


def visible(stored: Sequence[Message]) -> list[Message]:
    """The messages to send, given those stored. The last stretch is the live turn's."""
    seen: list[Message] = []
    starts = [index for index, message in enumerate(stored) if message.opens_turn]
    for start, end in zip(starts, [*starts[1:], len(stored)], strict=True):
        stretch, last = stored[start:end], stored[end - 1]
        finished = last.role == Role.ASSISTANT and not last.calls
        if finished and len(stretch) == 2:
            seen += stretch
        elif finished or end == len(stored):
            seen += _with_every_result(stretch)
        elif any(message.role == Role.TOOL for message in stretch):
            seen += _with_every_result(stretch)
            seen.append(Message(last.position, last.turn_id, Role.ASSISTANT, _ABANDONED, last.created_at))
    return seen


def _with_every_result(stretch: Sequence[Message]) -> Iterator[Message]:
    # Results are stored in the order of their calls, so the missing ones are always a step's last.
    unanswered: list[ToolCall] = []
    for message, following in zip(stretch, [*stretch[1:], None], strict=True):
        yield message
        unanswered = unanswered[1:] if message.role == Role.TOOL else list(message.calls)
        if following is None or following.role != Role.TOOL:
            for call in unanswered:
                yield Message(message.position, message.turn_id, Role.TOOL, _NEVER_RAN, 0, call_id=call.id)
