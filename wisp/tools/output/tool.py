"""`submit_output`, the tool with which the model of a Run that has an `outputSchema` ends its turn.

The call is kept out of history. A good value becomes the turn's answer there, so a later turn, which may not
have the tool, sees a plain reply. A bad one is shown to the model again, with its faults, for one step.
"""

import re
from contextlib import suppress

from wisp.failures import ToolError
from wisp.records.calls import Result
from wisp.records.messages import NO_REPLY, Message, Role, ToolCall
from wisp.records.model import Reply
from wisp.text import jsontext
from wisp.text.jsontext import Json
from wisp.text.sanitize import sanitize
from wisp.tools.output.checker import accepted_parameters, faults_of
from wisp.tools.tool import Tool, Workspace

NAME = "submit_output"

_DESCRIPTION = "Hand over your final answer. Call it once, when the work is done."
_NOT_ACCEPTED = "that answer was not accepted."
_FENCED = re.compile(r"\s*```(?:json)?(.*)```\s*", re.DOTALL | re.IGNORECASE)


async def submit_tool(schema: Json, caller_id: str) -> Tool:
    async def submit(_: Workspace, value: Json) -> Result:
        if faults := await faults_of(schema, value, caller_id):
            raise ToolError("\n".join([_NOT_ACCEPTED, *faults]))
        return Result("Accepted.", answer=value)

    parameters = await accepted_parameters(schema, caller_id, "the outputSchema")
    return Tool(NAME, _DESCRIPTION, parameters, submit, checks_arguments=True, ends_turn=True)


def instructions(schema: Json, with_tools: bool) -> str:
    """For the system prompt."""
    if with_tools:
        return f"\n\nA program reads your answer. When the work is done, give it by calling {NAME}."
    lead = "A program reads your answer. Write one JSON object that satisfies this schema, and nothing else:"
    return f"\n\n{lead}\n{sanitize(jsontext.dumps(schema))}"


def submission(reply: Reply) -> ToolCall | None:
    """The call with which a reply hands over its value. A reply that calls nothing counts as one."""
    if reply.calls:
        return next((call for call in reversed(reply.calls) if call.name == NAME), None)
    text = fenced[1] if (fenced := _FENCED.fullmatch(reply.text)) else reply.text
    with suppress(ValueError):
        if isinstance(value := jsontext.loads(text), dict):
            return ToolCall("", NAME, jsontext.dumps(value))
    return ToolCall("", NAME, None)


def correction(said: Message, submitted: ToolCall, error: str, with_tools: bool) -> list[Message]:
    """What the model `said`, and what was wrong with the value in it."""
    if submitted.arguments is None:
        error = f"Error: {_NOT_ACCEPTED}\nIt was cut off, or is not a JSON object."
    again = f"Call {NAME} with a value that satisfies its schema." if with_tools else "Write the JSON again."
    answer = Message(said.position, Role.USER, f"{error}\n{again}", 0)
    if not said.calls:
        return [said._replace(text=said.text or NO_REPLY), answer]
    return [said, *(answer._replace(role=Role.TOOL, call_id=call.id, failed=True) for call in said.calls)]
