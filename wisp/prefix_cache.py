"""Saves working out the same thing again for every message of a conversation that only grows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from wisp.records.messages import Message

T = TypeVar("T")

MAX_CHARS = 2**19  # of the messages that one cache holds
_MIN_MESSAGES = 3  # so that a Session of one turn pays nothing
_MESSAGE_CHARS = 200  # what a message takes in memory, apart from its text


@dataclass(slots=True)
class _Prefix:
    args: Sequence[object]
    state: Sequence[object]
    messages: Sequence[Message] = ()
    results: Sequence[Any] = ()
    chars: int = 0


class PrefixCache:
    """It cannot go stale, because it compares what it is given with what it was given before."""

    def __init__(self) -> None:
        self._last: dict[object, _Prefix] = {}  # by function

    def map(
        self,
        function: Callable[..., T],
        messages: Sequence[Message],
        *args: object,
        state: Callable[[], object] | None = None,
    ) -> list[T]:
        """`[function(message, *args) for message in messages]`, where only new messages cost anything.

        A function that must remember earlier messages gets a last argument for that, which `state` makes.
        It may change nothing else.
        """
        old = self._last.pop(function, None)
        # The comparison is quick, since most messages are the very same objects.
        if not old or old.args != args or messages[: len(old.messages)] != old.messages:
            old = _Prefix(args, [state()] if state else ())
        new, given = messages[len(old.messages) :], (*args, *old.state)
        results = [*old.results, *[function(message, *given) for message in new]]
        if len(messages) >= _MIN_MESSAGES and (chars := old.chars + memory_size(new)) <= MAX_CHARS:
            self._last[function] = _Prefix(args, old.state, [*messages], results.copy(), chars)
        return results


def memory_size(messages: Sequence[Message]) -> int:
    """Roughly, in characters."""
    total = 0
    for _, _, text, _, parts, calls, _, native, _ in messages:
        total += _MESSAGE_CHARS + len(text)
        if parts or calls or native:
            total += sum([len(part if isinstance(part, str) else part.url) for part in parts])
            total += sum([len(call.arguments or "") for call in calls]) + len(str(native))
    return total
