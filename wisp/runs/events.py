"""Every event of a Run. Each but the text's is published only after the commit that it tells of."""

from collections.abc import Sequence
from typing import NamedTuple

from wisp.records.calls import Call, Wait
from wisp.records.runs import Run
from wisp.runs.outcome import describe_call, describe_confirmation, describe_run
from wisp.text.jsontext import Json, dumps


class Event(NamedTuple):
    name: str
    data: str  # one line of JSON


def _event(name: str, data: Json) -> Event:
    return Event(name, dumps(data))


def _about(run: Run) -> Json:
    return {"runId": run.id, "sessionId": run.session_id}


def queued(run: Run) -> Event:
    return _event("run.queued", _about(run))


def started(run: Run) -> Event:
    return _event("run.started", _about(run))


def text_delta(text: str) -> Event:
    return _event("text.delta", {"text": text})


def text_reset() -> Event:
    return _event("text.reset", {})


def call_started(call: Call) -> Event:
    data = {"name": call.tool, "args": call.argument_types, "decision": call.decision, "toolCallId": call.id}
    return _event("tool_call.started", data)


def call_ended(call: Call) -> Event:
    return _event("tool_call", describe_call(call) | {"toolCallId": call.id})


def parked(run: Run, waiting: Sequence[Call]) -> list[Event]:
    """One for each wait, and then one for the Run."""
    asked = [_event("confirmation.required", describe_confirmation(run, call)) for call in waiting]
    return [*asked, _event("run.parked", describe_run(run, waiting))]


def wait_ended(wait: Wait) -> Event:
    return _event("confirmation.resolved", {"id": wait.id, "decision": wait.answer})


def resumed(run: Run) -> Event:
    return _event("run.resumed", _about(run))


def ended(run: Run) -> Event:
    return Event(f"run.{run.status}", run.outcome or "")
