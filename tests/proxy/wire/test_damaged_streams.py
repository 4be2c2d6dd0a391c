"""Streams as a bad gateway passes them on: cut, with events repeated or lost, or as two tries joined.

Only the Responses API ends with the whole response, so only there can every damage be undone. On the other
two, a lost or repeated delta cannot be told from what the model wrote.
"""

import json
import random
import re
from collections import Counter

import pytest

from tests.support.dialect import THINK
from tests.support.proxy import DIALECTS, chunk, frames
from tests.support.recordings import recordings
from wisp.failures import ProxyError
from wisp.proxy.wire import api as wire
from wisp.records.model import Finish, ModelRequest

ROUNDS = 40
PAY = ("pay", {"to": "Ann", "amount": 100})
SCRIPTS = {
    "text": [THINK, "Pay 1", "0", "0"],
    "a call": [PAY],
    "a call without arguments": [("list", {})],
    "all of them": [THINK, "Pay 1", "00", PAY, THINK, "And:", ("pay", {"to": "Tom"}), ("list", {})],
}
_ID = re.compile(r'("(?:id|call_id|item_id)": ?"[^"]+)"')


def events_of(body):
    return [event + "\n\n" for event in re.split(r"\r?\n\r?\n", body) if event.strip()]


def scripted(api, parts):
    writer = DIALECTS[api].Writer({"model": "m", "messages": [], "include": ["reasoning.encrypted_content"]})
    body = writer.write(parts) + writer.end("stop")
    if api == "chat":  # hosted providers open with the role, and give each chunk the completion's id
        body = frames(chunk({"role": "assistant"})) + body
        body = body.replace(b'{"model"', b'{"id": "chatcmpl-a", "model"')
    return events_of(body.decode())


def read(api, events):
    """The reply, or None if the stream is found to be broken. Watchers must end up with the reply's text."""
    parser, watched = wire.load(api).parser(ModelRequest("m", "", [], [], {}), wire.Rendered(b"{}")), ""
    try:
        for event in [*events, ""]:
            if not parser.done:
                text = parser.feed(event.encode())
                watched = text if parser.text_replaced else watched + text
        reply = parser.reply()
    except ProxyError:
        return None
    assert watched == reply.text
    return reply


def actions(reply):
    return [(call.name, call.arguments) for call in reply.calls if call.arguments is not None]


def data_of(event):
    return json.loads(event.partition("data:")[2].partition("\n")[0])


def last_word(events):
    """The text and calls of a Responses stream's final response, read without Wisp."""
    data = (data_of(event) for event in events if '"response.completed"' in event)
    output = next(data)["response"]["output"]
    messages = [item for item in output if item["type"] == "message" and item.get("phase") != "commentary"]
    text = "\n\n".join("".join(part["text"] for part in item["content"]) for item in messages)
    calls = [item for item in output if item["type"] == "function_call"]
    return text.lstrip(), [(call["name"], json.loads(call["arguments"])) for call in calls]


def cut(rng, events):
    return events[: rng.randrange(len(events))]


def repeat(rng, events):
    start = rng.randrange(len(events))
    end = min(start + rng.choice([1, 1, 2, 5]), len(events))
    at = rng.choice([end, rng.randint(end, len(events))])
    return [*events[:at], *events[start:end], *events[at:]]


def drop(rng, events):
    start = rng.randrange(len(events))
    return events[:start] + events[start + rng.choice([1, 1, 3]) :]


def join(rng, events):
    """A first try, with ids of its own, breaks off before it has ended."""
    ends = r'"(finish|stop)_reason": ?"|"response\.completed"|\[DONE\]'
    end = next((index for index, event in enumerate(events) if re.search(ends, event)), len(events))
    return [*(_ID.sub(r'\1x"', event) for event in events[: rng.randint(0, end)]), *events]


def check(api, events, seed):
    whole, rng = read(api, events), random.Random(seed)
    for _ in range(ROUNDS):
        for damage in cut, join:
            if reply := read(api, damage(rng, events)):
                assert (reply.text, actions(reply)) == (whole.text, actions(whole)), damage.__name__

        damaged = events
        for _ in range(rng.randint(1, 3)):
            damaged = repeat(rng, damaged)
        if reply := read(api, damaged):
            names = Counter(name for name, _ in actions(reply) if name != "unknown")
            assert names <= Counter(call.name for call in whole.calls)

        if api == "responses":
            for damage in rng.choices([repeat, drop, drop, join], k=3):
                damaged = damage(rng, damaged or events)
            if (reply := read(api, damaged)) and reply.finish is Finish.COMPLETE:
                calls = [(name, json.loads(arguments)) for name, arguments in actions(reply)]
                assert (reply.text, calls) == last_word(damaged)


@pytest.mark.parametrize("api", DIALECTS)
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_damaged_stream_gives_the_true_reply_or_none(api, script):
    for seed in range(3):
        check(api, scripted(api, SCRIPTS[script]), seed)


def is_whole_stream(api, recording):
    body = recording["response"]
    return recording["status"] == 200 and isinstance(body, str) and read(api, events_of(body))


@pytest.mark.parametrize(
    ("api", "recording"), [each for each in recordings() if is_whole_stream(*each.values)]
)
def test_a_damaged_recording_gives_the_true_reply_or_none(api, recording):
    events = events_of(recording["response"])
    ends = (index for index, event in enumerate(events) if '"response.completed"' in event)
    events = events[: next(ends, len(events)) + 1]  # a few go on with the next request's answer
    check(api, events if len(events) < 80 else events[:40] + events[-40:], recording["source"])


def test_a_repeated_start_does_not_cost_a_call_its_arguments():
    events = scripted("messages", [PAY])
    start = next(event for event in events if "content_block_start" in event)
    assert actions(read("messages", [*events[:-2], start, *events[-2:]])) == actions(read("messages", events))


def without_last_word(events):
    event = data_of(events[-1])
    event["response"]["output"] = []
    return [*events[:-1], f"data: {json.dumps(event)}\n\n"]


@pytest.mark.parametrize("script", SCRIPTS)
def test_streamed_items_stand_in_for_an_empty_final_response(script):
    events, rng = scripted("responses", SCRIPTS[script]), random.Random(1)
    whole, events = read("responses", events), without_last_word(events)
    for _ in range(ROUNDS):
        reply = read("responses", rng.choice([repeat, join])(rng, events))
        assert (reply.text, reply.calls, reply.native) == (whole.text, whole.calls, whole.native)


def test_a_call_that_never_finished_is_not_lost_in_silence():
    events = without_last_word(scripted("responses", ["Paying.", PAY]))
    assert read("responses", [*events[:-2], events[-1]]) is None
