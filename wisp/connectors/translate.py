"""Translates from MCP to what a model is given: a server's tools as definitions, and its results.

A server's schemas are untrusted, so none is ever used to validate, and no `$ref` in one is fetched.
"""

import base64
import hashlib
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from wisp.connectors.masking import mask
from wisp.connectors.mcp import ErrorReply, McpError
from wisp.connectors.parameters import portable_parameters, without_unused
from wisp.failures import ToolError
from wisp.records import media
from wisp.records.calls import Result
from wisp.records.messages import File, Image
from wisp.records.model import ToolSpec
from wisp.text import jsontext
from wisp.text.jsontext import Json
from wisp.text.sanitize import sanitize, sanitize_json

MAX_ALIAS = 64
MAX_DESCRIPTION_CHARS = 4096
MAX_SCHEMA_CHARS = 65536
MAX_TOTAL_CHARS = 2**20
# Longer text is about to be clipped, so it is not parsed to see whether it repeats the structured content.
MAX_COMPARED_CHARS = 2**20
MIN_REPEAT_CHARS = 64  # a shorter value costs little, and is clearer where it stands
MAX_ATTACHMENTS = 8

# JSON-RPC errors for a malformed request, or an unknown method, tool or revision: the tool has not run.
_NOT_RUN_CODES = frozenset({-32700, -32600, -32601, -32602, -32020, -32021, -32022})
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


# Results.


def tool_result(result: Json, credentials: Sequence[str] = ()) -> Result:
    """Raises ToolError, with the same text, if the server says that the call failed."""
    content = result.get("content") or []
    blocks = content if isinstance(content, list) else [content]
    attachments: list[Image | File] = []
    if result.get("isError"):  # an error is text alone
        parts = [*map(_block_text, blocks)]
    else:
        parts = [_attach(block, attachments) or _block_text(block) for block in blocks]
    if (structured := result.get("structuredContent")) is not None:
        parts = _with_structured(parts, blocks, structured)
    text = mask("\n".join(parts), credentials)
    if result.get("isError"):
        raise ToolError(text or "The tool failed, and did not say why.")
    return Result(text or "(The tool returned nothing.)", attachments=tuple(attachments))


def error_text(reply: ErrorReply, caution: str) -> str:
    """An error reply as text. `caution` is added unless the error shows that the tool has not run."""
    message = reply.error.get("message")
    text = f"The call failed: {reply}" + (f": {message}" if isinstance(message, str) and message else ".")
    not_run = reply.code in _NOT_RUN_CODES or reply.status in (401, 403, 405, 413, 429)
    return text if not_run else f"{text}\n{caution}"


def _attach(block: object, attachments: list[Image | File]) -> str | None:
    """If the block holds an image or a PDF, add it to `attachments` and give the text that stands for it."""
    try:
        data = base64.b64decode(_base64_of(block))
    except ValueError:
        return None
    if not (media_type := media.type_of(data)):
        return None
    what = media_type + _details(block.get("resource") if isinstance(block, dict) else None, "uri")
    if len(attachments) == MAX_ATTACHMENTS:
        return f"[Left out: {what}. A result shows {MAX_ATTACHMENTS} attachments, so ask for fewer at once.]"
    try:
        media.check_limits(media_type, data)
    except ToolError as error:
        return f"[Left out: {what}. {error}]"
    attachments.append(media.as_part(media_type, data, f"attachment-{len(attachments) + 1}.pdf"))
    return f"[Attachment {len(attachments)}: {what}]"


def _base64_of(block: object) -> str:
    match block:
        case {"data": str(encoded)} | {"resource": {"blob": str(encoded)}}:
            return encoded
    return ""


def _block_text(block: object) -> str:
    match block:
        case {"type": "text", "text": str(text)} | str(text):
            return text
        case {"type": "resource", "resource": {"text": str(text)} as resource}:
            return f"[Resource{_details(resource, 'uri')}]\n{text}"
        case {"type": "resource_link"}:
            return f"[A link to a resource{_details(block, 'uri', 'name', 'description')}]"
        case {"type": "resource", "resource": resource}:
            what = "a binary resource" + _details(resource, "uri", "mimeType")
        case {"type": "image" | "audio" as kind}:
            what = ("an image" if kind == "image" else "audio") + _details(block, "mimeType")
        case _:
            what = "content of an unknown kind" + _details(block, "type")
    return f"[The result held {what}, which cannot be given to the model.]"


def _details(block: object, *keys: str) -> str:
    values = [block.get(key) for key in keys] if isinstance(block, dict) else []
    text = ", ".join(value[:500] for value in values if value and isinstance(value, str))
    return f" ({text})" if text else ""


def _with_structured(parts: list[str], blocks: list[object], structured: object) -> list[str]:
    """Servers are told to send structured content a second time, as text. The model needs it once."""
    comparable = sum(map(len, parts)) <= MAX_COMPARED_CHARS
    if parts and comparable and _wraps(structured, parts, blocks):
        return parts
    parts = [part for part in parts if not (comparable and _encodes(part, structured))]
    given = {text for text in (*parts, *map(_base64_of, blocks)) if len(text) >= MIN_REPEAT_CHARS}
    # Escaping would hide control characters from the sanitiser, so it sees the values first.
    return [*parts, jsontext.dumps(sanitize_json(_without(given, structured)))]


def _wraps(value: object, parts: list[str], blocks: list[object]) -> bool:
    """The Python SDK repeats a result as {"result": …}, and the reference servers as {"content": …}."""
    if not isinstance(value, dict) or value.keys() not in ({"result"}, {"content"}):
        return False
    (inner,) = value.values()
    items = inner if isinstance(inner, list) else [inner]
    if items == blocks or (len(parts) == 1 and _encodes(parts[0], inner)):
        return True
    return len(items) == len(parts) and all(map(_encodes, parts, items))


def _without(given: set[str], value: object) -> object:
    """`value`, with a mark in place of each string that is in `given`, as it is or as a data: URL."""
    if isinstance(value, str) and (value in given or value.partition(";base64,")[2] in given):
        return "[see above]"
    if isinstance(value, list):
        return [_without(given, item) for item in value]
    return {key: _without(given, item) for key, item in value.items()} if isinstance(value, dict) else value


def _encodes(text: str, value: object) -> bool:
    """Whether `text` is `value`, as it is or as JSON."""
    with suppress(ValueError):
        return text == value or bool(jsontext.loads(text) == value)
    return False
