"""A server's resources, as two more of its tools. The Rules, the audit and taint apply as to any."""

from contextlib import suppress

import anyio

from wisp.connectors.mcp import METHOD_NOT_FOUND, ErrorReply, McpClient, McpError
from wisp.failures import ToolError
from wisp.text.jsontext import Json

PROBE_SECONDS = 2.0

_RESOURCES, _TEMPLATES = ("resources/list", "resources"), ("resources/templates/list", "resourceTemplates")
_SHOWN = ("uri", "uriTemplate", "name", "description", "mimeType")


async def tools(mcp: McpClient) -> list[Json]:
    """The two tools, unless the server has no resources. Python's SDK declares them for every server."""
    declared = mcp.capabilities.get("resources")
    if not isinstance(declared, dict):
        return []
    if not declared.get("listChanged"):  # else it may have some later
        with anyio.move_on_after(PROBE_SECONDS), suppress(McpError):
            if not ((await _page(mcp, *_RESOURCES))[0] or (await _page(mcp, *_TEMPLATES))[0]):
                return []
    return _TOOLS


async def _page(mcp: McpClient, method: str, key: str, cursor: str = "") -> tuple[list[Json], str]:
    """A page's entries, and the cursor of the next page."""
    try:
        page = await mcp.call(method, {"cursor": cursor} if cursor else {})
    except ErrorReply as error:
        if error.code == METHOD_NOT_FOUND:  # many servers have only one of the two lists
            return [], ""
        raise
    entries = [{name: each[name] for name in _SHOWN if each.get(name)} for each in _objects(page.get(key))]
    return entries, page["nextCursor"] if isinstance(page.get("nextCursor"), str) else ""


async def _list(mcp: McpClient, arguments: Json) -> Json:
    listed: Json = {}
    cursors = {"cursor": _RESOURCES, "templateCursor": _TEMPLATES}
    for name in [name for name in cursors if arguments.get(name)] or cursors:
        method, key = cursors[name]
        listed[key], listed[name] = await _page(mcp, method, key, str(arguments.get(name) or ""))
    return {"structuredContent": {key: value for key, value in listed.items() if value != ""}}


async def _read(mcp: McpClient, arguments: Json) -> Json:
    if not isinstance(uri := arguments.get("uri"), str):
        raise ToolError("not run. The argument uri must be a string.")
    contents = (await mcp.call("resources/read", {"uri": uri})).get("contents")
    return {"content": [{"type": "resource", "resource": each} for each in _objects(contents)]}


def _objects(value: object) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


# In the form of a listed tool, with a `handler` that takes the place of tools/call and answers as it would.
_TOOLS: list[Json] = [
    {
        "name": "list_resources",
        "description": "List this server's documents and data. If the result has a cursor, pass it for more.",
        "inputSchema": {"properties": {"cursor": {"type": "string"}, "templateCursor": {"type": "string"}}},
        "annotations": {"readOnlyHint": True},
        "handler": _list,
    },
    {
        "name": "read_resource",
        "description": "Read one of this server's resources, by its uri or by a uriTemplate filled in.",
        "inputSchema": {"properties": {"uri": {"type": "string"}}, "required": ["uri"]},
        "annotations": {"readOnlyHint": True},
        "handler": _read,
    },
]
