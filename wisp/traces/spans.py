"""What is told of a Run, in the names of OpenTelemetry's conventions for generative AI.

A span is made when its work has ended, from what the Run's rows hold. Its ids follow from the Run's, so a
trace stays whole across a park and a restart, and a Run carries nothing while traces are off.
"""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from wisp.records.callers import name_of
from wisp.records.calls import Call
from wisp.records.clock import now
from wisp.records.model import Usage
from wisp.records.runs import Run

Attributes = Mapping[str, str | int | None]

_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")


class Span(NamedTuple):
    trace_id: str
    id: str
    parent_id: str
    name: str
    began: int
    ended: int
    attributes: Attributes  # it has failed if it has an `error.type`
    is_request: bool = False


export: Callable[[Span], None] | None = None  # set while traces are on


def accept(traceparent: str | None) -> str | None:
    """A request's header, if it is well-formed and there is a use for it."""
    return traceparent if export and traceparent and _TRACEPARENT.fullmatch(traceparent) else None


def traceparent_under(run: Run, call: Call) -> str | None:
    """For the child that carries out a call."""
    if not export:
        return None
    trace_id, _, flags = _context(run)
    return f"00-{trace_id}-{_span_id(run, call)}-{flags}"


def run_ended(run: Run, usage: Usage, failure: str | None) -> None:
    if export:
        attributes = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": "wisp",
            "wisp.run.status": run.status,
            "wisp.run.retry_of": run.retry_of,
            "wisp.token": name_of(run.sender),
            "error.type": failure,
        }
        times = run.created_at, run.ended_at or now()
        _add(run, _span_id(run), _context(run)[1], "invoke_agent wisp", times, attributes | _tokens(usage))


def request_ended(run: Run, began: int, model: str | None, usage: Usage, more: Attributes) -> None:
    attributes = {"gen_ai.operation.name": "chat", "gen_ai.request.model": model, **_tokens(usage), **more}
    name = f"chat {model}" if model else "chat"
    _add(run, os.urandom(8).hex(), _span_id(run), name, (began, now()), attributes, is_request=True)


def call_ended(run: Run, call: Call) -> None:
    if export:
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": call.tool,
            "wisp.decision": call.decision,
            "error.type": None if call.ok else "tool_error",
        }
        times = call.started_at, call.started_at + call.duration_ms
        _add(run, _span_id(run, call), _span_id(run), f"execute_tool {call.tool}", times, attributes)


def wait_ended(run: Run, began: int, reason: str) -> None:
    if export:
        attributes = {"wisp.wait.reason": reason}
        _add(run, os.urandom(8).hex(), _span_id(run), f"wait {reason}", (began, now()), attributes)


def _add(
    run: Run,
    span_id: str,
    parent_id: str,
    name: str,
    times: tuple[int, int],
    attributes: Attributes,
    is_request: bool = False,
) -> None:
    trace_id, _, flags = _context(run)
    if export and int(flags, 16) & 1:  # the caller's own tracer may have chosen not to sample it
        attributes = {"gen_ai.conversation.id": run.session_id, "wisp.run.id": run.id, **attributes}
        export(Span(trace_id, span_id, parent_id, name, *times, attributes, is_request))


def _context(run: Run) -> tuple[str, str, str]:
    """The trace's id, the id of the span above the Run's, and the trace's flags."""
    if not run.options.traceparent:
        return _digest(run.id)[:32], "", "01"
    _, trace_id, parent_id, flags = run.options.traceparent.split("-")
    return trace_id, parent_id, flags


def _span_id(run: Run, call: Call | None = None) -> str:
    return _digest(f"{run.id}/{call.number if call else ''}")[:16]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _tokens(usage: Usage) -> dict[str, int]:
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
    }
