import itertools
import json
import random
from contextlib import suppress

import pytest

from tests.support.proxy import USAGE, chunk, frames
from wisp.failures import ProxyError
from wisp.proxy.wire.chat import ChatParser
from wisp.proxy.wire.parser import MAX_ANSWER_CHARS
from wisp.proxy.wire.request import Rendered
from wisp.records.messages import Native, ToolCall
from wisp.records.model import Finish, ModelRequest, Reply, Usage

REQUEST = ModelRequest("asked", "", [], [], {})
STOP = chunk(finish="stop")
CALL = {"index": 0, "id": "c1", "function": {"name": "fs_read", "arguments": '{"path":"é"}'}}
MESSAGE = {"content": "Grüße 😀\u2028!", "reasoning_content": "hm", "tool_calls": [CALL]}
REPLY = Reply(
    MESSAGE["content"],
    [ToolCall("c1", "fs_read", '{"path":"é"}')],
    Native("chat", "asked", [{"reasoning_content": "hm"}, None]),
    Finish.COMPLETE,
    "scripted-1",
    Usage(10, 5),
)
WHOLE = {"model": "scripted-1", "choices": [{"message": MESSAGE}], "usage": USAGE}


def read(*pieces):
    answer = ChatParser(REQUEST, Rendered(b""))
    heard = "".join(answer.feed(piece) for piece in (*filter(None, pieces), b""))
    assert heard == answer.reply().text
    return answer.reply()


def reply(*events):
    """Each event arrives by itself."""
    return read(*map(frames, events))


def failure(*pieces):
    with pytest.raises(ProxyError) as caught:
        read(*pieces)
    return caught.value.reason


def cut(rng, whole):
    edges = [0, *sorted(rng.choices(range(len(whole) + 1), k=rng.choice([0, 2, 20, 2000]))), len(whole)]
    return [whole[start:end] for start, end in itertools.pairwise(edges) if start < end]


def untidy_stream(rng):
    events = [
        {"choices": [], "prompt_filter_results": []},
        chunk({"role": "assistant", "content": None, "tool_calls": None}, finish=""),
        *(chunk({"reasoning_content": piece}, usage=None) for piece in cut(rng, "hm")),
        *(chunk({"content": piece}) for piece in cut(rng, MESSAGE["content"])),
        chunk({"tool_calls": [CALL]}),
        chunk(finish=rng.choice(["stop", "tool_calls"])),
        {"choices": rng.choice([[], None, [{"delta": {}, "finish_reason": None}]]), "usage": USAGE},
    ]
    lines = []
    for event in events:
        lines += rng.choice([[], [": keep-alive", ""], ["event: ping", "data: 12:00", ""], ["id: 1"], [""]])
        text = json.dumps(event, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))
        lines += [*(rng.choice(["data: ", "data:"]) + line for line in text.split("\n")), ""]
    lines += rng.choice([[], ["data: [DONE]"], ["data: [DONE]", "", "data: junk", ""]])
    end = rng.choice(["\n", "\r\n", "\r"])
    return (rng.choice(["", "\ufeff"]) + end.join(lines) + end).encode()


def test_any_framing_and_any_split_give_the_same_reply():
    for seed in range(300):
        rng = random.Random(seed)
        assert read(*cut(rng, untidy_stream(rng))) == REPLY, seed


def test_a_whole_completion_gives_the_same_reply_as_a_stream():
    for seed in range(30):
        rng = random.Random(seed)
        body = rng.choice(["", "\n \n", "\ufeff"]) + json.dumps(WHOLE, ensure_ascii=False, indent=2)
        assert read(*cut(rng, body.encode())) == REPLY, seed


def test_each_call_of_a_whole_completion_is_its_own():
    calls = [{"function": {"name": "fs_list", "arguments": text}} for text in ("{}", '{"path":"a"}', "")]
    answer = read(json.dumps({"choices": [{"message": {"tool_calls": calls}}]}).encode())
    assert [call.arguments for call in answer.calls] == ["{}", '{"path":"a"}', "{}"]


def test_a_stream_cut_anywhere_before_its_finish_reason_fails():
    body = frames(chunk({"content": "a"}), chunk({"tool_calls": [CALL]}), STOP)
    assert {failure(body[:end]) for end in range(len(body))} == {"network"}


