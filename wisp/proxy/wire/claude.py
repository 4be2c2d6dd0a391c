"""Two rules of Anthropic's models, which hold under their own API and behind OpenRouter alike.

**Thinking is bound to its prefix.** It is refused unless the system prompt, the tools and all messages before
it are what they were when it was written. So a reply is stored with a digest of those, and its thinking goes
back only where the digest is the same again. No code that shortens a conversation needs to know of this.

**Only what is marked is cached.** A mark stores the request up to that block, and looks for an earlier entry
at most 20 blocks back. One step with many calls is longer than that, so the end of the previous request is
marked too. A third mark, on the system prompt, lets a Project's Sessions share it and the tools.
"""

import hashlib
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple

from wisp.proxy.wire.request import Workaround
from wisp.records.messages import Message, Role
from wisp.text.jsontext import Json, dumps


class Bound(NamedTuple):
    items: list[list[Json]]  # those of each message
    prefix: str  # the digest of them all


def bind(head: Sequence[Json], messages: Sequence[Message], render: Callable[[Message], list[Json]]) -> Bound:
    """Render the messages that follow `head`, without thinking that is no longer valid.

    Stored replies hold this digest, so they would lose their thinking if it were computed in another way.
    """
    digest = hashlib.sha256("\n".join(map(dumps, head)).encode())
    items = []
    for message in messages:
        if message.native and message.native.prefix != digest.hexdigest():
            message = message._replace(native=None)
        items.append(render(message))
        digest.update(",".join(map(dumps, items[-1])).encode())
    return Bound(items, digest.hexdigest())


def cache_mark(params: Json, workarounds: Set[str]) -> Json | None:
    """modelParams may give another lifetime, or null for no marks."""
    mark = params.get("cache_control", {"type": "ephemeral"})
    return None if Workaround.NO_CACHE_MARKS in workarounds else mark


def places_to_mark(messages: Sequence[Message]) -> list[int]:
    """The indexes of the last message of this request, and of the previous one."""
    last = len(messages) - 1
    reply = next((index for index in range(last, 0, -1) if messages[index].role == Role.ASSISTANT), None)
    return [last] if reply is None else [reply - 1, last]
