"""Mends models' slips in a call's arguments, and notices when they go round in circles. No I/O."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress

from wisp.records.calls import Result
from wisp.records.messages import ToolCall
from wisp.text import jsontext
from wisp.text.jsontext import Json
from wisp.tools.tool import Tool

REPEATS_BEFORE_NOTICE = 3
MAX_SAME_SENDS = 3  # in a row

# Other agents' tools ask the model to say why it calls them. Any other unknown argument is refused, since
# leaving out one such as `dryRun` would do what the model did not mean.
_REMARKS = ("description", "explanation", "reason", "justification", "thought", "summary", "title")
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def mend(tool: Tool, arguments: Json) -> Json:
    declared = tool.parameters.get("properties", {})
    if not tool.checks_arguments:  # models write null for what they mean to leave out
        kept = (name for name in arguments if name in declared or name not in _REMARKS)
        arguments = {name: arguments[name] for name in kept if arguments[name] is not None}
    return {name: _unquote(value, declared.get(name)) for name, value in arguments.items()}


def _unquote(value: object, schema: object) -> object:
    """A string that holds a value of the declared type becomes that value, unless a string would do too."""
    if isinstance(value, str) and "string" not in (types := _declared_types(schema)):
        with suppress(ValueError):
            parsed = jsontext.loads(value.lower() if value in ("True", "False") else value)
            if _TYPES.get(type(parsed)) in types or (type(parsed) is int and "number" in types):
                return parsed
    return value


def _declared_types(schema: object) -> list[object]:
    match schema:
        case {"type": list(types)}:
            return types
        case {"type": one}:
            return [one]
        case {"anyOf": list(branches)} | {"oneOf": list(branches)}:
            return [each for branch in branches for each in _declared_types(branch)]
    return ["string"]  # it may be anything


def looping(before: Sequence[ToolCall], made: Sequence[ToolCall], tools: Mapping[str, Tool]) -> list[bool]:
    """For each call in `made`, whether it would send what too many calls just before it have sent."""
    verdicts, last, times = [], None, 0
    for call in [*before[-MAX_SAME_SENDS:], *made]:
        tool, send = tools.get(call.name), None
        if tool and tool.sends and call.arguments is not None:
            send = call.name, json.dumps(mend(tool, json.loads(call.arguments or "{}")), sort_keys=True)
        last, times = send, times + 1 if send and send == last else 1
        verdicts.append(times > MAX_SAME_SENDS)
    return verdicts[len(verdicts) - len(made) :]


class Repeats:
    """Counts how often in a row each of a Run's calls has had the same result."""

    def __init__(self) -> None:
        self._last: dict[int, tuple[int, int]] = {}  # hashes, so that no result is held

    def notice(self, tool: str, arguments: Json, result: Result) -> str | None:
        call = hash((tool, repr(sorted(arguments.items()))))
        outcome = hash((result.text, *result.attachments))
        before, times = self._last.get(call, (outcome, 0))
        times = times + 1 if before == outcome else 1
        self._last[call] = outcome, times
        if times < REPEATS_BEFORE_NOTICE:
            return None
        return f"This call has had the same result {times} times. Try another way, or give your answer."
