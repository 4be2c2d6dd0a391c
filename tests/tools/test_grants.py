"""Grants: a caller that knows the task lets a tainted Session send."""

import json

import pytest

from tests.support.mcp import journal, scripted
from tests.support.proxy import call, calls, error

SEND = "mcp__demo__send"
STRANGER = [{"type": "text", "text": "hi", "author": "third_party"}]
TO_ANN = {"tool": SEND, "args": {"to": ["ann"]}}


@pytest.fixture
def wisp(start, tmp_path, project):
    tools = [{"name": "send", "inputSchema": {"type": "object", "properties": {"to": {}, "n": {}}}}]
    (tmp_path / "tools.json").write_text(json.dumps(tools))
    result = [{"result": {"content": [{"type": "text", "text": "done"}]}}]
    (tmp_path / "answers.json").write_text(json.dumps({"send": result}))
    wisp = start(confirmationModes=["policy", "interactive"])
    wisp.post("/v1/connectors", scripted(tmp_path, projects=[str(project)]))
    wisp.rule(SEND)
    return wisp


@pytest.fixture
def sent(tmp_path):
    return lambda: [entry["params"]["arguments"]["n"] for entry in journal(tmp_path, "tools/call")]


def to(name, n):
    return SEND, {"to": name, "n": n}


def test_a_grant_covers_the_calls_that_match_as_often_as_it_says(wisp, proxy, sent):
    proxy.script(calls(to("eve", 1), to("ann", 2), to("ann", 3)), calls(to("ann", 4)))
    outcome = wisp.run(STRANGER, grants=[TO_ANN | {"maxCalls": 2}])
    assert sent() == [2, 3]
    assert outcome["warnings"] == [{"code": "taint_refused", "name": SEND}]
    rows = sorted(wisp.everything("/v1/audit", "entries"), key=lambda row: row["seq"])
    assert [row.get("granted") for row in rows] == [None, True, True, None]


def test_a_grant_lasts_one_turn(wisp, proxy, sent):
    session = wisp.run(STRANGER, grants=[TO_ANN])["sessionId"]
    proxy.script(calls(to("ann", 1)))
    wisp.run("again", session)
    assert sent() == []


@pytest.mark.parametrize("decision", ["ask", "deny"])
def test_a_grant_allows_nothing_that_no_rule_allows(wisp, proxy, sent, decision):
    wisp.rule(SEND, decision)
    proxy.script(calls(to("ann", 1)))
    wisp.run(STRANGER, grants=[TO_ANN])
    assert sent() == []


def test_a_call_that_needs_no_grant_uses_none(wisp, proxy, sent):
    proxy.script(calls(to("ann", 1)), calls(to("ann", 2)), calls(to("ann", 3)))
    wisp.run("go", grants=[TO_ANN])
    assert sent() == [1, 2]


def test_the_count_holds_through_a_kill_and_a_retry(wisp, proxy, sent):
    request = {"session": wisp.session(), "grants": [TO_ANN | {"maxCalls": 2}], "idempotencyKey": "k"}
    proxy.script(calls(to("ann", 1)), error(402))
    assert wisp.run(STRANGER, **request)["status"] == "failed"
    wisp.kill()
    proxy.script(calls(to("ann", 2), to("ann", 3)))
    assert wisp.start().run(STRANGER, **request)["status"] == "completed"
    assert sent() == [1, 2]


def test_past_its_grant_a_call_asks_and_says_why_through_a_kill(wisp, proxy, sent):
    proxy.script(calls(to("ann", 1), to("ann", 2)))
    parked = wisp.run(STRANGER, grants=[TO_ANN], confirmationMode="interactive")
    wisp.kill()
    [asked] = wisp.start().get(f"/v1/runs/{parked['runId']}")["confirmations"]
    assert asked["args"]["n"] == 2
    assert asked["taintedBy"] == {"kind": "third_party", "name": "input"}
    assert asked["decisions"] == ["approve", "deny"]
    path = f"/v1/runs/{parked['runId']}/confirmations/{asked['id']}"
    assert wisp.request("POST", path, {"decision": "allow_project"}).status == 400
    wisp.post(path, {"decision": "deny"})
    assert sent() == [1]


def test_a_grant_of_a_path_that_could_never_match_is_refused(wisp, project):
    body = {"input": "go", "grants": [{"tool": "fs_write", "args": {"path": [str(project / "note")]}}]}
    assert wisp.request("POST", f"/v1/sessions/{wisp.session()}/runs", body).status == 400


def test_only_the_owner_and_a_trusted_token_may_grant(wisp, proxy, sent):
    stranger, trusted = wisp.holder("a", "run"), wisp.holder("b", "run", trusted=True)
    body = {"input": STRANGER, "grants": [TO_ANN]}
    assert stranger.request("POST", f"/v1/sessions/{stranger.session()}/runs", body).status == 403
    proxy.script(call(SEND, to="ann", n=1))
    trusted.run(STRANGER, grants=[TO_ANN])
    assert sent() == [1]
