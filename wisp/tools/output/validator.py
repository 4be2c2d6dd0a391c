"""The worker behind checker.py.

Given a `schema` and a `value`, it answers with the value's `faults`. Given a schema alone, it answers with
the schema's, and if there are none with its `parameters`.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from fractions import Fraction
from functools import cache
from itertools import islice
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker, ValidationError, validators
from jsonschema.exceptions import best_match
from jsonschema.protocols import Validator
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from wisp.system import limits, worker
from wisp.text.jsontext import Json
from wisp.tools.output.patterns import compile_pattern
from wisp.tools.output.schema import as_parameters

CPU_SECONDS = 3
MAX_MEMORY_BYTES = 2**29
MAX_HOPS = 32
MAX_PARAMETERS_CHARS = 2**19
MAX_FAULTS = 10
MAX_FAULT_CHARS = 400

_NOTHING_TO_FETCH: Registry[Any] = Registry()

# The formats that a program will go on to parse. Any other is only a hint to the model.
_FORMATS = FormatChecker(["date", "ipv4", "ipv6", "uuid"])
_DATE_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)", re.ASCII)


@_FORMATS.checks("date-time", ValueError)
def _is_date_time(value: object) -> bool:
    return not isinstance(value, str) or bool(_DATE_TIME.fullmatch(value) and datetime.fromisoformat(value))


@_FORMATS.checks("email")
def _is_email(value: object) -> bool:
    return not isinstance(value, str) or bool(re.fullmatch(r"[^@\s]+@[^@\s.]+(\.[^@\s.]+)+", value))


def _pattern(_: Validator, pattern: str, value: object, __: Json) -> Iterator[ValidationError]:
    if isinstance(value, str) and not compile_pattern(pattern).search(value):
        yield ValidationError(f"{value!r} does not match {pattern}")


def _multiple_of(_: Validator, step: float, value: object, __: Json) -> Iterator[ValidationError]:
    """In decimal, since in binary 19.99 is no multiple of 0.01."""
    if type(value) in (int, float) and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _unique_items(_: Validator, wanted: bool, value: object, __: Json) -> Iterator[ValidationError]:
    """By hashing. The library compares each object with every other, which thousands have no time for."""
    first_at: dict[object, int] = {}
    for index, item in enumerate(value) if wanted and isinstance(value, list) else ():
        if (first := first_at.setdefault(_hashable(item), index)) != index:
            yield ValidationError(f"items {first} and {index} are the same, but each must be unique")
            return


def _hashable(value: object) -> object:
    """Equal for values that JSON Schema calls equal: 1 and 1.0 are, and 1 and true are not."""
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return (bool, value) if isinstance(value, bool) else value


@cache
def _extended(draft: type[Validator]) -> Any:
    keywords = {"pattern": _pattern, "multipleOf": _multiple_of, "uniqueItems": _unique_items}
    return validators.extend(draft, keywords)  # type: ignore[no-untyped-call]


def _validator(schema: Json) -> Validator:
    extended = _extended(validators.validator_for(schema, Draft202012Validator))
    # A `$ref` to a schema that names its draft would go back to the plain validator.
    unnamed = {keyword: value for keyword, value in schema.items() if keyword != "$schema"}
    built: Validator = extended(unnamed, registry=_NOTHING_TO_FETCH, format_checker=_FORMATS)
    return built


def value_faults(schema: Json, value: Json) -> list[str]:
    errors = islice(_validator(schema).iter_errors(value), MAX_FAULTS)
    return [_describe(best_match([error])) for error in errors]


def schema_faults(schema: Json) -> list[str]:
    if not isinstance(schema.get("$schema", ""), str):
        return ["Its $schema must be a string."]
    draft = validators.validator_for(schema, Draft202012Validator)
    if error := best_match(draft(draft.META_SCHEMA, registry=_NOTHING_TO_FETCH).iter_errors(schema)):
        return [f"It is not a JSON Schema. {_describe(error)}"]
    root = Resource.from_contents(schema, DRAFT202012)
    if fault := next(_unusable_parts(root, _NOTHING_TO_FETCH.resolver_with_root(root)), None):
        return [fault]
    if any(map(_rules_out_objects, _validator(schema).iter_errors({}))):
        return ['It must describe an object: put other values in one, as in {"items": [...]}.']
    return []


def _rules_out_objects(error: ValidationError) -> bool:
    """`error` is one that `{}` gave. A choice rules them out if each of its branches does."""
    if error.validator in ("anyOf", "oneOf") and error.context:
        branches = {cause.relative_schema_path[0] for cause in error.context}
        return branches == {
            cause.relative_schema_path[0] for cause in error.context if _rules_out_objects(cause)
        }
    allowed: Any = [error.validator_value] if error.validator == "const" else error.validator_value
    if error.validator in ("const", "enum"):
        return not any(isinstance(each, dict) for each in allowed)
    return error.validator == "type"


def _unusable_parts(resource: Resource[Any], resolver: Any) -> Iterator[str]:
    schema = resource.contents if isinstance(resource.contents, dict) else {}
    for ref in filter(None, map(schema.get, ("$ref", "$dynamicRef"))):
        if not _leads_to_a_schema(ref, resolver):
            yield f"The $ref {_clip(ref)} leads to no schema inside this one, and no other is fetched."
    try:
        compile_pattern(schema.get("pattern", ""))
        for pattern in schema.get("patternProperties", ()):
            re.compile(pattern)
    except re.error as error:
        yield f"Python cannot read the pattern {_clip(str(error.pattern))}: {error.msg}."
    for child in resource.subresources():
        yield from _unusable_parts(child, resolver.in_subresource(child))


def _leads_to_a_schema(ref: str, resolver: Any) -> bool:
    with suppress(Unresolvable, ValueError):
        for _ in range(MAX_HOPS):  # or it goes round in a circle
            found = resolver.lookup(ref)
            if not (isinstance(found.contents, dict) and isinstance(found.contents.get("$ref"), str)):
                return isinstance(found.contents, dict | bool)
            ref, resolver = found.contents["$ref"], found.resolver
    return False


def parameters(schema: Json) -> Json:
    def follow(ref: str) -> object:
        with suppress(Unresolvable):  # it is relative to an `$id` further in
            return resolver.lookup(ref).contents
        return {}

    resolver = _NOTHING_TO_FETCH.resolver_with_root(Resource.from_contents(schema, DRAFT202012))
    return as_parameters(schema, follow)


def _answer(schema: Json, value: Json | None = None) -> Json:
    if value is not None:
        return {"faults": value_faults(schema, value)}
    if faults := schema_faults(schema):
        return {"faults": faults}
    if len(json.dumps(offered := parameters(schema))) > MAX_PARAMETERS_CHARS:
        return {"faults": ["It grows too large when each $ref is written out: use $defs."]}
    return {"faults": [], "parameters": offered}


def _describe(error: ValidationError) -> str:
    return f"At {_clip(error.json_path)}: {_clip(error.message)}"


def _clip(text: str) -> str:
    """A message begins with the value, which may be long, and ends with what is wrong with it."""
    half = MAX_FAULT_CHARS // 2
    return text if len(text) <= MAX_FAULT_CHARS else f"{text[:half]}…{text[-half:]}"


def _work(job: Json) -> None:
    limits.limit_cpu(CPU_SECONDS)
    try:
        answer = _answer(**job)
    except Unresolvable:
        answer = {"faults": ["A $ref leads to no schema inside this one, and no other is fetched."]}
    except RecursionError:
        answer = {"faults": ["A $ref in the schema leads back to itself, or it nests too deeply."]}
    worker.answer(answer)


if __name__ == "__main__":
    worker.serve(_work, MAX_MEMORY_BYTES)
