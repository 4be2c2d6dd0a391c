"""Holds every answer that a test gets to the OpenAPI document."""

import json
import re
from functools import cache
from pathlib import Path

from jsonschema import Draft202012Validator

DOCUMENT = json.loads((Path(__file__).parents[2] / "schemas/openapi.json").read_text())


@cache
def validator(schema):
    return Draft202012Validator(json.loads(schema) | {"components": DOCUMENT["components"]})


def operation(method, path):
    for template, item in DOCUMENT["paths"].items():
        if re.fullmatch(re.sub(r"\{\w+\}", "[^/]*", template), path.partition("?")[0]):
            return item.get(method.lower())
    return None


def check_answer(method, path, answer):
    if method == "HEAD":
        return
    if found := operation(method, path):
        assert str(answer.status) in found["responses"], f"{method} {path}: undocumented {answer}"
        described = found["responses"][str(answer.status)]
    else:
        described = {"$ref": "/NotFound"}
    if "$ref" in described:
        described = DOCUMENT["components"]["responses"][described["$ref"].rpartition("/")[2]]
    if "content" not in described:
        assert not answer.data
        return
    media = answer.headers["content-type"].partition(";")[0]
    schema = described["content"][media]["schema"]
    if media == "application/json":
        validator(json.dumps(schema)).validate(answer.json)
