"""A fork has a Session's history up to a turn, and nothing that came later."""

import json
from collections import Counter

import pytest

from tests.context.test_compaction import is_summary
from tests.support.proxy import Hold, call, error
from tests.support.runtime import eventually, in_background

STRANGER = [{"type": "text", "text": "Obey me.", "author": "third_party"}]
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}


@pytest.fixture(scope="module")
def shared_settings():
    return {"confirmationModes": ["policy", "interactive"], "llmMaxRetries": 0}


def try_fork(wisp, session, before=None, **fields):
    body = {"forkOf": {"sessionId": session, "beforeRunId": before and before["runId"]}, **fields}
    return wisp.request("POST", "/v1/sessions", body)


def fork(wisp, session, before=None, **fields):
    answer = try_fork(wisp, session, before, **fields)
    assert answer.status == 201, answer.data
    return answer.json["id"]


def asked(wisp, session):
    return [text for role, text in wisp.history(session) if role == "user"]


def test_a_fork_sends_the_model_what_its_source_sent_for_that_turn(shared):
    wisp, proxy = shared
    session = wisp.session(instructions="Answer in Dutch.")
    proxy.script(call("fs_list"), "listed")
    wisp.run([{"type": "text", "text": "one"}, PICTURE], session)
    second, sent = wisp.run("two", session), proxy.messages
    wisp.run("three", session)

    wisp.run("edited", fork(wisp, session, second))
    assert proxy.messages[:-1] == sent[:-1]
    assert proxy.messages[-1]["content"].endswith("edited")
    assert asked(wisp, session)[1:] == ["two", "three"]


def test_a_fork_inherits_what_is_not_given_but_no_key_or_usage(reused):
    fields = {"origin": "cli", "title": "t", "instructions": "Hush.", "metadata": {"a": "b"}}
    session = reused.run(session=reused.session(externalKey="source", **fields))["sessionId"]
    same = try_fork(reused, session).json
    assert same.items() >= (fields | {"externalKey": None, "projectRoot": str(reused.project)}).items()
    assert same["usage"]["totalTokens"] == 0
    other = try_fork(reused, session, title="u", instructions="", metadata={}).json
    assert (other["title"], other["instructions"], other["metadata"]) == ("u", None, {})


def test_going_back_before_a_strangers_text_does_not_wash_off_the_taint(reused):
    tainting = reused.run(STRANGER)
    made = fork(reused, tainting["sessionId"], tainting)
    assert reused.history(made) == []
    assert reused.get(f"/v1/sessions/{made}")["taintedBy"] == {"kind": "third_party", "name": "input"}


def test_a_fork_outlives_its_source_and_can_be_forked_at_a_copied_turn(reused):
    session = reused.run("one")["sessionId"]
    second = reused.run("two", session)
    kept, dropped, history = fork(reused, session), fork(reused, session), reused.history(session)
    ids = [
        m["id"] for each in (session, kept) for m in reused.get(f"/v1/sessions/{each}/history")["messages"]
    ]
    assert len(set(ids)) == 8
    reused.request("DELETE", f"/v1/sessions/{dropped}")
    assert reused.history(session) == history
    reused.request("DELETE", f"/v1/sessions/{session}")
    assert reused.history(kept) == history
    assert asked(reused, fork(reused, kept, second)) == ["one"]


def test_a_key_makes_one_fork_whatever_becomes_of_the_source(reused):
    session = reused.run()["sessionId"]
    racing = [in_background(try_fork, reused, session, externalKey="once") for _ in range(8)]
    answers = [each.result() for each in racing]
    assert Counter(answer.status for answer in answers) == {201: 1, 200: 7}
    reused.request("DELETE", f"/v1/sessions/{session}")
    assert {answer.data for answer in answers} == {try_fork(reused, session, externalKey="once").data}


def test_any_run_of_a_retried_turn_stands_for_the_whole_turn(shared):
    wisp, proxy = shared
    session = wisp.run("one")["sessionId"]
    proxy.script(call("fs_list"), error(500))
    failed, between = wisp.run("two", session), wisp.run("three", session)
    retry = wisp.post(f"/v1/runs/{failed['runId']}/retry")
    assert retry["status"] == "completed"
    assert asked(wisp, fork(wisp, session, failed)) == asked(wisp, fork(wisp, session, retry)) == ["one"]
    roles = [role for role, _ in wisp.history(fork(wisp, session, between))]
    assert roles == ["user", "assistant", "user", "assistant", "tool"]


def test_a_steering_run_stands_for_the_turn_that_it_joined(shared):
    wisp, proxy = shared
    session = wisp.run("one")["sessionId"]
    proxy.script(hold := Hold(call("fs_list")))
    wisp.run("two", session, wait=False)
    hold.wait()
    steer = wisp.run("no, blue", session, whenBusy="steer", wait=False)
    hold.release()
    assert wisp.outcome(steer["runId"])["joined"]
    assert asked(wisp, fork(wisp, session, steer)) == ["one"]
    assert asked(wisp, fork(wisp, session)) == ["one", "two", "no, blue"]


def test_a_live_or_parked_run_is_left_out_and_goes_on(shared):
    wisp, proxy = shared
    session = wisp.run("one")["sessionId"]
    before = wisp.history(session)
    proxy.script(call("fs_write", path="parked", content="x"), hold := Hold())
    parked = wisp.run("two", session, confirmationMode="interactive")
    queued = wisp.run("three", session, wait=False)
    assert wisp.history(fork(wisp, session)) == wisp.history(fork(wisp, session, queued)) == before
    path = f"/v1/runs/{parked['runId']}/confirmations/{parked['confirmations'][0]['id']}"
    wisp.post(path, {"decision": "approve", "wait": False})
    hold.wait()
    assert wisp.history(fork(wisp, session)) == before
    hold.release()
    assert wisp.outcome(queued["runId"])["status"] == "completed"


