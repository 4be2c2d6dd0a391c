"""Routes and request checks, taken from an OpenAPI document so that the two cannot drift apart."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl, unquote

from wisp.failures import Refusal, invalid, not_found
from wisp.text import jsontext
from wisp.text.jsontext import Json
from wisp.text.schema import Checker

_INTEGER = re.compile(r"-?[0-9]{1,18}")


class Operation:
    def __init__(self, template: str, spec: Json, document: Json) -> None:
        self.id: str = spec["operationId"]
        self.takes_body = "requestBody" in spec
        self.takes_bytes = self.takes_body and "application/json" not in spec["requestBody"]["content"]
        self.template = template
        # The scopes that open it. Any one of them is enough.
        self.scopes = {scope for way in spec.get("security", ()) for each in way.values() for scope in each}
        self._spec = spec
        self._document = document

    def parse_query(self, query: str) -> Json:
        """The query's parameters, typed and checked, with their defaults."""
        schemas: dict[str, Json] = self._query.schema["properties"]
        values: Json = {}
        for name, text in parse_qsl(query, keep_blank_values=True) if query else ():
            if name in values and name in schemas:
                raise invalid(f"{name} must be given once.")
            is_integer = schemas.get(name, {}).get("type") == "integer" and _INTEGER.fullmatch(text)
            values[name] = int(text) if is_integer else text
        if query or self._query.schema["required"]:
            _check(self._query, values)
        return {name: schema["default"] for name, schema in schemas.items() if "default" in schema} | values

    def check_body(self, body: Any) -> Json:
        """The body, checked and without its nulls, which mean absent."""
        _check(self._body, body)
        present: Json = jsontext.without_nulls(body)
        return present

    @cached_property
    def _query(self) -> Checker:
        fields = [p for p in self._inline(self._spec.get("parameters", [])) if p["in"] == "query"]
        schema = {
            "properties": {field["name"]: field["schema"] for field in fields},
            "additionalProperties": False,
            "required": [field["name"] for field in fields if field.get("required")],
        }
        return Checker(schema, "The query")

    @cached_property
    def _body(self) -> Checker:
        if not self.takes_body:
            return Checker({"type": "object", "properties": {}, "additionalProperties": False}, "The body")
        schema = self._spec["requestBody"]["content"]["application/json"]["schema"]
        return Checker(self._inline(schema), "The body")

    def _inline(self, node: Any) -> Any:
        """Replace each `$ref` with its target and drop the prose, which makes validating much faster."""
        if isinstance(node, list):
            return [self._inline(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            _, group, kind, name = node["$ref"].split("/")
            return self._inline(self._document[group][kind][name])
        return {key: self._inline(value) for key, value in node.items() if not _is_annotation(key, value)}


class Router:
    def __init__(self, document: Json) -> None:
        self._fixed: dict[str, dict[str, Operation]] = {}
        self._templates: dict[int, list[tuple[list[str], dict[str, Operation]]]] = {}
        self._open_ended: list[tuple[list[str], dict[str, Operation]]] = []  # {path} may hold slashes
        self.operations: list[Operation] = []
        self.public_paths: set[str] = set()
        for template, item in document["paths"].items():
            if all(spec.get("security") == [] for spec in item.values()):
                self.public_paths.add(template)
            methods = {method.upper(): Operation(template, spec, document) for method, spec in item.items()}
            self.operations += methods.values()
            if "GET" in methods:
                methods["HEAD"] = methods["GET"]
            if template.endswith("/{path}"):
                self._open_ended.append((template.split("/")[:-1], methods))
            elif "{" in template:
                steps = template.split("/")
                self._templates.setdefault(len(steps), []).append((steps, methods))
            else:
                self._fixed[template] = methods

    def match(self, method: str, path: str) -> tuple[Operation, dict[str, str]]:
        """The operation and its path parameters. Raises a 404 or a 405."""
        allowed: list[str] = []
        for methods, parameters in self._routes(path):
            if method in methods:
                return methods[method], parameters
            allowed += methods
        if not allowed:
            raise not_found("route")
        names = ", ".join(allowed)
        raise Refusal(405, "method_not_allowed", f"This route takes {names}.", ("Allow", names))

    def _routes(self, path: str) -> Iterator[tuple[dict[str, Operation], dict[str, str]]]:
        """A path can fit several: /v1/tokens/self is also the address of a token that is named `self`."""
        if path in self._fixed:
            yield self._fixed[path], {}
        given = path.split("/")
        for steps, methods in self._templates.get(len(given), ()):
            if (parameters := _match(steps, given)) is not None:
                yield methods, parameters
        for steps, methods in self._open_ended:
            rest = "/".join(given[len(steps) :])
            if rest and (parameters := _match(steps, given[: len(steps)])) is not None:
                yield methods, parameters | {"path": unquote(rest, errors="surrogateescape")}


def _match(steps: list[str], given: list[str]) -> dict[str, str] | None:
    parameters = {}
    for step, word in zip(steps, given, strict=True):
        if step.startswith("{"):
            parameters[step[1:-1]] = unquote(word)
        elif step != word:
            return None
    return parameters


def parse_body(data: bytes) -> Any:
    """JSON, whatever the Content-Type says. No body at all is an empty object."""
    try:
        return jsontext.loads(data or b"{}")
    except ValueError as error:
        raise Refusal(400, "invalid_json", f"The body is not usable JSON: {error}.") from None


def _is_annotation(key: str, value: Any) -> bool:
    """With a dict for its value, it is a field of that name."""
    return key in ("description", "examples") and not isinstance(value, dict)


def _check(checker: Checker, value: Any) -> None:
    if fault := checker.first_error(value):
        raise invalid(fault if fault.endswith("?") else f"{fault}.")
