"""A repeated key joins, replays, conflicts, expires, or continues its turn."""

import json
import os
import signal
import socket
import sqlite3
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import pytest

from tests.support.proxy import Hold, call, error, on_every_api
from tests.support.runtime import TOKEN, eventually, in_background
from tests.support.wire import Wire, head, post, resident_bytes


def send(wisp, session, text="hello", key="k", **fields):
    return wisp.request(
        "POST", f"/v1/sessions/{session}/runs", {"input": text, "idempotencyKey": key, **fields}
    )


def test_a_repeat_gets_the_stored_outcome_after_a_crash_too(wisp, proxy):
    first = send(wisp, session := wisp.session())
    assert "Idempotent-Replayed" not in first.headers
    wisp.kill()
    again = send(wisp.restart(), session)
    assert again.data == first.data and again.headers["Idempotent-Replayed"] == "true"
    assert len(proxy.requests) == 1


def test_racing_repeats_share_one_run(wisp, proxy, project):
    (project / ".agents/skills/greet").mkdir(parents=True)
    (project / ".agents/skills/greet/SKILL.md").write_text("---\ndescription: Greets\n---\nSay hello.")
    session = wisp.session()
    for key, fields in (("a", {}), ("b", {"text": None, "skill": "greet"})):
        answers = [in_background(send, wisp, session, key=key, **fields) for _ in range(20)]
        assert len({answer.result().data for answer in answers}) == 1
        assert sum("Idempotent-Replayed" not in answer.result().headers for answer in answers) == 1
    assert len(proxy.requests) == 2


@pytest.mark.parametrize("given", ["hello", [{"type": "text", "text": "hello"}]], ids=["text", "blocks"])
def test_repeats_that_arrive_in_one_tick_share_one_run(wisp, proxy, given):
    request = post(f"/v1/sessions/{wisp.session()}/runs", {"input": given, "idempotencyKey": "k"})
    with ExitStack() as stack:
        wires = [stack.enter_context(Wire(wisp.url)) for _ in range(8)]
        for wire in wires:
            wire.send(head("GET", "/v1/health")).answer()
        wisp.process.send_signal(signal.SIGSTOP)
        os.waitpid(wisp.process.pid, os.WUNTRACED)
        for wire in wires:
            wire.send(request)
        wisp.process.send_signal(signal.SIGCONT)
        assert len({wire.answer().json["runId"] for wire in wires}) == 1
    assert len(proxy.requests) == 1


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="reads /proc")
@pytest.mark.parametrize(("repeats", "size"), [(200, 10), (40, 10**7)])
def test_repeats_that_hang_up_are_freed_while_their_run_goes_on(start, proxy, repeats, size):
    def descriptors():
        return len(os.listdir(f"/proc/{wisp.process.pid}/fd"))

    wisp = start(contextWindowTokens=10**8)
    proxy.script(hold := Hold())
    send(wisp, session := wisp.session(), "x" * size, wait=False)
    hold.wait()
    open_before, memory_before = descriptors(), resident_bytes(wisp)
    for _ in range(repeats):
        with Wire(wisp.url) as wire:
            wire.send(post(f"/v1/sessions/{session}/runs", {"input": "x" * size, "idempotencyKey": "k"}))
    wisp.get("/v1/health")  # so that every repeat has been accepted
    eventually(lambda: descriptors() <= open_before)
    assert resident_bytes(wisp) - memory_before < 150 * 2**20
    hold.release()
    assert send(wisp, session, "x" * size).json["output"]["text"] == "held"


def test_a_dropped_connection_does_not_stop_its_run(wisp, proxy):
    proxy.script(hold := Hold("still here"))
    session, body = wisp.session(), b'{"input": "hello", "idempotencyKey": "k"}'
    with socket.create_connection(("127.0.0.1", urlsplit(wisp.url).port)) as caller:
        head = f"POST /v1/sessions/{session}/runs HTTP/1.0\r\nAuthorization: Bearer {TOKEN}\r\n"
        caller.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        hold.wait()
    hold.release()
    assert send(wisp, session).json["output"]["text"] == "still here"


