"""Holds requests, answers and events to the OpenAPI document, without Wisp's own router."""

import json
import re
from functools import cache
from pathlib import Path
from urllib.parse import parse_qsl

from jsonschema import Draft202012Validator

DOCUMENT = json.loads((Path(__file__).parents[2] / "schemas/openapi.json").read_text())
EVENTS = DOCUMENT["paths"]["/v1/runs/{id}/events"]["get"]["responses"]["200"]["x-events"]


def _closed(node):
    """The document lets answers gain fields. Here a field that it does not describe is a fault."""
    if not isinstance(node, dict):
        return [_closed(item) for item in node] if isinstance(node, list) else node
    closed = {key: _closed(value) for key, value in node.items()}
    return {"additionalProperties": False} | closed if "properties" in node else closed


@cache
def _validator(schema):
    return Draft202012Validator(_closed(json.loads(schema) | {"components": DOCUMENT["components"]}))


def validate(value, schema):
    _validator(json.dumps(schema)).validate(value)


def resolve(node):
    if "$ref" not in node:
        return node
    _, group, kind, name = node["$ref"].split("/")
    return DOCUMENT[group][kind][name]


def operation(method, path):
    for template, item in DOCUMENT["paths"].items():
        if method.lower() in item and re.fullmatch(
            re.sub(r"\{\w+\}", "[^/]*", template.replace("{path}", ".+")), path.partition("?")[0]
        ):
            return item[method.lower()]
    return None


def check_request(method, target, body):
    """Returns the `operationId`."""
    found = operation(method, target)
    assert found, f"{method} {target} is no route"
    declared = {p["name"]: p for p in map(resolve, found.get("parameters", ())) if p["in"] == "query"}
    given = dict(parse_qsl(target.partition("?")[2], keep_blank_values=True))
    assert {name for name, p in declared.items() if p.get("required")} <= given.keys() <= declared.keys()
    for name, text in given.items():
        schema = declared[name]["schema"]
        validate(int(text) if schema.get("type") == "integer" else text, schema)
    if "application/octet-stream" in found.get("requestBody", {}).get("content", ()):
        return found["operationId"]
    if body:
        validate(json.loads(body), found["requestBody"]["content"]["application/json"]["schema"])
    else:
        assert not found.get("requestBody", {}).get("required"), f"{method} {target} needs a body"
    return found["operationId"]


def check_answer(method, path, answer):
    if method == "HEAD":
        return
    if not (found := operation(method, path)):
        validate(answer.json, {"$ref": "#/components/schemas/Error"})
        return
    if answer.status == 429 and f"429 `{answer.json['code']}`" in DOCUMENT["info"]["description"]:
        validate(answer.json, {"$ref": "#/components/schemas/Error"})
        return
    assert str(answer.status) in found["responses"], f"{method} {path}: undocumented {answer}"
    described = resolve(found["responses"][str(answer.status)])
    if "content" not in described:
        assert not answer.data
        return
    media = answer.headers["content-type"].partition(";")[0]
    schema = described["content"][media]["schema"]
    if media == "application/json":
        validate(answer.json, schema)
    if schema.get("$ref", "").endswith("/Error"):
        assert f"`{answer.json['code']}`" in described["description"], f"undocumented code: {answer}"


def check_event(name, data):
    validate(data, EVENTS[name])
