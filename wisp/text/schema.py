"""Loading the JSON Schemas in schemas/, and turning their validation errors into plain sentences.

jsonschema takes a quarter of the Runtime's start to import, and builds a validator for each field that it
checks. So a value that is plainly valid is let through without it. Only jsonschema ever refuses one.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from wisp import PACKAGE_DIR
from wisp.text.jsontext import Json

if TYPE_CHECKING:
    from jsonschema import ValidationError
    from jsonschema.protocols import Validator

_TYPES = {
    "array": "an array",
    "boolean": "true or false",
    "integer": "a whole number",
    "number": "a number",
    "object": "an object",
    "string": "a string",
}
_BOUNDS = {
    "minimum": "must be at least {}",
    "maximum": "must be at most {}",
    "minLength": "must have at least {} characters",
    "maxLength": "must have at most {} characters",
    "minItems": "must have at least {} items",
    "maxItems": "must have at most {} items",
    "maxProperties": "must have at most {} entries",
    "pattern": "must match {}",
}
_TYPE_NAMES = {
    str: "string",
    dict: "object",
    list: "array",
    int: "integer",
    bool: "boolean",
    type(None): "null",
}
_PLAIN_KEYWORDS = {
    *("$schema", "title", "description", "default", "x-fault"),  # these say nothing of a value
    *("type", "anyOf", "enum", "minimum", "maximum", "minLength", "maxLength", "pattern"),
    *("items", "minItems", "maxItems", "properties", "additionalProperties", "required"),
}
_FIELD_NAME = re.compile(r"[\w$.-]{1,64}", re.ASCII)


def load(name: str) -> Json:
    """Read a file of schemas/, which an install puts inside the package and a checkout has beside it."""
    folder = os.path.join(PACKAGE_DIR, "schemas")
    if not os.path.isdir(folder):
        folder = os.path.join(PACKAGE_DIR, os.pardir, "schemas")
    with open(os.path.join(folder, name), "rb") as file:
        document: Json = json.load(file)
    return document


def _is_plainly_valid(schema: Json | bool, value: Any) -> bool:
    """False means only that jsonschema has to be asked."""
    if isinstance(schema, bool):
        return schema
    kind, rule = _TYPE_NAMES.get(type(value)), schema.get
    # `type` is one name or a list of them. `in` serves for both, since no name is a part of another.
    if not (kind and kind in rule("type", kind) and schema.keys() <= _PLAIN_KEYWORDS):
        return False
    if "anyOf" in schema and not any(_is_plainly_valid(branch, value) for branch in schema["anyOf"]):
        return False
    if "enum" in schema and not (kind == "string" and value in schema["enum"]):
        return False
    if kind == "string":
        fits: bool = rule("minLength", 0) <= len(value) <= rule("maxLength", len(value))
        return fits and ("pattern" not in schema or _matches(schema["pattern"], value))
    if kind == "object":
        fields, other = rule("properties", {}), rule("additionalProperties", True)
        return value.keys() >= set(rule("required", ())) and all(
            _is_plainly_valid(fields.get(name, other), item) for name, item in value.items()
        )
    if kind == "array":
        fits = rule("minItems", 0) <= len(value) <= rule("maxItems", len(value))
        return fits and all(_is_plainly_valid(rule("items", True), item) for item in value)
    return kind != "integer" or rule("minimum", value) <= value <= rule("maximum", value)


def _matches(pattern: str, text: str) -> bool:
    # Python's `$` also matches before a final newline, and JSON Schema's does not.
    return bool(re.search(pattern[:-1] + r"\Z" if pattern.endswith("$") else pattern, text))


class Checker:
    """A schema whose validator is built once, when first needed. Errors call the whole value `root_name`."""

    def __init__(self, schema: Json, root_name: str) -> None:
        self.schema = schema
        self._root_name = root_name

    def first_error(self, value: Any) -> str | None:
        """A sentence that names the first field at fault, never its value; None if there is none."""
        if _is_plainly_valid(self.schema, value):
            return None
        return next(map(self._describe, self._validator.iter_errors(value)), None)

    @cached_property
    def _validator(self) -> "Validator":
        from jsonschema import Draft202012Validator, ValidationError, validators

        def check_pattern(_: object, pattern: str, value: object, __: Json) -> Iterator[ValidationError]:
            if isinstance(value, str) and not _matches(pattern, value):
                yield ValidationError("does not match")

        extended = validators.extend(Draft202012Validator, {"pattern": check_pattern})  # type: ignore[no-untyped-call]
        built: Validator = extended(self.schema)
        return built

    def _describe(self, error: "ValidationError") -> str:
        path, expected = list(error.absolute_path), error.validator_value
        schema: Any = error.schema
        instance: Any = error.instance
        name = _field_path(path) or self._root_name
        match error.validator, expected:
            case "required", list(names):
                return f"{_field_path([*path, next(n for n in names if n not in instance)])} is required"
            case "additionalProperties", _:
                from difflib import get_close_matches

                known = schema.get("properties", {})
                extra = next(key for key in instance if key not in known)
                matches = get_close_matches(extra[:64], known, 1, 0.5)
                hint = f"; did you mean {matches[0]}?" if matches else ""
                return f"{_field_path([*path, extra])} is not known{hint}"
            case "type", str() | list() as types:
                return f"{name} must be " + " or ".join(text for t, text in _TYPES.items() if t in types)
            case "enum", list(options):
                return f"{name} must be " + " or ".join(str(o) for o in options if o is not None)
            case "minLength" | "minItems", 1:
                return f"{name} must not be empty"
            case "oneOf" | "anyOf", _ if closest := _best_branch_error(error):
                return self._describe(closest)
        if "x-fault" in schema:  # the schema's own wording, where the general one would be unclear
            return f"{name} {schema['x-fault']}"
        if error.context:
            return self._describe(error.context[0])
        return f"{name} " + _BOUNDS.get(str(error.validator), "is not valid").format(expected)


def _best_branch_error(error: "ValidationError") -> "ValidationError | None":
    """The first error in the `oneOf` or `anyOf` branch that fits the value's JSON type and `type` field."""
    errors = error.context or []
    ruled_out = {
        cause.relative_schema_path[0]
        for cause in errors
        if cause.validator == "const" or (cause.validator == "type" and not cause.relative_path)
    }
    return next((cause for cause in errors if cause.relative_schema_path[0] not in ruled_out), None)


def _field_path(path: Iterable[str | int]) -> str:
    # A key that does not look like a field name may be conversation content, which errors never quote.
    steps = (
        f"[{step}]" if isinstance(step, int) else "." + (step if _FIELD_NAME.fullmatch(step) else "(a field)")
        for step in path
    )
    return "".join(steps).removeprefix(".")
