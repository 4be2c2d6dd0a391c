"""A person approves the exact call, once."""

import json
import resource
import signal
import sqlite3
from contextlib import closing
from functools import partial

import pytest

from tests.support.counterparts import need
from tests.support.mcp import journal, scripted
from tests.support.proxy import Hold, call, calls, chunk, on_every_api, stream
from tests.support.receiver import Receiver
from tests.support.runtime import eventually, in_background
from tests.support.wire import Wire, all_events, post, watch

MODES = ["policy", "interactive", "webhook"]


@pytest.fixture
def wisp(start):
    return start(confirmationModes=MODES)


def write(name, text="zanzibar"):
    return "fs_write", {"path": name, "content": text}


def park(wisp, proxy, *wanted, session=None, **fields):
    proxy.script(calls(*wanted or [write("a")]))
    parked = wisp.run("go", session, confirmationMode="interactive", **fields)
    assert parked["status"] == "parked"
    return parked


def decide(wisp, parked, decision="approve", index=0, **fields):
    path = f"/v1/runs/{parked['runId']}/confirmations/{parked['confirmations'][index]['id']}"
    return wisp.request("POST", path, {"decision": decision, **fields})


def made(project):
    return sorted(path.name for path in project.iterdir())


@on_every_api
def test_a_step_waits_whole_and_runs_in_order_after_its_last_decision(wisp, proxy, project):
    parked = park(wisp, proxy, ("fs_list", {}), write("a"), write("b"), ("fs_write", {}), ("fs_list", {}))
    assert [each["args"] for each in parked["confirmations"]] == [write("a")[1], write("b")[1]]
    assert "Nobody can" not in proxy.messages[0]["content"] and not wisp.get("/v1/audit")["entries"]
    assert wisp.get("/v1/runs", status="parked")["runs"] == [parked]

    left = decide(wisp, parked, "deny", 1, reason="Not b.").json
    assert left == parked | {"confirmations": parked["confirmations"][:1]} and not made(project)
    outcome = decide(wisp, parked).json
    assert [each["ok"] for each in outcome["toolCalls"]] == [True, True, False, False, True]
    assert made(project) == ["a"] and "Not b." in proxy.results[2] and "invalid" in proxy.results[3]
    assert (outcome["runId"], outcome["usage"]["totalTokens"]) == (parked["runId"], 30)

    decided = [row.get("confirmation") for row in wisp.get("/v1/audit")["entries"]][::-1]
    assert decided == [None, *({"decision": each, "by": "owner"} for each in ("approve", "deny")), None, None]
    metrics = wisp.request("GET", "/v1/metrics").data.decode()
    assert "zanzibar" not in wisp.log + metrics + json.dumps(wisp.get("/v1/audit"))


def test_a_mode_must_be_allowed_and_is_part_of_the_request(start, wisp):
    def send(runtime, **fields):
        return runtime.request(
            "POST", f"/v1/sessions/{session}/runs", {"input": "a", "idempotencyKey": "k", **fields}
        )

    session = (plain := start()).session()
    assert send(plain, confirmationMode="interactive").json["code"] == "confirmation_mode_not_allowed"
    session = wisp.session()
    assert [send(wisp).status, send(wisp, confirmationMode="interactive").status] == [200, 409]


def test_racing_repeated_and_late_decisions_run_the_call_once(wisp, proxy):
    parked = park(wisp, proxy, idempotencyKey="k")
    assert wisp.run("go", parked["sessionId"], confirmationMode="interactive", idempotencyKey="k") == parked
    assert wisp.post(f"/v1/runs/{parked['runId']}/retry") == parked
    assert decide(wisp, parked, "yes").status == 400
    assert decide(wisp, parked | {"confirmations": [{"id": "cfm_0"}]}).status == 404
    answers = [in_background(decide, wisp, parked) for _ in range(16)]
    assert {answer.result().json["status"] for answer in answers} == {"completed"}
    assert decide(wisp.restart(), parked).data == answers[0].result().data
    assert decide(wisp, parked, "deny").json["code"] == "confirmation_settled"
    assert len(wisp.get("/v1/audit")["entries"]) == 1


def test_an_approval_does_not_pass_to_a_later_call_with_the_same_id(wisp, proxy):
    made = {
        "index": 0,
        "id": "same",
        "function": {"name": "fs_write", "arguments": json.dumps(write("a")[1])},
    }
    proxy.script(*[stream(chunk({"tool_calls": [made]}, "tool_calls"))] * 2)
    first = wisp.run(confirmationMode="interactive")
    second = decide(wisp, first).json
    assert second["status"] == "parked" and second["confirmations"] != first["confirmations"]
    assert decide(wisp, first).json == second and len(wisp.get("/v1/audit")["entries"]) == 1


