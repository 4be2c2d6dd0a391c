import base64
import random
import re

import pytest

from wisp.connectors.routing import has_valid_marks, routing_headers


def marked(name, type="string"):
    return {"type": type, "x-mcp-header": name}


def headers(arguments, **properties):
    request = {"method": "tools/call", "params": {"name": "find", "arguments": arguments}}
    return routing_headers(request, {"properties": properties})


def test_marked_arguments_that_have_a_value_become_headers():
    assert headers(
        {"n": 42.0, "deep": {"flag": False}, "empty": None, "plain": "x"},
        n=marked("N", "integer"),
        deep={"properties": {"flag": marked("Flag", "boolean")}},
        empty=marked("Empty"),
        absent=marked("Absent"),
        plain={"type": "string"},
    ) == {"mcp-method": "tools/call", "mcp-name": "find", "mcp-param-N": "42", "mcp-param-Flag": "false"}


def test_any_text_makes_a_safe_header_that_decodes_to_it():
    rng = random.Random(1)
    for _ in range(3000):
        text = "".join(
            rng.choices(["a", " ", "\t", "\r\n", "\n", "界", "=?base64?", "?="], k=rng.randrange(4))
        )
        value = headers({"a": text}, a=marked("A"))["mcp-param-A"]
        assert re.fullmatch(r"[ -~]*", value)
        assert value == value.strip()
        wrapped = re.fullmatch(r"=\?base64\?(.*)\?=", value)
        assert (base64.b64decode(wrapped[1]).decode() if wrapped else value) == text


@pytest.mark.parametrize(
    ("properties", "valid"),
    [
        ({"a": marked("A"), "x-mcp-header": {"default": marked("")}}, True),
        ({"a": marked("")}, False),
        ({"a": marked("A\r\nB")}, False),
        ({"a": marked(7)}, False),
        ({"a": marked("A", "number")}, False),
        ({"a": marked("A"), "b": marked("a")}, False),
        ({"a": {"items": {"properties": {"b": marked("B")}}}}, False),
    ],
)
def test_only_marks_that_the_specification_allows_are_valid(properties, valid):
    assert has_valid_marks({"properties": properties}) is valid
