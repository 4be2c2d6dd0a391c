"""A home that cannot be written fails Runs cleanly, and the Runtime works again once it can be."""

import resource

import pytest

from tests.support.proxy import Hold, call, calls
from tests.support.runtime import eventually, in_background

pytestmark = pytest.mark.skipif(
    not hasattr(resource, "prlimit"), reason="fills the disk with Linux's prlimit"
)


def set_room(wisp, room):
    """With no room, the kernel refuses the Runtime's every write to a file."""
    limits = (resource.RLIM_INFINITY if room else 0, resource.RLIM_INFINITY)
    resource.prlimit(wisp.process.pid, resource.RLIMIT_FSIZE, limits)


def fill_then(wisp, step):
    def fill(exchange):
        set_room(wisp, False)
        exchange.play(step)

    return fill


def test_nothing_is_accepted_and_stored_answers_still_come(wisp, proxy):
    done = wisp.run(session=(session := wisp.session()), idempotencyKey="done")
    set_room(wisp, False)
    assert wisp.run("new", session, idempotencyKey="new")["failure"]["reason"] == "internal"
    assert wisp.request("POST", f"/v1/sessions/{session}/runs", {"input": "x", "wait": False}).status == 507
    assert (
        wisp.request("POST", "/v1/sessions", {"projectRoot": str(wisp.project)}).json["code"]
        == "storage_failed"
    )
    assert wisp.run(session=session, idempotencyKey="done") == done and len(proxy.requests) == 1
    set_room(wisp, True)
    assert wisp.run("new", session, idempotencyKey="new")["status"] == "completed"
    assert wisp.history(session).count(("user", "new")) == 1


@pytest.mark.parametrize("step", ["an answer", call("bash_run", command="mkdir ran")], ids=["answer", "call"])
def test_what_cannot_be_recorded_is_neither_answered_nor_run(start, proxy, project, step):
    wisp = start(bashSandbox="off")
    wisp.rule("bash_run")
    proxy.script(fill_then(wisp, step))
    failed = wisp.run(session=(session := wisp.session()), idempotencyKey="k")
    assert failed["failure"]["reason"] == "internal" and not (project / "ran").exists()
    assert wisp.run(session=session, idempotencyKey="k")["failure"]["reason"] == "internal"
    set_room(wisp, True)
    continued = wisp.run(session=session, idempotencyKey="k")
    assert (continued["status"], continued["retryOf"]) == ("completed", failed["runId"])
    assert wisp.get(f"/v1/runs/{failed['runId']}") == failed
    assert wisp.history(session) == [("user", "hello"), ("assistant", "ok")]


def test_a_result_that_finds_the_disk_full_is_kept_until_there_is_room(start, proxy, project):
    wisp = start(bashSandbox="off")
    wisp.rule("bash_run")
    proxy.script(call("bash_run", command=f"prlimit --pid {wisp.process.pid} --fsize=0: && echo it acted"))
    failed = wisp.run(session=(session := wisp.session()), idempotencyKey="k")
    assert failed["failure"]["reason"] == "internal" and failed["toolCalls"][0]["ok"]
    assert wisp.get(f"/v1/runs/{failed['runId']}") == failed
    set_room(wisp, True)
    assert wisp.run(session=session, idempotencyKey="k")["toolCalls"] == failed["toolCalls"]
    assert "it acted" in proxy.results[0]
    verified = wisp.get("/v1/audit/verify")
    assert (verified["ok"], verified["rows"]) == (True, 1)


def test_no_tool_runs_while_the_audit_cannot_be_written(wisp, proxy, project):
    wisp.rule("fs_write")
    (wisp.home / "audit").write_text("in the way")
    proxy.script(write := call("fs_write", path="a", content="1"), write)
    failed = wisp.run(session=(session := wisp.session()), idempotencyKey="k")
    assert failed["failure"]["reason"] == "internal" and not (project / "a").exists()
    (wisp.home / "audit").unlink()
    assert wisp.run(session=session, idempotencyKey="k")["artifacts"] == ["a"]


def test_a_cancel_stands_though_it_cannot_be_stored_yet(wisp, proxy):
    proxy.script(hold := Hold())
    live = in_background(wisp.run, session=(session := wisp.session()), idempotencyKey="k")
    hold.wait()
    set_room(wisp, False)
    wisp.post(f"/v1/sessions/{session}/cancel")
    assert live.result()["status"] == "cancelled"
    set_room(wisp, True)
    assert wisp.run(session=session, idempotencyKey="k") == live.result()
    assert wisp.restart().run(session=session, idempotencyKey="k") == live.result()


def test_a_cancel_keeps_its_turn_once_there_is_room(wisp, proxy):
    proxy.script(hold := Hold())
    live = wisp.run("Tell a story.", wait=False)
    hold.wait()
    set_room(wisp, False)
    wisp.post(f"/v1/runs/{live['runId']}/cancel", {"keep": True})
    set_room(wisp, True)
    wisp.run(session=live["sessionId"])
    assert "Tell a story." in str(proxy.messages)


def test_a_message_that_has_joined_a_run_is_listed_as_failed_with_it(wisp, proxy):
    proxy.script(hold := Hold(then=call("fs_list")), fill_then(wisp, "an answer"))
    live = wisp.run(wait=False)
    hold.wait()
    wisp.run("And more.", live["sessionId"], whenBusy="steer", wait=False)
    hold.release()
    assert wisp.outcome(live["runId"])["status"] == "failed"
    set_room(wisp, True)
    wisp.session()
    assert len(wisp.get("/v1/runs", status="failed")["runs"]) == 2


def test_a_retry_meets_the_children_that_the_disk_stopped(start, proxy):
    """Eight have begun when the disk fills, and the ninth never reaches it."""
    wisp = start(maxConcurrentRuns=1)
    proxy.script(calls(*[("agent_run", {"task": "Talk."})] * 9), hold := Hold())
    request = {"session": wisp.session(), "idempotencyKey": "k"}
    first = wisp.run(wait=False, **request)["runId"]
    hold.wait()
    eventually(lambda: len(wisp.get("/v1/runs", parentRunId=first)["runs"]) == 8)
    set_room(wisp, False)
    hold.release()
    assert wisp.outcome(first)["failure"]["reason"] == "internal"
    set_room(wisp, True)
    outcome = wisp.run(**request)
    assert [each["ok"] for each in outcome["toolCalls"]] == [False] * 9 + [True] * 9
    children = wisp.get("/v1/runs", parentRunId=outcome["runId"])["runs"]
    assert sum("retryOf" in each for each in children) == 8
