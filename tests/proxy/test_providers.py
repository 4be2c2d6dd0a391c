"""Where providers differ: how they end an answer, count it, and refuse a request."""

import json
import re

import pytest

from tests.support.proxy import Hold, call, calls, chunk, error, say, stream
from tests.support.runtime import in_background
from tests.support.wire import all_events

AS_TEXT = "<tool_call><function=fs_read><parameter=path>a</parameter></function></tool_call>"


def warned(outcome):
    return [warning["code"] for warning in outcome["warnings"]]


def refusing(condition, message, status=400):
    """A step that answers, unless `condition` holds of the request."""
    return lambda exchange: exchange.play(error(status, message) if condition(exchange.body) else "fine")


def calls_in(request):
    return [message for message in request["messages"] if message.get("tool_calls")]


def call_with_id(call_id, **delta):
    made = {"index": 0, "id": call_id, "function": {"name": "fs_list", "arguments": "{}"}}
    return stream(chunk({"tool_calls": [made], **delta}), chunk(finish="tool_calls"))


# Answers that are not whole.


@pytest.mark.parametrize(
    "step",
    [
        say("Half a", finish="content_filter"),
        say("Half a", finish="RECITATION"),
        stream(chunk({"refusal": "Half a"}), chunk(finish="stop")),
    ],
)
def test_a_filtered_answer_does_not_look_whole(shared, step):
    wisp, proxy = shared
    proxy.script(step)
    outcome = wisp.run()
    assert (outcome["output"], warned(outcome)) == (
        {"text": "Half a", "truncated": True},
        ["answer_filtered"],
    )
    proxy.script(step)
    done = wisp.cli("run", "--strict", "hello")
    assert done.returncode == 1 and "filter" in done.stderr and "length" not in done.stderr


@pytest.mark.parametrize(
    "last", [say(finish="content_filter"), say(finish="length"), say("<thought>Friday.")]
)
def test_an_earlier_steps_text_does_not_pass_for_an_answer_that_was_cut_off(shared, last):
    wisp, proxy = shared
    proxy.script(calls(("fs_list", {}), text="Let me look."), last)
    assert wisp.run()["output"] == {"text": "", "truncated": True}


@pytest.mark.parametrize("finish", ["content_filter", "content_filter: PROHIBITED_CONTENT", "SAFETY"])
def test_a_filtered_reply_runs_no_call_and_its_message_is_not_sent_again(shared, finish):
    wisp, proxy = shared
    made = {"index": 0, "id": "a", "function": {"name": "fs_list", "arguments": "{}"}}
    proxy.script(stream(chunk({"tool_calls": [made]}), chunk(finish=finish)))
    assert wisp.run("zanzibar", session := wisp.session())["toolCalls"] == []
    assert wisp.run("hello", session)["warnings"] == [] and "zanzibar" not in json.dumps(proxy.messages)
    assert ("user", "zanzibar") in wisp.history(session)


BAD_CALLS = [
    say(AS_TEXT),
    say('```json\n{"name": "fs_read", "arguments": {"path": "a"}}\n```'),
    say('[TOOL_CALLS]fs_read[ARGS]{"path": "a"}'),
    say(finish="tool_calls"),
    say(finish="function_call_filter: MALFORMED_FUNCTION_CALL"),
    stream({"choices": [{"finish_reason": "error", "native_finish_reason": "MALFORMED_FUNCTION_CALL"}]}),
    error(400, "Failed to call a function.", "tool_use_failed"),
    stream({"error": {"code": "tool_use_failed", "status_code": 400}}),
]


@pytest.mark.parametrize("bad", BAD_CALLS)
def test_a_call_that_was_not_parsed_is_asked_for_once_more_and_then_warned_of(shared, bad):
    wisp, proxy = shared
    proxy.script(bad, call("fs_list"), "Listed.")
    outcome = wisp.run("list", session := wisp.session())
    assert (outcome["output"], outcome["warnings"]) == ({"text": "Listed.", "truncated": False}, [])
    assert "could not be parsed" in proxy.requests[1]["messages"][-1]["content"]
    assert [role for role, _ in wisp.history(session)] == ["user", "assistant", "tool", "assistant"]

    proxy.script(bad, bad)
    outcome = wisp.run()
    assert (outcome["status"], warned(outcome), len(proxy.requests)) == (
        "completed",
        ["tool_call_unparsed"],
        5,
    )


def test_a_discarded_reply_is_counted_and_taken_back_from_the_stream(shared):
    wisp, proxy = shared
    proxy.script(AS_TEXT, "Sorry.")
    outcome = wisp.run()
    texts = [event.name for event in all_events(wisp, outcome["runId"]) if event.name.startswith("text.")]
    assert (texts, outcome["usage"]["totalTokens"]) == (["text.delta", "text.reset", "text.delta"], 30)


