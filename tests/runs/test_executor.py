"""Random sequences of send, repeat, answer, fail, cancel and restart, held to a simple model."""

import queue
import random
import signal
from dataclasses import dataclass

import pytest

from tests.support.proxy import Hold, error

QUEUE = 2


@dataclass
class Turn:
    session: str
    run: str
    status: str = "queued"
    started: bool = False


class Model:
    """What the manual promises, in as few lines as it takes."""

    def __init__(self, sessions):
        self.turns = {}
        self.lanes = {session: [] for session in sessions}
        self.history = {session: [] for session in sessions}

    def expect(self, session, key):
        turn = self.turns.get(key)
        if turn and turn.session != session:
            return "idempotency_conflict"
        if turn and turn.status != "failed":
            return "replayed"
        return "queue_full" if len(self.lanes[session]) > QUEUE else "accepted"

    def accept(self, session, key, run):
        self.turns[key] = Turn(session, run, started=key in self.turns and self.turns[key].started)
        self.lanes[session].append(key)

    def end(self, session, status, count=None):
        ending = self.lanes[session][:count]
        del self.lanes[session][:count]
        for key in ending:
            self.turns[key].status = status
        if status == "completed":
            self.history[session].append(("assistant", f"answer to {ending[0]}"))

    def start_next(self, session):
        """The key of the Run that starts now, if one does."""
        key = next(iter(self.lanes[session]), None)
        if key is None or self.turns[key].status == "running":
            return None
        if not self.turns[key].started:
            self.history[session].append(("user", key))
        self.turns[key].status, self.turns[key].started = "running", True
        return key


@pytest.mark.parametrize("seed", range(4))
def test_the_executor_does_what_the_model_does(start, proxy, seed):
    rng, arrivals, held = random.Random(seed), queue.Queue(), {}

    def wait_for_orders(exchange):
        ending = []
        hold = Hold(lambda exchange: exchange.play(ending[0]))
        arrivals.put((exchange.body["messages"][-1]["content"], hold, ending))
        hold(exchange)

    proxy.default = wait_for_orders
    wisp = start(maxQueuedRunsPerSession=QUEUE, shutdownDrainTimeoutMs=0)
    model = Model(sessions := [wisp.session(), wisp.session()])
    for step in range(150):
        session = rng.choice(sessions)
        (action,) = rng.choices(
            ["send", "repeat", "completed", "failed", "cancel", "restart"], [25, 30, 20, 15, 5, 2]
        )
        if action in ("send", "repeat"):
            key = rng.choice(list(model.turns)[-6:]) if action == "repeat" and model.turns else f"key{step}"
            body = {"input": key, "idempotencyKey": key, "wait": False}
            answer = wisp.request("POST", f"/v1/sessions/{session}/runs", body)
            seen = answer.json.get(
                "code", "replayed" if answer.headers["Idempotent-Replayed"] else "accepted"
            )
            assert seen == model.expect(session, key)
            if seen == "accepted":
                model.accept(session, key, answer.json["runId"])
            elif seen == "replayed":
                assert answer.json["runId"] == model.turns[key].run
        elif action == "cancel":
            answer = wisp.request("POST", f"/v1/sessions/{session}/cancel")
            assert answer.status == (202 if model.lanes[session] else 204)
            model.end(session, "cancelled")
        elif action == "restart":
            wisp.stop(rng.choice([signal.SIGKILL, signal.SIGTERM]))
            wisp.start()
            for each in sessions:
                model.end(each, "failed")
        elif model.lanes[session]:
            key, (hold, ending) = model.lanes[session][0], held[session]
            ending.append(f"answer to {key}" if action == "completed" else error(402))
            hold.release()
            wisp.outcome(model.turns[key].run)
            model.end(session, action, 1)

        if key := model.start_next(session):
            last_message, *held[session] = arrivals.get(timeout=30)
            assert last_message.endswith(f"\n{key}")
        statuses = {run["runId"]: run["status"] for run in wisp.get("/v1/runs", limit=12)["runs"]}
        assert all(statuses.get(turn.run, turn.status) == turn.status for turn in model.turns.values())

    assert arrivals.empty()
    statuses = {run["runId"]: run["status"] for run in wisp.everything("/v1/runs", "runs")}
    assert all(statuses[turn.run] == turn.status for turn in model.turns.values())
    assert {session: wisp.history(session) for session in sessions} == model.history
