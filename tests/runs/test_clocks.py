"""A wrong clock or a suspend repeats no turn, erases nothing early and loses no delivery."""

import json
import random

import pytest

from tests.support.clock import Clock
from tests.support.receiver import Receiver
from tests.support.runtime import eventually
from wisp.runs.retention import revise
from wisp.store.clocks import Belief

HOUR, DAY = 3600, 86_400
RECORDS, HISTORY = 7 * DAY, 3 * DAY


@pytest.fixture
def wisp(prepare):
    return prepare(historyRetentionMs=1000 * HISTORY)


@pytest.fixture
def clock(wisp, tmp_path):
    clock = Clock(wisp, tmp_path)
    wisp.start()
    return clock


@pytest.fixture
def receiver(wisp, clock, monkeypatch):
    """It verifies nothing, since it would refuse the timestamps of a moved clock."""
    with Receiver() as receiver:
        monkeypatch.setattr("standardwebhooks.Webhook.verify", lambda _, body, headers: json.loads(body))
        yield receiver.subscribe(wisp)


def is_kept(wisp, run):
    return wisp.request("GET", f"/v1/runs/{run['runId']}").status == 200


def wait_until_sent(wisp, clock, receiver):
    eventually(lambda: clock.run_for() or not receiver.listed(wisp)["pending"])
    return {each.data["runId"] for each in receiver.deliveries}


def test_a_start_far_ahead_erases_nothing_until_the_date_has_lasted(wisp, clock):
    run = wisp.run()
    clock.set_wrong_by(400 * DAY)
    for _ in range(2):
        wisp.restart().run()
        clock.run_for(HOUR // 3)
        assert is_kept(wisp, run)
        assert wisp.history(run["sessionId"])
    clock.run_for(HOUR // 2)  # the hour is counted across restarts
    assert not is_kept(wisp, run)
    assert not wisp.history(run["sessionId"])


def test_a_try_while_the_clock_is_ahead_does_not_strand_its_delivery(wisp, clock, receiver):
    receiver.answer = 500
    clock.set_wrong_by(365 * DAY)
    run = wisp.run()
    eventually(lambda: receiver.listed(wisp)["lastError"])
    receiver.answer = 204
    clock.set_wrong_by(0)
    assert wait_until_sent(wisp, clock, receiver) == {run["runId"]}


def test_a_long_suspend_and_a_failed_try_give_nothing_up(wisp, clock, receiver):
    receiver.answer = 500
    runs = {wisp.run()["runId"] for _ in range(20)}
    clock.suspend(2 * DAY)
    tries = len(receiver.tries)
    eventually(lambda: clock.run_for() or len(receiver.tries) > tries + 1)
    receiver.answer = 204
    assert wait_until_sent(wisp, clock, receiver) == runs


@pytest.mark.parametrize("seed", range(2))
def test_a_clock_that_steps_both_ways_and_sleeps_breaks_no_promise(wisp, proxy, clock, receiver, seed):
    def send(key):
        body = {"session": {"projectRoot": str(wisp.project)}, "input": key, "idempotencyKey": key}
        return wisp.request("POST", "/v1/runs", body)

    rng, sent = random.Random(seed), {}
    errors = [400 * DAY, -400 * DAY, -20_000 * DAY]
    for error in rng.sample(errors, len(errors)):
        for wrong_by in error, 0:
            clock.set_wrong_by(wrong_by)
            receiver.answer = rng.choice([400, 500, None]) if wrong_by else 204
            moves = ["send", "send", "suspend", "run", rng.choice(["kill", "send", "run"])]
            for move in rng.sample(moves, len(moves)):
                if move == "kill":
                    wisp.kill()
                    clock.suspend(rng.randrange(DAY))
                    wisp.start()
                elif move == "suspend":
                    clock.suspend(rng.randrange(3 * DAY))
                elif move == "run":  # a date ahead that lasts for an hour is taken to be right
                    clock.run_for(600 if wrong_by > 0 else rng.randrange(HOUR, 2 * DAY))
                else:
                    key = f"key {len(sent)}"
                    sent[key] = send(key).json, clock.passed
                clock.run_for()
                for key, (run, at) in sent.items():
                    again = send(key)
                    if again.status != 410 or clock.passed - at < RECORDS - HOUR:
                        assert again.json == run
                    if clock.passed - at < HISTORY - HOUR:
                        assert wisp.history(run["sessionId"])

    assert len(proxy.requests) == len(sent)
    assert wait_until_sent(wisp, clock, receiver) == {run["runId"] for run, _ in sent.values()}
    for _ in range(2):
        clock.run_for(401 * DAY)
    assert {send(key).status for key in sent} == {410}


@pytest.mark.parametrize("seed", range(20))
def test_nothing_seems_older_than_its_retention_before_it_is(seed):
    """The same without a Runtime, for many more steps."""
    rng, retention = random.Random(seed), 1000 * RECORDS
    truth = 20_000 * 1000 * DAY
    belief, stamps = Belief(truth, truth, truth), []
    for _ in range(30):
        error = 1000 * rng.choice([400 * DAY, -400 * DAY, -15_000 * DAY])
        for wrong_by in [error] * rng.randrange(1, 5) + [0] * rng.randrange(1, 20):
            running = 1000 * (600 if wrong_by > 0 else rng.choice([60, HOUR, DAY]))
            truth += running + 1000 * rng.choice([0, 0, 2 * DAY])
            belief = revise(belief, running, truth + wrong_by, retention)
            stamps = [(stamp, at) for stamp, at in stamps if truth - at < retention]
            assert all(stamp >= belief.trusted - retention for stamp, _ in stamps)
            stamps.append((truth + wrong_by, truth))
    for _ in range(3):
        truth += retention
        belief = revise(belief, retention, truth, retention)
    assert belief.trusted == truth
