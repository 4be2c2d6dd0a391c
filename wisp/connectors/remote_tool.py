"""What a Connector offers to a Run."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from wisp.jsontext import Json


@dataclass(frozen=True, eq=False)
class RemoteTool:
    """`name` is the alias. `call` gives the result's text, or raises ToolError."""

    connector: str
    name: str
    description: str
    parameters: Json
    read_only: bool
    call: Callable[[Json], Awaitable[str]]
