"""Why a Run fails, and how often it is tried first, through a real Runtime."""

import re
import time

import pytest

from tests.support.proxy import PATIENCE, Hold, chunk, error, frames, reset, say, stream

SECRET = "zanzibar"
RETRIED, ONCE = 4, 1


def hang_up(exchange):
    exchange.close_connection = True


def raw(status, body):
    return lambda exchange: exchange.answer(status, body.encode())


CASES = {
    "reset": (reset, "network", RETRIED),
    "ends early": (stream(chunk({"content": SECRET})), "network", RETRIED),
    "empty body": (stream(), "network", RETRIED),
    "500": (error(500, SECRET), "server_error", RETRIED),
    "502 page": (raw(502, f"<html>{SECRET}"), "server_error", RETRIED),
    "error in the stream": (stream({"error": {"message": SECRET}}, "[DONE]"), "server_error", RETRIED),
    "unreadable": (stream(SECRET), "server_error", RETRIED),
    "429": (error(429, f"quota exceeded for {SECRET}"), "rate_limit", RETRIED),
    "429 for long": (error(429, SECRET, headers={"Retry-After": 61}), "rate_limit", ONCE),
    "402": (error(402, SECRET), "quota_exhausted", ONCE),
    "insufficient_quota": (error(429, SECRET, "insufficient_quota"), "quota_exhausted", ONCE),
    "billing_unavailable": (error(402, SECRET, "billing_unavailable"), "billing_unavailable", RETRIED),
    "403": (error(403, SECRET), "not_entitled", ONCE),
    "unknown model": (error(404, SECRET, "model_not_found"), "not_entitled", ONCE),
    "too long": (error(400, SECRET, "context_length_exceeded"), "context_overflow", ONCE),
    "413": (raw(413, SECRET), "context_overflow", ONCE),
    "too long, as a 500": (raw(500, "prompt is too long"), "context_overflow", ONCE),
    "400": (error(400, SECRET, f"invalid_{SECRET}"), "internal", ONCE),
    "404": (raw(404, SECRET), "internal", ONCE),
    "redirect": (error(307, SECRET, headers={"Location": "/v2/chat/completions"}), "internal", ONCE),
}


@pytest.mark.parametrize("case", CASES)
def test_each_fault_has_its_reason_and_its_number_of_tries_and_leaks_nothing(shared, case):
    wisp, proxy = shared
    proxy.default, reason, tries = CASES[case]
    outcome = wisp.run(f"Meet in {SECRET}", modelPreference="wanted")
    assert (outcome["status"], outcome["failure"]["reason"]) == ("failed", reason)
    assert [request["model"] for request in proxy.requests] == ["wanted"] * tries
    assert SECRET not in f"{outcome}{wisp.log}"

    proxy.default = "ok"
    assert wisp.run(session=outcome["sessionId"])["status"] == "completed"


def test_a_proxy_that_hangs_up_without_a_word_is_a_network_failure(shared):
    wisp, proxy = shared
    proxy.default = hang_up
    assert wisp.run()["failure"]["reason"] == "network"


def test_a_408_is_retried_as_a_server_error(wisp, proxy):
    # On a connection that has been idle, a 408 would be taken for its closing, and cost no retry.
    proxy.drop_connections()
    proxy.default = error(408, headers={"Connection": "close"})
    assert wisp.run()["failure"]["reason"] == "server_error"
    assert len(proxy.requests) == RETRIED


def test_the_status_and_the_code_reach_the_message_and_the_log(shared):
    wisp, proxy = shared
    proxy.script(error(418, code="i_am_a_teapot"))
    assert "HTTP 418, i_am_a_teapot" in wisp.run()["failure"]["message"]
    assert "HTTP 418, i_am_a_teapot" in wisp.log


