"""Works on a caller's schema, and checks values against it, in a process of their own.

A short schema can take for ever: a pattern that backtracks, or choices that refer to each other. A thread
could not be stopped, and a regular expression would hold the GIL. A process can be killed.
"""

import json
from collections import defaultdict
from contextlib import suppress
from subprocess import DEVNULL, PIPE

import anyio

from wisp.failures import invalid
from wisp.system import process
from wisp.text.jsontext import Json, dumps

_TIMEOUT_SECONDS = 30  # for a busy machine; the process has a much shorter limit on its processor time
_MAX_REMEMBERED = 256
# By caller, so that one's slow schemas keep nobody else waiting.
_processes = defaultdict[str, anyio.CapacityLimiter](lambda: anyio.CapacityLimiter(4))
_parameters: dict[str, Json] = {}  # by schema, since a pipeline sends the same one with every Run


async def parameters_for(schema: Json, caller_id: str, field: str = "outputSchema") -> Json:
    """The schema as a tool's parameters. Raises Refusal if it cannot be used."""
    if not (parameters := _parameters.get(text := dumps(schema))):
        answer = await _run_validator({"schema": schema}, caller_id)
        if answer["faults"]:
            raise invalid(f"{field} cannot be used. {answer['faults'][0]}")
        parameters = _parameters[text] = answer["parameters"]
        if len(_parameters) > _MAX_REMEMBERED:
            del _parameters[next(iter(_parameters))]
    return parameters


async def faults_of(schema: Json, value: Json, caller_id: str) -> list[str]:
    return list((await _run_validator({"schema": schema, "value": value}, caller_id))["faults"])


async def _run_validator(job: Json, caller_id: str) -> Json:
    program, env = process.python("wisp.tools.output.validator"), process.python_environment()
    async with _processes[caller_id], process.spawn(program, env=env, stdin=PIPE, stderr=DEVNULL) as child:
        assert child.stdin and child.stdout
        with anyio.move_on_after(_TIMEOUT_SECONDS), suppress(anyio.BrokenResourceError, ValueError):
            await child.stdin.send(dumps(job).encode() + b"\n")
            return dict(json.loads(b"".join([piece async for piece in child.stdout])))
    return {"faults": ["Checking it takes too much time or memory."]}
