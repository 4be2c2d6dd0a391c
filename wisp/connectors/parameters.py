"""Rewrites a JSON Schema from outside into one that every provider takes for a tool's parameters. No I/O."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from wisp.text import jsontext
from wisp.text.jsontext import Json
from wisp.text.sanitize import sanitize_json

GRAMMAR_LIMIT = 2000  # llama.cpp builds no grammar for a repetition this long

_MAX_BRANCHES = 32
_SIZE_KEYWORDS = ("minLength", "maxLength", "minItems", "maxItems")
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_NAMED_SCHEMAS = frozenset({"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"})
_SCHEMAS = frozenset(
    {"items", "prefixItems", "contains", "additionalProperties", "propertyNames"}
    | {"allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
)


def portable_parameters(schema: Json) -> Json:
    """A copy of a tool's schema that every provider takes."""
    parameters: Json = sanitize_json(jsontext.loads(jsontext.dumps(schema)))
    _flatten(parameters, parameters)
    parameters.pop("nullable", None)
    parameters["type"] = "object"
    parameters.setdefault("properties", {})
    _normalize(parameters)
    _drop_dead_refs(parameters)
    return without_unused(parameters)  # such as those that `_flatten` has copied in


def without_unused(schema: Json) -> Json:
    """Drop the definitions that no `$ref` leads to. Some servers give each tool those of their whole API."""
    tables = {key: schema[key] for key in ("$defs", "definitions") if isinstance(schema.get(key), dict)}
    if not tables:
        return schema
    rest = {key: value for key, value in schema.items() if key not in tables}
    used, refs = set(), [*_refs(rest)]
    while refs:
        match _steps(refs.pop()):
            case ["#", key, name, *_] if name in tables.get(key, ()) and (key, name) not in used:
                used.add((key, name))
                refs += _refs(tables[key][name])
            case [anchor] if anchor.startswith("#") and anchor != "#":  # which any definition may hold
                return schema
    kept = {
        key: {name: table[name] for name in table if (key, name) in used} for key, table in tables.items()
    }
    return rest | {key: table for key, table in kept.items() if table}


def _steps(ref: str) -> list[str]:
    return [part.replace("~1", "/").replace("~0", "~") for part in unquote(ref).split("/")]


def _refs(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (value[key] for key in ("$ref", "$dynamicRef") if isinstance(value.get(key), str))
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _refs(child)


def _flatten(schema: Json, top: Json) -> None:
    """OpenAI and Anthropic refuse a choice at the top of a schema, so its branches become one object.

    That allows more than the tool does, and its server still checks the arguments.
    """
    for keyword in ("enum", "const", "not"):
        schema.pop(keyword, None)
    for keyword in ("allOf", "anyOf", "oneOf"):
        listed = schema.pop(keyword, None)
        distinct = {jsontext.dumps(each): each for each in listed} if isinstance(listed, list) else {}
        branches = [_resolve(each, top) for each in [*distinct.values()][:_MAX_BRANCHES]]
        if not branches:
            continue
        for branch in branches if schema is top else ():  # one level more, since a branch can point at itself
            _flatten(branch, top)
        variants: dict[str, dict[str, Any]] = {}  # of each property, without repeats
        for branch in (schema, *branches):
            properties = branch.get("properties")
            for name, child in properties.items() if isinstance(properties, dict) else ():
                variants.setdefault(name, {})[jsontext.dumps(child)] = child
        schema["properties"] = {
            name: {keyword.replace("one", "any"): [*found.values()]} if len(found) > 1 else found.popitem()[1]
            for name, found in variants.items()
        }
        combine = set[str].union if keyword == "allOf" else set[str].intersection
        schema["required"] = sorted(_required(schema) | combine(*map(_required, branches)))


def _resolve(branch: object, schema: Json) -> Json:
    """A branch that only points into the schema's own definitions stands for a copy of what is there."""
    match branch:
        case {"$ref": str(ref)} if ref.count("/") == 2 and isinstance(schema.get(ref.split("/")[1]), dict):
            branch = schema[ref.split("/")[1]].get(ref.split("/")[2])
    return dict(branch) if isinstance(branch, dict) else {}


def _required(schema: Json) -> set[str]:
    return set(map(str, schema["required"])) if isinstance(schema.get("required"), list) else set()


def _normalize(schema: Json) -> None:
    """Add implied keywords and drop unsupported ones, since one bad schema fails the whole model request."""
    for keyword, value in list(schema.items()):
        too_long = keyword in _SIZE_KEYWORDS and isinstance(value, int | float) and value >= GRAMMAR_LIMIT
        if too_long or (value is None and keyword not in ("const", "default")):
            del schema[keyword]
    _modernize(schema)
    _spell_out_booleans(schema)
    types = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    if "object" in types and "properties" not in schema:
        schema.setdefault("additionalProperties", True)  # or a grammar would allow nothing but {}
    if ("object" in types or "properties" in schema) and not isinstance(schema.get("properties"), dict):
        schema["properties"] = {}
    if "array" in types and schema.get("items") is None:
        schema["items"] = {}
    if not isinstance(schema.get("required", []), list):
        del schema["required"]
    for _, _, child in subschemas(schema):
        _normalize(child)


def _modernize(schema: Json) -> None:
    """Say in draft 2020-12, which Anthropic insists on, what OpenAPI and older drafts say in other ways."""
    for keyword in [*schema]:
        if keyword.startswith("x-") or keyword in ("discriminator", "additionalItems"):
            del schema[keyword]
    if isinstance(schema.get("items"), list) and (listed := schema.pop("items")):  # a tuple
        schema["prefixItems"] = listed
    for exclusive, bound in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    types = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    if not (types and all(each in _TYPES for each in types)):  # such as "any" or "int"
        schema.pop("type", None)
    if schema.pop("nullable", None) is True and "type" in schema and "null" not in types:
        schema["type"] = [*types, "null"]


def _drop_dead_refs(top: Json) -> None:
    """A provider might fetch a URL, and refuses a pointer to nothing. Without either, any value will do."""
    schemas = [top]
    for schema in schemas:
        schemas += (child for _, _, child in subschemas(schema))
    anchors = {f"#{schema['$anchor']}" for schema in schemas if "$anchor" in schema}
    for schema in schemas:
        ref = str(schema.get("$ref", "#"))
        if ref not in anchors and not isinstance(_follow(ref, top), dict):
            del schema["$ref"]


def _follow(ref: str, top: Json) -> object:
    start, *steps = _steps(ref)
    found: object = top if start == "#" else None
    for step in steps:
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        found = found.get(step) if isinstance(found, dict) else None
    return found


def _spell_out_booleans(schema: Json) -> None:
    """llama.cpp takes `true` or `false` for a schema in `additionalProperties` alone. `{}` allows as much."""
    if isinstance(schema.get("items"), bool):
        schema["items"] = {}
    for keyword, value in schema.items():
        if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            schema[keyword] = {name: {} if isinstance(each, bool) else each for name, each in value.items()}
        elif keyword in _SCHEMAS and isinstance(value, list):
            schema[keyword] = [{} if isinstance(each, bool) else each for each in value]


def subschemas(schema: Json) -> Iterator[tuple[str, str, Json]]:
    """The schemas directly inside one, each with its keyword and its name there. Examples are not schemas."""
    for keyword, value in schema.items():
        if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            yield from ((keyword, name, child) for name, child in value.items() if isinstance(child, dict))
        elif keyword in _SCHEMAS:
            children = value if isinstance(value, list) else [value]
            yield from ((keyword, "", child) for child in children if isinstance(child, dict))
