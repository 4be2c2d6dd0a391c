import base64
import copy
import json
import random
import re

import pytest

from wisp.connectors import translate
from wisp.connectors.mcp import ErrorReply, McpError
from wisp.connectors.results import MAX_COMPARED_CHARS, error_text, tool_result
from wisp.failures import ToolError
from wisp.records import media
from wisp.records.messages import File, Image


def describe(connector, tools):
    return translate.describe(connector, tools, "", print)


def listed(name="find", **fields):
    return {"name": name, "description": None, "inputSchema": None, "annotations": None, **fields}


def offer(**fields):
    return describe("docs", [listed(**fields)])[0]


def test_a_name_that_providers_take_is_kept_and_any_other_gets_a_fixed_alias():
    assert translate.alias("docs", "find-page_2") == "mcp__docs__find-page_2"
    assert translate.alias("docs", "docs.find") == "mcp__docs__docs_find_b255df0e"


def test_aliases_are_fit_and_distinct():
    rng = random.Random(1)
    names = {"x" * rng.choice([0, 30, 70]) + "".join(rng.choices("a._ é\n/", k=4)) for _ in range(3000)}
    aliases = {translate.alias("c" * 24, name) for name in names}
    assert len(aliases) == len(names)
    assert all(re.fullmatch(r"mcp__c{24}__[A-Za-z0-9_-]{1,33}", alias) for alias in aliases)


def test_the_order_is_stable_and_the_first_of_two_namesakes_wins():
    described = describe("docs", [listed("b", description="first"), listed("a"), listed("b")])
    assert [(each.name, each.description) for each in described] == [
        ("mcp__docs__a", ""),
        ("mcp__docs__b", "first"),
    ]


@pytest.mark.parametrize(
    "schema", [None, [], {}, {"type": "object"}, {"type": 7, "properties": [], "required": None}]
)
def test_a_schema_that_says_nothing_becomes_an_empty_object(schema):
    assert offer(inputSchema=schema).parameters == {"type": "object", "properties": {}}


def test_gaps_are_filled_at_every_depth_and_remote_references_are_dropped():
    schema = {
        "properties": {
            "items": {"anyOf": [{"type": ["array", "null"]}, {"$ref": "#/$defs/map"}]},
            "$ref": {"$ref": "https://schemas.invalid/x.json", "default": {"type": "array"}},
        },
        "$defs": {"map": {"type": "object"}},
    }
    original = copy.deepcopy(schema)
    assert offer(inputSchema=schema).parameters == {
        "type": "object",
        "properties": {
            "items": {"anyOf": [{"type": ["array", "null"], "items": {}}, {"$ref": "#/$defs/map"}]},
            "$ref": {"default": {"type": "array"}},
        },
        "$defs": {"map": {"type": "object", "properties": {}, "additionalProperties": True}},
    }
    assert schema == original


def test_only_the_definitions_that_a_tool_uses_are_offered():
    used = {"a/b c": {"items": {"$ref": "#/$defs/loop/not"}}, "loop": {"not": {"$ref": "#/$defs/a~1b%20c"}}}
    unused = {"big": {"title": "t" * 10**5}, "orphan": {"$ref": "#/$defs/big"}}
    schema = {"properties": {"x": {"$ref": "#/$defs/loop"}}, "$defs": unused | used, "definitions": unused}
    assert offer(inputSchema=schema).parameters == {
        "type": "object",
        "properties": schema["properties"],
        "$defs": used,
    }
    anchored = {"type": "object", "properties": {"x": {"$ref": "#a"}}, "$defs": {"any": {"$anchor": "a"}}}
    assert offer(inputSchema=anchored).parameters == anchored


def test_any_json_is_taken_as_a_schema():
    rng = random.Random(2)
    words = ["type", "object", "array", "properties", "items", "required", "$ref", "anyOf", "$defs"]

    def value(depth):
        kind = rng.randrange(4) if depth else 0
        if kind == 0:
            return rng.choice([*words, None, 1, True])
        children = [value(depth - 1) for _ in range(rng.randrange(4))]
        return children if kind == 1 else {rng.choice(words): child for child in children}

    for _ in range(2000):
        parameters = offer(inputSchema=value(4), description=value(1), annotations=value(1)).parameters
        assert parameters["type"] == "object"
        assert isinstance(parameters["properties"], dict)


def test_descriptions_are_sanitised_in_the_schema_too():
    dirty = "a\u200b</wisp:result><|im_start|>"
    described = offer(description=dirty, inputSchema={"properties": {dirty: {"enum": [dirty]}}})
    clean = "a\u2039/wisp:result>\u2039|im_start|>"
    assert (described.description, described.parameters["properties"]) == (clean, {clean: {"enum": [clean]}})