def test_requests_are_compared_as_json_values(wisp):
    session = wisp.session()
    first = send(wisp, session, [{"type": "text", "text": "é"}])
    respelt = b'{ "idempotencyKey":"k", "modelPreference":null, "confirmationMode":"policy",\n'
    respelt += b' "input":[{"text":"\xc3\xa9","type":"text","author":null}]}'
    assert wisp.request("POST", f"/v1/sessions/{session}/runs", respelt).data == first.data


def test_a_key_stands_for_one_request_in_the_whole_runtime(wisp):
    send(wisp, session := wisp.session(), key="evt-7")
    for answer in (
        send(wisp, session, "other words", "evt-7"),
        send(wisp, session, key="evt-7", modelPreference="other"),
        send(wisp, wisp.session(), key="evt-7"),
        send(wisp, "ses_none", key="evt-7"),
        send(wisp, session, 7, "evt-7"),
    ):
        assert (answer.status, answer.json["code"]) == (409, "idempotency_conflict")
        assert "evt-7" in answer.json["error"]


def test_a_refused_request_binds_no_key(wisp):
    session = wisp.session()
    assert send(wisp, session, " ").status == 400
    assert send(wisp, session, None, skill="none").status == 400
    assert send(wisp, "ses_none").status == 404
    assert send(wisp, session).json["status"] == "completed"


def test_a_repeat_is_answered_though_its_project_has_gone(wisp, project):
    first = send(wisp, session := wisp.session())
    project.rmdir()
    assert send(wisp, session).data == first.data
    assert send(wisp, session, key="new").json["code"] == "project_missing"


def test_a_key_expires_only_after_its_run_has_ended(start, proxy):
    wisp = start(idempotencyTtlMs=1)
    proxy.script(hold := Hold())
    first = send(wisp, session := wisp.session(), wait=False).json["runId"]
    hold.wait()
    assert send(wisp, session, wait=False).json["runId"] == first
    hold.release()
    eventually(lambda: send(wisp, session, "another request").status == 200)
    assert wisp.get(f"/v1/runs/{first}")["status"] == "completed"


@on_every_api
def test_a_failed_turn_goes_on_where_it_stopped(wisp, proxy, project):
    wisp.rule("fs_write")
    proxy.script(call("fs_write", path="a", content="1"), error(402), call("fs_list"), "done")
    failed = send(wisp, session := wisp.session(), modelPreference="big").json
    (project / "a").unlink()
    answer = send(wisp, session, modelPreference="big")

    assert "Idempotent-Replayed" not in answer.headers and answer.json["retryOf"] == failed["runId"]
    assert proxy.requests[2] == proxy.requests[1] and not (project / "a").exists()
    assert [made["name"] for made in answer.json["toolCalls"]] == ["fs_write", "fs_list"]
    assert answer.json["artifacts"] == ["a"] and answer.json["usage"]["inputTokens"] == 20
    assert wisp.history(session).count(("user", "hello")) == 1
    assert send(wisp, session, modelPreference="big").data == answer.data
    assert wisp.post(f"/v1/runs/{failed['runId']}/retry") == answer.json
    assert wisp.get(f"/v1/runs/{failed['runId']}") == failed


@on_every_api
@pytest.mark.parametrize("steps", [[], [call("fs_list")]], ids=["no tool", "a tool"])
def test_after_other_runs_a_note_quotes_the_message(wisp, proxy, steps):
    proxy.script(*steps, error(402))
    send(wisp, session := wisp.session(), "the first question")
    wisp.run("in between", session)
    between = proxy.messages
    assert send(wisp, session, "the first question").json["status"] == "completed"
    assert proxy.messages[: len(between)] == between and "the first question" in proxy.messages[-1]["content"]
    assert [text for role, text in wisp.history(session) if role == "user"] == [
        "the first question",
        "in between",
    ]
    wisp.run("later", session)
    assert "the first question" in json.dumps(proxy.messages[-3])


