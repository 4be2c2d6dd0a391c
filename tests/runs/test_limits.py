"""A Run's `limits`, and the ledger of what Runs have cost. Each scripted reply costs 15 tokens."""

import time

import pytest

from tests.support.proxy import Hold, call, chunk, error, stream
from tests.support.runtime import eventually

MODES = ["policy", "interactive"]


def approve(wisp, parked):
    path = f"/v1/runs/{parked['runId']}/confirmations/{parked['confirmations'][0]['id']}"
    return wisp.post(path, {"decision": "approve"})


@pytest.mark.parametrize(
    ("limits", "requests"), [({"maxSteps": 3}, 3), ({"maxTotalTokens": 30}, 2), ({"maxTotalTokens": 31}, 3)]
)
def test_a_looping_model_is_stopped_for_good(shared, limits, requests):
    wisp, proxy = shared
    proxy.default, session = call("fs_list"), wisp.session()
    outcome = wisp.run("go", session, limits=limits, idempotencyKey=str(limits))
    assert outcome["failure"]["reason"] == "budget_exceeded" and min(limits) in outcome["failure"]["message"]
    assert wisp.run("go", session, limits=limits, idempotencyKey=str(limits)) == outcome
    assert len(proxy.requests) == requests


def test_an_answer_in_the_last_step_completes_and_the_model_was_warned(shared):
    wisp, proxy = shared
    proxy.script(call("fs_list"), "done")
    assert wisp.run(limits={"maxSteps": 2, "maxTotalTokens": 16})["status"] == "completed"
    assert "you have 1 left" in proxy.results[0]


def test_a_server_that_reports_no_usage_is_limited_by_an_estimate(shared):
    wisp, proxy = shared
    made = {"index": 0, "id": "c", "function": {"name": "fs_list", "arguments": "{}"}}
    proxy.default = stream(chunk({"tool_calls": [made]}), chunk(finish="tool_calls"), "[DONE]")
    outcome = wisp.run(limits={"maxTotalTokens": 5000})
    assert outcome["failure"]["reason"] == "budget_exceeded"
    assert outcome["usage"]["estimated"]
    assert outcome["usage"]["totalTokens"] >= 5000
    assert 1 < len(proxy.requests) < 10


def test_summaries_count_against_the_tokens(start, proxy):
    wisp = start(contextWindowTokens=6000)
    session = wisp.session()
    proxy.default = "long " * 500
    while "run.compacted" not in wisp.log and not (
        failure := wisp.run("go", session, limits={"maxTotalTokens": 1}).get("failure")
    ):
        assert len(proxy.requests) < 20
    assert failure and "maxTotalTokens" in failure["message"] and "Summarise" in proxy.messages[0]["content"]


def test_time_interrupts_the_model_with_nobody_waiting_and_does_not_count_the_queue(shared):
    wisp, proxy = shared
    proxy.script(ahead := Hold(), slow := Hold())
    session = wisp.session()
    wisp.run("first", session, wait=False)
    limited = wisp.run("second", session, wait=False, limits={"timeoutMs": 700})["runId"]
    ahead.wait()
    time.sleep(0.8)  # the passing of time is what is tested
    assert wisp.get(f"/v1/runs/{limited}")["status"] == "queued"
    ahead.release()
    assert "timeoutMs is 700" in wisp.outcome(limited)["failure"]["message"]
    assert slow.hung_up.wait(30)


def test_limits_go_on_across_a_park_and_a_restart_but_its_time_does_not_count(start, proxy):
    wisp = start(confirmationModes=MODES)
    proxy.script(call("fs_list"), call("fs_write", path="a", content="b"), call("fs_list"), "too late")
    began = time.monotonic()
    parked = wisp.run(confirmationMode="interactive", limits={"maxSteps": 3, "timeoutMs": 2500})
    wisp.restart()
    eventually(lambda: time.monotonic() - began > 2.5)
    assert "maxSteps is 3" in approve(wisp, parked)["failure"]["message"]
    assert len(proxy.requests) == 3 and (wisp.project / "a").exists()


def test_the_ledger_counts_each_run_once_and_outlives_it(start, proxy, tmp_path):
    def report(by, **query):
        rows = wisp.get("/v1/usage", groupBy=by, **query)["usage"]
        return {row["key"]: (row["runs"], row["totalTokens"]) for row in rows}

    wisp = start(llmMaxRetries=0, confirmationModes=MODES)
    usage = {
        "prompt_tokens": 100,
        "completion_tokens": 20,
        "prompt_tokens_details": {"cached_tokens": 60},
        "cost": 0.1,
    }
    priced = stream(
        chunk({"content": "ok"}), chunk(finish="stop") | {"usage": usage, "model": "priced"}, "[DONE]"
    )
    proxy.script(
        priced,
        priced,
        error(500),
        call("fs_write", path="a", content="b"),
        "ok",
        call("fs_list"),
        hold := Hold(),
    )
    ci, session = wisp.holder("ci", "run"), wisp.session(projectRoot=str(tmp_path))
    for key in ("a", "a", "b"):
        wisp.run("go", session, idempotencyKey=key)
    ci.run()
    approve(wisp, wisp.run(confirmationMode="interactive"))
    ci.run(wait=False)
    hold.wait()
    wisp.kill()
    wisp.start().request("DELETE", f"/v1/sessions/{session}")

    assert report("token") == {"owner": (3, 270), "ci": (2, 15)}
    assert report("project") == {str(tmp_path): (2, 240), str(wisp.project): (3, 45)}
    assert report("model") == {None: (1, 0), "priced": (2, 240), "scripted-1": (2, 45)}
    [row] = [row for row in wisp.get("/v1/usage", groupBy="model")["usage"] if "cost" in row]
    assert (row["cost"], row["cachedInputTokens"], row["inputTokens"], row["outputTokens"]) == (
        0.2,
        120,
        200,
        40,
    )
    days = report("day")
    assert sum(runs for runs, _ in days.values()) == 5
    assert report("day", since=min(days), until=max(days)) == days
    assert report("day", until="2020-01-01") == report("token", since="2999-01-01") == {}
    assert wisp.cli("usage", "--group-by", "token").stdout.splitlines()[-1].split() == [
        "(all)",
        "5",
        "230",
        "120",
        "55",
        "285",
        "$0.2000",
    ]


@pytest.mark.parametrize(
    "query",
    [
        {"since": "May"},
        {"until": "2026-02-30"},
        {"groupBy": "week"},
        {"since": "2026-02-02", "until": "2026-02-01"},
    ],
)
def test_a_bad_report_is_refused_by_name(reused, query):
    answer = reused.request("GET", "/v1/usage", **query)
    assert answer.status == 400 and min(query) in answer.json["error"]
