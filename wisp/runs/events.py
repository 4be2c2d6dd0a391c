"""Every event of a Run. Each but the deltas is published only after the commit that it tells of."""

from collections.abc import Sequence
from enum import StrEnum, auto
from typing import NamedTuple

from wisp.records.calls import Call, Handover, Result, Wait
from wisp.records.runs import Run
from wisp.runs.outcome import describe_call, describe_confirmation, describe_handover, describe_run
from wisp.text.jsontext import Json, dumps, fix_surrogates


class Lane(StrEnum):
    """A kind of detail, which a reader gets only by asking for it."""

    CALLS = auto()
    OUTPUT = auto()
    REASONING = auto()


class Detail(NamedTuple):
    lane: Lane
    data: str


class Event(NamedTuple):
    name: str
    data: str | None  # one line of JSON, or None if the event is nothing but detail
    detail: Detail | None = None  # in place of `data`, for those who have asked


def _event(name: str, data: Json) -> Event:
    return Event(name, dumps(data))


def _with_content(name: str, data: Json, content: Json) -> Event:
    return Event(name, dumps(data), Detail(Lane.CALLS, fix_surrogates(dumps(data | content))))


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


def reasoning_delta(text: str) -> Event:
    return Event("reasoning.delta", None, Detail(Lane.REASONING, dumps({"text": text})))


def call_started(call: Call, arguments: Json) -> Event:
    data = {"name": call.tool, "args": call.argument_types, "decision": call.decision, "toolCallId": call.id}
    return _with_content("tool_call.started", data, {"arguments": arguments})


def call_output(call: Call, text: str, skipped: int) -> Event:
    data: Json = {"toolCallId": call.id, "text": text}
    if skipped:
        data["skipped"] = skipped
    return Event("tool_call.output", None, Detail(Lane.OUTPUT, dumps(data)))


def call_ended(call: Call, result: Result) -> Event:
    data = describe_call(call) | {"toolCallId": call.id}
    content: Json = {"result": result.text}
    if result.diff:
        content |= {"diff": result.diff.text, "diffTruncated": result.diff.truncated}
    return _with_content("tool_call", data, content)


def parked(run: Run, waiting: Sequence[Call]) -> list[Event]:
    """One for each wait, and then one for the Run."""
    asked = [
        _event("call.required", describe_handover(run, call))
        if call.is_handed_over
        else _event("confirmation.required", describe_confirmation(run, call))
        for call in waiting
    ]
    return [*asked, _event("run.parked", describe_run(run, waiting))]


def wait_ended(wait: Wait | Handover) -> Event:
    if isinstance(wait, Handover):
        return _event("call.resolved", {"id": wait.id})
    return _event("confirmation.resolved", {"id": wait.id, "decision": wait.answer})


def resumed(run: Run) -> Event:
    return _event("run.resumed", _about(run))


def steered(by: Run) -> Event:
    return _event("run.steered", _about(by))


def ended(run: Run) -> Event:
    """The last event of a Run's own log."""
    if run.joined:
        return _event("run.joined", _about(run) | {"joined": run.joined})
    return Event(f"run.{run.status}", run.outcome or "")