def test_a_retry_sends_the_same_request_and_takes_back_what_was_said(shared):
    wisp, proxy = shared
    proxy.script(stream(chunk({"content": "half"})), error(503), reset, "whole")
    outcome = wisp.run("hello")
    assert proxy.requests == [proxy.requests[0]] * 4
    assert wisp.history(outcome["sessionId"]) == [("user", "hello"), ("assistant", "whole")]
    events = wisp.request("GET", f"/v1/runs/{outcome['runId']}/events").data.decode()
    assert re.findall(r"event: (text\.\w+)", events) == ["text.delta", "text.reset", "text.delta"]


def noting(times, step):
    def noted(exchange):
        times.append(time.monotonic())
        exchange.play(step)

    return noted


def test_retry_after_is_waited_out(shared):
    wisp, proxy = shared
    times = []
    proxy.script(noting(times, error(429, headers={"Retry-After": 1})), noting(times, "ok"))
    assert wisp.run()["status"] == "completed"
    assert times[1] - times[0] >= 1


def test_pauses_double_until_the_retries_are_used_up(start, proxy):
    wisp, times = start(llmMaxRetries=2, llmRetryBaseMs=100), []
    proxy.default = noting(times, error(500))
    assert wisp.run()["failure"]["reason"] == "server_error"
    first, second, third = times
    assert second - first >= 0.075 and third - second >= 0.15


@pytest.mark.parametrize("status", [429, 503, 529])
def test_a_busy_provider_that_names_no_time_is_given_longer(start, proxy, status):
    wisp, times = start(llmRetryBaseMs=5), []
    proxy.default = noting(times, error(status))
    wisp.run()
    assert times[-1] - times[0] >= 110 * 0.005  # with the default of 500 ms, about a minute


OVER_THE_OUTPUT_RATE = error(
    429, "Request too large for model `m` on output tokens per minute (OTPM): Limit 1000, Requested 1263."
)


@pytest.mark.parametrize("api", ["chat", "messages"])
def test_an_answers_limit_is_lowered_to_the_accounts_output_rate(wisp, proxy):
    proxy.script(OVER_THE_OUTPUT_RATE)
    assert wisp.run()["status"] == "completed"
    assert proxy.bodies[-1].get("max_tokens", proxy.bodies[-1].get("max_completion_tokens")) == 1000


def test_an_output_rate_that_no_limit_meets_ends_the_run(shared):
    wisp, proxy = shared
    proxy.default = OVER_THE_OUTPUT_RATE
    assert wisp.run()["failure"]["reason"] == "rate_limit"
    assert len(proxy.requests) == 2


def dripping(data, drops, then=None):
    def step(exchange):
        exchange.begin()
        for _ in range(drops):
            exchange.write(data)
            time.sleep(0.05)
        exchange.play(then or say("too late"))

    return step


def test_a_model_that_produces_nothing_is_cut_off_and_not_asked_again(start, proxy):
    wisp = start(llmStallTimeoutMs=300)
    holds = [Hold(), Hold(first="a start")]
    noise = [b": keep-alive\n\n", frames(chunk({"content": ""}), {"choices": []}), b"\n"]
    for number, step in enumerate([*holds, *(dripping(data, 400) for data in noise)], 1):
        proxy.script(step)
        assert wisp.run()["failure"]["reason"] == "stream_stalled"
        proxy.wait_for_requests(number)
        assert len(proxy.requests) == number
    assert all(hold.hung_up.wait(PATIENCE) for hold in holds)


def test_a_model_that_keeps_thinking_is_not_cut_off(start, proxy):
    wisp = start(llmStallTimeoutMs=1000)
    proxy.script(dripping(frames(chunk({"reasoning_content": "hm"})), 25, "at last"))
    assert wisp.run()["output"]["text"] == "at last"


def test_an_error_whose_body_never_comes_is_judged_by_its_status(start, proxy):
    def step(exchange):
        exchange.send_response(402)
        exchange.send_header("Content-Length", "100")
        exchange.end_headers()
        time.sleep(1)
        hang_up(exchange)

    wisp = start(llmStallTimeoutMs=700)
    proxy.script(step)
    assert wisp.run()["failure"]["reason"] == "quota_exhausted"
