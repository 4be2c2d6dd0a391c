"""The cache answers as the plain loop does, and holds only so much."""

import random

import pytest

from wisp.prefix_cache import MAX_CHARS, PrefixCache
from wisp.records import Image, Message


@pytest.mark.parametrize("seed", range(10))
def test_it_gives_what_the_function_gives(seed):
    def describe(message, suffix, earlier):
        worked.append(message)
        earlier.append(message)
        return f"{len(earlier)} {message.text}{suffix}"

    rng, cache, messages, suffix, worked, asked = random.Random(seed), PrefixCache(), [], "", [], 0
    for _ in range(300):
        dice = rng.random()
        if dice < 0.03:
            suffix += "!"
        elif dice < 0.06 and messages:
            messages[rng.randrange(len(messages))] = Message(0, "user", str(dice), 0)
        elif dice < 0.09:
            del messages[rng.randrange(len(messages) + 1) :]
        messages += [Message(0, "user", str(rng.random()), 0) for _ in range(rng.randrange(3))]
        results = cache.map(describe, messages, suffix, state=list)
        assert results == [f"{n} {message.text}{suffix}" for n, message in enumerate(messages, 1)]
        results.clear()
        asked += len(messages)
    assert len(worked) < asked / 2


def test_a_large_conversation_is_not_kept():
    cache, worked = PrefixCache(), []
    messages = [Message(0, "user", "", 0, [Image("x" * (MAX_CHARS // 3))])] * 3
    for _ in range(2):
        cache.map(worked.append, messages)
    assert len(worked) == 6
