"""A model that repeats one send is stopped, and one that lacks a Connector is told."""

import json

import pytest

from tests.support.mcp import journal, scripted
from tests.support.proxy import call, calls, error

SEND = "mcp__demo__send"


@pytest.fixture
def wisp(start, tmp_path, project):
    (tmp_path / "tools.json").write_text(json.dumps([{"name": "send", "inputSchema": {"type": "object"}}]))
    (tmp_path / "answers.json").write_text(json.dumps({"send": [{"result": {"content": []}}]}))
    wisp = start(confirmationModes=["policy", "interactive"])
    wisp.post("/v1/connectors", scripted(tmp_path, projects=[str(project)]))
    wisp.rule(SEND, trustedOnly=False)
    return wisp


@pytest.fixture
def sent(tmp_path):
    return lambda: "".join(entry["params"]["arguments"]["to"] for entry in journal(tmp_path, "tools/call"))


def to(name):
    return SEND, {"to": name, "text": "hi"}


def test_the_fourth_identical_send_in_a_row_is_refused_until_another_call_comes(wisp, proxy, sent):
    respelt = SEND, '{"text": "hi",  "to": "a"}'
    proxy.script(calls(to("a"), to("a")), calls(to("a"), respelt), calls(to("a")), calls(to("b"), to("a")))
    wisp.run()
    assert sent() == "aaaba"
    assert "times in a row" in proxy.results[3]


def test_the_count_holds_over_parks_restarts_and_a_retry_by_key(wisp, proxy, sent):
    wisp.rule(SEND, "ask")
    proxy.script(*[calls(to("a"))] * 3, error(402), calls(to("a")))
    request = {"session": wisp.session(), "idempotencyKey": "k", "confirmationMode": "interactive"}
    run = wisp.run(**request)
    while run["status"] == "parked":
        path = f"/v1/runs/{run['runId']}/confirmations/{run['confirmations'][0]['id']}"
        run = wisp.post(path, {"decision": "approve"})
    assert wisp.restart().run(**request)["status"] == "completed"
    assert sent() == "aaa"


def test_each_turn_counts_afresh(wisp, proxy, sent):
    session = wisp.session()
    for _ in range(2):
        proxy.script(calls(*[to("a")] * 3))
        wisp.run(session=session)
    assert sent() == "a" * 6


def test_a_tool_that_does_not_send_may_be_repeated(shared):
    wisp, proxy = shared
    proxy.script(*[call("fs_list")] * 5)
    assert [each["ok"] for each in wisp.run()["toolCalls"]] == [True] * 5


def test_the_model_is_told_of_a_connector_that_is_down(start, proxy, project):
    wisp = start()
    wisp.post("/v1/connectors", {"name": "mail", "command": "no-such-program", "projects": [str(project)]})
    assert wisp.run()["warnings"] == [{"code": "connector_unavailable", "name": "mail"}]
    assert "You lack the tools of: mail." in proxy.messages[0]["content"]
