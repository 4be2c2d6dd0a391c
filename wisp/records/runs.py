"""Sessions and their Runs."""

from enum import StrEnum
from typing import NamedTuple

from wisp.text.jsontext import Json


class Status(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    PARKED = "parked"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Mode(StrEnum):
    """What becomes of a call whose Decision is `ask`."""

    POLICY = "policy"  # it is refused
    INTERACTIVE = "interactive"  # the Run parks, and its caller is asked
    WEBHOOK = "webhook"  # the Run parks, and its caller waits while someone else is asked


class Session(NamedTuple):
    id: str
    project_root: str
    origin: str
    external_key: str | None
    title: str | None
    created_at: int
    updated_at: int
    tainted: bool = False  # its model has been shown text that the owner does not vouch for
    creator: str = ""  # a Caller's id


class Run(NamedTuple):
    """One attempt at a turn. A turn is a message and all that follows from it; its id is its first Run's."""

    id: str
    session_id: str
    turn_id: str
    created_at: int
    retry_of: str | None = None
    key: str | None = None  # on a turn's first Run alone
    fingerprint: str | None = None  # of the request that came with the key
    model_preference: str | None = None
    status: str | None = None  # None until the Run is on disk
    ended_at: int | None = None
    last_event_id: int | None = None
    outcome: str | None = None  # JSON; until the Run ends, the outcome that a crash would leave
    diagnostics: str | None = None  # JSON; the provider's own words, if it failed the Run
    mode: str = Mode.POLICY
    expires_at: int | None = None  # when its latest park times out
    confirmations: str | None = None  # JSON; all that it has asked for
    sender: str = ""  # the id of the Caller who started it, whose key it holds and whose tokens it spends
    session_creator: str = ""  # a copy of its Session's `creator`, so that an index can list a token's Runs
    options: str | None = None  # JSON; the turn's `outputSchema`, `limits` and `modelParams`
    spent: str | None = None  # JSON; how much of its limits it had used when it last parked


class Confirmation(NamedTuple):
    """A request for a person's decision on one call."""

    id: str
    call_id: str
    tool: str
    arguments: Json | None  # exactly those that would run; None once the Run has left that park
    decision: str | None = None
    reason: str | None = None
    by: str | None = None
    event_id: int = 0  # of the event that told of the decision


class CallRecord(NamedTuple):
    """All that is said about a tool call outside the conversation. `args` holds types, not values."""

    session_id: str
    run_id: str
    at: int
    tool: str
    args: dict[str, str]
    decision: str
    ok: bool = False
    duration_ms: int = 0
    confirmation: dict[str, str | None] | None = None  # a person's `decision`, and who it was `by`