def test_the_rules_are_read_again_when_the_step_runs(wisp, proxy, project):
    parked = park(wisp, proxy, write("a"), ("fs_list", {}))
    wisp.rule("fs_write", "deny", projectRoot=str(project))
    wisp.rule("fs_list", "ask")
    outcome = decide(wisp, parked, "allow_project").json
    assert [(each["decision"], each["ok"]) for each in outcome["toolCalls"]] == [
        ("deny", False),
        ("ask", False),
    ]
    assert not made(project)


@pytest.mark.parametrize(("decision", "elsewhere"), [("allow_project", "ask"), ("allow_global", "allow")])
def test_a_decision_can_write_the_rule(wisp, proxy, project, decision, elsewhere):
    decide(wisp, park(wisp, proxy), decision)
    for root, expected in (project, "allow"), (project.parent, elsewhere):
        tools = wisp.get("/v1/permissions", projectRoot=root)["tools"]
        assert [tool["decision"] for tool in tools if tool["name"] == "fs_write"] == [expected]


def test_a_parked_run_holds_no_slot_and_keeps_its_place(start, proxy):
    wisp = start(confirmationModes=MODES, maxConcurrentRuns=1, maxQueuedRunsPerSession=1)
    parked = park(wisp, proxy)
    behind = wisp.run("later", session := parked["sessionId"], wait=False)
    assert wisp.request("POST", f"/v1/sessions/{session}/runs", {"input": "x"}).json["code"] == "queue_full"
    proxy.script("another Session's", hold := Hold())
    assert (
        wisp.run()["status"] == "completed" and wisp.get(f"/v1/runs/{behind['runId']}")["status"] == "queued"
    )
    wisp.run(wait=False)
    hold.wait()
    assert decide(wisp, parked, wait=False).status == 202
    hold.release()
    wisp.outcome(behind["runId"])
    assert [role for role, _ in wisp.history(session)] == [
        "user",
        "assistant",
        "tool",
        "assistant",
        "user",
        "assistant",
    ]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_park_its_decisions_and_its_events_outlive_a_restart(wisp, proxy, project, how):
    parked = park(wisp, proxy, write("a"), write("b"))
    left = decide(wisp, parked, index=1).json
    with watch(wisp, parked["runId"]) as events:
        before = [next(events) for _ in range(6)][2:]
    wisp.stop(how)
    assert wisp.start().get(f"/v1/runs/{parked['runId']}") == left
    assert wisp.run("later", parked["sessionId"], wait=False)["status"] == "queued"
    with watch(wisp, parked["runId"]) as events:
        assert next(events).name == "gap" and [next(events) for _ in range(4)] == before
        assert decide(wisp, parked).json["status"] == "completed" and made(project) == ["a", "b"]
        after = list(events)
    assert [event.name for event in before + after[:2]] == [
        *["confirmation.required"] * 2, "run.parked", *["confirmation.resolved"] * 2, "run.resumed",
    ]  # fmt: skip
    assert [event.id for event in before + after] == list(range(3, 7 + len(after)))


def test_approvals_end_with_their_run(start, proxy, project):
    wisp = start(confirmationModes=MODES, bashSandbox="off")
    parked = park(
        wisp, proxy, ("bash_run", {"command": "touch began; sleep 60"}), write("a"), idempotencyKey="k"
    )
    decide(wisp, parked, index=1)
    decide(wisp, parked, wait=False)
    eventually((project / "began").exists)
    wisp.kill()
    assert decide(wisp.start(), parked).json["failure"]["reason"] == "shutdown"
    again = park(wisp, proxy, session=parked["sessionId"], idempotencyKey="k")
    assert (
        again["retryOf"] == parked["runId"]
        and "did not run" in proxy.results[1]
        and made(project) == ["began"]
    )


@pytest.mark.parametrize("restart", [False, True])
def test_after_the_timeout_nothing_runs_and_the_key_asks_again(start, proxy, project, restart):
    wisp = start(confirmationModes=MODES, confirmTimeoutMs=300)
    parked = park(wisp, proxy, idempotencyKey="k")
    if restart:
        wisp.restart(confirmationModes=None)
    assert wisp.outcome(parked["runId"])["failure"]["reason"] == "confirmation_timeout"
    assert decide(wisp, parked).status == 410 and not made(project)
    wisp.restart(confirmationModes=MODES, confirmTimeoutMs=None)
    assert decide(wisp, park(wisp, proxy, session=parked["sessionId"], idempotencyKey="k")).json[
        "artifacts"
    ] == ["a"]


