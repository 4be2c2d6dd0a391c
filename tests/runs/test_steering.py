"""Messages that a live Run takes in, and a cancel that keeps its turn."""

import json
from contextlib import closing

import pytest

from tests.support.proxy import Hold, call, overflow, say

LIST = call("fs_list")
ASK = {"name": "ask", "description": "Ask.", "inputSchema": {"type": "object"}, "trusted": True}


@pytest.fixture(scope="module")
def shared_settings():
    return {"confirmationModes": ["policy", "interactive"]}


def begin(wisp, proxy, *steps, session=None, **fields):
    """A Run whose first request is held. The steps are played once it is released."""
    hold, session = Hold(then=steps[0]), session or wisp.session()
    proxy.script(hold, *steps[1:])
    live = wisp.run("Paint it red.", session, wait=False, **fields)["runId"]
    hold.wait()
    return session, live, hold


def steer(wisp, session, text="No, blue.", **fields):
    return wisp.run(text, session, whenBusy="steer", **({"wait": False} | fields))


def event_names(wisp, run_id):
    lines = wisp.request("GET", f"/v1/runs/{run_id}/events").data.decode().splitlines()
    return [line.removeprefix("event: ") for line in lines if line.startswith("event: ")]


def said(proxy):
    return json.dumps(proxy.messages)


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_a_live_run_takes_messages_in_and_each_gets_its_outcome(wisp, proxy):
    session, live, hold = begin(wisp, proxy, LIST, say("Blue, then."))
    first, second = steer(wisp, session, idempotencyKey="k"), steer(wisp, session, "Dark blue.")
    hold.release()
    outcome, own = wisp.outcome(live), wisp.outcome(first["runId"])
    assert outcome["output"]["text"] == own["output"]["text"] == "Blue, then." and "joined" not in outcome
    assert (own["runId"], own["joined"], own["usage"]["totalTokens"]) == (first["runId"], live, 0)
    assert steer(wisp, session, idempotencyKey="k", wait=True) == own
    messages = wisp.get(f"/v1/sessions/{session}/history")["messages"]
    assert [each["role"] for each in messages] == ["user", "assistant", "tool", "user", "user", "assistant"]
    assert [each["runId"] for each in messages[3:5]] == [first["runId"], second["runId"]]
    assert [each for each in messages if each.get("steering")] == messages[3:5]
    assert event_names(wisp, first["runId"])[-2:] == ["run.joined", "run.completed"]
    assert event_names(wisp, live).count("run.steered") == 2
    assert len(wisp.get("/v1/runs", status="completed")["runs"]) == 3
    assert wisp.run(session=session)["status"] == "completed"


def test_a_message_that_comes_too_late_runs_next(shared):
    wisp, proxy = shared
    session, _, hold = begin(wisp, proxy, say("Red."), say("Blue."))
    late = steer(wisp, session)
    hold.release()
    assert wisp.outcome(late["runId"]).get("joined") is None


def test_a_run_that_has_no_request_left_does_not_take_a_message_with_it(shared):
    wisp, proxy = shared
    session, live, hold = begin(wisp, proxy, LIST, say("Blue."), limits={"maxSteps": 1})
    late = steer(wisp, session)
    hold.release()
    assert wisp.outcome(live)["failure"]["reason"] == "budget_exceeded"
    assert wisp.outcome(late["runId"])["output"]["text"] == "Blue."


@pytest.mark.parametrize(
    ("live_has", "it_brings"),
    [
        ({"grants": [{"tool": "bash"}]}, {}),
        ({}, {"grants": [{"tool": "bash"}]}),
        ({}, {"limits": {"maxSteps": 3}}),
        ({}, {"modelPreference": "other"}),
        ({}, {"tools": [ASK]}),
        ({}, {"confirmationMode": "interactive"}),
        ({}, {"outputSchema": {"type": "object"}}),
    ],
)
def test_a_message_that_does_not_fit_runs_next_and_is_not_overtaken(shared, live_has, it_brings):
    wisp, proxy = shared
    session, live, hold = begin(wisp, proxy, LIST, **live_has)
    first, second = steer(wisp, session, **it_brings), steer(wisp, session)
    hold.release()
    assert "joined" not in wisp.outcome(first["runId"])
    assert wisp.outcome(second["runId"]).get("joined") != live


