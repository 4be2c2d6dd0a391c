"""An outputSchema in the form that providers take for a tool's parameters. No I/O.

It may allow more than the caller's schema does, since every value is checked against the original.
"""

import re
from collections.abc import Callable
from copy import deepcopy

from wisp.connectors.parameters import portable_parameters, subschemas
from wisp.text.jsontext import Json

_DEFINITION = re.compile(r"#/(\$defs|definitions)/[^/]+")


def as_parameters(schema: Json, follow: Callable[[str], object]) -> Json:
    """`follow` gives the part of `schema` that a `$ref` leads to."""
    names: dict[str, str] = {}  # by `$ref`
    definitions: Json = {}

    def simplify(node: Json) -> Json:
        # Zod points at the first place that used a type, which may move below, and llama.cpp follows no
        # `$ref` to the top. So each such place is copied to a definition.
        if (ref := node.get("$ref")) and not _DEFINITION.fullmatch(ref):
            if ref not in names:
                names[ref] = f"wisp_{len(names)}"
                definitions[names[ref]] = simplify(_copy(follow(ref), "$defs", "definitions"))
            node["$ref"] = f"#/$defs/{names[ref]}"
        # llama.cpp builds a grammar from only some patterns. Zod adds a long one to each format.
        if (pattern := node.pop("pattern", None)) and "format" not in node:
            node["description"] = f"{node.get('description', '')} Must match {pattern}".lstrip()
        for _, _, child in subschemas(node):
            simplify(child)
        return node

    top = simplify(_copy(schema))
    top["$defs"] = top.get("$defs", {}) | definitions
    if "$ref" in top:  # a recursive or named model, whose fields must stand at the top
        top["allOf"] = [*top.get("allOf", ()), {"$ref": top.pop("$ref")}]
    parameters = portable_parameters(top)
    return parameters if parameters["properties"] else {"additionalProperties": True} | parameters


def _copy(schema: object, *without: str) -> Json:
    items = schema.items() if isinstance(schema, dict) else ()
    return {key: deepcopy(value) for key, value in items if key not in ("$schema", "$id", *without)}
