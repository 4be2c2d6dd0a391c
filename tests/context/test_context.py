"""Whatever history holds, and however it is compacted, a strict provider takes the request."""

import json
import random
from contextlib import closing

import pytest

from tests.support.proxy import DIALECTS, objection, on_every_api
from wisp.context.ask import Asker
from wisp.proxy.wire import api as wire
from wisp.records.messages import Message, Role, ToolCall
from wisp.records.model import Finish, Model, ModelRequest, Reply, Usage
from wisp.records.runs import Run
from wisp.store import history
from wisp.store.store import Store


def turn(rng, stored, number, live):
    """Add a turn that ends anywhere a Run can end, and return its opening text."""

    def add(role, text, **rest):
        stored.append(Message(len(stored), role, text, 0, turn_id=str(number), **rest))

    add(rng.choice([Role.USER, Role.NOTE]), opening := f"message {number} " + "w" * rng.randrange(900))
    for _ in range(rng.choice([0, 0, 1, 2, 9])):
        made = [ToolCall(f"id{n}", "fs_read", rng.choice(["{}", None])) for n in range(rng.randint(1, 3))]
        add(Role.ASSISTANT, rng.choice(["", "Looking."]), calls=made)
        for answered in rng.sample(made, len(made))[: rng.choice([3, 3, 1, 0])]:
            add(Role.TOOL, "r" * rng.choice([0, 50, 9000]), call_id=answered.id)
    if not live and rng.random() < 0.7:
        add(Role.ASSISTANT, rng.choice(["", "An answer."]))
    return opening


class StrictRequester:
    def __init__(self, api):
        self.api = api

    async def request(self, request, is_step):
        body = json.loads(wire.load(self.api).render(request, set()).body)
        assert objection(self.api, body) is None
        self.body = DIALECTS[self.api].as_chat(body)
        return Reply("a summary", [], None, Finish.COMPLETE, "model", Usage())

    def warn(self, code, *names):
        assert code == "context_cut"


async def send(api, store, run, window):
    """What a Run that starts now sends the model."""
    requester = StrictRequester(api)
    model = Model("model", window, False, True, wire.load(api).output_limit({}, window, None))
    request = ModelRequest(model.id, "system", (), [], {}, output_limit=model.output_limit)
    await Asker(store, run, requester, model, request, None).ask()
    return requester.body["messages"]


@on_every_api
@pytest.mark.anyio
@pytest.mark.parametrize("seed", range(10))
async def test_every_request_is_well_formed_and_a_later_run_sees_what_compaction_left(api, seed, tmp_path):
    rng, store, summarised = random.Random(seed), Store(str(tmp_path)), 0
    with closing(store.db):
        for session in range(15):
            run, stored, turns = Run("run", f"session{session}", "run", 0), [], rng.randint(1, 8)
            for number in range(turns):
                opening = turn(rng, stored, number, live=number == turns - 1)
            await store.db.write(
                *(history.add(run._replace(turn_id=message.turn_id), message) for message in stored)
            )
            for window in rng.choices([1500, 3000, 8000, 100_000], k=3):
                sent = await send(api, store, run, window)
                assert any(opening in (message["content"] or "") for message in sent)
                summarised += "a summary" in sent[1]["content"]
                later = await send(api, store, run, 10**6)
                assert [m for m in later if m["role"] != "tool"] == [m for m in sent if m["role"] != "tool"]
    assert summarised