def test_cancel_and_delete_end_a_parked_run(wisp, proxy, project):
    parked = park(wisp, proxy)
    behind = wisp.run("later", session := parked["sessionId"], wait=False)
    assert wisp.post(f"/v1/sessions/{session}/cancel")["runIds"] == [parked["runId"], behind["runId"]]
    assert (
        decide(wisp, parked).status == 410 and all_events(wisp, parked["runId"])[-1].name == "run.cancelled"
    )

    parked = park(wisp, proxy, session=session)
    assert wisp.request("DELETE", f"/v1/sessions/{session}").status == 204
    assert decide(wisp, parked).status == 404 and not made(project)
    assert not any(b"zanzibar" in file.read_bytes() for file in wisp.home.glob("wisp.db*"))
    assert b"wisp_runs_parked 0" in wisp.request("GET", "/v1/metrics").data


def test_a_cancel_at_any_moment_leaves_no_run_parked(wisp, proxy):
    proxy.default = calls(write("a"))
    for _ in range(40):
        run = wisp.run("go", confirmationMode="interactive", wait=False)
        assert wisp.post(f"/v1/sessions/{run['sessionId']}/cancel")["runIds"] == [run["runId"]]
        assert wisp.get(f"/v1/runs/{run['runId']}")["status"] == "cancelled"


@pytest.mark.parametrize("ceiling", ["toolCallLimit", "graphRecursionLimit"])
def test_the_ceilings_count_across_parks(start, proxy, ceiling):
    wisp = start(confirmationModes=MODES, **{ceiling: 2})
    proxy.default = calls(write("a"))
    answer = wisp.run(confirmationMode="interactive")
    for _ in range(2):
        answer = decide(wisp, answer).json
    assert answer["failure"]["reason"] == "step_ceiling" and len(answer["toolCalls"]) == 2


def test_a_call_that_a_rule_allows_or_denies_parks_nothing(wisp, proxy):
    wisp.rule("fs_write", "deny")
    proxy.script(call("fs_list"), calls(write("a")))
    assert wisp.run(confirmationMode="interactive")["status"] == "completed"


def test_under_webhook_the_caller_waits_while_someone_else_is_asked(wisp, proxy, project):
    def send():
        body = {"input": "go", "confirmationMode": "webhook", "idempotencyKey": "k"}
        return wisp.request("POST", f"/v1/sessions/{session}/runs", body)

    session = wisp.session(externalKey="thread")
    assert send().status == 400
    with Receiver() as receiver:
        receiver.subscribe(wisp, ["confirmation.required"])
        proxy.script(calls(write("a")), calls(write("b")))
        waiting = in_background(send)
        first = receiver.wait()[0].data
        assert first == wisp.get(f"/v1/runs/{first['runId']}") | {"externalKey": "thread"}
        second = decide(wisp, first).json
        assert receiver.wait(2)[1].data["confirmations"] == second["confirmations"] and not waiting.done()

        wisp.restart()
        assert waiting.result().json == second
        waiting = in_background(send)
        assert decide(wisp, second).json == waiting.result().json and made(project) == ["a", "b"]


@pytest.mark.parametrize("cancelled", [False, True])
def test_the_shells_tmp_lasts_through_a_park_and_goes_with_the_run(wisp, proxy, cancelled):
    need(not wisp.post("/v1/doctor")["sandboxError"], "there is no sandbox")
    proxy.script(call("bash_run", command="echo kept > /tmp/a"), call("bash_run", command="cat /tmp/a"))
    parked = decide(wisp, wisp.run(confirmationMode="interactive")).json
    assert len(list(wisp.home.glob("shell-tmp-*"))) == 1
    if cancelled:
        wisp.post(f"/v1/sessions/{parked['sessionId']}/cancel")
    else:
        assert decide(wisp, parked).json["status"] == "completed" and "kept" in proxy.results[1]
    assert not list(wisp.home.glob("shell-tmp-*"))


def database(wisp):
    return closing(sqlite3.connect(wisp.home / "wisp.db", isolation_level=None))


