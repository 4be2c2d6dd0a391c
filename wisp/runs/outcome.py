"""A Run's outcome, as it builds up. No I/O."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from wisp import jsontext
from wisp.failures import FINAL_REASONS, Reason, RunFailure
from wisp.jsontext import Json
from wisp.records import CallRecord, Run, Status, rfc3339


class Ending(NamedTuple):
    status: Status
    failure: RunFailure | None = None

    @classmethod
    def failed(cls, reason: Reason, detail: str = "") -> "Ending":
        return cls(Status.FAILED, RunFailure(reason, detail))


COMPLETED = Ending(Status.COMPLETED)
CANCELLED = Ending(Status.CANCELLED)
SHUTDOWN = Ending.failed(Reason.SHUTDOWN)
UNWRITABLE = Ending.failed(Reason.INTERNAL, "the home cannot be written: is its disk full?")


@dataclass(slots=True)
class Tally:
    text: str = ""
    truncated: bool = False
    model: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    tool_calls: list[Json] = field(default_factory=list)
    artifacts: list[str] = field(default_factory=list)
    warnings: list[Json] = field(default_factory=list)

    @classmethod
    def carried_from(cls, earlier: Run) -> "Tally":
        """The start of a Run that continues a turn: its tool calls and artifacts are the whole turn's."""
        outcome = json.loads(earlier.outcome or "{}")
        return cls(tool_calls=outcome["toolCalls"], artifacts=outcome["artifacts"])

    def warn(self, code: str, names: list[str]) -> None:
        self.warnings += [{"code": code, "name": name} for name in names]

    def outcome(self, run: Run, ending: Ending, under_way: Sequence[CallRecord] = ()) -> str:
        outcome: Json = {
            "runId": run.id,
            "sessionId": run.session_id,
            "status": ending.status,
            "output": {"text": self.text, "truncated": self.truncated},
            "toolCalls": [*self.tool_calls, *map(call_entry, under_way)],
            "usage": {
                "inputTokens": self.input_tokens,
                "outputTokens": self.output_tokens,
                "totalTokens": self.input_tokens + self.output_tokens,
            },
            "artifacts": self.artifacts,
            "model": self.model,
            "warnings": self.warnings,
            "createdAt": rfc3339(run.created_at),
        }
        if ending.failure:
            outcome["failure"] = {"reason": ending.failure.reason, "message": str(ending.failure)}
        if run.retry_of:
            outcome["retryOf"] = run.retry_of
        return jsontext.dumps(outcome)


def call_entry(record: CallRecord) -> Json:
    return {
        "name": record.tool,
        "args": record.args,
        "ok": record.ok,
        "durationMs": record.duration_ms,
        "decision": record.decision,
    }


def is_final(run: Run) -> bool:
    """Whether an ended Run is its turn's last."""
    return run.status != Status.FAILED or json.loads(run.outcome or "")["failure"]["reason"] in FINAL_REASONS
