"""What a tool is. Built-in tools and Connectors make them, and only the toolbox runs one."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

from wisp.project.instructions import Project
from wisp.project.trust import Trust
from wisp.records.messages import File, Image
from wisp.records.model import ToolSpec
from wisp.records.rules import ProjectSettings
from wisp.text.jsontext import Json


@dataclass
class Workspace:
    """What the calls of one Run share."""

    project: Project
    settings: ProjectSettings
    max_result_chars: int  # a longer result loses its middle
    trust: Trust
    warn: Callable[[str, str], None]  # adds a warning, by its code and name, to the Run's outcome
    cleanup: AsyncExitStack = field(default_factory=AsyncExitStack)  # closed when the Run ends
    scratch: str | None = None  # the folder behind the shell's /tmp, once a command has needed it


class Result(NamedTuple):
    text: str
    artifact: str | None = None  # the file that was changed, relative to the Project
    attachments: Sequence[Image | File] = ()  # shown to the model after the text, which should name them


@dataclass(frozen=True, eq=False)
class Tool(ToolSpec):
    """`run` gets arguments that `parameters` accepts, and raises ToolError when the call fails."""

    run: Callable[[Workspace, Json], Awaitable[Result]]
    instructions: str = ""  # what its Connector's server says about all of its tools
