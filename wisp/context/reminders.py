"""Where the model is reminded to take notes, before compaction cuts the results that it has read. No I/O.

A reminder's place depends only on the messages before it. So it stays where it is from one request to the
next, and the provider's prompt cache still hits.
"""

from collections.abc import Sequence

from wisp.records.messages import Message, Role
from wisp.text.sanitize import frame

REMINDER = frame(
    "note",
    "Your context is filling up, so the results above and those to come will soon be cut short. From now on,"
    " write down what you still need from them as text in each reply, before its calls.",
)
_MIN_SPACING = 2000  # bytes


def places(messages: Sequence[Message], sizes: Sequence[int], room: int) -> list[int]:
    """The indexes of the results that a reminder follows. `room` is the conversation's, in bytes.

    The first comes when half of the room is taken, and another whenever results have taken an eighth more.
    """
    found: list[int] = []
    if sum(sizes) <= room // 2:
        return found
    total = in_results = 0
    for index, message in enumerate(messages):
        total += sizes[index]
        if message.role != Role.TOOL:
            continue
        in_results += sizes[index]
        ends_step = index + 1 == len(messages) or messages[index + 1].role != Role.TOOL
        if ends_step and total > room // 2 and in_results > max(room // 8, _MIN_SPACING):
            found.append(index)
            in_results = 0
    return found
