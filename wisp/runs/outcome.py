"""A Run as the API shows it: its outcome once it has ended, and what it waits for until then. No I/O."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from wisp.failures import RunFailure
from wisp.records.callers import name_of
from wisp.records.calls import Call, CallState
from wisp.records.clock import rfc3339
from wisp.records.model import Usage
from wisp.records.runs import CALLER_PREFIX, Run, Status
from wisp.runs.lifecycle import Ending, status_of
from wisp.text import jsontext
from wisp.text.jsontext import Json

_MONITORED = (
    "runId", "sessionId", "status", "createdAt", "endedAt", "token", "retryOf", "parentRunId", "joined",
    "model", "usage",
)  # fmt: skip


@dataclass(slots=True)
class Outcome:
    """What a Run has to show so far, apart from its calls and artifacts, which are rows of their own."""

    text: str = ""
    truncated: bool = False
    model: str | None = None
    usage: Usage = field(default_factory=Usage)
    warnings: list[Json] = field(default_factory=list)
    structured: Json | None = None  # a value that satisfies the Run's outputSchema

    @classmethod
    def of(cls, run: Run) -> "Outcome":
        """Read back what `to_json` stored of a Run that has not ended."""
        stored = json.loads(run.outcome or "")
        usage = stored["usage"]
        return cls(
            text=stored["output"]["text"],
            truncated=stored["output"]["truncated"],
            model=stored["model"],
            usage=Usage(
                usage["inputTokens"],
                usage["outputTokens"],
                usage["cachedInputTokens"],
                usage["reasoningTokens"],
                usage.get("cost"),
                usage.get("estimated", False),
            ),
            warnings=stored["warnings"],
        )

    def warn(self, code: str, *names: str) -> None:
        for name in names:
            if (warning := {"code": code, "name": name}) not in self.warnings:
                self.warnings.append(warning)

    def to_json(
        self, run: Run, ending: Ending, calls: Iterable[Call] = (), artifacts: Sequence[str] = ()
    ) -> str:
        outcome: Json = {
            "runId": run.id,
            "sessionId": run.session_id,
            "status": status_of(ending),
            "output": {"text": self.text, "truncated": self.truncated},
            "toolCalls": [describe_call(call) for call in calls if call.state == CallState.DONE],
            "usage": describe_usage(self.usage),
            "artifacts": artifacts,
            "model": self.model,
            "warnings": self.warnings,
            **_describe_origin(run),
        }
        if ending is Status.COMPLETED and self.structured is not None:
            outcome["output"]["structured"] = self.structured
        if isinstance(ending, RunFailure):
            message = str(ending)
            if ending.diagnostics:
                message += f" For the proxy's own words: wisp runs show {run.id} --diagnostics"
            outcome["failure"] = {"reason": ending.reason, "message": message}
            if ending.final:
                outcome["failure"]["final"] = True
        if run.ended_at:
            outcome["endedAt"] = rfc3339(run.ended_at)
        return jsontext.dumps(outcome)


def _describe_origin(run: Run) -> Json:
    origin = {
        "createdAt": rfc3339(run.created_at),
        "token": name_of(run.sender),
        "externalKey": run.external_key,
    }
    if run.retry_of:
        origin["retryOf"] = run.retry_of
    if run.parent_run_id:
        origin["parentRunId"] = run.parent_run_id
    return origin


def describe_usage(usage: Usage) -> Json:
    described: Json = {
        "inputTokens": usage.input_tokens,
        "outputTokens": usage.output_tokens,
        "cachedInputTokens": usage.cached_tokens,
        "reasoningTokens": usage.reasoning_tokens,
        "totalTokens": usage.total_tokens,
    }
    if usage.cost is not None:
        described["cost"] = usage.cost
    if usage.estimated:
        described["estimated"] = True
    return described


def describe_call(call: Call) -> Json:
    described: Json = {
        "name": call.tool,
        "args": call.argument_types,
        "ok": call.ok,
        "durationMs": call.duration_ms,
        "decision": call.decision,
    }
    if call.grant is not None:
        described["granted"] = True
    if call.wait:
        described["confirmation"] = call.wait.decided()
    return described


def describe_run(run: Run, waiting: Sequence[Call] = ()) -> Json:
    if run.ended_at and run.outcome:
        return dict(json.loads(run.outcome))
    view: Json = {"runId": run.id, "sessionId": run.session_id, "status": run.status}
    if run.status == Status.PARKED:
        view["confirmations"] = [
            describe_confirmation(run, call) for call in waiting if not call.is_handed_over
        ]
        if handed_over := [describe_handover(run, call) for call in waiting if call.is_handed_over]:
            view["calls"] = handed_over
    return view | _describe_origin(run)


def for_monitor(view: Json) -> Json:
    """What the `monitor` scope sees of a Run's view. A field that is added there stays hidden here."""
    shown = {name: view[name] for name in _MONITORED if name in view}
    if failure := view.get("failure"):
        shown["failure"] = {name: failure[name] for name in ("reason", "message", "final") if name in failure}
    if "warnings" in view:  # a warning's name may be a file's
        codes = dict.fromkeys(warning["code"] for warning in view["warnings"])
        shown["warnings"] = [{"code": code, "name": ""} for code in codes]
    return shown


def as_joined(view: Json, steer: Run) -> Json:
    """A Run's view, as shown for one that has joined it. Its usage is told once, and so not here."""
    own: Json = {
        "runId": steer.id,
        "joined": view["runId"],
        "createdAt": rfc3339(steer.created_at),
        "token": name_of(steer.sender),
    }
    return view | own | ({"usage": describe_usage(Usage())} if "usage" in view else {})


def describe_handover(run: Run, call: Call) -> Json:
    assert call.handover
    return {
        "id": call.handover.id,
        "name": call.tool.removeprefix(CALLER_PREFIX),
        "toolCallId": call.id,
        "args": json.loads(call.handover.arguments or "{}"),
        "claimed": call.handover.claimed,
        "expiresAt": rfc3339(run.expires_at or 0),
    }


def describe_confirmation(run: Run, call: Call) -> Json:
    assert call.wait
    described: Json = {
        "id": call.wait.id,
        "toolName": call.tool,
        "toolCallId": call.id,
        "args": json.loads(call.arguments or "{}"),
        "decisions": ["approve", "deny", "allow_project", "allow_global"],
        "expiresAt": rfc3339(run.expires_at or 0),
    }
    if taint := call.wait.tainted_by:
        described |= {"decisions": ["approve", "deny"], "taintedBy": taint._asdict()}
    if preview := call.wait.preview:
        described["preview"] = {"diff": preview.diff}
        if preview.truncated:
            described["preview"]["truncated"] = True
    return described
