"""Providers' habits, through a real Runtime."""

import json

import pytest

from tests.support.proxy import PATIENCE, Hold, calls, chunk, frames, say, stream

STOP = chunk(finish="stop")


def listing(**marks):
    return {"function": {"name": "fs_list", "arguments": "{}"}, **marks}


def calling(*fragments, **more):
    return stream(*(chunk({"tool_calls": [fragment], **more}) for fragment in fragments), STOP, "[DONE]")


def ran(outcome):
    assert outcome["status"] == "completed", outcome
    return [call["ok"] for call in outcome["toolCalls"]]


@pytest.mark.parametrize(
    "marks",
    [
        [{"id": "a"}, {"id": "b"}],
        [{"id": "a", "index": 0}, {"id": "b", "index": 0}],
        [{"index": 0}, {"id": "", "index": 1}],
        [{"id": "a", "index": 0}, {"id": "a", "index": 1}],
    ],
)
def test_calls_run_and_each_gets_its_result_however_they_are_marked(shared, marks):
    wisp, proxy = shared
    step = calling(*(listing(**mark) for mark in marks))
    proxy.script(step, step)  # so the ids repeat across steps
    assert ran(wisp.run()) == [True] * 4
    assert len(proxy.results) == 4


def test_empty_arguments_run_and_broken_ones_are_reported_and_go_back_empty(shared):
    wisp, proxy = shared
    proxy.script(calls(("fs_list", ""), ("fs_list", '{"path": "')))
    assert ran(wisp.run()) == [True, False]
    assert [call["function"]["arguments"] for call in proxy.messages[2]["tool_calls"]] == ["{}", "{}"]
    assert "JSON" in proxy.results[1]


def test_a_call_in_a_stream_that_breaks_is_neither_run_nor_saved(shared):
    wisp, proxy = shared
    proxy.default = stream(chunk({"tool_calls": [listing(id="a")]}))
    outcome = wisp.run("hello")
    assert (outcome["failure"]["reason"], outcome["toolCalls"]) == ("network", [])
    assert wisp.history(outcome["sessionId"]) == [("user", "hello")]
    assert wisp.get("/v1/audit", sessionId=outcome["sessionId"])["entries"] == []


@pytest.mark.parametrize(
    "thought",
    [
        {"reasoning_content": "zanzibar"},
        {"reasoning": "zanzibar"},
        {"reasoning_details": [{"type": "reasoning.encrypted", "data": "zanzibar"}]},
    ],
    ids=lambda thought: next(iter(thought)),
)
def test_extras_go_back_to_the_model_that_made_them_and_nowhere_else(shared, thought):
    wisp, proxy = shared
    session, extra = wisp.session(), {"google": {"thought_signature": "zanzibar"}}
    proxy.script(calling(listing(id="a", extra_content=extra), **thought))
    outcome = wisp.run(session=session)
    sent_back = proxy.messages[2]
    assert sent_back.items() >= thought.items()
    assert sent_back["tool_calls"][0]["extra_content"] == extra

    wisp.run(session=session, modelPreference="another")
    assert "zanzibar" not in json.dumps(proxy.messages)
    wisp.run(session=session)
    assert proxy.messages[2] == sent_back

    events = wisp.request("GET", f"/v1/runs/{outcome['runId']}/events").data
    assert "zanzibar" not in f"{outcome}{events}{wisp.history(session)}{wisp.log}"


def test_a_whole_completion_is_accepted(shared):
    wisp, proxy = shared
    proxy.script(lambda exchange: exchange.answer(200, {"choices": [{"message": {"content": "whole"}}]}))
    outcome = wisp.run()
    assert outcome["output"]["text"] == "whole"
    assert outcome["usage"]["estimated"]
    assert outcome["usage"]["outputTokens"] == 2  # one for every three bytes


def test_silence_completes_and_no_empty_message_goes_back(shared):
    wisp, proxy = shared
    proxy.script(say())
    outcome = wisp.run()
    assert (outcome["status"], outcome["output"]["text"]) == ("completed", "")
    assert wisp.run(session=outcome["sessionId"])["status"] == "completed"
    assert all(message["content"].strip() for message in proxy.messages)


def test_halves_of_a_character_are_joined_or_replaced_in_both_directions(shared):
    wisp, proxy = shared
    proxy.script(say("\ud83d", "\ude00", " \ud83d"))
    outcome = wisp.run("a \ud83d")
    assert wisp.history(outcome["sessionId"]) == [("user", "a \ufffd"), ("assistant", "😀 \ufffd")]
    assert proxy.messages[1]["content"].endswith("a \ufffd")


def test_a_connection_is_used_again_and_usage_is_asked_for(shared):
    wisp, proxy = shared
    wisp.run()
    before = len(proxy.connections)
    assert [wisp.run()["usage"]["totalTokens"] for _ in range(3)] == [15] * 3
    assert len(proxy.connections) == before
    assert proxy.requests[-1]["stream_options"] == {"include_usage": True}


def test_a_connection_closed_while_idle_costs_no_retry(start, proxy):
    wisp = start(llmMaxRetries=0)
    for _ in range(3):
        proxy.drop_connections()
        assert wisp.run()["status"] == "completed"
    assert len(proxy.requests) == 3


def test_a_finished_answer_counts_even_if_the_connection_then_breaks(shared):
    wisp, proxy = shared

    def step(exchange):
        exchange.begin()
        exchange.write(frames(chunk({"content": "all of it"}), STOP))
        exchange.close_connection = True

    proxy.script(step)
    assert wisp.run()["output"]["text"] == "all of it"


def test_done_ends_the_wait_even_if_the_body_never_ends(shared):
    wisp, proxy = shared
    hold = Hold()

    def step(exchange):
        exchange.begin()
        exchange.write(frames(chunk({"content": "all of it"}), STOP, "[DONE]"))
        hold(exchange)

    proxy.script(step)
    assert wisp.run()["output"]["text"] == "all of it"
    assert hold.hung_up.wait(PATIENCE)


def test_model_params_go_with_every_request_and_null_takes_a_field_out(start, proxy):
    params = {"max_tokens": 99, "provider": {"zdr": True}, "parallel_tool_calls": False}
    wisp = start(modelParams=params | {"stream_options": None})
    proxy.script(calls(("fs_list", {})))
    wisp.run()
    assert len(proxy.requests) == 2
    for request in proxy.requests:
        assert request.items() >= params.items() and "stream_options" not in request

    wisp.rule("*", "deny")
    wisp.run()
    assert proxy.requests[-1].keys() == {"model", "messages", "stream", "max_tokens", "provider"}