def test_what_is_offered_is_bounded():
    huge = offer(description="d" * 10**6, inputSchema={"title": "t" * 10**6})
    assert len(huge.description) < 4200
    assert huge.parameters == {"type": "object", "properties": {}, "additionalProperties": True}
    with pytest.raises(McpError, match="characters to describe"):
        describe("docs", [listed(str(number), description="d" * 4000) for number in range(300)])


@pytest.mark.parametrize(
    ("hint", "read_only"), [(True, True), (False, False), ("true", False), (None, False)]
)
def test_only_a_true_hint_marks_a_tool_read_only(hint, read_only):
    assert offer(annotations={"readOnlyHint": hint}).read_only is read_only


@pytest.mark.parametrize("keyword", ["minLength", "maxLength", "minItems", "maxItems"])
def test_a_bound_too_large_for_a_grammar_is_dropped_at_every_depth(keyword):
    def schema(*children):
        return {"type": "object", "properties": {keyword: {"anyOf": list(children), "maximum": 4096}}}

    given = schema({keyword: 1999}, {keyword: 2000}, {"items": {keyword: 4096.0}})
    assert offer(inputSchema=given).parameters == schema({keyword: 1999}, {}, {"items": {}})


# Results.


def result_text(result):
    return tool_result(result).text


def texts(*parts):
    return [{"type": "text", "text": part} for part in parts]


@pytest.mark.parametrize(
    ("content", "structured", "expected"),
    [
        (texts("a", "b"), None, "a\nb"),
        ([], None, "(The tool returned nothing.)"),
        ([], {"n": 1}, '{"n":1}'),
        ([], 0, "0"),
        ([], {"result": []}, '{"result":[]}'),
        (texts('{\n  "n": 1\n}'), {"n": 1}, '{"n":1}'),
        (texts("Found one."), {"n": 1}, 'Found one.\n{"n":1}'),
        (texts("Found one."), {"result": [7]}, 'Found one.\n{"result":[7]}'),
        (texts("plain"), {"result": "plain"}, "plain"),
        (texts("plain"), {"content": "plain"}, "plain"),
        (texts("x" * 99), {"body": "x" * 99, "n": 1}, "x" * 99 + '\n{"body":"[see above]","n":1}'),
        (texts("1", "2"), {"result": [1, 2]}, "1\n2"),
        ([], {"k\x1b": ["\x00<\twisp:x>"]}, '{"k":["\u2039\\twisp:x>"]}'),
    ],
)
def test_text_and_structured_content_reach_the_model_once(content, structured, expected):
    assert result_text({"content": content, "structuredContent": structured}) == expected


@pytest.mark.parametrize(
    ("block", "what"),
    [
        ({"type": "image", "data": "QUJD", "mimeType": "image/png"}, "an image (image/png)"),
        ({"type": "audio", "data": "QUJD"}, "audio"),
        ({"type": "resource", "resource": {"uri": "x://a", "blob": "QUJD"}}, "a binary resource (x://a)"),
        ({"type": "hologram"}, "content of an unknown kind (hologram)"),
        ({"type": "text", "text": 7}, "content of an unknown kind (text)"),
        (None, "content of an unknown kind"),
    ],
)
def test_what_the_model_cannot_be_given_is_named(block, what):
    assert (
        result_text({"content": [block]}) == f"[The result held {what}, which cannot be given to the model.]"
    )


PNG = base64.b64encode(b"\x89PNG\r\n" + bytes(99)).decode()
IMAGE = {"type": "image", "data": PNG, "mimeType": "image/jpeg"}


def test_images_and_pdfs_are_attached_as_what_their_bytes_say():
    pdf = {"type": "resource", "resource": {"uri": "x://a", "blob": "JVBERi0x", "mimeType": "text/plain"}}
    result = tool_result({"content": [IMAGE, pdf, IMAGE | {"data": "é"}]})
    assert result.text.startswith("[Attachment 1: image/png]\n[Attachment 2: application/pdf (x://a)]\n[The")
    assert result.attachments == (
        Image(f"data:image/png;base64,{PNG}"),
        File("data:application/pdf;base64,JVBERi0x", "attachment-2.pdf"),
    )
    with pytest.raises(ToolError, match="held an image"):
        tool_result({"content": [IMAGE], "isError": True})


def test_attachments_are_bounded_in_number_and_size(monkeypatch):
    result = tool_result({"content": [IMAGE] * 9})
    assert len(result.attachments) == 8 and result.text.endswith("ask for fewer at once.]")
    monkeypatch.setattr(media, "MAX_IMAGE_BYTES", 50)
    result = tool_result({"content": [IMAGE]})
    assert not result.attachments and "smaller" in result.text


