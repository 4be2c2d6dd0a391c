"""Works on a caller's schema, and checks values against it, in a worker process.

A short schema can take for ever: a pattern that backtracks, or choices that refer to each other.
"""

import anyio

from wisp.concurrency import workers
from wisp.failures import Reason, Refusal, RunFailure, invalid
from wisp.text.jsontext import Json, dumps

_TIMEOUT_SECONDS = 30  # for a busy machine; a job has a much shorter limit on its processor time
_MAX_REMEMBERED = 256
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


async def accepted_parameters(schema: Json, caller_id: str, what: str) -> Json:
    """As `parameters_for`, once the Run is under way. Raises RunFailure."""
    try:
        return await parameters_for(schema, caller_id)
    except Refusal:  # it passed when the Run was accepted, so the machine is at fault
        raise RunFailure(Reason.INTERNAL, f"{what} could not be prepared in time") from None


async def faults_of(schema: Json, value: Json, caller_id: str) -> list[str]:
    return list((await _run_validator({"schema": schema, "value": value}, caller_id))["faults"])


async def _run_validator(job: Json, caller_id: str) -> Json:
    answers: list[Json] = []
    async with workers.borrow("wisp.tools.output.validator", caller_id) as worker:
        with anyio.move_on_after(_TIMEOUT_SECONDS):
            await worker.run(job, answers.append)
    return answers[0] if answers else {"faults": ["Checking it takes too much time or memory."]}
