"""Detail is bounded apart from the events that every reader gets."""

import random
from types import SimpleNamespace

import anyio
import pytest

from tests.support.wire import events_in
from wisp.records.calls import Call, Result
from wisp.runs import event_log, events
from wisp.runs.event_log import EventLog, RecentLogs

pytestmark = pytest.mark.anyio

CALL = Call("turn", 0, 0, "run", "call")


async def read(log, after=0, include=()):
    """All that the log holds, which is whatever comes before the first keep-alive."""
    stream, data = log.follow(after, include), b""
    while (piece := await anext(stream)) != b": keep-alive\n\n":
        data += piece
    await stream.aclose()
    return list(events_in(data.splitlines()))


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(event_log, "KEEP_ALIVE_SECONDS", 0.001)


async def test_chatter_pushes_out_only_its_own_kind():
    log = EventLog()
    log.publish(events.call_started(CALL, {"command": "yes"}), events.reasoning_delta("Hm."))
    for _ in range(500):
        log.publish(events.call_output(CALL, "y" * 2**14, 0))
    assert log.detail_size < 1.1 * event_log.MAX_DETAIL_BYTES
    assert [event.name for event in await read(log)] == ["tool_call.started"]
    gap, started, thought, *output = await read(log, include=["content", "reasoning"])
    assert gap.data == {"nextId": 1, "only": "output"}
    assert (started.data["arguments"], thought.data["text"]) == ({"command": "yes"}, "Hm.")
    assert output[-1].id == 502


async def test_a_call_whose_content_is_gone_still_comes():
    log = EventLog()
    log.publish(events.call_ended(CALL, Result("secret")))
    log.drop_details()
    gap, ended = await read(log, include=["content"])
    assert gap.data["only"] == "calls"
    assert ended.name == "tool_call" and "result" not in ended.data


async def test_half_a_surrogate_pair_in_an_argument_is_replaced():
    log = EventLog()
    log.publish(events.call_started(CALL, {"names": ["\ud83d"]}))
    (started,) = await read(log, include=["content"])
    assert started.data["arguments"] == {"names": ["\ufffd"]}


async def test_a_plain_reader_gets_keep_alives_while_the_model_only_thinks(monkeypatch):
    monkeypatch.setattr(event_log, "KEEP_ALIVE_SECONDS", 0.2)
    log = EventLog()

    async def think():
        while True:
            log.publish(events.reasoning_delta("Hm."))
            await anyio.sleep(0.001)

    with anyio.fail_after(10):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(think)
            assert await read(log) == []
            tasks.cancel_scope.cancel()


async def test_the_detail_of_ended_runs_is_bounded_and_costs_no_run_its_log():
    recent, logs = RecentLogs(calls=None), {}
    for number in range(20):
        run = SimpleNamespace(id=f"run_{number}", session_id="session", ended_at=1)
        logs[run.id] = log = EventLog()
        log.publish(events.text_delta("Kept."), events.reasoning_delta("x" * 2**20))
        recent.add(run, log)
    assert sum(log.detail_size for log in logs.values()) <= RecentLogs.MAX_DETAIL_BYTES
    assert logs["run_19"].detail_size
    assert recent.get(SimpleNamespace(id="run_0")) is logs["run_0"]


@pytest.mark.parametrize("seed", range(10))
async def test_any_reader_gets_each_of_its_events_once_and_in_order(seed, monkeypatch):
    monkeypatch.setattr(event_log, "_BATCH_BYTES", 300)
    chance, log = random.Random(seed), EventLog()
    kinds = [
        (None, events.text_delta("a")),
        (None, events.call_started(CALL, {})),
        ("content", events.call_output(CALL, "b", 0)),
        ("reasoning", events.reasoning_delta("c")),
    ]
    made = chance.choices(kinds, k=60)
    log.publish(*(event for _, event in made))
    after, include = chance.randrange(60), chance.sample(["content", "reasoning"], chance.randrange(3))
    wanted = [(id, event.name) for id, (word, event) in enumerate(made, 1) if word in (None, *include)]
    assert [each[:2] for each in await read(log, after, include)] == [w for w in wanted if w[0] > after]
