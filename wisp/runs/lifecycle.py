"""A Run's states, and the moves between them. No I/O.

A new Run has no status until it is on disk. It is stored as `queued` only if it has to wait, so a Run that
can start at once saves a commit. It can fail or be cancelled at any point, but only a running one completes.
A running one parks when a call waits and none can run, and runs again when the last wait has ended.

An ended Run never moves again. A turn that failed is continued by a new Run, unless `is_final` says that
another attempt would end the same way, or that the provider has forbidden one.
"""

import json

from wisp.failures import FINAL_REASONS, Reason, RunFailure
from wisp.records.clock import new_id, now
from wisp.records.runs import Run, Status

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
        external_key=failed.external_key,
        options=failed.options,
    )


def status_of(ending: Ending) -> Status:
    return Status.FAILED if isinstance(ending, RunFailure) else ending


def is_final(run: Run) -> bool:
    """Whether an ended Run is its turn's last."""
    if run.status != Status.FAILED:
        return True
    failure = json.loads(run.outcome or "")["failure"]
    return failure["reason"] in FINAL_REASONS or "final" in failure
