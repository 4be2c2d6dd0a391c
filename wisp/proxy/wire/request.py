"""What rendering a request takes under every API."""

import base64
import hashlib
import re
from collections.abc import Callable, Sequence, Set
from enum import StrEnum, auto
from typing import NamedTuple

from wisp.records.messages import Message
from wisp.records.model import ModelRequest, ToolSpec
from wisp.text.jsontext import Json, dumps

RenderTool = Callable[[ToolSpec], Json]

MAX_DEFAULT_OUTPUT = 32_000  # tokens; more would take room from the conversation that few answers need

_PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


class Workaround(StrEnum):
    """Providers of one API contradict each other, so these are used only when an error has asked for one."""

    EMPTY_REASONING = auto()  # DeepSeek wants reasoning on calls that another model made
    DUMMY_SIGNATURES = auto()  # Gemini wants a signature on them
    NO_REASONING = auto()  # some servers refuse the very reasoning that they sent
    NO_OLD_REASONING = auto()  # signed reasoning stops being valid, for example with another account's key
    SHORT_IDS = auto()  # Mistral takes call ids of nine letters and digits, and nothing else
    REPLY_AFTER_RESULTS = auto()  # Mistral takes nothing else there, such as their images
    ANTHROPIC_HEADERS = auto()  # Anthropic serves `chat`, but its catalog only with its own headers
    NO_STREAM_OPTIONS = auto()
    NO_CACHE_MARKS = auto()
    NO_EAGER_INPUT = auto()  # gateways to older versions of the Messages API do not know the field


class Rendered(NamedTuple):
    body: bytes
    prefix: str = ""  # a digest of the conversation in it, if the reply's thinking will be bound to that


def positive(value: object) -> int | None:
    return value if type(value) is int and value > 0 else None


def room_to_answer(window: int, most: int) -> int:
    """The limit to ask for when the owner has set none. `most` is the model's own."""
    return min(MAX_DEFAULT_OUTPUT, window // 4, most)


def encode(
    fields: Json, tools: Sequence[ToolSpec], render_tool: RenderTool, **arrays: Sequence[Json]
) -> bytes:
    """A request's body, of `fields`, `arrays` and `tools`.

    Nulls are left out, which is how modelParams drops a field. So are empty arrays, which providers refuse.
    """
    body = fields | {name: items for name, items in arrays.items() if items}
    # Providers refuse the two settings without tools.
    body |= {"tools": None} if tools else {"tool_choice": None, "parallel_tool_calls": None}
    data = dumps({name: value for name, value in body.items() if value is not None}).encode()
    if not tools:
        return data
    ending = f',"tools":[{",".join(_tool_json(tool, render_tool) for tool in tools)}]}}'
    return b"".join([memoryview(data)[:-1], ending.encode()])  # a slice would be one more copy of it all


def _tool_json(tool: ToolSpec, render: RenderTool) -> str:
    """Encoded once, since tools are most of a short request and do not change."""
    if render not in tool.encodings:
        tool.encodings[render] = dumps(render(tool))
    return tool.encodings[render]


def portable(request: ModelRequest, api: str, workarounds: Set[str]) -> list[Message]:
    """The request's messages, without what another model left in them that this one would refuse.

    That is the other model's native items, and call ids that are too long, odd, or used twice.
    """
    pattern = _SHORT_ID if Workaround.SHORT_IDS in workarounds else _PORTABLE_ID
    no_reasoning = Workaround.NO_REASONING in workarounds or Workaround.NO_OLD_REASONING in workarounds
    # A new id depends on nothing that comes after it, so each request begins with the one before.
    sent_as: dict[str, str] = {}
    used: set[str] = set()
    messages = []
    for message in request.messages:
        native = message.native
        if native and (no_reasoning or native.api != api or native.model != request.model):
            message = message._replace(native=None)
        if message.calls:
            for call in message.calls:
                keep = call.id not in used and pattern.fullmatch(call.id)
                sent_as[call.id] = call.id if keep else _short_id(f"{message.position} {call.id}")
                used.add(sent_as[call.id])
            message = message._replace(calls=[call._replace(id=sent_as[call.id]) for call in message.calls])
        elif message.call_id:
            message = message._replace(call_id=sent_as[message.call_id])
        messages.append(message)
    return messages


def _short_id(seed: str) -> str:
    return base64.b32encode(hashlib.sha256(seed.encode()).digest())[:9].decode()
