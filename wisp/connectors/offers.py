"""A server's tools, made fit to offer to a model. No schema is ever run, and no reference is followed."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass

from wisp import jsontext
from wisp.connectors.mcp import McpError
from wisp.jsontext import Json
from wisp.sanitize import sanitize, sanitize_json

MAX_ALIAS = 64
MAX_DESCRIPTION_CHARS = 4096
MAX_SCHEMA_CHARS = 65536
MAX_TOTAL_CHARS = 2**20

_UNFIT = re.compile(r"[^A-Za-z0-9_-]")
_NAMED_SCHEMAS = frozenset({"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"})
_SCHEMAS = frozenset(
    {"items", "prefixItems", "contains", "additionalProperties", "propertyNames"}
    | {"allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
)


@dataclass(frozen=True, slots=True)
class Offer:
    alias: str
    description: str
    parameters: Json
    read_only: bool
    source: Json  # the tool as the server listed it


def describe(connector: str, listed: list[Json]) -> list[Offer]:
    """Sorted by alias, so that a server which shuffles its list does not spoil the model's prompt cache."""
    offers = {offer.alias: offer for offer in (_offer(connector, tool) for tool in reversed(listed))}
    size = sum(len(offer.description) + len(jsontext.dumps(offer.parameters)) for offer in offers.values())
    if size > MAX_TOTAL_CHARS:
        raise McpError(f"its tools take more than {MAX_TOTAL_CHARS} characters to describe")
    return [offers[name] for name in sorted(offers)]


def alias(connector: str, tool: str) -> str:
    """A name that every provider takes. It depends on no other tool, so a Rule keeps its meaning."""
    name = f"mcp__{connector}__{tool}"
    if len(name) <= MAX_ALIAS and not _UNFIT.search(name):
        return name
    digest = hashlib.sha256(tool.encode()).hexdigest()[:8]
    return f"{_UNFIT.sub('_', name[: MAX_ALIAS - 9])}_{digest}"


def subschemas(schema: Json) -> Iterator[tuple[str, str, Json]]:
    """The schemas directly inside one, each with its keyword and its name there. Examples are not schemas."""
    for keyword, value in schema.items():
        if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            yield from ((keyword, name, child) for name, child in value.items() if isinstance(child, dict))
        elif keyword in _SCHEMAS:
            children = value if isinstance(value, list) else [value]
            yield from ((keyword, "", child) for child in children if isinstance(child, dict))


def _offer(connector: str, tool: Json) -> Offer:
    description = sanitize(tool["description"]) if isinstance(tool["description"], str) else ""
    if len(description) > MAX_DESCRIPTION_CHARS:
        description = description[: MAX_DESCRIPTION_CHARS - 1] + "…"
    schema = tool["inputSchema"] if isinstance(tool["inputSchema"], dict) else {}
    if len(jsontext.dumps(schema)) > MAX_SCHEMA_CHARS:
        schema = {"additionalProperties": True}
        description += "\n(The schema of its arguments is too large to show.)"
    parameters = sanitize_json(jsontext.loads(jsontext.dumps(schema)))  # a copy, since `_fill` changes it
    parameters["type"] = "object"
    parameters.setdefault("properties", {})
    _fill(parameters)
    hints = tool["annotations"]
    read_only = isinstance(hints, dict) and hints.get("readOnlyHint") is True
    return Offer(alias(connector, tool["name"]), description, parameters, read_only, tool)


def _fill(schema: Json) -> None:
    """Spell out what JSON Schema leaves implied. A provider refuses the whole request for one such gap."""
    types = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    if "object" in types and "properties" not in schema:
        schema.setdefault("additionalProperties", True)  # or a grammar would allow nothing but {}
    if ("object" in types or "properties" in schema) and not isinstance(schema.get("properties"), dict):
        schema["properties"] = {}
    if "array" in types and schema.get("items") is None:
        schema["items"] = {}
    if not isinstance(schema.get("required", []), list):
        del schema["required"]
    if not str(schema.get("$ref", "#")).startswith("#"):  # nor may the model's server be made to fetch it
        del schema["$ref"]
    for _, _, child in subschemas(schema):
        _fill(child)
