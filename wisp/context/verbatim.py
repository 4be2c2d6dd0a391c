"""What compaction keeps word for word. No I/O.

A summary is data, which the model is told not to obey. So what does instruct it, the owner's messages and the
skills that it has loaded, is carried past the summary as it was written.
"""

import re
from collections.abc import Iterator, Sequence

from wisp.context.sizes import size
from wisp.records.messages import Kept, Message, Role

_LABEL_BYTES = 30
_OTHERS_WORDS = r"(?s)<wisp:(third_party|file)\b.*?</wisp:\1>"


def newest_results_from(
    messages: Sequence[Message], sizes: Sequence[int], latest_step: int, room: int
) -> int:
    """The position from which tool results fit in `room` bytes. The latest step's always count as fitting."""
    for index in reversed(range(len(messages))):
        if messages[index].role == Role.TOOL and (room := room - sizes[index]) < 0 and index < latest_step:
            return messages[index].position + 1
    return 0


def loaded_skills(messages: Sequence[Message], before: int) -> Iterator[Kept]:
    loads: set[str] = set()
    for message in messages:
        if message.calls:
            loads = {call.id for call in message.calls if call.name == "skill_load"}
        elif message.call_id in loads and not message.failed and message.position < before:
            yield Kept(message.position, Role.TOOL, message.text)


def owners_words(messages: Sequence[Message]) -> Iterator[Kept]:
    for message in messages:
        is_owners = message.role in (Role.USER, Role.STEER)
        if is_owners and (text := re.sub(_OTHERS_WORDS, "", message.text).strip()):
            yield Kept(message.position, Role.USER, text)


def choose(candidates: Sequence[Kept], room: int) -> tuple[Kept, ...]:
    """Those that fit, in their order. `room` is the whole conversation's, in bytes.

    The skill in use may take a third of it, and all the rest a sixth. They go by length, because a standing
    order is usually short and may be the oldest message of all.
    """
    unique = {kept.text: kept for kept in sorted(candidates)}.values()
    in_use = max((kept for kept in unique if kept.role == Role.TOOL), default=None)
    chosen, left = [in_use] if in_use and size(in_use.text) <= room // 3 else [], room // 6
    for kept in sorted(unique, key=lambda kept: (len(kept.text), -kept.position)):
        if kept is not in_use and (left := left - size(kept.text) - _LABEL_BYTES) >= 0:
            chosen.append(kept)
    return tuple(sorted(chosen))
