"""The parsers of the Responses and Messages APIs, on what the recordings lack."""

import json
import random
from contextlib import suppress

import pytest

from tests.support.proxy import frames
from wisp.failures import ProxyError
from wisp.proxy.wire import api as wire
from wisp.proxy.wire.parser import MAX_ANSWER_CHARS
from wisp.records.messages import Message, ToolCall
from wisp.records.model import Finish, ModelRequest, Usage

REQUEST = ModelRequest("m", "", [], [], {}, max_calls=2)

REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}
SAID = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Grüße"}]}
CALLED = {"type": "function_call", "id": "fc_1", "call_id": "c", "name": "f", "arguments": '{"a":1}'}
THINKING = {"type": "thinking", "thinking": "hm", "signature": "sealed"}
TEXT = {"type": "text", "text": "Grüße"}
USE = {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}


def responses(*items, status="completed", **more):
    done = [{"type": "response.output_item.done", "output_index": n, "item": i} for n, i in enumerate(items)]
    return [*done, {"type": f"response.{status}", "response": {"status": status, **more}}]


def messages(*blocks, stop="end_turn", **usage):
    started = [{"type": "content_block_start", "index": n, "content_block": b} for n, b in enumerate(blocks)]
    return [*started, {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}]


def read(api, body):
    parser = wire.load(api).parser(REQUEST, wire.Rendered(b""))
    parser.feed(frames(*map(json.dumps, body)) if isinstance(body, list) else json.dumps(body).encode())
    parser.feed(b"")
    return parser.reply()


WHOLE = [
    ("responses", responses(REASONING, SAID, CALLED)),
    ("responses", responses(output=[REASONING, SAID, CALLED])),
    ("responses", {"status": "completed", "error": None, "output": [REASONING, SAID, CALLED]}),
    ("messages", messages(THINKING, TEXT, USE, stop="tool_use")),
    ("messages", {"type": "message", "content": [THINKING, TEXT, USE], "stop_reason": "tool_use"}),
]


@pytest.mark.parametrize(("api", "body"), WHOLE)
def test_an_answer_without_deltas_or_without_a_stream_is_read_whole(api, body):
    reply = read(api, body)
    assert (reply.text, reply.calls, reply.finish) == (
        "Grüße",
        [ToolCall("c", "f", '{"a":1}')],
        Finish.COMPLETE,
    )
    assert reply.native.items[0] in (REASONING, THINKING) and len(reply.native.items) == 3


@pytest.mark.parametrize(
    ("api", "body", "finish"),
    [
        (
            "responses",
            responses(SAID, status="incomplete", incomplete_details={"reason": "max_output_tokens"}),
            "length",
        ),
        (
            "responses",
            responses(SAID, status="incomplete", incomplete_details={"reason": "content_filter"}),
            "filtered",
        ),
        ("responses", responses(SAID, status="incomplete"), "filtered"),
        ("responses", responses(SAID | {"content": [{"type": "refusal", "refusal": "Grüße"}]}), "filtered"),
        ("messages", messages(TEXT, stop="max_tokens"), "length"),
        ("messages", messages(TEXT, USE, stop="refusal"), "filtered"),
        ("messages", messages(TEXT, stop="schema_enforcement_failed"), "filtered"),
    ],
)
def test_an_answer_that_ends_early_says_how(api, body, finish):
    reply = read(api, body)
    assert (reply.text, list(reply.calls), reply.finish) == ("Grüße", [], finish)


@pytest.mark.parametrize(
    ("api", "body", "reason"),
    [
        ("responses", responses(SAID, CALLED)[:-1], "network"),
        ("responses", responses(SAID, status="failed", error={"code": "server_error"}), "server_error"),
        (
            "responses",
            responses(status="failed", error={"code": "context_length_exceeded"}),
            "context_overflow",
        ),
        ("responses", [{"type": "error", "code": "rate_limit_exceeded", "message": "no"}], "rate_limit"),
        ("messages", [*messages(TEXT, USE)[:-1], {"type": "message_stop"}], "network"),
        ("messages", [{"type": "error", "error": {"type": "overloaded_error"}}], "server_error"),
    ],
)
def test_a_broken_answer_fails(api, body, reason):
    with pytest.raises(ProxyError) as caught:
        read(api, body)
    assert caught.value.reason == reason


def test_a_call_that_was_cut_off_before_its_arguments_has_none():
    assert read("messages", messages(USE | {"input": {}}, stop="max_tokens")).calls[0].arguments is None
    assert read("messages", messages(USE | {"input": {}}, stop="tool_use")).calls[0].arguments == "{}"


def test_reasoning_that_could_not_go_back_is_not_kept():
    assert read("responses", responses(SAID, REASONING)).native is None
    assert read("responses", responses(REASONING | {"encrypted_content": None}, SAID)).native is None
    assert read("messages", messages(THINKING, TEXT | {"text": "\n"})).native is None


def test_cache_reads_and_writes_count_as_input():
    stated = {"input_tokens": 1, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 300}
    assert read("messages", messages(TEXT, **stated, output_tokens=4)).usage == Usage(321, 4, 20)


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("responses", responses(REASONING, *(CALLED | {"call_id": name} for name in "abc"))),
        ("messages", messages(THINKING, *(USE | {"id": name} for name in "abc"))),
    ],
)
def test_calls_past_the_limit_are_dropped_with_their_places(api, body):
    reply = read(api, body)
    assert (len({call.id for call in reply.calls}), len(reply.native.items)) == (2, 3)


FILLER = "x" * 2**20


@pytest.mark.parametrize(
    ("api", "again"),
    [
        ("responses", {"type": "response.function_call_arguments.delta", "delta": FILLER}),
        ("responses", responses(REASONING | {"encrypted_content": FILLER})[0]),
        ("responses", responses(SAID | {"content": [], "id": FILLER})[0]),
        ("messages", messages(TEXT | {"text": "", "citations": FILLER})[0]),
        ("messages", {"type": "content_block_delta", "index": 0, "delta": {"thinking": FILLER}}),
    ],
    ids=range(5),
)
def test_an_endless_answer_is_given_up(api, again):
    parser = wire.load(api).parser(REQUEST, wire.Rendered(b""))
    parser.feed(frames(messages(THINKING)[0]))
    with pytest.raises(ProxyError, match="too large"):
        for _ in range(MAX_ANSWER_CHARS // len(FILLER) + 1):
            parser.feed(frames(again))


def mutate(rng, value):
    if rng.random() < 0.04:
        return rng.choice(
            [None, 7, True, "", "\ud83d", "function_call", "tool_use", [], {}, [None], {"type": 1}]
        )
    if isinstance(value, dict):
        return {key: mutate(rng, item) for key, item in value.items() if rng.random() > 0.02}
    return [mutate(rng, item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize(("api", "body"), WHOLE)
def test_any_answer_is_a_proxy_error_or_a_reply_that_can_be_stored_and_sent_back(api, body):
    rng, replies = random.Random(api), 0
    for _ in range(1500):
        with suppress(ProxyError):
            reply = read(api, mutate(rng, body))
            json.dumps(reply, ensure_ascii=False).encode()
            said = Message(1, "assistant", reply.text or "none", 0, calls=reply.calls, native=reply.native)
            if said.native:  # so that Anthropic's rule lets it through
                prefix = render(api, [Message(0, "user", "hi", 0)]).prefix
                said = said._replace(native=said.native._replace(prefix=prefix))
            replies += bool(json.loads(render(api, [Message(0, "user", "hi", 0), said]).body))
    assert replies > 100


def render(api, conversation):
    return wire.load(api).render(REQUEST._replace(messages=conversation), set())
