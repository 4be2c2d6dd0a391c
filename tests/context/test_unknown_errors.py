"""Errors of any status at any step: nothing acts without its history, and every count agrees."""

import json
import random
import re

import pytest

from tests.support.mcp import journal, scripted
from tests.support.proxy import calls, error, reset, stream

SEND = "mcp__demo__send"
TURNS = 20


class Provider:
    """Fails at random. Otherwise it writes and sends, and notes what history it was shown when it did."""

    def __init__(self, rng):
        self.rng = rng
        self.orders = []  # those that the model has answered
        self.informed = {}  # by the name of each act, whether the request had all of those
        self.errors_left = 0

    def __call__(self, exchange):
        if not self.errors_left and self.rng.random() < 0.4:
            self.errors_left, self.error = self.rng.choice([1, 2, 2, 2, 4]), self._some_error()
        if self.errors_left:
            self.errors_left -= 1
            exchange.play(self.error)
        else:
            exchange.play(self._reply(exchange.body))

    def _some_error(self):
        rng = self.rng
        status = rng.choice([400, 400, 422, 422, rng.randrange(402, 500), rng.randrange(500, 600)])
        return rng.choice(
            [
                error(status, f"E{rng.random()}", headers={"Connection": "close"}),
                lambda exchange: exchange.answer(status, b"<html>No.</html>", {"Connection": "close"}),
                stream({"type": "error", "error": {"code": status, "message": "Hm."}}),
                rng.choice([reset, error(400)]),
            ]
        )

    def _reply(self, body):
        sent = json.dumps(body["messages"])
        orders = sorted(set(re.findall(r"order-\d+\.", sent)))
        if not body.get("tools"):
            return " ".join(orders) or "Nothing."  # a summary that keeps whatever it is shown
        if self.rng.random() < 0.5:
            return "Done. " * 200
        name = f"act{len(self.informed)}"
        self.informed[name] = {*self.orders} <= {*orders} and "result is withheld" not in sent
        return calls(("fs_list", {}), ("fs_write", {"path": name, "content": ""}), (SEND, {"name": name}))


@pytest.mark.parametrize(("seed", "api"), list(enumerate(["chat", "responses", "messages"])))
def test_nothing_acts_without_its_history_and_the_counts_agree(start, proxy, project, tmp_path, seed):
    (tmp_path / "tools.json").write_text(json.dumps([{"name": "send", "inputSchema": {"type": "object"}}]))
    (tmp_path / "answers.json").write_text(json.dumps({"send": [{"result": {"content": []}}]}))
    wisp = start(confirmationModes=["policy", "interactive"], contextWindowTokens=8000, llmMaxRetries=1)
    wisp.post("/v1/connectors", scripted(tmp_path, projects=[str(project)]))
    wisp.rule("fs_write")
    wisp.rule("fs_list", "ask")
    wisp.rule(SEND, trustedOnly=False)
    caller, rng = wisp.holder("bot", "run", "confirm"), random.Random(seed)
    proxy.default = provider = Provider(rng)
    session, outcomes = caller.session(), {}

    for turn in range(TURNS):
        order, mode = f"order-{turn}.", rng.choice(["policy", "interactive"])
        for _ in range(3):
            run = caller.run(order, session, idempotencyKey=order, confirmationMode=mode)
            while run["status"] == "parked":
                path = f"/v1/runs/{run['runId']}/confirmations/{run['confirmations'][0]['id']}"
                run = wisp.post(path, {"decision": "approve"})
            outcomes[run["runId"]] = run
            if run["status"] == "completed":
                provider.orders.append(order)
                break

    informed = {name for name, had_history in provider.informed.items() if had_history}
    written = {path.name for path in project.glob("act*")}
    sent = {entry["params"]["arguments"]["name"] for entry in journal(tmp_path, "tools/call")}
    assert written | sent <= informed
    assert written and sent and informed != {*provider.informed}, "the seed must try both sides"
    by_outcomes = sum(outcome["usage"]["totalTokens"] for outcome in outcomes.values())
    assert sum(row["totalTokens"] for row in wisp.get("/v1/usage")["usage"]) == by_outcomes
    assert wisp.get("/v1/tokens")["tokens"][0]["tokensToday"] == by_outcomes
