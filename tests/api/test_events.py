import socket
import sys
from contextlib import ExitStack
from itertools import islice

import anyio
import pytest

from tests.support.proxy import Hold, call, calls, error, reset, say
from tests.support.runtime import eventually
from tests.support.wire import Wire, all_events, events_in, head, rebuild, resident_bytes, watch
from wisp.runs import event_log as events_module
from wisp.runs.event_log import EventLog

MIB = 2**20


def names(events):
    return [event.name for event in events]


def text_of(events):
    return rebuild((event.name, event.data) for event in events)


def test_a_run_tells_its_steps_in_order_and_ends_with_its_outcome(shared):
    wisp, proxy = shared
    proxy.script(calls(("fs_list", {"path": "."}), text="Looking."), call("made_up"), "Done.")
    outcome = wisp.run()
    events = all_events(wisp, outcome["runId"])
    tool = ["tool_call.started", "tool_call"]
    assert names(events) == [
        "run.queued",
        "run.started",
        "text.delta",
        *tool * 2,
        "text.delta",
        "run.completed",
    ]
    assert [event.id for event in events] == list(range(1, 10))
    history = wisp.get(f"/v1/sessions/{outcome['sessionId']}/history")["messages"]
    ids = [{"toolCallId": message["toolCallId"]} for message in history if message["role"] == "tool"]
    ended = [event.data for event in events if event.name == "tool_call"]
    assert ended == [made | id for made, id in zip(outcome["toolCalls"], ids, strict=True)]
    assert events[3].data == {"name": "fs_list", "args": {"path": "string"}, "decision": "allow"} | ids[0]
    assert events[-1].data == outcome and text_of(events) == "Done."
    for event in events:
        assert all_events(wisp, outcome["runId"], event.id) == events[event.id :]


def test_text_arrives_while_the_model_is_still_writing(shared):
    wisp, proxy = shared
    proxy.script(hold := Hold(first="Half", then=" and half."))
    with watch(wisp, wisp.run(wait=False)["runId"]) as events:
        assert list(islice(events, 3))[-1].data == {"text": "Half"}
        hold.release()
        assert list(events)[-1].data["output"]["text"] == "Half and half."


@pytest.mark.parametrize(
    ("then", "final", "text"),
    [
        ("Right.", "run.completed", "Right."),
        ("", "run.completed", "Kept."),
        (error(402), "run.failed", "Kept."),
    ],
)
def test_a_step_that_breaks_off_is_taken_back(shared, then, final, text):
    wisp, proxy = shared
    proxy.script(calls(("fs_list", {}), text="Kept."), hold := Hold(first="Wrong", then=reset), then)
    with watch(wisp, wisp.run(wait=False)["runId"]) as stream:
        events = list(islice(stream, 6))
        hold.release()
        events += stream
    assert names(events)[5:7] == ["text.delta", "text.reset"] and events[-1].name == final
    assert text_of(events) == events[-1].data["output"]["text"] == text


def test_a_cancel_takes_back_the_step_that_it_cuts(shared):
    wisp, proxy = shared
    proxy.script(Hold(first="Half"))
    run = wisp.run(wait=False)
    with watch(wisp, run["runId"]) as stream:
        events = list(islice(stream, 3))
        wisp.post(f"/v1/sessions/{run['sessionId']}/cancel")
        events += stream
    assert names(events)[2:] == ["text.delta", "text.reset", "run.cancelled"]
    assert text_of(events) == events[-1].data["output"]["text"] == ""


def test_no_text_can_end_a_line_of_the_stream_for_any_client(shared):
    wisp, proxy = shared
    proxy.script(words := "a\n\nevent: run.failed\r\u2028\u2029\x85\x0b\x1c\U0001f600")
    stream = wisp.request("GET", f"/v1/runs/{wisp.run()['runId']}/events").data
    assert text_of(events_in(line.encode() for line in stream.decode().splitlines())) == words


