"""The HTTP headers that repeat parts of a request, for gateways to route by (revision 2026-07-28)."""

import base64
import re
from collections.abc import Iterator
from typing import Any

from wisp import jsontext
from wisp.connectors.connector import HEADER_NAME
from wisp.connectors.offers import subschemas
from wisp.jsontext import Json

_MARK = "x-mcp-header"
_PLAIN = re.compile(r"(?!=\?base64\?.*\?=$)([!-~]([ -~]*[!-~])?)?")

Path = tuple[str, ...]


def headers(request: Json, input_schema: object) -> dict[str, str]:
    mirrored = {"mcp-method": request["method"]}
    if request["method"] == "tools/call":
        mirrored["mcp-name"] = _encode(request["params"]["name"])
        for path, schema in _marked(input_schema, ()):
            value: Any = request["params"]["arguments"]
            for key in path or ():
                value = value.get(key) if isinstance(value, dict) else None
            if isinstance(value, str | int | float):
                mirrored[f"mcp-param-{schema[_MARK]}"] = _encode(value)
    return mirrored


def is_sound(input_schema: object) -> bool:
    """Whether the schema's marks obey the specification, which has a client leave out the tool otherwise."""
    names: set[str] = set()
    for path, schema in _marked(input_schema, ()):
        name = schema[_MARK]
        if not (path and isinstance(name, str) and HEADER_NAME.fullmatch(name)) or name.lower() in names:
            return False
        if schema.get("type") not in ("string", "integer", "boolean"):
            return False
        names.add(name.lower())
    return True


def _marked(schema: object, path: Path | None) -> Iterator[tuple[Path | None, Json]]:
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
