"""A Run with an `outputSchema`: it completes only with a value that satisfies the schema.

The model hands the value over by calling `submit_output`, or as its last answer. That call acts on nothing,
so it never reaches the toolbox or history. A good value becomes the turn's answer, and is committed with the
outcome like any other. A bad one is shown to the model again, with its faults, in the next request alone.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from wisp.failures import Reason, Refusal, RunFailure
from wisp.records.messages import Message, Role, ToolCall
from wisp.records.model import Reply, ToolSpec, Usage
from wisp.runs.compaction import Compactor
from wisp.runs.context import NO_REPLY
from wisp.runs.journal import Journal
from wisp.text import jsontext
from wisp.text.jsontext import Json
from wisp.text.sanitize import defuse, sanitize
from wisp.tools import slips
from wisp.tools.output.checker import faults_of, parameters_for

if TYPE_CHECKING:
    from wisp.runs.turn import NextStep

TOOL = "submit_output"
MAX_MISSES = 3

_DESCRIPTION = "Hand over your final answer. Call it once, when the work is done."
_WITH_TOOL = f"\n\nA program reads your answer. When the work is done, give it by calling {TOOL}."
_WITHOUT_TOOL = (
    "\n\nA program reads your answer. Write one JSON object that satisfies this schema, and nothing else:\n"
)
_FENCED = re.compile(r"\s*```(?:json)?(.*)```\s*", re.DOTALL | re.IGNORECASE)


class Output:
    def __init__(self, journal: Journal, ask: "NextStep", parameters: Json, with_tools: bool) -> None:
        self._journal = journal
        self._ask = ask
        self._schema = journal.options["outputSchema"]
        self._tool = ToolSpec(TOOL, _DESCRIPTION, parameters)
        self.tools = [self._tool] if with_tools else []
        self.instructions = (
            _WITH_TOOL if with_tools else _WITHOUT_TOOL + sanitize(jsontext.dumps(self._schema))
        )
        self._early: tuple[Reply, int] | None = None  # a value that came beside other calls, and how many

    @classmethod
    async def open(cls, journal: Journal, ask: "NextStep", with_tools: bool) -> "Output":
        try:
            parameters = await parameters_for(journal.options["outputSchema"], journal.run.sender)
        except Refusal:  # it passed when the Run was accepted, so the machine is at fault
            raise RunFailure(Reason.INTERNAL, "the outputSchema could not be prepared in time") from None
        return cls(journal, ask, parameters, with_tools)

    async def next_step(self, compactor: Compactor, postscript: Sequence[Message]) -> Reply:
        """A reply that calls other tools, or else the last one, whose value is then in the outcome."""
        while True:
            reply = self._take_early() or await self._ask(compactor, postscript)
            submitted = [call for call in reply.calls if call.name == TOOL]
            if others := [call for call in reply.calls if call.name != TOOL]:
                if not submitted:
                    return reply
                # Native items may refer to each call, so they go when one does.
                self._early = (
                    reply._replace(text="", calls=submitted, native=None, usage=Usage()),
                    len(others),
                )
                return reply._replace(calls=others, native=None)
            if not (faults := await self._accept(submitted[-1] if submitted else reply.text)):
                return reply._replace(calls=(), native=None) if submitted else reply
            self._journal.discard(reply)
            self._journal.outcome.model = reply.model
            budget = self._journal.budget
            assert budget
            budget.misses += 1
            if budget.misses == MAX_MISSES:
                raise RunFailure(Reason.OUTPUT_SCHEMA_UNSATISFIED, f"it missed {MAX_MISSES} times")
            postscript = [*postscript, *self._correction(reply, faults, -1 - budget.misses)]

    def _take_early(self) -> Reply | None:
        """The model wrote that value expecting its other calls to succeed, so it counts only if they did."""
        early, self._early = self._early, None
        return (
            early[0]
            if early and all(call["ok"] for call in self._journal.outcome.calls[-early[1] :])
            else None
        )

    async def _accept(self, given: ToolCall | str) -> list[str]:
        """Put the value in the outcome, or say what is wrong with it."""
        text = given if isinstance(given, str) else given.arguments or ""
        value = None
        with suppress(ValueError):
            value = jsontext.loads(fenced[1] if (fenced := _FENCED.fullmatch(text)) else text)
        if not isinstance(value, dict):
            return ["It was cut off, or is not a JSON object."]
        value = slips.unquote(self._tool, value)
        if not (faults := await faults_of(self._schema, value, self._journal.run.sender)):
            self._journal.outcome.structured = value
        return faults

    def _correction(self, reply: Reply, faults: Sequence[str], position: int) -> list[Message]:
        """`position` is outside history, and different for each miss."""
        again = (
            f"Call {TOOL} with a value that satisfies its schema." if self.tools else "Write the JSON again."
        )
        text = defuse("\n".join(["Error: that answer was not accepted.", *faults, again]))
        written = reply.text or ("" if reply.calls else NO_REPLY)
        said = Message(position, Role.ASSISTANT, written, 0, calls=reply.calls, native=reply.native)
        results = [
            Message(position, Role.TOOL, text, 0, call_id=call.id, failed=True) for call in reply.calls
        ]
        return [said, *(results or [Message(position, Role.USER, text, 0)])]
