"""Turns a server's silent cut of the input into the overflow error that other servers give.

Ollama drops the oldest messages of a request that is too long, or the start of a single one, and answers as
if nothing had happened. Any server whose window is a guess may do the like. The only sign is its count of
input tokens, which is compared here with what was sent.
"""

import re
from collections.abc import Iterable
from itertools import chain, islice, pairwise

from wisp.context.sizes import BYTES_PER_TOKEN, message_size, size
from wisp.failures import ProxyError, Reason
from wisp.records.messages import Message
from wisp.records.model import Finish, Model, ModelRequest, Reply

_MIN_WINDOW = 512
_MAX_USUAL_BYTES_PER_TOKEN = 6
_TOKENS_AROUND_MESSAGE = 8

# Hardly any tokeniser joins two of these into one token.
_LONGEST_TOKEN = re.compile(r"[A-Za-z]+|[0-9]{1,3}|[^\x00-\x7f]{1,6}")
# Few split one of these. Digits, hashes and tables take up to a token a byte.
_SHORTEST_TOKEN = re.compile(r"[A-Z]?[a-z]{1,6}|\n *|[^ ]")
# A language that the tokeniser hardly knows falls apart into these: pairs of letters, and single bytes.
_FRAGMENT = re.compile(rb"[A-Za-z]{1,2}|\n *|[^ ]")


def check_request(request: ModelRequest, model: Model) -> None:
    """What Ollama would most likely cut is not sent."""
    if not model.cuts_input or model.window_guessed:
        return
    room = model.context_window - sum(tool.size for tool in request.tools) // BYTES_PER_TOKEN
    room -= _TOKENS_AROUND_MESSAGE * len(request.messages)
    arguments = [call.arguments or "" for message in request.messages for call in message.calls]
    texts = [*_texts(request), *arguments]
    if sum(map(size, texts)) > room and _has_more_than(room, _SHORTEST_TOKEN, texts):
        raise ProxyError(Reason.CONTEXT_OVERFLOW, f"the window is {model.context_window} tokens")


def check_reply(request: ModelRequest, reply: Reply, model: Model) -> None:
    if not (model.cuts_input or model.window_guessed):
        return
    usage = reply.usage
    counted = usage.input_tokens
    # A count that is all cache comes from a server that reports its cached tokens apart from the others.
    is_too_few = usage.cached_tokens < counted and _is_far_too_few(counted, request)
    # Ollama also drops input to make room for an answer. One that was cut off is no clean answer anyway.
    used = counted + (0 if reply.finish is Finish.LENGTH else usage.output_tokens)
    is_full = not model.window_guessed and (
        used >= model.context_window or _may_lack_messages(counted, request, model.context_window)
    )
    if is_full or is_too_few:
        raise ProxyError(Reason.CONTEXT_OVERFLOW, f"the proxy cut the input, and read {counted} tokens")


def _may_lack_messages(counted: int, request: ModelRequest, window: int) -> bool:
    """Whether the newest messages alone could make up the count, with no room for the one before them."""
    if all(counted + message_size(message, request.model) <= window for message in request.messages[:-1]):
        return False
    kept = _fragments(request.system) + sum(tool.size for tool in request.tools) // 2
    newest_first = [_most_tokens(each, request.model) for each in reversed(request.messages)]
    for newer, older in pairwise(newest_first):
        kept += newer
        if counted <= kept and counted + older > window:
            return True
    return False


def _most_tokens(message: Message, model: str) -> int:
    text = message.text + "".join(call.arguments or "" for call in message.calls)
    others = max(message_size(message, model) - size(text), 0)  # its markup, reasoning and attachments
    return _fragments(text) + others // 2


def _fragments(text: str) -> int:
    return len(_FRAGMENT.findall(text.encode()))


def _is_far_too_few(counted: int, request: ModelRequest) -> bool:
    """Tools, calls and reasoning are not counted, since some chat templates leave them out."""
    texts = _texts(request)
    if sum(map(size, texts)) <= counted * _MAX_USUAL_BYTES_PER_TOKEN:
        return False
    # A server that cuts either keeps the system prompt or fills its window. A lower count is a placeholder.
    if counted < _MIN_WINDOW and _has_more_than(counted, _LONGEST_TOKEN, [request.system]):
        return False
    return _has_more_than(max(counted * 5 // 4, _MIN_WINDOW), _LONGEST_TOKEN, texts)


def _texts(request: ModelRequest) -> list[str]:
    return [request.system, *(message.text for message in request.messages)]


def _has_more_than(count: int, token: re.Pattern[str], texts: Iterable[str]) -> bool:
    return any(islice(chain.from_iterable(map(token.finditer, texts)), max(count, 0), None))
