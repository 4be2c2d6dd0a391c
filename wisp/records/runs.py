"""Sessions and their Runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from wisp.records.model import Usage
from wisp.records.rules import Grant
from wisp.records.taint import Taint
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
    tainted_by: Taint | None = None  # the first text its model was shown that the owner does not vouch for
    creator: str = ""  # a Caller's id
    parent_id: str | None = None  # of a child's Session, that of the Run which made it
    parent_run_id: str | None = None
    usage: Usage = Usage()  # of its Runs that have ended
    metadata: Mapping[str, str] = {}  # its creator's own labels, which the model never sees
    instructions: str = ""  # for the model, after the Project's


class CallerTool(NamedTuple):
    """A function of the caller's own, as its request declares it."""

    name: str
    description: str
    input_schema: Json
    trusted: bool  # the caller vouches for its results
    read_only: bool = False
    trusted_only: bool | None = None  # as in a Rule


CALLER_PREFIX = "caller__"  # of the name by which the model, the Rules and the audit know a CallerTool


class Options(NamedTuple):
    """What a request may add to its message. They hold for every Run of its turn."""

    output_schema: Json | None = None
    model_params: Json | None = None
    max_steps: int | None = None
    max_total_tokens: int | None = None
    max_cost: float | None = None
    timeout_ms: int | None = None
    grants: Sequence[Grant] = ()
    tools: Sequence[CallerTool] = ()
    steer: bool = False  # a live Run may take the message in
    only_tools: Sequence[str] | None = None  # the names that a child's parent has narrowed its tools to
    traceparent: str | None = None  # the trace that its Runs are a part of


@dataclass(slots=True)
class Spent:
    """How much of its limits and ceilings a Run has used. Its tokens and cost are in its outcome."""

    requests: int = 0  # for a step, so without those for a summary
    replies: int = 0  # that called tools
    calls: int = 0
    misses: int = 0  # of its outputSchema
    seconds: float = 0
    until: int = 0  # the time up to which this counts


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
    mode: str = Mode.POLICY
    sender: str = ""  # the id of the Caller who started it, whose key it holds and whose tokens it spends
    session_creator: str = ""  # a copy of its Session's `creator`, so that an index can list a token's Runs
    external_key: str | None = None  # a copy of its Session's
    parent_run_id: str | None = None  # of a child
    joined: str | None = None  # the turn that took its message in, for which it stands from then on
    status: str | None = None  # None until the Run is on disk
    ended_at: int | None = None
    expires_at: int | None = None  # when its latest park times out
    last_event_id: int | None = None  # of the event that told of its ending, or of its latest park
    outcome: str | None = None  # JSON; until the Run ends, what a crash would leave, less calls and artifacts
    diagnostics: str | None = None  # JSON; the provider's own words, if it failed the Run
    spent: Spent | None = None  # as of its latest park
    options: Options = Options()
