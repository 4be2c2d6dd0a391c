"""Makes stored history well-formed, turn by turn. No I/O.

History is kept as it happened, with failed turns and calls that never got a result. It is made fit to send
here, each time, so no way of ending a Run can leave a Session that providers refuse.
"""

from collections.abc import Sequence
from itertools import pairwise, takewhile

from wisp.records.messages import FROM_USER, Message, Role

_ABANDONED = "(This turn was abandoned before I finished it. The results above say what was done.)"
_NEVER_RAN = "Error: this call did not run, because the Run was interrupted first."


def opens_turn(messages: Sequence[Message], index: int) -> bool:
    """A turn that is continued after other turns opens a second time, with a note."""
    message = messages[index]
    return index == 0 or message.turn_id != messages[index - 1].turn_id or message.role == Role.NOTE


def well_formed(stored: Sequence[Message]) -> list[Message]:
    """The messages to send, given those stored. The last turn is the live one."""
    openings = [index for index in range(len(stored)) if opens_turn(stored, index)]
    sent: list[Message] = []
    for start, end in pairwise(openings):
        sent += _earlier_turn(stored[start:end])
    return sent + with_every_result(stored[openings[-1] :])


def _earlier_turn(turn: Sequence[Message]) -> Sequence[Message]:
    """A turn that never finished is left out, unless it ran tools: the model must know what was done."""
    last = turn[-1]
    if turn[0].role not in FROM_USER:
        return []
    if last.role == Role.ASSISTANT and not last.calls:
        return turn if len(turn) == 2 else with_every_result(turn)  # a question and its answer have no calls
    if any(each.role == Role.TOOL for each in turn):
        return [*with_every_result(turn), _stand_in(last, Role.ASSISTANT, _ABANDONED)]
    return []


def with_every_result(messages: Sequence[Message]) -> list[Message]:
    """Each reply is followed by one result for each of its calls, in the order of the calls."""
    sent = []
    for index, message in enumerate(messages):
        if message.role != Role.TOOL:
            sent.append(message)
        if message.calls:
            following = messages[index + 1 : index + 1 + len(message.calls)]
            results = {result.call_id: result for result in takewhile(_is_result, following)}
            sent += [results.get(call.id) or _never_ran(message, call.id) for call in message.calls]
    return sent


def _is_result(message: Message) -> bool:
    return message.role == Role.TOOL


def _never_ran(reply: Message, call_id: str) -> Message:
    return _stand_in(reply, Role.TOOL, _NEVER_RAN)._replace(call_id=call_id, failed=True)


def _stand_in(after: Message, role: Role, text: str) -> Message:
    return Message(after.position, role, text, after.created_at, turn_id=after.turn_id, stands_in=True)
