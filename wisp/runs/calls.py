"""A tool call's states, the moves between them, and the calls of one turn. No I/O.

A call acts only once it has `started`, and no move leads back there. When a Run ends in any way, a crash
included, the calls that have started and lack a result are reported as interrupted, and those that have not
started become `void`. So no call runs twice, and an approval ends with its Run.
"""

from collections.abc import Iterable, Sequence

from wisp.records.calls import Call, CallState
from wisp.records.messages import ToolCall
from wisp.records.runs import Run

MOVES: dict[str, set[CallState]] = {
    CallState.PLANNED: {CallState.WAITING, CallState.READY, CallState.VOID},
    CallState.WAITING: {CallState.READY, CallState.VOID},
    CallState.READY: {CallState.STARTED, CallState.VOID},
    CallState.STARTED: {CallState.DONE, CallState.HANDED_OVER},
    CallState.HANDED_OVER: {CallState.DONE, CallState.ANSWERED},
    CallState.ANSWERED: {CallState.DONE},
    CallState.DONE: set(),
    CallState.VOID: set(),
}
MAY_YET_RUN = CallState.PLANNED, CallState.WAITING, CallState.READY
UNDER_WAY = CallState.STARTED, CallState.HANDED_OVER, CallState.ANSWERED


def move(call: Call, state: CallState) -> Call:
    """The only way in which a call's state changes."""
    if state not in MOVES[call.state]:
        raise ValueError(f"a call cannot go from {call.state} to {state}")
    if state in MAY_YET_RUN:
        return call._replace(state=state)
    # A call that is over holds nothing of the conversation, so its row can outlive history.
    if call.handover and state not in UNDER_WAY:
        call = call._replace(handover=call.handover._replace(arguments=None, result=None))
    wait = call.wait and call.wait._replace(note=None, preview=None)
    return call._replace(state=state, name="", arguments=None, refusal=None, wait=wait)


class Calls:
    """The rows of one turn, as its live Run has them."""

    def __init__(self, stored: Sequence[Call]) -> None:
        self.by_number = {call.number: call for call in stored}
        self.unsaved: dict[int, Call] = {}  # by number; the journal's next commit takes them along

    def plan(self, run: Run, made: Iterable[ToolCall], refusals: Iterable[str | None]) -> None:
        """Begin a step."""
        step = max(self.by_number, default=-1) + 1
        for number, (each, refusal) in enumerate(zip(made, refusals, strict=True), step):
            call = Call(run.turn_id, number, step, run.id, each.id, name=each.name, arguments=each.arguments)
            self.by_number[number] = self.unsaved[number] = call._replace(refusal=refusal)

    def move(self, call: Call, state: CallState) -> None:
        self.update(move(call, state))

    def update(self, call: Call) -> None:
        self.by_number[call.number] = self.unsaved[call.number] = call

    @property
    def step(self) -> list[Call]:
        """Those of the latest reply. No earlier one can be open."""
        if not (last := next(reversed(self.by_number.values()), None)):
            return []
        return [self.by_number[number] for number in range(last.step, last.number + 1)]

    def in_state(self, *states: CallState) -> list[Call]:
        return [call for call in self.step if call.state in states]

    @property
    def waiting(self) -> list[Call]:
        """While there is one, no call runs: a person decides on a whole step, and handovers come last."""
        return self.in_state(CallState.WAITING, CallState.HANDED_OVER)