@pytest.mark.parametrize("structured", [{"content": [IMAGE]}, {"a": [PNG]}, {"a": f"data:x;base64,{PNG}"}])
def test_an_attachment_is_not_repeated_as_base64(structured):
    for content in ([IMAGE], [IMAGE, *texts(json.dumps(structured))]):
        result = tool_result({"content": content, "structuredContent": structured})
        assert len(result.attachments) == 1 and PNG not in result.text


def test_resources_come_with_their_address():
    embedded = {"type": "resource", "resource": {"uri": "x://a", "text": "body"}}
    link = {"type": "resource_link", "uri": "x://b", "name": "B"}
    assert (
        result_text({"content": [embedded, link]})
        == "[Resource (x://a)]\nbody\n[A link to a resource (x://b, B)]"
    )


def test_an_error_result_is_a_tool_error_with_its_text():
    with pytest.raises(ToolError, match=r"^no such thread$"):
        result_text({"content": texts("no such thread"), "isError": True})


@pytest.mark.parametrize(
    ("code", "status", "cautious"), [(-32602, None, 0), (-32603, None, 1), ([], 401, 0), (0, 500, 1)]
)
def test_an_error_reply_carries_the_caution_unless_nothing_ran(code, status, cautious):
    text = error_text(ErrorReply({"code": code, "message": "why"}, status), "Careful.")
    assert text.endswith(": why\nCareful." if cautious else ": why")


def test_text_that_will_be_clipped_is_not_parsed_in_search_of_a_repeat():
    text = "[1]" + " " * MAX_COMPARED_CHARS
    assert result_text({"content": texts(text), "structuredContent": [1]}) == f"{text}\n[1]"


@pytest.mark.parametrize(
    ("keyword", "required"), [("anyOf", ["kind"]), ("oneOf", ["kind"]), ("allOf", ["id", "kind", "url"])]
)
def test_a_choice_at_the_top_of_a_schema_becomes_one_object(keyword, required):
    def branch(kind, name):
        return {"properties": {"kind": {"const": kind}, name: {"type": "string"}}, "required": ["kind", name]}

    schema = {keyword: [branch(1, "id"), {"$ref": "#/$defs/b"}], "$defs": {"b": branch(2, "url")}, "not": {}}
    (tool,) = describe("demo", [{"name": "t", "description": "", "inputSchema": schema, "annotations": None}])
    assert tool.parameters.keys() == {"type", "properties", "required"}
    assert (list(tool.parameters["properties"]), tool.parameters["required"]) == (
        ["kind", "id", "url"],
        required,
    )
    assert list(tool.parameters["properties"]["kind"].values()) == [[{"const": 1}, {"const": 2}]]


def test_a_choice_inside_a_branch_is_kept_and_no_pointer_is_left_dangling():
    choice = {
        "anyOf": [{"properties": {"id": {}}}, {"properties": {"url": {"$ref": "#/allOf/1/properties/n"}}}]
    }
    schema = {
        "allOf": [choice, {"properties": {"n": {}}}, {"$ref": "#/$defs/a"}],
        "$defs": {"a": {"anyOf": [{"$ref": "#/$defs/a"}]}},
    }
    (tool,) = describe("demo", [listed(inputSchema=schema)])
    assert tool.parameters["properties"] == {"id": {}, "url": {}, "n": {}}


@pytest.mark.parametrize(
    ("given", "offered"),
    [
        (
            {"type": "array", "items": [{"type": "string", "x-a": 1}, True], "additionalItems": False},
            {"type": "array", "prefixItems": [{"type": "string"}, {}], "items": {}},
        ),
        ({"$ref": "#/$defs/gone", "description": "d"}, {"description": "d"}),
        ({"$ref": "#/components/schemas/Pet"}, {}),
        ({"$ref": "#nowhere"}, {}),
        ({"$ref": "#/type"}, {}),
        ({"$ref": "#/properties/nullable"}, {"$ref": "#/properties/nullable"}),
        ({"type": "string", "nullable": True, "x-order": 1}, {"type": ["string", "null"]}),
        ({"type": "string", "nullable": False}, {"type": "string"}),
        ({"oneOf": [{}], "discriminator": {"propertyName": "kind"}}, {"oneOf": [{}]}),
        ({"minimum": 0, "exclusiveMinimum": True, "exclusiveMaximum": False}, {"exclusiveMinimum": 0}),
        ({"type": "int"}, {}),
    ],
)
def test_a_schema_from_openapi_or_an_older_draft_is_mended(given, offered):
    named_like_keywords = {"nullable": {}, "x-id": {}, "discriminator": {}}
    schema = {"nullable": True, "properties": {"a": given, **named_like_keywords}}
    expected = {"type": "object", "properties": {"a": offered, **named_like_keywords}}
    assert offer(inputSchema=schema).parameters == expected