@pytest.mark.parametrize("after", ["x", "-1", "1.0", "5", "9" * 30])
def test_an_id_that_the_run_never_gave_is_a_400(reused, after):
    path = f"/v1/runs/{reused.run()['runId']}/events"
    assert reused.request("GET", path, headers={"Last-Event-ID": after}).status == 400


def test_after_a_restart_there_is_a_gap_and_then_the_same_final_event(wisp):
    run = wisp.run()["runId"]
    final = all_events(wisp, run)[-1]
    wisp.restart()
    for after in (None, final.id - 2):
        assert all_events(wisp, run, after) == [(None, "gap", {"nextId": final.id}), final]
    assert all_events(wisp, run, final.id - 1) == [final]
    assert all_events(wisp, run, final.id) == []


def test_after_a_kill_the_final_event_has_an_id_above_all_that_were_seen(wisp, proxy):
    proxy.script(Hold(first="Half"))
    run = wisp.run(wait=False)["runId"]
    with watch(wisp, run) as stream:
        last = list(islice(stream, 3))[-1].id
        wisp.kill()
    gap, final = all_events(wisp.start(), run, last)
    assert (gap.name, final.name, final.data["failure"]["reason"]) == ("gap", "run.failed", "shutdown")
    assert final.id > last and final.data == wisp.get(f"/v1/runs/{run}")
    assert all_events(wisp.restart(), run, last) == [gap, final]


def test_a_reader_gets_the_final_event_of_a_drain(start, proxy):
    wisp = start(shutdownDrainTimeoutMs=1)
    proxy.script(hold := Hold())
    with watch(wisp, wisp.run(wait=False)["runId"]) as stream:
        hold.wait()
        assert wisp.stop() == 0
        assert list(stream)[-1].data["failure"]["reason"] == "shutdown"


def test_a_reader_that_has_closed_its_sending_side_gets_everything(shared):
    wisp, proxy = shared
    proxy.script(hold := Hold(first="Half"))
    run = wisp.run(wait=False)["runId"]
    with Wire(wisp.url) as half, Wire(wisp.url) as gone:
        half.send(head("GET", f"/v1/runs/{run}/events")).socket.shutdown(socket.SHUT_WR)
        gone.send(head("GET", f"/v1/runs/{run}/events")).socket.shutdown(socket.SHUT_RDWR)
        hold.wait().release()
        assert list(events_in(half.answer().data.splitlines())) == all_events(wisp, run)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_stalled_readers_hold_up_no_run_and_share_one_copy_of_its_events(wisp, proxy):
    answer = "x" * 12 * MIB
    proxy.script(hold := Hold(then=say(*[answer[: 2**16]] * 192)))
    run = wisp.run(wait=False)["runId"]
    with ExitStack() as readers:

        def stalled():
            wire = readers.enter_context(Wire(wisp.url, window=2**14))
            wire.send(head("GET", f"/v1/runs/{run}/events")).file.peek()
            return wire

        early = stalled()
        hold.release()
        eventually(lambda: wisp.get("/v1/runs", status="running")["runs"] == [])
        before = resident_bytes(wisp)
        for _ in range(30):
            stalled()
        assert wisp.state == "ready" and resident_bytes(wisp) - before < 6 * len(answer)

        events = list(events_in(early.answer().data.splitlines()))
    gap = names(events).index("gap")
    assert events[gap - 1].id + 1 < events[gap].data["nextId"] == events[gap + 1].id
    assert events[-1].data["output"]["text"] == answer


@pytest.mark.anyio
async def test_a_comment_goes_out_while_nothing_happens(monkeypatch):
    monkeypatch.setattr(events_module, "KEEP_ALIVE_SECONDS", 0.01)
    stream = EventLog().follow(0)
    with anyio.fail_after(10):
        assert [await anext(stream), await anext(stream)] == [b": keep-alive\n\n"] * 2
    await stream.aclose()
