"""History's cache answers as the database does."""

import random

import pytest

from wisp.prefix_cache import memory_size
from wisp.records.messages import Compaction, Image, Message
from wisp.records.runs import Run
from wisp.store import history
from wisp.store.history import History
from wisp.store.store import Store

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("seed", range(5))
async def test_a_cached_load_equals_a_fresh_one(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(history, "_MIN_CACHED_MESSAGES", 2)
    monkeypatch.setattr(history, "MAX_CHARS", 20_000)
    rng, store, hits = random.Random(seed), Store(str(tmp_path)), 0
    lengths = dict.fromkeys("abc", 0)
    for _ in range(300):
        session, dice, changes = rng.choice("abc"), rng.random(), []
        length = lengths[session]
        if dice < 0.1:
            changes, length = history.erase(session), 0
        elif dice < 0.2 and length:
            start = rng.randrange(length)
            compaction = Compaction("s", start, rng.randrange(-1, start), 0, rng.randrange(length))
            changes = [history.save_compaction(session, compaction)]
        elif dice < 0.4 and length:
            changes = [history.mark_unanswered(session, length - 1)]
        lengths[session] = length + rng.randrange(1, 12)
        for position in range(length, lengths[session]):
            parts = [Image("data:")] * rng.randrange(2)
            message = Message(position, rng.choice(["user", "assistant"]), str(rng.random()), 0, parts)
            changes.append(history.add(Run("r", session, "r", 0), message))
        await store.db.write(*changes)
        hits += session in store.history._cache
        loaded = store.history.load(session)
        assert loaded == History(store.db).load(session)
        loaded[1].clear()  # a caller may change what it is given
        assert all(memory_size(cached.messages) <= 20_000 for cached in store.history._cache.values())
    store.db.close()
    assert hits > 100
