"""What reading an answer takes under every API: framing, limits, the text, and how the answer ended."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from wisp.failures import ProxyError, Reason
from wisp.http import sse
from wisp.proxy.wire import errors
from wisp.proxy.wire.calls import Draft, finish_calls
from wisp.proxy.wire.request import Rendered
from wisp.proxy.wire.text import ReasoningBuffer, TextBuffer
from wisp.records.messages import Native, ToolCall
from wisp.records.model import Finish, ModelRequest, Reply, Usage
from wisp.text import jsontext
from wisp.text.jsontext import Json

MAX_ANSWER_CHARS = 32 * 2**20
MALFORMED = "malformed_function_call"  # in Gemini's finish reason

_CHARS_PER_TOKEN = 6  # more than prose or code has, so that no reply which fits the window is ended
_WINDOW_FULL = "model_context_window_exceeded"
_CALLED = ("tool_calls", "tool_call", "tool_use", "function_call")
_NORMAL = (*_CALLED, "stop", "end_turn", "stop_sequence", "completed", "eos", "eos_token", "end")
_TOO_LONG = ("length", "model_length", "max_tokens", "max_output_tokens", "pause_turn", _WINDOW_FULL)
_FILTERS = (
    "content_filter",
    "refusal",
    "safety",
    "recitation",
    "prohibited",
    "blocklist",
    "spii",
    "sensitive",
)
_BLANKS = b" \t\r\n\xef\xbb\xbf"  # and a byte-order mark
_STREAM_STARTS = b":deir"  # a comment, data, event, id or retry
_CALL_OPENERS = (
    *("<tool_call>", "<function=", "<function_calls>", "<invoke ", "<minimax:tool_call>", "[TOOL_CALLS]"),
    *("<|tool_call", "<|python_tag|>", "<\uff5ctool\u2581call", "<\uff5cDSML\uff5c"),
)
_CALL_AS_JSON = r'(?:```(?:json)?\s*)?\[?\s*\{\s*"name":\s*"([\w-]+)",\s*"(?:arguments|parameters)":'


class AnswerParser(ABC):
    """Turns the body of one answer into a Reply. Its methods raise ProxyError.

    The body is a stream of events, or one JSON document from a server that does not stream.
    """

    api: str

    def __init__(self, request: ModelRequest, rendered: Rendered) -> None:
        self.finish_reason: str | None = None  # set once the model has stopped; its usage may follow
        self.done = False  # nothing more is to come
        self._received = 0  # characters of the model's text, reasoning and arguments
        self.text_replaced = False  # what the last `feed` gave stands in place of all the text before it
        self._request = request
        self._rendered = rendered
        self._produced = 0  # those characters, and all else that is kept of the answer
        self._unseen = False  # thinking or a call is under way, of which the provider may send nothing yet
        self._whole_text: str | None = None  # by the provider's final response
        self._thoughts = ReasoningBuffer()
        self._text = TextBuffer(self._thoughts)
        self._refused = False  # the text is a refusal
        self._model: object = None
        self._counts: Json = {}  # of tokens, as the provider states them
        self._events: sse.Parser | None = None
        self._whole = bytearray()

    # What each API fills in.

    @abstractmethod
    def _take_event(self, event: Json) -> None: ...

    @abstractmethod
    def _take_document(self, document: Json) -> None: ...

    @abstractmethod
    def _drafts_and_items(self) -> tuple[list[Draft], list[Any]]:
        """The reply's calls, and its native items if it needs any."""

    @abstractmethod
    def _usage(self) -> Usage: ...

    # Reading.

    @property
    def progress(self) -> object:
        """A value that changes when the model produces something, and not for keep-alives."""
        return self._produced, self.finish_reason is not None

    def usage_so_far(self) -> tuple[Usage, int]:
        """What the provider has stated, and the characters of output if that may not cover them."""
        try:
            stated = self._usage()
        except (ValueError, TypeError, AttributeError, LookupError):
            stated = Usage()
        chars = self._received or min(self._produced, 1)  # even a bare start shows that the model worked
        return stated, 0 if self.finish_reason and stated.output_tokens else chars

    @property
    def works_unseen(self) -> bool:
        """Whether keep-alives are all that can be expected of a model that is hard at work."""
        return self._unseen and not self.finish_reason

    def feed(self, data: bytes) -> str:
        """Take the next bytes, or b"" for the end. Returns what they add to the answer's text."""
        with _reading():
            self._parse(data)
            if self._produced + len(self._whole) > MAX_ANSWER_CHARS:
                raise sse.EventTooLarge
            window = self._request.window or math.inf
            if not self.finish_reason and self._received > window * _CHARS_PER_TOKEN:
                self._end_at_window()
            return self._take_text()

    def take_reasoning(self) -> str:
        """What the model has thought aloud since this was last called."""
        return self._thoughts.take()

    def _end_at_window(self) -> None:
        """Some servers slide the window along, and let a model that loops write for ever."""
        self.finish_reason, self.done = "length", True
        self._counts = {}  # they are from before the answer

    def _take_text(self) -> str:
        self.text_replaced = False
        if self._whole_text is None:
            return self._text.take(self.done)
        thoughts = ReasoningBuffer() if self._thoughts.has_begun else self._thoughts  # not a second time
        published, self._text = self._text.whole(), TextBuffer(thoughts)
        self._text.pieces.append(self._whole_text)
        text = self._text.take(last=True)
        self.text_replaced = not text.startswith(published)
        return text.removeprefix(published)

    def _parse(self, data: bytes) -> None:
        ended = not data
        if self._events is None:
            # The first byte tells a stream from a document; Content-Type is not always true.
            self._whole += data if self._whole else data.lstrip(_BLANKS)
            if self._whole and self._whole[0] in _STREAM_STARTS:
                self._events, data, self._whole = sse.Parser(), bytes(self._whole), bytearray()
            elif ended and self._whole:
                document, self._whole = self._whole.decode(errors="replace"), bytearray()
                self._take_document(self._decode(document))
        for event in self._events.feed(data) if self._events else ():
            text = event.data.strip()
            if self.done or text == "[DONE]":
                self.done = True
            elif text and event.name == "error":
                raise errors.from_stream(text, self._rendered.body)
            elif text and event.name != "ping":
                self._take_event(self._decode(text))
        self.done = self.done or ended

    def _decode(self, text: str) -> Json:
        value: Json = jsontext.loads_event(text)
        if value.get("error") or "error" in (value.get("object"), value.get("type")):
            raise errors.from_stream(text, self._rendered.body)
        return value

    def _error(self, error: object) -> ProxyError:
        return errors.from_stream(jsontext.dumps({"error": error}), self._rendered.body)

    def _add_text(self, piece: str) -> None:
        self._text.pieces.append(piece)
        self._count(piece)

    def _count(self, piece: str) -> None:
        self._received += len(piece)
        self._produced += len(piece)

    # The result.

    def reply(self) -> Reply:
        if self.finish_reason is None:
            # [DONE] is no proof of a whole answer: gateways add it to a stream that broke upstream.
            raise ProxyError(Reason.NETWORK, "the stream ended with no finish_reason")
        reason = "refusal" if self._refused else str(self.finish_reason).lower()
        if reason == _WINDOW_FULL and not self._produced:
            raise ProxyError(Reason.CONTEXT_OVERFLOW, _WINDOW_FULL)
        with _reading():
            filtered = reason.startswith(_FILTERS)  # Gemini adds its cause
            drafts, items = ([], []) if filtered else self._drafts_and_items()
            calls = finish_calls(drafts, reason not in _NORMAL, self._request.tools)
            usage = self._usage()
        text, model, native = self._text.whole(), self._request.model, None
        if items:
            native = Native(self.api, model, jsontext.fix_json_surrogates(items), self._rendered.prefix)
        model = jsontext.fix_surrogates(self._model) if isinstance(self._model, str) else model
        return Reply(text, calls, native, self._finish(reason, text, calls), model, usage)

    def _finish(self, reason: str, text: str, calls: Sequence[ToolCall]) -> Finish:
        if reason in _TOO_LONG:
            return Finish.LENGTH
        if calls:
            return Finish.COMPLETE
        if self._request.tools and (reason in _CALLED or MALFORMED in reason or self._is_call(text)):
            return Finish.BAD_CALL
        if reason in _NORMAL and self._text.is_thinking:  # it stopped before it came to an answer
            return Finish.LENGTH
        return Finish.COMPLETE if reason in _NORMAL else Finish.FILTERED

    def _is_call(self, text: str) -> bool:
        """Whether `text` is nothing but a call, in markup that the server should have parsed."""
        if not text.rstrip().endswith((">", "}", "]", "```")):
            return False
        if found := re.match(_CALL_AS_JSON, text):
            return any(tool.name == found[1] for tool in self._request.tools)
        return text.startswith(_CALL_OPENERS)


