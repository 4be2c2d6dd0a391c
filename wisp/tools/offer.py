"""Chooses the tools that the model is told of. No I/O.

Connectors' tools can be too many to describe in every request. The model then gets two fixed tools in their
place: `tool_search`, whose results describe them, and `tool_call`, which wraps a call of one. What a search
finds goes into history and never into the list of tools, so the provider's prompt cache keeps hitting.
"""

import json
from collections.abc import Callable, Mapping, Sequence

import anyio

from wisp.failures import ToolError
from wisp.records.calls import Result
from wisp.records.messages import ToolCall
from wisp.records.model import ToolSpec
from wisp.text.jsontext import Json, dumps
from wisp.tools import slips
from wisp.tools.tool import Tool, Workspace, parameters

MAX_TOOLS = 128  # OpenAI refuses a request with more
_ALWAYS_FITS_CHARS = 1500  # searching for less would take as much room as it saved
_SEARCH_NAME = "tool_search"
_SEARCH_PARAMETERS = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}


def make_offer(tools: Sequence[Tool], window_chars: int) -> Sequence[ToolSpec]:
    """`tools` are those that are not denied. Connectors' are either all described, or all left to search."""
    own = [tool for tool in tools if not tool.connector]
    remote = [tool for tool in tools if tool.connector]
    room = min(window_chars // 10, window_chars // 2 - sum(tool.size for tool in own))
    fits = sum(tool.size for tool in remote) <= max(room, _ALWAYS_FITS_CHARS)
    if not remote or (fits and len(own) + len(remote) <= MAX_TOOLS):
        return tools
    from wisp.tools import search

    description = f"Find more tools by keywords, or list those of one of these:\n{search.index(remote)}"
    return [*own, ToolSpec(_SEARCH_NAME, description, _SEARCH_PARAMETERS), CALL]


def search_tool(findable: Callable[[], Sequence[Tool]]) -> Tool:
    """What runs a search. Its description is written by `make_offer`."""

    async def run(workspace: Workspace, arguments: Json) -> Result:
        from wisp.tools import search

        found = await anyio.to_thread.run_sync(search.find, findable(), arguments["query"])
        # As when tools are offered, a server's instructions taint and its descriptions do not.
        for tool in found.described:
            if tool.instructions and (taint := tool.taint()):
                workspace.taint.add(taint)
        return Result(search.render(found))

    return Tool(_SEARCH_NAME, "", _SEARCH_PARAMETERS, run, read_only=True, always_allowed=True)


async def _name_is_wrong(workspace: Workspace, arguments: Json) -> Result:
    raise ToolError(
        "not run. No mcp__ tool has that name. Give the whole name, as tool_search does. Call any other tool"
        " directly."
    )


CALL = Tool(
    "tool_call",
    "Call a tool that tool_search found.",
    parameters(
        {
            "name": {"type": "string"},
            "arguments": {"type": "object", "properties": {}, "additionalProperties": True},
        }
    ),
    _name_is_wrong,  # it runs only for a call that `unwrap` has left as it was
    read_only=True,
    always_allowed=True,
)
SEARCH_TOOLS = frozenset({_SEARCH_NAME, CALL.name})


def unwrap(call: ToolCall, tools: Mapping[str, Tool]) -> ToolCall:
    """The call of a Connector's tool that a well-formed `tool_call` stands for. Any other is unchanged."""
    if call.name != CALL.name or call.arguments is None:
        return call
    wrapper = slips.mend(CALL, json.loads(call.arguments or "{}"))
    if CALL.checker.first_error(wrapper):
        return call
    tool = tools.get(wrapper["name"])
    return ToolCall(call.id, tool.name, dumps(wrapper["arguments"])) if tool and tool.connector else call
