"""The plain types that the rest of Wisp passes around. Times are milliseconds since the epoch."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from functools import cached_property, lru_cache
from operator import add
from typing import Any, NamedTuple

from wisp.jsontext import Json, dumps


def now() -> int:
    return time.time_ns() // 1_000_000


@lru_cache(maxsize=1024)
def _second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def rfc3339(moment: int) -> str:
    return f"{_second(moment // 1000)}.{moment % 1000:03}Z"


def new_id(prefix: str) -> str:
    """Ids begin with the time, so that an index of them grows at one end."""
    return f"{prefix}_{now():011x}{os.urandom(8).hex()}"


class State(StrEnum):
    BOOTING = "booting"
    READY = "ready"
    LOGIN_REQUIRED = "login_required"
    PROXY_FAILED = "proxy_failed"
    ATTESTATION_FAILED = "attestation_failed"


class Verdict(StrEnum):
    PENDING = "pending"
    VERIFIED = "verified"
    GRACED = "graced"
    UNREACHABLE = "unreachable"
    REJECTED = "rejected"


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


class Decision(StrEnum):
    ALLOW = "allow"
    ASK = "ask"
    DENY = "deny"


class Role(StrEnum):
    USER = "user"
    ASSISTANT = "assistant"
    TOOL = "tool"
    NOTE = "note"  # reopens a turn after other turns; for the model, and not shown in history


TURN_OPENERS = frozenset({Role.USER, Role.NOTE})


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


class Image(NamedTuple):
    url: str  # data: or https:
    detail: str | None = None


class File(NamedTuple):
    url: str  # data:
    name: str


Part = str | Image | File


class Content(NamedTuple):
    """What a user said. With images or files, `parts` is all of it, and `text` has placeholders for them."""

    text: str
    parts: Sequence[Part] = ()
    third_party: bool = False  # some of it is not the owner's


@dataclass(frozen=True, eq=False)
class ToolSpec:
    """What a model or an owner is told about a tool. It gives no way to run it."""

    name: str
    description: str
    parameters: Json  # a JSON Schema
    connector: str | None = field(default=None, kw_only=True)  # if set, schema and results are not trusted
    read_only: bool = field(default=False, kw_only=True)

    @cached_property
    def size(self) -> int:
        """About how many characters it takes in a request, with the fields that an API wraps it in."""
        return len(dumps([self.name, self.description, self.parameters])) + 66


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str | None  # a JSON object, or None if the model wrote anything else


class Native(NamedTuple):
    """What only one API understands in a reply, such as signed reasoning. Only that API's module reads it.

    The items go back in their order, to the API and the model that made them and to no other.
    """

    api: str
    model: str
    items: Sequence[Any]
    prefix: str = ""  # a digest of the request that they answered, for a model that binds them to it


class Message(NamedTuple):
    position: int  # within its Session
    role: str
    text: str
    created_at: int
    parts: Sequence[Part] = ()  # as in Content; of a tool's result, only its images and files
    calls: Sequence[ToolCall] = ()
    call_id: str | None = None  # the call that a tool message answers
    native: Native | None = None
    failed: bool = False  # that call did not succeed


class Kept(NamedTuple):
    """The owner's words, or a skill, that compaction has carried over whole."""

    position: int
    role: str
    text: str


class Compaction(NamedTuple):
    """How a Session's history is shortened for the model. History itself is never changed.

    The numbers, except the last, are message positions.
    """

    summary: str = ""
    messages_from: int = 0  # the summary replaces the messages before this one
    pinned: int = -1  # except this one, which opens the turn that the summary ends inside
    whole_results_from: int = 0  # tool results before this one are clipped short
    attachments_from: int = 0  # images and files before this one are replaced by placeholders
    kept: tuple[Kept, ...] = ()
    max_result_chars: int | None = None  # for the other results and the summary; lasts for one request


class Limits(NamedTuple):
    """What a catalog states about a model, in tokens."""

    window: int | None = None
    output: int | None = None


class Model(NamedTuple):
    id: str
    context_window: int  # in tokens
    window_guessed: bool
    supports_tools: bool
    output_limit: int | None  # in tokens, if requests set one


class ModelRequest(NamedTuple):
    """What the channel is asked to send, in no provider's format."""

    model: str
    system: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec]
    params: Json  # the owner's modelParams, passed on unread
    max_calls: int = 1000  # any more tool calls in the reply are dropped
    output_limit: int | None = None  # the Model's


class Usage(NamedTuple):
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0  # a part of the input
    reasoning_tokens: int = 0  # a part of the output
    cost: float | None = None  # in US dollars, if the provider states it

    def plus(self, other: "Usage") -> "Usage":
        inputs, outputs, cached, reasoning = map(add, self[:4], other[:4])
        cost = self.cost if other.cost is None else round((self.cost or 0) + other.cost, 10)
        return Usage(inputs, outputs, cached, reasoning, cost)


class Finish(StrEnum):
    """How a reply ended."""

    COMPLETE = auto()
    LENGTH = auto()  # at a limit on tokens
    FILTERED = auto()  # by a filter, a refusal, or anything else that is not a normal end
    BAD_CALL = auto()  # with a tool call that the provider could not parse


class Reply(NamedTuple):
    """The model's answer to one request."""

    text: str
    calls: Sequence[ToolCall]
    native: Native | None
    finish: Finish
    model: str  # the one that answered, by the provider's account
    usage: Usage

    @property
    def is_refusal(self) -> bool:
        """Some filters refuse a request with status 200 and an empty answer."""
        return self.finish is Finish.FILTERED and not self.text


class Scope(StrEnum):
    RUN = "run"
    CONFIRM = "confirm"
    MONITOR = "monitor"


class Caller(NamedTuple):
    """Whose token a request came with: the owner's, or a Service Token."""

    id: str  # "NAME/RANDOM", so that a new token of the same name inherits nothing; the owner's is empty
    scopes: frozenset[str] = frozenset()
    projects: Sequence[str] = ()
    trusted: bool = False  # the owner vouches for what it sends

    @property
    def name(self) -> str:
        return name_of(self.id)


def name_of(caller_id: str) -> str:
    return caller_id.partition("/")[0] or "owner"


OWNER = Caller("", trusted=True)
ANONYMOUS = Caller("anonymous")  # on the routes that need no token


class ProjectSettings(NamedTuple):
    """A Project's own settings, laid over the config's."""

    bash_network: bool = False
    bash_read_only: bool = False
    bash_read_paths: Sequence[str] = ()
    bash_path: Sequence[str] = ()
    bash_repository: str | None = None
    memory: bool = False


class Rule(NamedTuple):
    tool: str
    decision: Decision
    project_root: str | None = None
    args: Json | None = None  # by argument, the values for which the Rule holds
    trusted_only: bool = False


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