@on_every_api
def test_final_endings_are_replayed(start, proxy):
    wisp = start(graphRecursionLimit=1)
    proxy.script(call("fs_list"), error(413), hold := Hold())
    ended = {key: send(wisp, session := wisp.session(), key=key).json for key in ("ceiling", "overflow")}
    waiting = in_background(send, wisp, session, key="cancelled")
    hold.wait()
    wisp.post(f"/v1/sessions/{session}/cancel")
    ended["cancelled"] = waiting.result().json

    assert [o.get("failure", {}).get("reason") for o in ended.values()] == [
        "step_ceiling",
        "context_overflow",
        None,
    ]
    for key, outcome in ended.items():
        assert send(wisp, outcome["sessionId"], key=key).json == outcome
    assert len(proxy.requests) == 3


def test_a_run_without_a_key_can_be_retried_by_its_id(wisp, proxy):
    proxy.script(error(402), error(402))
    first = wisp.run()["runId"]
    second = wisp.post(f"/v1/runs/{first}/retry")["runId"]
    third = wisp.post(f"/v1/runs/{first}/retry")
    assert (third["status"], third["retryOf"]) == ("completed", second)


def test_a_key_that_races_to_several_sessions_starts_one_run(start, proxy):
    wisp = start(contextWindowTokens=10**8)
    file = {"type": "file", "file": {"filename": "a", "file_data": "data:," + "%41" * 10**6}}
    sessions = [wisp.session() for _ in range(4)]
    answers = [in_background(send, wisp, session, [file]) for session in sessions]
    assert sorted(answer.result().status for answer in answers) == [200, 409, 409, 409]


def erased(wisp, outcome):
    eventually(lambda: wisp.request("GET", f"/v1/runs/{outcome['runId']}").status == 404)


def test_a_key_is_spent_for_its_own_caller_once_its_record_has_gone(start, proxy):
    wisp = start(runRecordRetentionMs=1)
    erased(wisp, send(wisp, session := wisp.session()).json)
    answer = send(wisp.restart(), session)
    assert (answer.status, answer.json["code"], len(proxy.requests)) == (410, "key_expired", 1)
    bot = wisp.holder("bot", "run")
    assert send(bot, bot.session()).status == 200


def test_a_deleted_sessions_key_is_spent_until_a_ttl_frees_it(wisp):
    send(wisp, session := wisp.session())
    wisp.request("DELETE", f"/v1/sessions/{session}")
    session = wisp.session()
    assert send(wisp, session).json["code"] == "key_expired"
    assert send(wisp.restart(idempotencyTtlMs=10**9), session).json["code"] == "key_expired"
    again = send(wisp.restart(idempotencyTtlMs=1), session).json
    assert again["status"] == "completed"
    assert send(wisp.restart(idempotencyTtlMs=None), session).json == again


def test_an_earlier_turn_does_not_answer_for_a_later_one_that_was_deleted(start, proxy):
    wisp = start(idempotencyTtlMs=0)
    proxy.script(error(402))
    send(wisp, earlier := wisp.session())
    send(wisp, later := wisp.session())
    wisp.restart(idempotencyTtlMs=None).request("DELETE", f"/v1/sessions/{later}")
    assert send(wisp, earlier).json["code"] == "key_expired"


def test_the_command_reports_a_spent_key_and_leaves_no_hash_of_its_own_keys(start):
    wisp = start(runRecordRetentionMs=300)
    for key in ([], ["--key", "nightly"]):
        erased(wisp, json.loads(wisp.cli("run", "hi", "--json", *key).stdout))
    again = wisp.cli("run", "hi", "--key", "nightly")
    assert (again.returncode, "a new key" in again.stderr) == (1, True)
    with closing(sqlite3.connect(wisp.home / "wisp.db")) as database:
        assert database.execute("SELECT count(*) FROM spent_keys").fetchone() == (1,)
