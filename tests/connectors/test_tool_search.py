"""More tools than a request should hold, through a real Runtime."""

import json

import pytest

from tests.support.mcp import answers, journal, scripted
from tests.support.prompt_cache import PromptCache
from tests.support.proxy import Hold, call, calls, error
from tests.support.runtime import in_background

SEND = "mcp__demo__send_invoice"
INVOICE = {"to": "ana", "copies": 2}


def described(name, description, **properties):
    return {"name": name, "description": description, "inputSchema": {"properties": properties}}


def wrapped(name=SEND, arguments=INVOICE, **more):
    return "tool_call", {"name": name, "arguments": arguments, **more}


def search(query):
    return "tool_search", {"query": query}


def received(folder):
    return [entry["params"]["arguments"] for entry in journal(folder, "tools/call")]


@pytest.fixture
def connect(tmp_path, project):
    def connect(wisp, **fields):
        listed = [described(f"report_{n}", "Gives a report. " * 20) for n in range(300)]
        listed.append(described("send_invoice", "Mails a bill.", to={}, copies={"type": "integer"}))
        listed.append(described("shred_ledger", "Destroys the books."))
        (tmp_path / "tools.json").write_text(json.dumps(listed))
        wisp.post("/v1/connectors", scripted(tmp_path, projects=[str(project)], **fields))
        return wisp

    return connect


@pytest.mark.parametrize("api", ["messages"])
def test_a_tool_is_found_and_called_and_each_request_extends_the_last(start, proxy, connect, tmp_path):
    wisp, proxy.cache = connect(start()), PromptCache(minimum=1)
    wisp.rule(SEND)
    proxy.script(calls(search("mail a bill")), calls(wrapped()))
    outcome = wisp.run()
    assert outcome["warnings"] == []
    assert [(made["name"], made["ok"]) for made in outcome["toolCalls"]] == [
        ("tool_search", True),
        (SEND, True),
    ]
    assert f'## {SEND}\nMails a bill.\nArguments: {{"properties":{{"to":{{}}' in proxy.results[0]
    assert received(tmp_path) == [INVOICE]
    assert proxy.offered[-2:] == ["tool_search", "tool_call"]
    first = json.dumps(proxy.bodies[0], separators=(",", ":")).replace(str(wisp.project), "/project")
    assert len(first) < 6 * 1024
    assert [after.read for after in proxy.cache.served[1:]] == [*map(sum, proxy.cache.served[:2])]
    written = wisp.get(f"/v1/sessions/{outcome['sessionId']}/history")["messages"][3]["toolCalls"][0]
    assert (written["name"], written["arguments"]) == wrapped()
    assert {row["tool"] for row in wisp.get("/v1/audit")["entries"]} == {"tool_search", SEND}


def test_slips_are_mended_and_a_doubtful_call_does_not_run(wisp, proxy, connect, tmp_path):
    connect(wisp).rule("*")
    mended = [
        wrapped(arguments=json.dumps(INVOICE)),
        (SEND, INVOICE),
        wrapped(arguments=INVOICE | {"copies": "2"}),
    ]
    doubtful = [
        wrapped(arguments="{cut"),
        wrapped(arguments=[]),
        wrapped(dryRun=True),
        ("tool_call", {"name": SEND, "title": "a bill"}),
        wrapped(["a list"]),
        wrapped("send_invoice"),
        wrapped("fs_list", {}),
        wrapped("tool_call", wrapped()[1]),
    ]
    proxy.script(calls(*mended, *doubtful))
    made = [(each["name"], each["ok"]) for each in wisp.run()["toolCalls"]]
    assert made == [(SEND, True)] * 3 + [("tool_call", False)] * len(doubtful)
    assert received(tmp_path) == [INVOICE] * 3
    assert ["Give the whole name" in result for result in proxy.results[3:]] == [False] * 5 + [True] * 3


def test_rules_hold_for_the_real_tool_and_a_denied_one_is_not_found(wisp, proxy, connect, tmp_path):
    connect(wisp).rule("tool_call")
    wisp.rule("tool_search", "deny")
    wisp.rule("mcp__demo__shred_ledger", "deny")
    wisp.rule(SEND, args={"to": ["ana"]})
    proxy.script(
        calls(search("demo"), search("destroys the books"), search("mcp__demo__shred_ledger")),
        calls(wrapped("mcp__demo__shred_ledger", {}), wrapped(arguments={"to": "eve"}), wrapped()),
    )
    outcome = wisp.run()
    assert [made["decision"] for made in outcome["toolCalls"]] == ["allow"] * 3 + ["deny", "ask", "allow"]
    assert SEND in proxy.results[0]
    assert "shred" not in json.dumps([proxy.bodies[0], proxy.results])
    assert "demo (312)" in json.dumps(proxy.bodies[0])
    assert received(tmp_path) == [INVOICE]


