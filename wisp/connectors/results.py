"""Translates a server's results and errors from MCP to what a model is given. No I/O."""

import base64
from collections.abc import Sequence
from contextlib import suppress

from wisp.connectors.masking import mask
from wisp.connectors.mcp import ErrorReply
from wisp.failures import ToolError
from wisp.records import media
from wisp.records.calls import Result
from wisp.records.messages import File, Image
from wisp.text import jsontext
from wisp.text.jsontext import Json
from wisp.text.sanitize import sanitize_json

# Longer text is about to be clipped, so it is not parsed to see whether it repeats the structured content.
MAX_COMPARED_CHARS = 2**20
MIN_REPEAT_CHARS = 64  # a shorter value costs little, and is clearer where it stands
MAX_ATTACHMENTS = 8

# JSON-RPC errors for a malformed request, or an unknown method, tool or revision: the tool has not run.
_NOT_RUN_CODES = frozenset({-32700, -32600, -32601, -32602, -32020, -32021, -32022})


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