@pytest.mark.parametrize(
    "text",
    [
        f"Qwen writes {AS_TEXT}",
        f"{AS_TEXT} is how Qwen writes it.",
        '{"name": "Ada", "arguments": ["logic"]}',
    ],
)
def test_prose_that_quotes_a_call_is_an_ordinary_answer(shared, text):
    wisp, proxy = shared
    proxy.script(text)
    outcome = wisp.run()
    assert (outcome["output"], outcome["warnings"]) == ({"text": text, "truncated": False}, [])


def test_a_leading_thought_is_not_in_the_answer(shared):
    wisp, proxy = shared
    proxy.script(say("<tho", "ught>Hm </think> </thou", "ght>It is on Friday."))
    assert wisp.run()["output"]["text"] == "It is on Friday."


# Usage.


@pytest.mark.parametrize(
    ("stated", "counts"),
    [
        ({"usage": {"prompt_tokens": 35, "completion_tokens": 12, "total_tokens": 109}}, (35, 74, 0, 62)),
        ({"x_groq": {"usage": {"prompt_tokens": 7, "completion_tokens": 2}}}, (7, 2, 0, 0)),
        ({"usage": {"prompt_tokens": 7, "prompt_cache_hit_tokens": 9}}, (7, 1, 7, 0)),  # the 1 is estimated
    ],
)
def test_usage_counts_what_is_paid_for(shared, stated, counts):
    wisp, proxy = shared
    proxy.script(stream(chunk({"content": "a"}, "stop", **stated)))
    usage = wisp.run()["usage"]
    names = ("inputTokens", "outputTokens", "cachedInputTokens", "reasoningTokens")
    assert tuple(map(usage.get, names)) == counts and "cost" not in usage


def test_stated_costs_add_up_and_outlive_a_crash(wisp, proxy):
    made = {"index": 0, "id": "a", "function": {"name": "fs_list"}}
    for usage in {"cost": 0.1}, {"cost_in_usd_ticks": 2 * 10**9}:
        proxy.script(stream(chunk({"tool_calls": [made]}, "tool_calls", usage=usage)))
    proxy.script(hold := Hold())
    run = wisp.run(wait=False)["runId"]
    hold.wait()
    wisp.kill()
    assert wisp.start().outcome(run)["usage"]["cost"] == 0.3


# Requests that one provider needs and another refuses.


def test_call_ids_go_out_well_formed_and_unique(shared):
    wisp, proxy = shared
    proxy.script(*map(call_with_id, ["functions.fs_list:0", "x" * 41, "call_0", "call_0"]))
    assert wisp.run()["status"] == "completed"
    sent = [[m["tool_calls"][0]["id"] for m in calls_in(request)] for request in proxy.requests]
    assert all(re.fullmatch(r"[\w-]{1,40}", each) for each in sent[-1]) and len(set(sent[-1])) == 4
    assert sent[-1][2] == "call_0" and all(ids == sent[-1][: len(ids)] for ids in sent)


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        (
            lambda body: any("reasoning_content" not in message for message in calls_in(body)),
            "The `reasoning_content` in the thinking mode must be passed back to the API.",
        ),
        (
            lambda body: any("extra_content" not in m["tool_calls"][0] for m in calls_in(body)),
            "Function call is missing a thought_signature in functionCall parts.",
        ),
        (
            lambda body: any(len(m["tool_calls"][0]["id"]) != 9 for m in calls_in(body)),
            "Tool call id was call_1 but must be a-z, A-Z, 0-9, with a length of 9.",
        ),
        (lambda body: "stream_options" in body, "Extra inputs are not permitted: body.stream_options"),
        (lambda body: "cache_control" in json.dumps(body), "Unknown field: cache_control"),
    ],
    ids=["DeepSeek", "Gemini", "Mistral's ids", "Mistral's options", "marks"],
)
def test_a_request_is_sent_again_in_the_form_that_an_error_asks_for(wisp, proxy, condition, message):
    proxy.script(call_with_id("call_1", reasoning_content="another model's"), "done")
    wisp.run("list", session := wisp.session(), modelPreference="first")
    proxy.default = refusing(condition, message)
    model = "anthropic/second" if "cache_control" in message else "second"
    for requests in (4, 5):  # the second Run has learnt from the first
        outcome = wisp.run("again", session, modelPreference=model)
        assert (outcome["status"], outcome["warnings"], len(proxy.requests)) == ("completed", [], requests)
    assert calls_in(proxy.requests[-1]) and "another model's" not in json.dumps(proxy.messages)