def test_done_is_no_finish_reason():
    assert failure(frames(chunk({"content": "half an ans"}), "[DONE]")) == "network"


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (frames({"error": {"message": "no"}}), "server_error"),
        (frames({"error": "no"}), "server_error"),
        (frames({"object": "error", "message": "no", "code": 400}), "internal"),
        (frames({"choices": [{"error": {"code": 502, "message": "no"}}]}), "server_error"),
        (frames(chunk(finish="error")), "server_error"),
        (frames(chunk(finish="abort")), "server_error"),
        (frames(chunk(finish="insufficient_system_resource")), "server_error"),
        (b"event: error\ndata: overloaded\n\n", "server_error"),
        (b"event: error\ndata: prompt is too long\n\n", "context_overflow"),
        (frames(chunk(finish="error", error={"code": 429})), "rate_limit"),
        (frames({"error": {"code": "402"}}), "quota_exhausted"),
        (frames({"error": {"code": "context_length_exceeded"}}), "context_overflow"),
    ],
)
def test_an_error_in_the_stream_fails_whatever_surrounds_it(error, reason):
    assert failure(frames(chunk({"content": "a"})), error, frames(STOP, "[DONE]")) == reason


@pytest.mark.parametrize(
    "body",
    [
        b"<html>",
        b"OK",
        b"\x1f\x8b",
        b"{}",
        b"[]",
        b'{"choices":[]}',
        b'{"choices":[{}]}',
        b'{"choices":[{"mess',
        b'{"error":{"message":"no"}}',
        frames("{"),
        frames("[" * 100000),
        frames(chunk({"content": 1}), STOP),
    ],
    ids=lambda body: repr(body[:20]),
)
def test_an_answer_that_cannot_be_read_is_a_server_error(body):
    assert failure(body) == "server_error"


def damaged(rng, value):
    if rng.random() < 0.04:
        return rng.choice(
            [None, True, -1, 1e300, 10**30, "", "\ud83d", "\0", [], [None], [[]], {}, {"a": {}}]
        )
    if isinstance(value, dict):
        return {key: damaged(rng, item) for key, item in value.items() if rng.random() > 0.02}
    return [damaged(rng, item) for item in value] if isinstance(value, list) else value


def test_no_input_raises_anything_but_a_proxy_error_or_gives_a_reply_that_cannot_be_stored():
    detail = {"type": "reasoning.text", "index": 0, "text": "a", "signature": "s"}
    rich = chunk({"content": [{"type": "text", "text": "a"}], "reasoning_details": [detail, detail]})
    events = [
        rich,
        chunk(MESSAGE),
        chunk({"tool_calls": [CALL | {"extra_content": {"a": "b"}}]}, usage=USAGE),
    ]
    error = {"error": {"message": "context size", "code": "a_b", "type": "c", "metadata": {"raw": "d"}}}
    replies = 0
    for seed in range(4000):
        rng = random.Random(seed)
        shape = rng.choice([[*events, STOP], [*events, STOP], [error], None])
        body = bytearray(
            frames(*(json.dumps(damaged(rng, e)) for e in shape))
            if shape
            else json.dumps(damaged(rng, WHOLE)).encode()
        )
        for _ in range(rng.choice([0, 0, 1, 5])):
            body[rng.randrange(len(body))] = rng.randrange(256)
        with suppress(ProxyError):
            json.dumps(read(bytes(body)), ensure_ascii=False, allow_nan=False).encode()
            replies += 1
    assert 400 < replies < 3600


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("\n\nHello  \n", "Hello  \n"),
        (" \n", ""),
        ("\n<think>a </thin <think> b</think>\n\nHello", "Hello"),
        ("<think></think><think>b</think>", "<think>b</think>"),
        ("<think>cut off", ""),
        ("Write <think>a</think>", "Write <think>a</think>"),
        ("<thin", "<thin"),
        ("<thinker>", "<thinker>"),
        ("\ud83d\ude00a\ud83d\ude00", "😀a😀"),
        ("\ude00\ud83d\ud83d\ude00\ud83da\ud83d", "\ufffd\ufffd😀\ufffda\ufffd"),
    ],
    ids=ascii,
)
def test_what_is_said_does_not_depend_on_the_deltas(written, said):
    for seed in range(40):
        pieces = cut(random.Random(seed), written)
        assert reply(*(chunk({"content": piece}) for piece in pieces), STOP).text == said, pieces


def test_a_refusal_and_text_parts_are_text_and_thinking_parts_are_not():
    parts = [
        {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]},
        {"type": "text", "text": "I "},
    ]
    assert reply(chunk({"content": parts}), chunk({"refusal": "will not"}), STOP).text == "I will not"


