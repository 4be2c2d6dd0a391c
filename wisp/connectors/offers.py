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
GRAMMAR_LIMIT = 2000  # llama.cpp builds no grammar for a repetition this long

_UNFIT = re.compile(r"[^A-Za-z0-9_-]")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
_NAMED_SCHEMAS = frozenset({"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"})
_SCHEMAS = frozenset(
    {"items", "prefixItems", "contains", "additionalProperties", "propertyNames"}
    | {"allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
)


@dataclass(frozen=True, slots=True)
class Described:
    alias: str
    description: str
    parameters: Json
    read_only: bool
    source: Json  # the tool as the server listed it


def describe(connector: str, listed: list[Json]) -> list[Described]:
    """Sorted by alias, so that a server which shuffles its list does not spoil the model's prompt cache."""
    tools = {each.alias: each for each in (_describe(connector, tool) for tool in reversed(listed))}
    size = sum(len(each.description) + len(jsontext.dumps(each.parameters)) for each in tools.values())
    if size > MAX_TOTAL_CHARS:
        raise McpError(f"its tools take more than {MAX_TOTAL_CHARS} characters to describe")
    return [tools[name] for name in sorted(tools)]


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


def _describe(connector: str, tool: Json) -> Described:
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
    return Described(alias(connector, tool["name"]), description, parameters, read_only, tool)


def _fill(schema: Json) -> None:
    """Spell out what is implied, and drop what providers cannot take: one flaw fails the whole request."""
    for keyword, value in list(schema.items()):
        too_long = keyword in _COUNTS and isinstance(value, int | float) and value >= GRAMMAR_LIMIT
        if too_long or (value is None and keyword not in ("const", "default")):
            del schema[keyword]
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
