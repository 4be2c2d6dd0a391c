"""What a tool is. Only the toolbox runs one."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from wisp.project.instructions import Project
from wisp.project.survey import Sighting
from wisp.project.taint import SessionTaint
from wisp.project.trust import Trust
from wisp.project.turn_record import TurnRecord
from wisp.records.calls import Handover, Preview, Result
from wisp.records.model import ToolSpec
from wisp.records.rules import ProjectSettings
from wisp.records.taint import Taint
from wisp.text.jsontext import Json
from wisp.text.schema import Checker


@dataclass
class Workspace:
    """What the calls of one Run share."""

    project: Project
    settings: ProjectSettings
    max_result_chars: int  # a longer result loses its middle
    trust: Trust
    record: TurnRecord
    taint: SessionTaint
    warn: Callable[[str, str], None]  # adds a warning, by its code and name, to the Run's outcome
    caller_id: str  # who started the Run
    tools_for_children: Sequence[ToolSpec] = ()
    cleanup: AsyncExitStack = field(default_factory=AsyncExitStack)  # closed when the Run ends
    scratch: str | None = None  # the folder behind the shell's /tmp, once a command has needed it
    scratch_bytes: int = 0  # what it held after the last command
    lost_scratch: bool = False  # it was removed while the Run was parked, and the model has yet to be told
    sighting: Sighting | None = None  # what the record saw just before the present command
    masked: Sequence[str] = ()  # the secrets that its sandbox hides
    # Gives watchers the present command's latest output, and the number of characters skipped before it.
    show_output: Callable[[str, int], None] = lambda text, skipped: None
    # The toolbox sets these two for each call of a tool that has a `check`.
    knows: Callable[[str], bool] = lambda _: False  # whether the model knew all of a file, by its fingerprint
    approved: Preview | None = None  # what a person was shown
    call_meta: Json = field(default_factory=dict)  # set for each call of a Connector's tool: whose call it is


class Draft(NamedTuple):
    """A file as the earlier calls of a step would leave it."""

    data: bytes
    is_known: bool  # to the model, all of it


class Rehearsal(NamedTuple):
    """A step's calls are checked in order before any runs, so each check leaves its effect for the next."""

    drafts: dict[str, Draft]  # by resolved path
    may_read: bool  # the Rules let the model read the call's path without asking


@dataclass(frozen=True, eq=False)
class Tool(ToolSpec):
    """`run` raises ToolError when the call fails."""

    run: Callable[[Workspace, Json], Awaitable[Result | Handover]]
    instructions: str = ""  # what its Connector's server says about all of its tools
    # Whose text its results are, if the owner does not vouch for it. This is asked each time, since the owner
    # may stop trusting a Connector while a Run goes on.
    taint: Callable[[], Taint | None] = lambda: None
    checks_arguments: bool = False  # itself; otherwise `run` gets only those that `parameters` accepts
    needs_allow: bool = False  # where the Rules say `ask`, it is not offered
    always_allowed: bool = False  # whatever the Rules say, since it only tells of other tools
    hands_over: bool = False  # `run` gives a Handover, so its calls come after the others of their step
    ends_turn: bool = False  # it acts on nothing, and its Result holds the turn's answer
    # Runs before a person is asked, and changes nothing. It raises ToolError if the call could not run. If it
    # gives a Preview, `run` must fail unless the Preview's basis still holds.
    check: Callable[[Workspace, Json, Rehearsal], Awaitable[Preview | None]] | None = None

    @property
    def acts(self) -> bool:
        """Whether it may write or send."""
        return self.sends or not (self.read_only or self.ends_turn)

    @cached_property
    def checker(self) -> Checker:
        return Checker(self.parameters, "the arguments")


def parameters(required: Json, **optional: Json) -> Json:
    """The schema of a built-in tool's arguments, from the schema of each."""
    return {
        "type": "object",
        "properties": required | optional,
        "required": list(required),
        "additionalProperties": False,
    }