def test_only_the_first_choice_counts():
    other = {"choices": [{"index": 1, "delta": {"content": "b"}, "finish_reason": "length"}]}
    answer = reply(chunk({"content": "a"}), STOP, other)
    assert (answer.text, answer.finish) == ("a", Finish.COMPLETE)


def test_reasoning_is_kept_under_the_name_it_came_with():
    answer = reply(chunk({"reasoning": "a"}), chunk({"reasoning": "b"}), STOP)
    assert answer.native.items[0] == {"reasoning": "ab"}
    assert reply(chunk({"reasoning_content": ""}), STOP).native.items[0] == {"reasoning_content": ""}
    assert reply(chunk({"reasoning_content": None, "reasoning": ""}), STOP).native is None


def test_reasoning_details_are_joined_into_the_blocks_that_were_signed():
    text = {"type": "reasoning.text", "index": 0}
    sealed = [{"type": "reasoning.encrypted", "index": 0, "data": data, "text": None} for data in "xy"]
    pieces = [text | {"text": "a", "signature": ""}, text | {"text": "b"}, text | {"signature": "s"}, *sealed]
    answer = reply(*(chunk({"reasoning": "ab", "reasoning_details": [piece]}) for piece in pieces), STOP)
    assert answer.native.items[0] == {"reasoning_details": [text | {"text": "ab", "signature": "s"}, *sealed]}


@pytest.mark.parametrize("usage", [None, {}, "many", {"prompt_tokens": -1, "completion_tokens": "5"}])
def test_usage_that_is_missing_or_makes_no_sense_is_zero(usage):
    answer = reply(chunk(finish="stop", usage=usage))
    assert answer.usage == Usage()


def test_running_totals_of_usage_are_not_added_up():
    assert reply(*(chunk(usage={"completion_tokens": n}) for n in (1, 2, 3)), STOP).usage.output_tokens == 3


@pytest.mark.parametrize(
    ("finish", "ending", "arguments"),
    [
        ("eos", Finish.COMPLETE, "{}"),
        ("length", Finish.LENGTH, None),
        ("model_length", Finish.LENGTH, None),
        ("unheard_of", Finish.COMPLETE, None),
    ],
)
def test_the_finish_reason_says_whether_the_model_was_cut_off(finish, ending, arguments):
    answer = reply(chunk({"tool_calls": [{"function": {"name": "fs_list"}}]}), chunk(finish=finish))
    assert (answer.finish, answer.calls[0].arguments) == (ending, arguments)


def test_a_full_window_is_an_overflow_only_if_nothing_was_written():
    full = chunk(finish="model_context_window_exceeded")
    assert failure(frames(full)) == "context_overflow"
    assert reply(chunk({"content": "a"}), full).finish is Finish.LENGTH


def test_keep_alives_and_empty_chunks_are_no_progress():
    answer = ChatParser(REQUEST, Rendered(b""))
    before = answer.progress
    answer.feed(b": hold on\n\n" + frames({"choices": []}, chunk({"role": "assistant", "content": ""})))
    assert answer.progress == before
    for event in chunk({"reasoning": "a"}), chunk({"tool_calls": [CALL]}), chunk({"content": "a"}), STOP:
        before = answer.progress
        answer.feed(frames(event))
        assert answer.progress != before


FILLER = "x" * 2**20


@pytest.mark.parametrize(
    ("start", "again"),
    [
        (b"{", FILLER.encode()),
        (b"data: ", FILLER.encode()),
        (b":\n", f"data: {FILLER}\n".encode()),
        (b":\n", frames(chunk({"content": FILLER}))),
        (b":\n", frames(chunk({"reasoning": FILLER}))),
        (b":\n", frames(chunk({"reasoning_details": [{"data": FILLER}]}))),
        (b":\n", frames(chunk({"tool_calls": [{"function": {"arguments": FILLER}}]}))),
        (b":\n", frames(chunk({"tool_calls": [{"id": FILLER}]}))),
    ],
    ids=["document", "line", "event", "text", "reasoning", "details", "arguments", "ids"],
)
def test_an_endless_answer_is_given_up(start, again):
    answer = ChatParser(REQUEST, Rendered(b""))
    answer.feed(start)
    with pytest.raises(ProxyError) as caught:
        for _ in range(MAX_ANSWER_CHARS // len(FILLER) + 1):
            answer.feed(again)
    assert caught.value.reason == "server_error" and not caught.value.retryable
