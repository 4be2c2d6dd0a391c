"""Whatever history holds, and however it is compacted, a strict provider takes the request."""

import json
import random
from contextlib import closing
from types import SimpleNamespace

import pytest

from tests.support.proxy import DIALECTS, objection, on_every_api
from wisp.prefix_cache import PrefixCache
from wisp.proxy.wire import api as wire
from wisp.records.messages import Compaction, Message, Role, ToolCall
from wisp.records.model import Finish, Model, ModelRequest, Reply, Usage
from wisp.records.runs import Run
from wisp.runs.compaction import Compactor
from wisp.runs.context import Context, visible
from wisp.runs.lifecycle import Outcome
from wisp.store import history
from wisp.store.store import Store

CONFIG = SimpleNamespace(tool_call_limit=10, model_params={}, zone=None)


def turn(rng, stored, number, live):
    """Add a turn that ends anywhere a Run can end, and return its opening text."""

    def add(role, text, **rest):
        stored.append(Message(len(stored), role, text, 0, **rest))

    add(rng.choice([Role.USER, Role.NOTE]), opening := f"message {number} " + "w" * rng.randrange(900))
    for _ in range(rng.choice([0, 0, 1, 2, 9])):
        made = [ToolCall(f"id{n}", "fs_read", rng.choice(["{}", None])) for n in range(rng.randint(1, 3))]
        add(Role.ASSISTANT, rng.choice(["", "Looking."]), calls=made)
        for answered in made[: rng.choice([3, 3, 1, 0])]:
            add(Role.TOOL, "r" * rng.choice([0, 50, 9000]), call_id=answered.id)
    if not live and rng.random() < 0.7:
        add(Role.ASSISTANT, rng.choice(["", "An answer."]))
    return opening


class StrictChannel:
    def __init__(self, api):
        self.api = api

    async def complete(self, request, listener=None):
        body = json.loads(wire.load(self.api).render(request, set()).body)
        assert objection(self.api, body) is None
        self.body = DIALECTS[self.api].as_chat(body)
        return Reply("a summary", [], None, Finish.COMPLETE, "model", Usage())


async def send(api, store, run, window):
    """What a Run that starts now sends the model."""
    channel, journal = (
        StrictChannel(api),
        SimpleNamespace(run=run, outcome=Outcome(), next_position=0, budget=None),
    )
    model = Model("model", window, False, True, wire.load(api).output_limit({}, window, None))
    request = ModelRequest(model.id, "system", (), [], {}, output_limit=model.output_limit)
    await Compactor(CONFIG, store, channel, journal, model, request).ask()
    return channel.body["messages"]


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
            await store.db.write(*(history.add(run, message) for message in stored))
            for window in rng.choices([1500, 3000, 8000, 100_000], k=3):
                sent = await send(api, store, run, window)
                assert any(opening in (message["content"] or "") for message in sent)
                summarised += "a summary" in sent[1]["content"]
                later = await send(api, store, run, 10**6)
                assert [m for m in later if m["role"] != "tool"] == [m for m in sent if m["role"] != "tool"]
    assert summarised


@on_every_api
@pytest.mark.parametrize("seed", range(5))
def test_a_growing_conversation_is_sent_the_same_with_its_cache_as_without(api, seed):
    def body(cache):
        context = Context("system", "model", Compaction(), visible(stored, cache), cache)
        request = ModelRequest("model", "system", context.render(), [], {})
        return context.tokens, wire.load(api).render(request, set()).body

    rng, stored, kept = random.Random(seed), [], PrefixCache()
    for number in range(20):
        turn(rng, stored, number, live=False)
        assert body(kept) == body(PrefixCache())