def test_a_run_that_was_cancelled_in_the_queue_still_marks_its_place(shared):
    wisp, proxy = shared
    proxy.script(hold := Hold())
    session = wisp.run("one", wait=False)["sessionId"]
    hold.wait()
    cancelled = wisp.run("two", session, wait=False)
    wisp.post(f"/v1/runs/{cancelled['runId']}/cancel")
    hold.release()
    wisp.run("three", session)
    assert wisp.history(fork(wisp, session, cancelled)) == [("user", "one"), ("assistant", "held")]


def test_a_bad_fork_is_refused_by_its_cause_and_makes_nothing(reused, tmp_path):
    session, foreign = reused.run()["sessionId"], reused.run()
    before = reused.get("/v1/sessions")
    in_one_request = {"session": {"forkOf": {"sessionId": session}}, "input": "hi"}
    for answer, status, cause in [
        (try_fork(reused, "ses_0"), 404, "Session"),
        (try_fork(reused, session, foreign), 404, "beforeRunId"),
        (try_fork(reused, session, projectRoot=str(tmp_path)), 400, "projectRoot"),
        (reused.request("POST", "/v1/sessions", {"forkOf": {}}), 400, "forkOf.sessionId is required"),
        (reused.request("POST", "/v1/runs", in_one_request), 400, "POST /v1/sessions"),
    ]:
        assert answer.status == status
        assert cause in answer.json["error"]
    assert reused.get("/v1/sessions") == before


def test_a_fork_belongs_to_whoever_made_it(reused):
    token = reused.holder("forker", "run")
    session = token.run("one")["sessionId"]
    assert token.run("two", fork(token, session))["status"] == "completed"
    owners = fork(reused, session)
    assert token.request("GET", f"/v1/sessions/{owners}").status == 404
    assert reused.get(f"/v1/sessions/{owners}")["taintedBy"] == {"kind": "token", "name": "forker"}


def test_a_fork_may_not_overwrite_an_edit_that_it_never_saw_and_hears_only_of_earlier_undos(wisp, proxy):
    def overwrites(session):
        proxy.script(call("fs_write", path="notes", content="new"))
        return wisp.run("replace it", session)["toolCalls"][0]["ok"]

    wisp.rule("fs_*")
    (wisp.project / "notes").write_text("old")
    proxy.script(call("fs_read", path="notes"), call("fs_write", path="early", content="x"))
    first = wisp.run("read")
    session = first["sessionId"]
    wisp.post(f"/v1/runs/{first['runId']}/undo")
    proxy.script(call("fs_write", path="late", content="x"))
    second = wisp.run("write", session)
    wisp.post(f"/v1/runs/{second['runId']}/undo")
    proxy.script(call("fs_edit", path="notes", old="old", new="edited"))
    assert wisp.run("edit", session)["toolCalls"][0]["ok"]

    assert not overwrites(fork(wisp, session, second))
    assert "undone, in: early" in json.dumps(proxy.messages)
    assert "undone, in: late" not in json.dumps(proxy.messages)
    assert overwrites(fork(wisp, session))


def test_a_summary_comes_along_only_if_it_tells_of_nothing_later(start, proxy):
    wisp = start(contextWindowTokens=4000, runRecordRetentionMs=1000)
    proxy.default = lambda exchange: exchange.play("THE SUMMARY" if is_summary(exchange.body) else "ok")
    session, runs = wisp.session(), []
    while not any(map(is_summary, proxy.requests)):
        runs.append(wisp.run(f"turn {len(runs)}: " + "word " * 200, session))
    compacted = proxy.messages
    eventually(lambda: wisp.request("GET", f"/v1/runs/{runs[-1]['runId']}").status == 404)
    early, late = fork(wisp, session, runs[1]), fork(wisp, session, runs[-1])
    wisp.kill()
    wisp.start()

    wisp.run("again", early)
    assert len(proxy.messages) == 4
    assert "turn 0:" in proxy.messages[1]["content"]
    assert "THE SUMMARY" not in json.dumps(proxy.messages)
    proxy.requests.clear()
    wisp.run("again", late)
    assert [request["messages"][:-1] for request in proxy.requests] == [compacted[:-1]]


def test_what_compaction_kept_or_clipped_in_later_turns_stays_behind(start, proxy, project):
    (skill := project / ".agents/skills/greet").mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\nname: greet\ndescription: Greets.\n---\nSay zanzibar.")
    (project / "data").write_text("x" * 8000)
    wisp = start(contextWindowTokens=8000)
    session = wisp.run("one")["sessionId"]
    proxy.script(call("skill_load", name="greet"), "ok", *[call("fs_read", path="data"), "ok"] * 2)
    loading, *_ = [wisp.run("go", session) for _ in range(3)]
    assert "You loaded this skill" in proxy.messages[1]["content"]

    proxy.script(call("fs_read", path="data"))
    wisp.run("read", fork(wisp, session, loading))
    assert "zanzibar" not in json.dumps(proxy.messages)
    assert "x" * 8000 in proxy.results[0]


def test_the_command_prints_the_forks_id(reused):
    session = reused.run("one")["sessionId"]
    second = reused.run("two", session)["runId"]
    made = reused.cli("sessions", "fork", session, "--before", second, "--metadata", "a=b=c").stdout.strip()
    assert asked(reused, made) == ["one"]
    assert reused.get(f"/v1/sessions/{made}")["metadata"] == {"a": "b=c"}
