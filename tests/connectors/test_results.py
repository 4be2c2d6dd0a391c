import pytest

from wisp.connectors.mcp import Refused
from wisp.connectors.results import MAX_COMPARED_CHARS, refusal, text_of
from wisp.failures import ToolError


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
        (texts("1", "2"), {"result": [1, 2]}, "1\n2"),
        ([], {"k\x1b": ["\x00<\twisp:x>"]}, '{"k":["\u2039\\twisp:x>"]}'),
    ],
)
def test_text_and_structured_content_reach_the_model_once(content, structured, expected):
    assert text_of({"content": content, "structuredContent": structured}) == expected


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
    assert text_of({"content": [block]}) == f"[The result held {what}, which cannot be given to the model.]"


def test_resources_come_with_their_address():
    embedded = {"type": "resource", "resource": {"uri": "x://a", "text": "body"}}
    link = {"type": "resource_link", "uri": "x://b", "name": "B"}
    assert (
        text_of({"content": [embedded, link]})
        == "[Resource (x://a)]\nbody\n[A link to a resource (x://b, B)]"
    )


def test_an_error_result_is_a_tool_error_with_its_text():
    with pytest.raises(ToolError, match=r"^no such thread$"):
        text_of({"content": texts("no such thread"), "isError": True})


@pytest.mark.parametrize(
    ("code", "status", "cautious"), [(-32602, None, 0), (-32603, None, 1), ([], 401, 0), (0, 500, 1)]
)
def test_a_refusal_carries_the_caution_unless_nothing_ran(code, status, cautious):
    text = refusal(Refused({"code": code, "message": "why"}, status), "Careful.")
    assert text.endswith(": why\nCareful." if cautious else ": why")


def test_text_that_will_be_clipped_is_not_parsed_in_search_of_a_repeat():
    text = "[1]" + " " * MAX_COMPARED_CHARS
    assert text_of({"content": texts(text), "structuredContent": [1]}) == f"{text}\n[1]"