def test_an_approval_is_void_if_a_new_schema_changes_the_arguments(wisp, proxy, project, tmp_path):
    def declare(kind):
        schema = {"type": "object", "properties": {"to": {"type": kind}}}
        (tmp_path / "tools.json").write_text(json.dumps([{"name": "send", "inputSchema": schema}]))

    declare("string")
    wisp.post("/v1/connectors", scripted(tmp_path, projects=[str(project)]))
    parked = park(wisp, proxy, ("mcp__demo__send", {"to": "[1, 2]"}))
    declare("array")
    (ended,) = decide(wisp.restart(), parked).json["toolCalls"]
    assert ended["name"] == "mcp__demo__send" and not ended["ok"] and not journal(tmp_path, "tools/call")


def test_a_late_decision_is_refused_before_the_timer_has_woken(wisp, proxy, project):
    parked = park(wisp, proxy)
    with database(wisp) as db:  # as after a suspend: the time is up, and the timer still sleeps
        db.execute("UPDATE runs SET expires_at = 1")
    assert decide(wisp, parked).status == 410 and not made(project)


def test_a_retry_waits_for_a_decision_that_is_being_committed(wisp, proxy):
    parked = park(wisp, proxy)
    with database(wisp) as db, Wire(wisp.url) as decider, Wire(wisp.url) as retrier:
        db.execute("BEGIN IMMEDIATE")
        path = f"/v1/runs/{parked['runId']}"
        decision = post(f"{path}/confirmations/{parked['confirmations'][0]['id']}", {"decision": "approve"})
        for wire, request in (decider, decision), (retrier, post(f"{path}/retry", {})):
            wire.send(request)
            wisp.get("/v1/health")  # so that it has been read
        db.execute("ROLLBACK")
        assert retrier.answer().json == decider.answer().json


@pytest.mark.parametrize("network", [False, True])
def test_a_sandboxed_shell_taints_only_with_the_network(wisp, proxy, project, network):
    need(not wisp.post("/v1/doctor")["sandboxError"], "there is no sandbox")
    wisp.post("/v1/projects/settings", {"projectRoot": str(project), "bashNetwork": network})
    wisp.rule("bash_run")
    proxy.script(call("bash_run", command="echo hi"))
    assert wisp.get(f"/v1/sessions/{wisp.run()['sessionId']}")["tainted"] is network


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="fills the disk with Linux's prlimit")
def test_on_a_full_disk_a_cancel_does_not_claim_to_have_ended_a_parked_run(wisp, proxy):
    parked = park(wisp, proxy)
    cancel = partial(wisp.request, "POST", f"/v1/sessions/{parked['sessionId']}/cancel")
    resource.prlimit(wisp.process.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    assert [decide(wisp, parked).status, cancel().status, cancel().status] == [507] * 3
    resource.prlimit(wisp.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert cancel().status == 204 and decide(wisp.restart(), parked).status == 410


def test_a_decision_during_a_drain_leaves_the_run_parked(wisp, proxy):
    parked = park(wisp, proxy)
    proxy.script(hold := Hold())
    wisp.run(wait=False)
    hold.wait()
    request = post(
        f"/v1/runs/{parked['runId']}/confirmations/{parked['confirmations'][0]['id']}",
        {"decision": "approve"},
    )
    with Wire(wisp.url) as wire:
        wire.send(request[:-3])
        wisp.get("/v1/health")
        wisp.process.send_signal(signal.SIGTERM)
        eventually(lambda: "runtime.draining" in wisp.log)
        assert wire.send(request[-3:]).answer().status == 503
    hold.release()
    wisp.process.wait()
    assert decide(wisp.start(), parked).json["artifacts"] == ["a"]


def test_no_rule_is_written_for_a_connector_that_has_gone(wisp, proxy, tmp_path):
    wisp.post("/v1/connectors", scripted(tmp_path, projects=[str(wisp.project)]))
    parked = park(wisp, proxy, ("mcp__demo__echo", {}))
    wisp.request("DELETE", "/v1/connectors/demo")
    assert decide(wisp, parked, "allow_global").status == 400


def test_a_ceiling_that_is_lowered_during_a_park_holds(wisp, proxy):
    proxy.script(*[call("fs_list")] * 3)
    parked = park(wisp, proxy)
    assert decide(wisp.restart(graphRecursionLimit=2), parked).json["failure"]["reason"] == "step_ceiling"


def test_parked_runs_do_not_hold_up_the_erasing_of_other_histories(start, proxy):
    wisp = start(confirmationModes=MODES, historyRetentionMs=500)
    proxy.default = calls(write("a"))
    for each in [in_background(wisp.run, confirmationMode="interactive") for _ in range(200)]:
        parked = each.result()
    proxy.default = "ok"
    session = wisp.run()["sessionId"]
    eventually(lambda: not wisp.history(session))
    assert decide(wisp, parked).json["artifacts"] == ["a"]
