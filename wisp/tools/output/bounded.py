"""Schemas whose values are too small to carry an order, and those values in one spelling. No I/O.

A child with such a schema may read a stranger's text without tainting its parent. Even the order of a value's
keys, or `1.0` for `1`, could say something, so the parent gets a value that is built anew from the schema.
"""

from typing import Any

from wisp.text.jsontext import Json

MAX_CHOICES = 16
MAX_VALUES = 256  # of one choice
_TOO_MANY = MAX_CHOICES + 1


def is_bounded(schema: Json | None) -> bool:
    return schema is not None and _choices(schema, depth=0) <= MAX_CHOICES


def _choices(schema: Any, depth: int) -> int:
    """How many a value makes, at most. Keywords that are not named here can only narrow a schema."""
    if not isinstance(schema, dict) or schema.keys() & {"$ref", "patternProperties", "prefixItems"}:
        return _TOO_MANY
    if 0 < len(_values(schema)) <= MAX_VALUES:
        return 1
    kind, properties, most = schema.get("type"), schema.get("properties", {}), schema.get("maxItems")
    if depth < MAX_CHOICES and kind == "object" and schema.get("additionalProperties") is False:
        return max(sum(_choices(each, depth + 1) for each in properties.values()), 1)
    if depth < MAX_CHOICES and kind == "array" and isinstance(most, int):
        return max(most, 1) * _choices(schema.get("items"), depth + 1)
    return _TOO_MANY


def _values(schema: Json) -> list[Any]:
    """All that a single choice admits, as the schema spells them. Empty if it is no such choice."""
    if "enum" in schema:
        return list(schema["enum"])
    if schema.get("type") == "boolean":
        return [False, True]
    low, high = schema.get("minimum"), schema.get("maximum")
    if schema.get("type") == "integer" and isinstance(low, int) and isinstance(high, int):
        return list(range(low, min(high, low + MAX_VALUES) + 1))
    return []


def rebuild(schema: Json, value: Any) -> Any:
    """`schema` is bounded. Raises ValueError if `value` does not satisfy it."""
    if 0 < len(values := _values(schema)) <= MAX_VALUES:
        for each in values:
            if each == value and isinstance(each, bool) == isinstance(value, bool):
                return each
    elif schema["type"] == "object" and isinstance(value, dict):
        fields = schema.get("properties", {})
        return {name: rebuild(field, value[name]) for name, field in fields.items() if name in value}
    elif schema["type"] == "array" and isinstance(value, list) and len(value) <= schema["maxItems"]:
        return [rebuild(schema["items"], item) for item in value]
    raise ValueError("the value does not satisfy its schema")