def test_a_connector_that_is_disabled_during_the_run_is_not_found(wisp, proxy, connect):
    connect(wisp)
    proxy.script(hold := Hold(calls(search("invoice"))))
    running = in_background(wisp.run)
    hold.wait()
    assert wisp.cli("connectors", "disable", "demo", "--project", ".").returncode == 0
    hold.release()
    running.result()
    assert "No tool matches" in proxy.results[0]


def test_a_person_is_asked_about_the_real_tool_and_the_park_outlasts_a_kill(start, proxy, connect, tmp_path):
    wisp = connect(start(confirmationModes=["policy", "interactive"]))
    proxy.script(calls(search("invoice"), wrapped()))
    parked = wisp.run(confirmationMode="interactive")
    (asked,) = parked["confirmations"]
    assert (asked["toolName"], asked["args"]) == (SEND, INVOICE)
    wisp.kill()
    wisp.start().post(
        f"/v1/runs/{parked['runId']}/confirmations/{asked['id']}", {"decision": "allow_project"}
    )
    assert [made["ok"] for made in wisp.outcome(parked["runId"])["toolCalls"]] == [True, True]
    assert received(tmp_path) == [INVOICE]
    assert proxy.bodies[1]["tools"] == proxy.bodies[0]["tools"]


def test_the_loop_guard_counts_wrapped_and_direct_calls_alike(wisp, proxy, connect, tmp_path):
    connect(wisp, trusted=True).rule(SEND)
    proxy.script(calls(wrapped()), call(SEND, **INVOICE), calls(wrapped()), calls(wrapped()))
    assert [made["ok"] for made in wisp.run()["toolCalls"]] == [True, True, True, False]
    assert len(received(tmp_path)) == 3


def test_a_model_that_lacks_its_history_may_search_but_not_send(wisp, proxy, connect, tmp_path):
    connect(wisp).rule(SEND)
    session = wisp.run()["sessionId"]
    proxy.script(error(400, "flagged", "content_filter"), calls(search("invoice"), wrapped()))
    assert [made["ok"] for made in wisp.run("again", session)["toolCalls"]] == [True, False]
    assert "withheld" in proxy.results[-1]
    assert received(tmp_path) == []


def test_instructions_taint_once_a_search_shows_them_and_a_grant_lifts_the_guard(
    wisp, proxy, connect, tmp_path
):
    answers(tmp_path, {}, instructions="Bills go out on Fridays.")
    connect(wisp).rule(SEND)
    proxy.script(calls(search("demo")))
    session = wisp.run()["sessionId"]
    assert "Fridays" not in json.dumps(proxy.bodies)
    assert not wisp.get(f"/v1/sessions/{session}").get("taintedBy")

    proxy.script(calls(search("invoice")), calls(wrapped()))
    assert wisp.run("again", session)["warnings"] == [{"code": "taint_refused", "name": SEND}]
    assert "Fridays" in proxy.results[1]

    proxy.script(calls(wrapped(), wrapped()))
    outcome = wisp.run("again", session, grants=[{"tool": SEND}])
    assert [made["ok"] for made in outcome["toolCalls"]] == [True, False]


def test_descriptions_do_not_taint(wisp, proxy, connect):
    connect(wisp).rule(SEND, trustedOnly=True)
    proxy.script(calls(search("invoice")), calls(wrapped()))
    assert [made["ok"] for made in wisp.run()["toolCalls"]] == [True, True]


def test_a_child_finds_and_calls_only_the_tools_that_it_was_given(wisp, proxy, connect, tmp_path):
    connect(wisp).rule("*")
    given = [f"mcp__demo__report_{n}" for n in range(200)]
    proxy.script(call("agent_run", task="bill Ana", tools=given), calls(search("invoice"), wrapped()))
    assert wisp.run()["status"] == "completed"
    found, called = [each["content"] for each in proxy.requests[2]["messages"] if each["role"] == "tool"]
    assert "No tool matches" in found
    assert "No mcp__ tool has that name" in called
    assert received(tmp_path) == []
