"""A tool that a Connector's server offers."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from wisp.records.calls import Result
from wisp.records.model import ToolSpec
from wisp.text.jsontext import Json


@dataclass(frozen=True, eq=False)
class RemoteTool(ToolSpec):
    call: Callable[[Json], Awaitable[Result]]  # raises ToolError when the call fails
    instructions: str  # what the server says about all of its tools
