"""Translates a server's tools from MCP to the definitions that a model is given.

A server's schemas are untrusted, so none is ever used to validate, and no `$ref` in one is fetched.
"""

import hashlib
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from wisp.connectors.mcp import McpError
from wisp.connectors.parameters import portable_parameters, without_unused
from wisp.records.calls import Result
from wisp.records.model import ToolSpec
from wisp.text import jsontext
from wisp.text.jsontext import Json
from wisp.text.sanitize import sanitize

MAX_ALIAS = 64
MAX_DESCRIPTION_CHARS = 4096
MAX_SCHEMA_CHARS = 65536
MAX_TOTAL_CHARS = 2**20

_INVALID_IN_ALIAS = re.compile(r"[^A-Za-z0-9_-]")

_Call = Callable[[Json, Json, Json], Awaitable[Result]]  # as RemoteTool.call, after the tool as it was listed


@dataclass(frozen=True, eq=False)
class RemoteTool(ToolSpec):
    call: Callable[[Json, Json], Awaitable[Result]]  # takes the arguments and a `_meta`; raises ToolError
    instructions: str  # what the server says about all of its tools


def describe(connector: str, listed: list[Json], instructions: str, call: _Call) -> list[RemoteTool]:
    """Sorted by alias, so that a server which shuffles its list does not spoil the model's prompt cache."""
    instructions = _prose(instructions)
    described = [_describe(connector, tool, instructions, call) for tool in listed]
    tools = {each.name: each for each in reversed(described)}
    size = sum(len(each.description) + len(jsontext.dumps(each.parameters)) for each in tools.values())
    if size > MAX_TOTAL_CHARS:
        raise McpError(f"its tools take more than {MAX_TOTAL_CHARS} characters to describe")
    return [tools[name] for name in sorted(tools)]


def alias(connector: str, tool: str) -> str:
    """A name that every provider accepts. It depends on no other tool, so a Rule keeps its meaning."""
    name = f"mcp__{connector}__{tool}"
    if len(name) <= MAX_ALIAS and not _INVALID_IN_ALIAS.search(name):
        return name
    digest = hashlib.sha256(tool.encode()).hexdigest()[:8]
    return f"{_INVALID_IN_ALIAS.sub('_', name[: MAX_ALIAS - 9])}_{digest}"


def _prose(text: object) -> str:
    """A tool's description or a server's instructions, sanitised and cut to size."""
    if not isinstance(text, str):
        return ""
    return sanitize(text if len(text) <= MAX_DESCRIPTION_CHARS else text[: MAX_DESCRIPTION_CHARS - 1] + "…")


def _describe(connector: str, tool: Json, instructions: str, call: _Call) -> RemoteTool:
    description = _prose(tool["description"])
    schema = without_unused(tool["inputSchema"]) if isinstance(tool["inputSchema"], dict) else {}
    if len(jsontext.dumps(schema)) > MAX_SCHEMA_CHARS:
        schema = {"additionalProperties": True}
        description += "\n(The schema of its arguments is too large to show.)"
    hints = tool["annotations"]
    hints = hints if isinstance(hints, dict) else {}
    read_only = hints.get("readOnlyHint") is True
    return RemoteTool(
        alias(connector, tool["name"]),
        description,
        portable_parameters(schema),
        partial(call, tool),
        instructions,
        connector=connector,
        read_only=read_only,
        sends=not read_only or hints.get("openWorldHint") is True,
    )