@pytest.mark.parametrize(
    ("message", "remembered"),
    [
        ("property 'reasoning_content' is unsupported", True),
        ("Invalid `signature` in `thinking` block", False),
        ("`thinking` blocks in the latest assistant message cannot be modified", False),
        ("Unknown parameter: 'input[1].status'.", False),
    ],
)
def test_reasoning_that_is_refused_is_left_out(wisp, proxy, message, remembered):
    proxy.script(call_with_id("a", reasoning_content="stale"))
    proxy.default = refusing(lambda body: "stale" in json.dumps(body), message)
    assert wisp.run()["output"]["text"] == "fine"
    proxy.script(call_with_id("a", reasoning_content="fresh"))
    wisp.run()
    assert ("fresh" in json.dumps(proxy.messages)) != remembered


def test_an_error_that_keeps_asking_for_the_same_form_ends_the_run(shared):
    wisp, proxy = shared
    proxy.script(*[error(400, "stream_options is not allowed")] * 3)
    assert wisp.run()["failure"]["reason"] == "internal" and len(proxy.requests) == 2


def test_a_request_that_alone_is_over_the_rate_limit_is_compacted(shared):
    wisp, proxy = shared
    session = wisp.session()
    for _ in range(4):
        wisp.run("word " * 2000, session)
    message = (
        "Request too large for gpt in organization o on tokens per min (TPM): Limit 8000, Requested 12000."
    )
    proxy.default = refusing(lambda body: len(json.dumps(body)) > 32_000, message, 429)
    assert wisp.run("and now?", session)["output"]["text"] == "fine"


# Failures.


def test_the_providers_own_words_are_kept_for_the_owner_alone(start, proxy):
    wisp = start(env={"WISP_API_KEY": "sk-secret-key"})
    proxy.script(error(400, "zanzibar is not allowed for sk-secret-key"))
    outcome = wisp.run("zanzibar", session := wisp.session())
    path = f"/v1/runs/{outcome['runId']}/diagnostics"
    assert f"wisp runs show {outcome['runId']} --diagnostics" in outcome["failure"]["message"]
    said = wisp.restart().get(path)
    assert (said["status"], json.loads(said["body"])["error"]["message"]) == (
        400,
        "zanzibar is not allowed for ***",
    )
    assert "zanzibar is not" in wisp.cli("runs", "show", outcome["runId"], "--diagnostics").stdout
    assert "zanzibar" not in wisp.log + json.dumps(outcome)

    assert wisp.request("GET", f"/v1/runs/{wisp.run()['runId']}/diagnostics").status == 404
    wisp.request("DELETE", f"/v1/sessions/{session}")
    assert wisp.request("GET", path).status == 404
    assert not any(b"zanzibar" in file.read_bytes() for file in wisp.home.glob("wisp.db*"))


def test_a_model_that_needs_the_other_api_says_so_and_costs_no_history(shared):
    wisp, proxy = shared
    wisp.run("first", session := wisp.session())
    proxy.default = error(400, "Function tools are not supported in /v1/chat/completions. Use /v1/responses.")
    assert "proxyApi" in wisp.run("second", session)["failure"]["message"] and len(proxy.requests) == 2


def test_a_catalog_that_asks_for_anthropics_version_gets_it_under_any_api(start, proxy):
    def catalog(exchange):
        known = exchange.headers["anthropic-version"] and exchange.headers["x-api-key"] == "key"
        problem = {
            "error": {"type": "invalid_request_error", "message": "anthropic-version: header is required"}
        }
        exchange.answer(*((200, {"data": [{"id": "claude"}]}) if known else (400, problem)))

    proxy.catalog_step = catalog
    assert start(env={"WISP_API_KEY": "key"}).run()["status"] == "completed"


def test_one_run_in_every_30_seconds_tries_a_rejected_login(prepare, proxy, tmp_path):
    skipped = tmp_path / "skipped"  # its size is the number of seconds that the login's clock is ahead
    skipped.touch()
    (tmp_path / "sitecustomize.py").write_text(
        "import os, time, types, wisp.proxy.login as login\n"
        f"ahead = lambda: time.monotonic() + os.path.getsize({str(skipped)!r})\n"
        "login.time = types.SimpleNamespace(monotonic=ahead)"
    )
    wisp = prepare(env={"WISP_API_KEY": "key"})
    wisp.env["PYTHONPATH"] += f":{tmp_path}"
    wisp.start()
    proxy.script(error(401), hold := Hold(error(401)))
    assert [wisp.run()["status"] for _ in range(2)] == ["failed"] * 2 and len(proxy.requests) == 1

    skipped.write_text("." * 31)
    trial = in_background(wisp.run)
    hold.wait()
    assert wisp.run()["failure"]["reason"] == "not_entitled" and len(proxy.requests) == 2
    hold.release()
    assert trial.result()["status"] == "failed" and wisp.state == "login_required"

    skipped.write_text("." * 62)
    proxy.script(error(503))  # the trial lasts for the Run, its retries included
    assert wisp.run()["status"] == "completed"
    wisp.wait_for("ready")
