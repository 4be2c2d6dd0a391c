"""The providers' formats. Each API has a module that renders a request and parses its answer, without I/O.

Nothing outside this package reads a provider's fields. `Api` is what such a module must offer, and the rest
of this file is what their `render` functions share.
"""

import base64
import hashlib
import re
from collections.abc import Callable, Sequence, Set
from enum import StrEnum, auto
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast
from weakref import WeakKeyDictionary

from wisp.prefix_cache import PrefixCache
from wisp.records.messages import Message
from wisp.records.model import ModelRequest, ToolSpec
from wisp.text.jsontext import Json, dumps

if TYPE_CHECKING:
    from wisp.proxy.wire.parser import Parser

_PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")

# Tools are most of a short request, and never change. So each is encoded once.
_encoded_tools: dict[object, WeakKeyDictionary[ToolSpec, str]] = {}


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


class Rendered(NamedTuple):
    body: bytes
    prefix: str = ""  # a digest of the conversation in it, if the reply's thinking will be bound to that


class Api(Protocol):
    NAME: str
    PATH: str  # where requests are posted, after proxyUrl

    def headers(self, token: str | None) -> dict[str, str]:
        """Those that every request carries, the login among them."""

    def output_limit(self, params: Json, window: int, most: int | None) -> int | None:
        """The most tokens that an answer will be allowed. `most` is the model's own limit, if it is known."""

    def render(self, request: ModelRequest, cache: PrefixCache, workarounds: Set[str]) -> Rendered: ...

    def parser(self, request: ModelRequest, rendered: Rendered) -> "Parser": ...


def load(name: str) -> Api:
    return cast(Api, import_module(f"{__package__}.{name}"))


def positive(value: object) -> int | None:
    return value if type(value) is int and value > 0 else None


def encode(fields: Json, tools: Sequence[str], **arrays: Sequence[str]) -> bytes:
    """A request's body, of `fields` and of arrays whose items are JSON already.

    Nulls are left out, which is how modelParams drops a field. So are empty arrays, which providers refuse.
    """
    if not tools:  # providers refuse these without tools
        fields = fields | {"tool_choice": None, "parallel_tool_calls": None}
    text = dumps({name: value for name, value in fields.items() if value is not None})
    rest = [f',"{name}":[{",".join(items)}]' for name, items in (*arrays.items(), ("tools", tools)) if items]
    return "".join([text[:-1], *rest, "}"]).encode()


def encode_tools(tools: Sequence[ToolSpec], render: Callable[[ToolSpec], Json]) -> list[str]:
    known = _encoded_tools.setdefault(render, WeakKeyDictionary())
    return [known.get(tool) or known.setdefault(tool, dumps(render(tool))) for tool in tools]


def portable(request: ModelRequest, api: str, cache: PrefixCache, workarounds: Set[str]) -> list[Message]:
    """The request's messages, without what another model left in them that this one would refuse.

    That is the other model's native items, and call ids that are too long, odd, or used twice. An id's
    replacement depends on nothing that comes after it, so each request still begins with the one before.
    """
    pattern = _SHORT_ID if Workaround.SHORT_IDS in workarounds else _PORTABLE_ID
    no_reasoning = Workaround.NO_REASONING in workarounds or Workaround.NO_OLD_REASONING in workarounds
    maker = None if no_reasoning else (api, request.model)
    return cache.map(_portable, request.messages, maker, pattern, state=lambda: _CallIds({}, set()))


class _CallIds(NamedTuple):
    sent_as: dict[str, str]
    used: set[str]


def _portable(message: Message, maker: object, pattern: re.Pattern[str], ids: _CallIds) -> Message:
    """Native items stay only if they come from `maker`, an API and a model."""
    sent_as, used = ids
    if message.native and message.native[:2] != maker:
        message = message._replace(native=None)
    for call in message.calls:
        keep = call.id not in used and pattern.fullmatch(call.id)
        sent_as[call.id] = call.id if keep else _short_id(f"{message.position} {call.id}")
        used.add(sent_as[call.id])
    if message.calls and any(sent_as[call.id] != call.id for call in message.calls):
        return message._replace(calls=[call._replace(id=sent_as[call.id]) for call in message.calls])
    if message.call_id and sent_as[message.call_id] != message.call_id:
        return message._replace(call_id=sent_as[message.call_id])
    return message


def _short_id(seed: str) -> str:
    return base64.b32encode(hashlib.sha256(seed.encode()).digest())[:9].decode()
