"""What counts as the answer, and how much room and time a model has to write it."""

import threading
import time

import pytest

from tests.support.dialect import THINK
from tests.support.proxy import PATIENCE, chunk, error, frames, on_every_api, say, stream
from tests.support.wire import watch

on_responses = pytest.mark.parametrize("api", ["responses"])
on_messages = pytest.mark.parametrize("api", ["messages"])


@on_responses
def test_watchers_are_reset_when_the_final_response_differs_from_the_deltas(wisp, proxy):
    def step(exchange):
        exchange.begin()
        exchange.write(exchange.writer.write(["Pay 100"]).replace(b"Pay 100", b"Pay 1900"))
        assert was_seen.wait(PATIENCE)
        exchange.stream(exchange.writer.end("stop"))

    was_seen, seen = threading.Event(), []
    proxy.script(step)
    run_id = wisp.run(wait=False)["runId"]
    with watch(wisp, run_id) as events:
        for event in events:
            if event.name.startswith("text."):
                seen.append(event.data.get("text", event.name))
                was_seen.set()
    assert seen == ["Pay 1900", "text.reset", "Pay 100"]
    assert wisp.outcome(run_id)["output"]["text"] == "Pay 100"


@on_responses
def test_commentary_goes_back_to_the_model_and_is_no_part_of_the_answer(wisp, proxy):
    def step(exchange):
        output = [
            {"type": "message", "role": "assistant", "phase": phase, "content": [said(text)]}
            for phase, text in [("commentary", "Let me see."), ("final_answer", "Friday.")]
        ]
        exchange.stream(frames({"type": "response.completed", "response": {"output": output}}))

    def said(text):
        return {"type": "output_text", "text": text, "annotations": []}

    proxy.script(step)
    outcome = wisp.run()
    assert outcome["output"] == {"text": "Friday.", "truncated": False}
    wisp.run(session=outcome["sessionId"])
    assert [item["phase"] for item in proxy.bodies[-1]["input"][1:3]] == ["commentary", "final_answer"]


@pytest.mark.parametrize(
    "thought",
    ["<thinking>hm</thinking>", "<reasoning>hm</reasoning>", "[THINK]hm[/THINK]", "◁think▷hm◁/think▷"],
)
def test_reasoning_in_any_usual_tag_is_no_part_of_the_answer(shared, thought):
    wisp, proxy = shared
    proxy.script(say(*thought, "\nFriday."))
    assert wisp.run()["output"] == {"text": "Friday.", "truncated": False}


def test_mistrals_thinking_goes_back_in_one_piece_before_the_text(shared):
    def thinking(text, **more):
        return {"type": "thinking", "thinking": [{"type": "text", "text": text}], **more}

    wisp, proxy = shared
    parts = [thinking("Let me "), thinking("see.", signature="sealed")]
    proxy.script(
        stream(*(chunk({"content": [part]}) for part in parts), chunk({"content": "Friday."}, "stop"))
    )
    outcome = wisp.run()
    wisp.run(session=outcome["sessionId"])
    expected = [thinking("Let me see.", signature="sealed"), {"type": "text", "text": "Friday."}]
    assert proxy.messages[2]["content"] == expected


def test_two_tries_that_a_gateway_has_joined_are_asked_for_again(shared):
    def attempt(name):
        return [chunk({"role": "assistant"}, id=name), chunk({"content": "Pay 100"}, id=name)]

    wisp, proxy = shared
    proxy.script(stream(*attempt("first"), *attempt("second"), chunk(finish="stop")), "Pay 100")
    assert wisp.run()["output"] == {"text": "Pay 100", "truncated": False}


@pytest.mark.parametrize(
    "marks",
    [
        [{"id": name} for name in "abc"],
        [{"id": f"chatcmpl-{second}", "created": second} for second in (1, 1, 2)],
    ],
)
def test_a_server_whose_ids_keep_changing_is_not_taken_for_a_gateway_that_tries_again(shared, marks):
    wisp, proxy = shared
    chunks = [chunk({"role": "assistant", "content": "a"}, **mark) for mark in marks]
    proxy.script(stream(*chunks, chunk(finish="stop")))
    assert wisp.run()["output"] == {"text": "aaa", "truncated": False}


@on_every_api
def test_a_reply_that_passes_the_window_is_ended_there(start, proxy):
    def endless(exchange):
        exchange.begin()
        while True:  # until Wisp hangs up
            exchange.write(exchange.writer.write(["again and " * 100]))

    proxy.script(endless)
    wisp = start(contextWindowTokens=8000)
    outcome = wisp.run()
    assert outcome["output"]["truncated"]
    assert 8000 * 4 < len(outcome["output"]["text"]) < 2**19
    assert outcome["usage"]["outputTokens"] >= 8000


@on_messages
def test_pings_keep_a_model_alive_while_it_thinks_unseen_and_at_no_other_time(start, proxy):
    def pinging_before(event):
        def step(exchange):
            whole = exchange.writer.write([THINK, "at last"]) + exchange.writer.end("stop")
            at = whole.rindex(b"event: ", 0, whole.index(event))
            exchange.begin()
            exchange.write(whole[:at])
            for _ in range(40):
                time.sleep(0.05)
                exchange.write(b'event: ping\ndata: {"type": "ping"}\n\n')
            exchange.stream(whole[at:])

        return step

    wisp = start(llmStallTimeoutMs=1000)
    proxy.script(pinging_before(b"signature_delta"), pinging_before(b"text_delta"))
    assert wisp.run()["output"] == {"text": "at last", "truncated": False}
    assert wisp.run()["failure"]["reason"] == "stream_stalled"


@on_messages
def test_arguments_are_asked_for_as_they_are_written_unless_a_gateway_refuses_that(wisp, proxy):
    proxy.script(error(400, "tools.0.custom.eager_input_streaming: Extra inputs are not permitted"))
    assert wisp.run()["warnings"] == []
    first, second = (body["tools"] for body in proxy.bodies)
    assert all(tool.pop("eager_input_streaming") for tool in first)
    assert first == second
