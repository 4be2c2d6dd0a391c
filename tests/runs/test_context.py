"""Whatever history holds, and however it is compacted, a strict provider takes the request."""

import json
import random

import pytest

from tests.support.proxy import objection
from wisp.records import Memory, Message, Role, ToolCall
from wisp.runs.compaction import compact
from wisp.runs.context import Context, visible


def turn(rng, stored, number, live):
    """Add a turn that ends anywhere a Run can end."""

    def add(role, text, **rest):
        stored.append(Message(len(stored), f"turn{number}", role, text, 0, **rest))

    add(rng.choice([Role.USER, Role.NOTE]), f"message {number} " + "w" * rng.randrange(900))
    for _ in range(rng.choice([0, 0, 1, 2, 9])):
        made = [ToolCall(f"id{n}", "fs_read", rng.choice(["{}", None])) for n in range(rng.randint(1, 3))]
        add(Role.ASSISTANT, rng.choice(["", "Looking."]), calls=made)
        for answered in made[: rng.choice([3, 3, 1, 0])]:
            add(Role.TOOL, "r" * rng.choice([0, 50, 9000]), call_id=answered.id)
    if not live and rng.random() < 0.7:
        add(Role.ASSISTANT, rng.choice(["", "An answer."]))


@pytest.mark.anyio
@pytest.mark.parametrize("seed", range(10))
async def test_every_request_is_well_formed_and_a_reload_sees_what_compaction_left(seed):
    async def summarise(request):
        assert objection({"messages": request}) is None
        return "a summary"

    rng = random.Random(seed)
    for _ in range(30):
        stored, turns = [], rng.randint(1, 8)
        for number in range(turns):
            turn(rng, stored, number, live=number == turns - 1)
        context = Context(Memory(), visible(stored), "system", "model")
        opening = context.messages[context.opening].text
        for _ in range(3):
            request = context.render()
            assert json.loads(f"[{context.encode().json}]") == request
            assert objection({"messages": request}) is None
            assert any(opening in (message["content"] or "") for message in request)
            memory = context.memory
            kept = [m for m in stored if m.position >= memory.start or m.position == memory.pinned]
            assert visible(kept) == context.messages
            await compact(context, rng.choice([0, 500, 2000, 8000]), summarise)