def began_again() -> ProxyError:
    """A gateway has tried again, and joined the two streams."""
    return ProxyError(Reason.NETWORK, "the answer broke off and began again")


@contextmanager
def _reading() -> Iterator[None]:
    """The parsers trust an answer's shape, and this turns what a wrong shape raises into a failure."""
    try:
        yield
    except sse.EventTooLarge:  # it would be as large again, so it is not retried
        raise ProxyError(Reason.SERVER_ERROR, "its answer is too large", retry_after=math.inf) from None
    except (ValueError, TypeError, AttributeError, LookupError):
        raise ProxyError(Reason.SERVER_ERROR, "its answer cannot be read") from None


def count(usage: Any, *path: str) -> int:
    """The number at `path`, or 0 if there is no sensible one. A bad count must not fail a good answer."""
    for key in path:
        usage = usage.get(key) if isinstance(usage, dict) else None
    return int(usage) if isinstance(usage, int | float) and 0 < usage < 2**40 else 0


def make_usage(stated: Json, input_tokens: int, output_tokens: int, cached: int, reasoning: int) -> Usage:
    """Some providers count reasoning in the total alone. It is paid for as output, so it is added there."""
    hidden = max(count(stated, "total_tokens") - input_tokens - output_tokens, 0) if input_tokens else 0
    output_tokens += hidden
    cost = stated.get("cost")
    if type(cost) not in (int, float) or not 0 <= stated["cost"] < 2**40:
        cost = count(stated, "cost_in_usd_ticks") / 1e10 or None  # xAI's
    reasoning = min(reasoning or hidden, output_tokens)
    return Usage(input_tokens, output_tokens, min(cached, input_tokens), reasoning, cost)
