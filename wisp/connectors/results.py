"""A server's answer to a call, as text for the model."""

from contextlib import suppress

from wisp import jsontext
from wisp.connectors.mcp import Refused
from wisp.failures import ToolError
from wisp.jsontext import Json
from wisp.sanitize import sanitize_json

# The request was malformed, or named no known method, tool or revision: nothing ran.
_REJECTIONS = frozenset({-32700, -32600, -32601, -32602, -32020, -32021, -32022})
# Longer text is about to be clipped, so it is not parsed to see whether it repeats the structured content.
MAX_COMPARED_CHARS = 2**20


def text_of(result: Json) -> str:
    """Raises ToolError, with the same text, if the server says that the call failed."""
    blocks = result.get("content") or []
    parts = [_block(block) for block in (blocks if isinstance(blocks, list) else [blocks])]
    if (structured := result.get("structuredContent")) is not None:
        # Escaping would hide control characters from the sanitiser, so it sees the values first.
        serialised = jsontext.dumps(sanitize_json(structured))
        comparable = parts and sum(map(len, parts)) <= MAX_COMPARED_CHARS
        if comparable and _repeats(parts, structured):
            parts = [serialised]
        elif not (comparable and _wraps(structured, parts)):
            parts.append(serialised)
    text = "\n".join(parts)
    if result.get("isError"):
        raise ToolError(text or "The tool failed, and did not say why.")
    return text or "(The tool returned nothing.)"


def refusal(refused: Refused, caution: str) -> str:
    """What to say of an error in place of a result. `caution` is added unless nothing can have run."""
    said = refused.error.get("message")
    text = f"The call failed: {refused}" + (f": {said}" if isinstance(said, str) and said else ".")
    rejected = refused.code in _REJECTIONS or refused.status in (401, 403, 405, 413, 429)
    return text if rejected else f"{text}\n{caution}"


def _block(block: object) -> str:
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


def _repeats(parts: list[str], value: object) -> bool:
    """Servers are told to send structured content a second time, as text. The model needs it once."""
    return len(parts) == 1 and _spells(parts[0], value)


def _wraps(value: object, parts: list[str]) -> bool:
    """The Python SDK sends a plain value or a list as text, and again as {"result": …}."""
    if not isinstance(value, dict) or value.keys() != {"result"}:
        return False
    inner = value["result"]
    items = inner if isinstance(inner, list) else [inner]
    return _repeats(parts, inner) or (len(items) == len(parts) and all(map(_spells, parts, items)))


def _spells(text: str, value: object) -> bool:
    with suppress(ValueError):
        return text == value or bool(jsontext.loads(text) == value)
    return False
