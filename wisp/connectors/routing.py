"""From MCP 2026-07-28, headers repeat parts of each request, so that gateways can route by them. No I/O."""

import base64
import re
from collections.abc import Iterator
from typing import Any

from wisp.connectors.parameters import subschemas
from wisp.http.headers import HEADER_NAME
from wisp.text import jsontext
from wisp.text.jsontext import Json

_MARK = "x-mcp-header"  # the schema keyword that asks for an argument to be repeated in a header
_PLAIN = re.compile(r"(?!=\?base64\?.*\?=$)([!-~]([ -~]*[!-~])?)?")  # a header value that needs no encoding

_PropertyPath = tuple[str, ...]


def routing_headers(request: Json, input_schema: object) -> dict[str, str]:
    headers = {"mcp-method": request["method"]}
    if request["method"] == "resources/read":
        headers["mcp-name"] = _encode(request["params"]["uri"])
    if request["method"] == "tools/call":
        headers["mcp-name"] = _encode(request["params"]["name"])
        for path, schema in _marked(input_schema, ()):
            value: Any = request["params"]["arguments"]
            for key in path or ():
                value = value.get(key) if isinstance(value, dict) else None
            if isinstance(value, str | int | float):
                headers[f"mcp-param-{schema[_MARK]}"] = _encode(value)
    return headers


def has_valid_marks(input_schema: object) -> bool:
    """Whether the schema uses `x-mcp-header` as MCP allows. If not, a client must leave the tool out."""
    names: set[str] = set()
    for path, schema in _marked(input_schema, ()):
        name = schema[_MARK]
        if not (path and isinstance(name, str) and HEADER_NAME.fullmatch(name)) or name.lower() in names:
            return False
        if schema.get("type") not in ("string", "integer", "boolean"):
            return False
        names.add(name.lower())
    return True


def _marked(schema: object, path: _PropertyPath | None) -> Iterator[tuple[_PropertyPath | None, Json]]:
    """Each marked schema, with its path if that leads through `properties` alone."""
    if isinstance(schema, dict):
        if _MARK in schema:
            yield path, schema
        for keyword, key, child in subschemas(schema):
            yield from _marked(child, (*path, key) if path is not None and keyword == "properties" else None)


def _encode(value: str | float) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = value if isinstance(value, str) else jsontext.dumps(value)
    return text if _PLAIN.fullmatch(text) else f"=?base64?{base64.b64encode(text.encode()).decode()}?="
