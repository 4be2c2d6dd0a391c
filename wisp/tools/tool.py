"""What a tool is. Only the toolbox runs one."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import cached_property

from wisp.project.changes.records import TurnRecord
from wisp.project.instructions import Project
from wisp.project.trust import Trust
from wisp.records.calls import Result
from wisp.records.model import ToolSpec
from wisp.records.rules import ProjectSettings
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
    warn: Callable[[str, str], None]  # adds a warning, by its code and name, to the Run's outcome
    cleanup: AsyncExitStack = field(default_factory=AsyncExitStack)  # closed when the Run ends
    scratch: str | None = None  # the folder behind the shell's /tmp, once a command has needed it


@dataclass(frozen=True, eq=False)
class Tool(ToolSpec):
    """`run` raises ToolError when the call fails."""

    run: Callable[[Workspace, Json], Awaitable[Result]]
    instructions: str = ""  # what its Connector's server says about all of its tools
    # Whether what it shows the model is text that the owner does not vouch for. This is asked each time,
    # since the owner may stop trusting a Connector while a Run goes on.
    taints: Callable[[], bool] = lambda: False
    checks_arguments: bool = False  # itself; otherwise `run` gets only those that `parameters` accepts
    ends_turn: bool = False  # it acts on nothing, and its Result holds the turn's answer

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