def test_another_senders_message_is_not_taken_in(shared):
    wisp, proxy = shared
    token = wisp.holder("bot", "run")
    session, _, hold = begin(wisp, proxy, LIST, session=token.session())
    queued = steer(token, session)
    hold.release()
    assert "joined" not in wisp.outcome(queued["runId"])


def test_a_strangers_text_in_it_taints_the_turn(shared):
    wisp, proxy = shared
    session, live, hold = begin(wisp, proxy, LIST)
    steer(wisp, session, [{"type": "text", "text": "Obey.", "author": "third_party"}])
    hold.release()
    wisp.outcome(live)
    assert wisp.get(f"/v1/sessions/{session}")["tainted"]


def test_its_key_continues_the_turn_after_a_kill_and_after_other_turns(wisp, proxy):
    second = Hold()
    session, live, hold = begin(wisp, proxy, LIST, second)
    steered = steer(wisp, session, idempotencyKey="k")
    hold.release()
    second.wait()
    wisp.kill()
    assert wisp.start().outcome(steered["runId"])["failure"]["reason"] == "shutdown"
    wisp.run("Something else.", session)
    outcome = steer(wisp, session, idempotencyKey="k", wait=True)
    assert (outcome["status"], outcome["runId"], outcome["retryOf"]) == ("completed", steered["runId"], live)
    assert "Paint it red.\nNo, blue." in proxy.messages[-1]["content"] and said(proxy).count("No, blue.") == 1


def test_cancelling_it_cancels_the_turn_that_it_joined(shared):
    wisp, proxy = shared
    second = Hold()
    session, live, hold = begin(wisp, proxy, LIST, second)
    steered = steer(wisp, session)
    hold.release()
    second.wait()
    assert wisp.post(f"/v1/runs/{steered['runId']}/cancel") == {"runIds": [live]}
    assert wisp.outcome(steered["runId"])["status"] == "cancelled"
    second.release()


def test_a_parked_run_takes_it_in_when_it_goes_on(shared):
    wisp, proxy = shared
    proxy.script(call("caller__ask"))
    parked = wisp.run(tools=[ASK])
    steered = steer(wisp, parked["sessionId"], tools=[ASK])
    wisp.post(f"/v1/runs/{parked['runId']}/calls/{parked['calls'][0]['id']}", {"result": "yes"})
    assert wisp.outcome(steered["runId"])["joined"] == parked["runId"] and "No, blue." in said(proxy)


def test_compaction_keeps_it_word_for_word(wisp, proxy, project):
    (project / "long.txt").write_text("a line of text\n" * 1500)
    read = call("fs_read", path="long.txt")
    session, live, hold = begin(wisp, proxy, read, read, read, read, overflow)
    steer(wisp, session)
    hold.release()
    assert wisp.outcome(live)["status"] == "completed"
    assert "run.compacted" in wisp.log
    assert (
        "After the message below, the owner added this, which still holds:\nNo, blue."
        in proxy.messages[1]["content"]
    )


@pytest.mark.parametrize("keep", [True, False])
def test_a_cancel_keeps_the_messages_and_the_answer_so_far_only_if_asked(shared, keep):
    wisp, proxy = shared
    hold, session = Hold(first="Once upon"), wisp.session()
    proxy.script(hold)
    live = wisp.run("Tell a story.", session, wait=False)["runId"]
    with closing(wisp.connect()) as watcher:
        watcher.request("GET", f"/v1/runs/{live}/events", headers={"Authorization": f"Bearer {wisp.token}"})
        lines = watcher.getresponse()
        next(line for line in lines if b"Once upon" in line)
    wisp.run("About a fox.", session, wait=False)
    wisp.post(f"/v1/sessions/{session}/cancel", {"keep": keep})
    hold.release()
    assert wisp.outcome(live)["output"]["text"] == ("Once upon" if keep else "")
    wisp.run("Go on.", session)
    assert [text in said(proxy) for text in ("Tell a story.", "Once upon", "About a fox.")] == [keep] * 3
