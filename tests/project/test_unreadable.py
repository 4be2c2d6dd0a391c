"""No Run goes without instructions that exist."""

import pytest

from tests.support.folders import plant
from tests.support.proxy import Hold, call

GOOD, BAD = {"AGENTS.md": "Be kind, señor."}, {"AGENTS.md": "Be kind, señor.".encode("cp1252")}


def send(wisp, session, **fields):
    return wisp.request("POST", f"/v1/sessions/{session}/runs", {"input": "Hello", **fields})


@pytest.fixture
def shell(start):
    wisp = start(bashSandbox="off")
    wisp.rule("bash_run")
    return wisp


def test_a_request_is_refused_with_the_cause(wisp, project):
    plant(project, BAD)
    answer = send(wisp, wisp.session())
    assert (answer.status, answer.json["code"]) == (400, "instructions_unreadable")
    assert "AGENTS.md is not UTF-8" in answer.json["error"]


def test_a_request_that_would_make_its_session_is_refused_too(wisp, project):
    plant(project, BAD)
    body = {"input": "Hello", "session": {"externalKey": "a", "projectRoot": str(project)}}
    assert wisp.request("POST", "/v1/runs", body).json["code"] == "instructions_unreadable"


def test_a_key_still_replays_its_answer(wisp, project):
    first = send(wisp, session := wisp.session(), idempotencyKey="k")
    plant(project, BAD)
    assert send(wisp, session, idempotencyKey="k").data == first.data


def test_a_queued_run_fails_and_its_key_continues_it_once_the_file_is_mended(wisp, proxy, project):
    proxy.script(hold := Hold())
    send(wisp, session := wisp.session(), wait=False)
    hold.wait()
    queued = send(wisp, session, idempotencyKey="k", wait=False).json["runId"]
    plant(project, BAD)
    hold.release()
    failure = wisp.outcome(queued)["failure"]
    assert failure["reason"] == "internal"
    assert "AGENTS.md is not UTF-8" in failure["message"]
    assert send(wisp, session, idempotencyKey="k").json["code"] == "instructions_unreadable"
    plant(project, GOOD)
    assert send(wisp, session, idempotencyKey="k").json["status"] == "completed"


def test_a_parked_run_makes_its_approved_call_and_does_not_ask_the_model(start, proxy, project):
    wisp = start(confirmationModes=["policy", "interactive"])
    wisp.rule("fs_write", "ask")
    proxy.script(call("fs_write", path="a", content="approved"))
    parked = wisp.run(confirmationMode="interactive")
    plant(project, BAD)
    wisp.cli("confirm", parked["runId"], parked["confirmations"][0]["id"], "approve")
    assert wisp.outcome(parked["runId"])["failure"]["reason"] == "internal"
    assert (project / "a").read_text() == "approved"


def test_a_file_that_the_shell_spoilt_leaves_the_trusted_instructions_in_force(shell, proxy, project):
    plant(project, GOOD)
    proxy.script(call("bash_run", command=r"printf '\xff' >> AGENTS.md"))
    shell.run()
    assert shell.run()["status"] == "completed"
    assert "Be kind" in proxy.messages[0]["content"]


def test_a_command_cannot_lift_the_refusal_by_deleting_the_file(shell, proxy, project):
    proxy.script(hold := Hold(then=call("bash_run", command="rm AGENTS.md")))
    live = shell.run(wait=False)["runId"]
    hold.wait()
    plant(project, BAD)
    hold.release()
    shell.outcome(live)
    assert "wisp projects trust" in send(shell, shell.session()).json["error"]


def test_notes_that_cannot_be_read_are_a_warning(wisp, proxy, project):
    wisp.cli("projects", "set", str(project), "--memory", "on")
    plant(project, {"MEMORY.md": "Zoë likes tea.".encode("cp1252")})
    assert wisp.run()["warnings"] == [{"code": "memory_unreadable", "name": "MEMORY.md"}]
    assert "MEMORY.md is not UTF-8" in proxy.messages[0]["content"]
