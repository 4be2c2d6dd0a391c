"""A tool call, as the one row that holds its state. `runs/calls.py` has the moves between the states."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from wisp.records.messages import File, Image
from wisp.records.rules import Decision
from wisp.records.seen import Seen
from wisp.records.taint import Taint
from wisp.text.jsontext import Json


class CallState(StrEnum):
    PLANNED = "planned"  # the model has made it
    WAITING = "waiting"  # for whoever its Wait names
    READY = "ready"  # nothing is left to wait for
    STARTED = "started"  # it may be acting
    HANDED_OVER = "handed_over"  # it may be acting elsewhere, and its result is awaited
    ANSWERED = "answered"  # that result is on its row
    DONE = "done"  # its result is in history, and its row in the audit
    VOID = "void"  # it never acted, and never will


class WaitReason(StrEnum):
    PERSON = "person"  # who decides whether the call may run; the API calls this wait a Confirmation
    CALLER = "caller"  # who carries out a call to one of its own tools
    CHILD = "child"  # a Run that carries out a call to `agent_run`


class Preview(NamedTuple):
    """What a call would do, for the person who decides on it."""

    diff: str
    basis: str  # stands for the state of things in which that is true; only the tool reads it
    truncated: bool = False


class Wait(NamedTuple):
    """Why a call cannot run yet. It stays on the call for good, so that its answer can be repeated."""

    reason: str
    id: str
    answer: str | None = None  # for a person, their decision
    note: str | None = None  # what they add, for the model
    by: str | None = None
    on_behalf_of: str | None = None  # the person for whom `by` says that it answers
    event_id: int = 0  # of the event that told of the answer
    preview: Preview | None = None  # like `note`, kept only while the call may yet run
    tainted_by: Taint | None = None  # if the Rules would otherwise have allowed the call

    def decided(self) -> Json:
        """As an outcome and the audit tell of it."""
        told = {"decision": self.answer, "by": self.by}
        return told | {"onBehalfOf": self.on_behalf_of} if self.on_behalf_of else told

    @property
    def approves(self) -> bool:
        approvals = "approve", "allow_project", "allow_global"
        return self.reason == WaitReason.PERSON and self.answer in approvals


class Diff(NamedTuple):
    """What a call did to a file, for whoever watches the Run."""

    text: str
    truncated: bool = False


class Result(NamedTuple):
    """What a tool gives back."""

    text: str
    attachments: Sequence[Image | File] = ()  # shown to the model after the text, which should name them
    answer: Json | None = None  # the value with which the turn ends
    seen: Seen | None = None  # what the model now knows of a file
    diff: Diff | None = None


class Handover(NamedTuple):
    """The wait for the result of a call that has started, and that is carried out elsewhere."""

    id: str  # of a child, that of its turn
    reason: str
    arguments: str | None = None  # like `result`, kept only until the call is done
    claimed: bool = False  # the caller has taken the call, or the child is on disk
    digest: str | None = None  # of the answer, by which a repeat of it is known
    event_id: int = 0  # of the event that told of the answer
    result: Result | None = None


class Call(NamedTuple):
    turn_id: str
    number: int  # within its turn, from 0
    step: int  # the number of the first call of the same reply
    run_id: str
    id: str  # the model's
    state: str = CallState.PLANNED
    # What may be said of it outside the conversation, once the toolbox has looked at it.
    tool: str = "unknown"  # a declared name, since an invented one might quote the conversation
    argument_types: Mapping[str, str] = {}
    decision: str = Decision.DENY
    started_at: int = 0
    duration_ms: int = 0
    ok: bool = False
    grant: int | None = None  # the index of the turn's grant that it uses
    wait: Wait | None = None
    handover: Handover | None = None
    # What the model wrote, which is kept only while the call may yet run.
    name: str = ""
    arguments: str | None = None  # as in ToolCall; of a call that has waited, exactly those that were shown
    refusal: str | None = None  # why it will not run, if that was known before anyone was asked

    @property
    def is_handed_over(self) -> bool:
        return self.state in (CallState.HANDED_OVER, CallState.ANSWERED)

    @property
    def is_for_a_child(self) -> bool:
        return self.handover is not None and self.handover.reason == WaitReason.CHILD
