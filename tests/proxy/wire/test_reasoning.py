"""The reasoning that is shown to watchers."""

import json
import random

import pytest

from tests.proxy.wire.test_parsers import REQUEST, SAID, THINKING, messages, responses
from tests.support.proxy import chunk, frames
from wisp.proxy.wire import api as wire

ITEM = {"type": "reasoning", "id": "rs_1", "summary": [{"text": "One."}, {"text": "Two."}]}
TAGGED = SAID | {"content": [{"type": "output_text", "text": "<think>hm</think>Hi"}]}


def thoughts_and_text(api, events):
    parser, thoughts, text = wire.load(api).parser(REQUEST, wire.Rendered(b"")), "", ""
    for data in [*(frames(each if isinstance(each, str) else json.dumps(each)) for each in events), b""]:
        text += parser.feed(data)
        thoughts += parser.take_reasoning()
    return thoughts, text


def delta(kind, text, **more):
    return {"type": f"response.{kind}.delta", "delta": text, **more}


SUMMARIES = [
    delta("reasoning_summary_text", part["text"], summary_index=n) for n, part in enumerate(ITEM["summary"])
]


@pytest.mark.parametrize(
    ("api", "events", "thoughts"),
    [
        ("chat", [chunk({"reasoning_content": "hm", "reasoning": "hm"})], "hm"),
        ("chat", [chunk({"reasoning_details": [{"summary": "hm"}, {"data": "sealed"}]})], "hm"),
        ("chat", [chunk({"content": [{"type": "thinking", "thinking": [{"text": "hm"}]}]})], "hm"),
        ("chat", [chunk({"content": "<think>cut off"})], "cut off"),
        ("messages", messages(THINKING, {"type": "redacted_thinking", "data": "x"}, THINKING), "hm\n\nhm"),
        ("responses", [*SUMMARIES, *responses(ITEM, output=[ITEM])], "One.\n\nTwo."),
        ("responses", responses(ITEM, output=[ITEM]), "One.\n\nTwo."),
        ("responses", responses(output=[ITEM]), "One.\n\nTwo."),
        ("responses", [delta("reasoning_text", "hm"), delta("function_call_arguments", "{}")], "hm"),
        ("responses", responses(TAGGED, output=[TAGGED]), "hm"),
        ("responses", responses(output=[TAGGED]), "hm"),
        ("responses", responses(ITEM | {"summary": "odd"}), ""),
    ],
)
def test_each_form_of_reasoning_is_shown_once(api, events, thoughts):
    assert thoughts_and_text(api, events)[0] == thoughts


@pytest.mark.parametrize("seed", range(30))
def test_where_tagged_reasoning_is_split_makes_no_difference(seed):
    chance, rest, pieces = random.Random(seed), " <think>\nIs 1 </ 2? \ud83e\udd14</think>\n\nYes.", []
    while rest:
        size = chance.randrange(1, 12)
        pieces, rest = [*pieces, rest[:size]], rest[size:]
    events = [chunk({"content": piece}) for piece in pieces]
    assert thoughts_and_text("chat", events) == ("Is 1 </ 2? \U0001f914", "Yes.")
