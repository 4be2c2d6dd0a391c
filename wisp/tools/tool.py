"""What a tool is. Only the toolbox calls one."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

from wisp.jsontext import Json
from wisp.project import Project


class Result(NamedTuple):
    text: str
    artifact: str | None = None  # the file that was changed, relative to the Project


@dataclass(frozen=True, eq=False)
class Tool:
    """`run` gets arguments that `parameters` accepts, and raises ToolError when the call fails."""

    name: str
    description: str
    parameters: Json
    run: Callable[[Project, Json], Awaitable[Result]]
    read_only: bool = False
    connector: str | None = None  # a Connector's schemas are never run, and its results are sanitised
