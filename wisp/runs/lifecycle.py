"""A Run's life: its states, the moves between them, and the outcome that it ends with. No I/O.

A new Run has no status until it is on disk. It is stored as `queued` only if it has to wait, so a Run that
can start at once saves a commit. It can fail or be cancelled at any point, but only a running one completes.
A running one parks to wait for a person's decisions, and runs again when it has them all.

An ended Run never moves again. A turn that failed is continued by a new Run, unless `is_final` says that
another attempt would end the same way.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from wisp.failures import FINAL_REASONS, Reason, RunFailure
from wisp.records.clock import new_id, now, rfc3339
from wisp.records.model import Usage
from wisp.records.runs import CallRecord, Confirmation, Run, Status
from wisp.text import jsontext
from wisp.text.jsontext import Json

TRANSITIONS: dict[str | None, set[Status]] = {
    None: {Status.QUEUED, Status.RUNNING, Status.FAILED, Status.CANCELLED},
    Status.QUEUED: {Status.RUNNING, Status.FAILED, Status.CANCELLED},
    Status.PARKED: {Status.RUNNING, Status.FAILED, Status.CANCELLED},
    Status.RUNNING: {Status.PARKED, Status.COMPLETED, Status.FAILED, Status.CANCELLED},
    Status.COMPLETED: set(),
    Status.FAILED: set(),
    Status.CANCELLED: set(),
}

Ending = Status | RunFailure  # `completed`, `cancelled`, or why the Run failed

SHUTDOWN = RunFailure(Reason.SHUTDOWN)
UNWRITABLE = RunFailure(Reason.INTERNAL, "the home cannot be written: is its disk full?")

_COUNTS = ("inputTokens", "outputTokens", "cachedInputTokens", "reasoningTokens")  # in the order of Usage


def move(run: Run, status: Status) -> Run:
    """The only way in which a Run's status changes."""
    if status not in TRANSITIONS[run.status]:
        raise ValueError(f"a Run cannot go from {run.status} to {status}")
    return run._replace(status=status)


def next_attempt(failed: Run, sender: str) -> Run:
    """The Run that continues a failed one's turn, as its request asked."""
    return Run(
        new_id("run"),
        failed.session_id,
        failed.turn_id,
        now(),
        retry_of=failed.id,
        model_preference=failed.model_preference,
        mode=failed.mode,
        sender=sender,
        session_creator=failed.session_creator,
        options=failed.options,
    )


def status_of(ending: Ending) -> Status:
    return Status.FAILED if isinstance(ending, RunFailure) else ending


def is_final(run: Run) -> bool:
    """Whether an ended Run is its turn's last."""
    return run.status != Status.FAILED or json.loads(run.outcome or "")["failure"]["reason"] in FINAL_REASONS


@dataclass(slots=True)
class Outcome:
    """What a Run has to show so far."""

    text: str = ""
    truncated: bool = False
    model: str | None = None
    usage: Usage = field(default_factory=Usage)
    calls: list[Json] = field(default_factory=list)
    artifacts: list[str] = field(default_factory=list)
    warnings: list[Json] = field(default_factory=list)
    structured: Json | None = None  # a value that satisfies the Run's outputSchema

    @classmethod
    def of(cls, run: Run) -> "Outcome":
        """Read back what `to_json` stored."""
        stored = json.loads(run.outcome or "")
        output, usage = stored["output"], stored["usage"]
        return cls(
            text=output["text"],
            truncated=output["truncated"],
            model=stored["model"],
            usage=Usage(*[usage.get(name, 0) for name in _COUNTS])._replace(cost=usage.get("cost")),
            calls=stored["toolCalls"],
            artifacts=stored["artifacts"],
            warnings=stored["warnings"],
        )

    def continued(self) -> "Outcome":
        """Where the turn's next Run starts: tool calls and artifacts are reported for the whole turn."""
        return Outcome(calls=self.calls, artifacts=self.artifacts)

    def add_usage(self, usage: Usage) -> None:
        self.usage = self.usage.plus(usage)

    def warn(self, code: str, *names: str) -> None:
        for name in names:
            if (warning := {"code": code, "name": name}) not in self.warnings:
                self.warnings.append(warning)

    def to_json(self, run: Run, ending: Ending, under_way: Sequence[CallRecord] = ()) -> str:
        outcome: Json = {
            "runId": run.id,
            "sessionId": run.session_id,
            "status": status_of(ending),
            "output": {"text": self.text, "truncated": self.truncated},
            "toolCalls": [*self.calls, *map(describe_call, under_way)],
            "usage": describe_usage(self.usage),
            "artifacts": self.artifacts,
            "model": self.model,
            "warnings": self.warnings,
            "createdAt": rfc3339(run.created_at),
        }
        if ending is Status.COMPLETED and self.structured is not None:
            outcome["output"]["structured"] = self.structured
        if isinstance(ending, RunFailure):
            more = (
                f" For the proxy's own words: wisp runs show {run.id} --diagnostics"
                if ending.diagnostics
                else ""
            )
            outcome["failure"] = {"reason": ending.reason, "message": f"{ending}{more}"}
        if run.retry_of:
            outcome["retryOf"] = run.retry_of
        return jsontext.dumps(outcome)


def describe_usage(usage: Usage) -> Json:
    described: Json = dict(
        zip(_COUNTS, usage, strict=False), totalTokens=usage.input_tokens + usage.output_tokens
    )
    return described if usage.cost is None else described | {"cost": usage.cost}


def describe_call(record: CallRecord) -> Json:
    return {
        "name": record.tool,
        "args": record.args,
        "ok": record.ok,
        "durationMs": record.duration_ms,
        "decision": record.decision,
        **({"confirmation": record.confirmation} if record.confirmation else {}),
    }


def describe_run(run: Run) -> Json:
    if run.ended_at and run.outcome:
        return dict(json.loads(run.outcome))
    view: Json = {"runId": run.id, "sessionId": run.session_id, "status": run.status}
    if run.status == Status.PARKED:
        waiting = (each for each in confirmations_of(run) if not each.decision)
        view["confirmations"] = [describe_confirmation(run, each) for each in waiting]
    view["createdAt"] = rfc3339(run.created_at)
    return view | {"retryOf": run.retry_of} if run.retry_of else view


def describe_confirmation(run: Run, confirmation: Confirmation) -> Json:
    return {
        "id": confirmation.id,
        "toolName": confirmation.tool,
        "toolCallId": confirmation.call_id,
        "args": confirmation.arguments,
        "expiresAt": rfc3339(run.expires_at or 0),
    }


def confirmations_of(run: Run) -> list[Confirmation]:
    return [Confirmation(*each) for each in json.loads(run.confirmations or "[]")]


def with_confirmations(run: Run, confirmations: Iterable[Confirmation]) -> Run:
    return run._replace(confirmations=jsontext.dumps(list(confirmations)))


def without_arguments(run: Run) -> Run:
    """Once a Run has left a park, its confirmations are kept only to answer a decision that comes again."""
    return with_confirmations(
        run, (each._replace(arguments=None, reason=None) for each in confirmations_of(run))
    )
