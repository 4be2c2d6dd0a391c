"""The cache answers as the plain loop does, and holds only so much."""

import random

import pytest

from wisp.prefix_cache import MAX_CHARS, PrefixCache
from wisp.records.messages import Image, Message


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


def test_a_conversation_that_grows_large_is_forgotten_with_its_state():
    def number(message, earlier):
        worked.append(message)
        earlier.append(message)
        return len(earlier)

    cache, messages, worked = PrefixCache(), [Message(0, "user", "", 0)] * 3, []
    for _ in range(3):
        cache.map(number, messages, state=list)
        messages = [*messages, Message(0, "user", "x" * (MAX_CHARS // 2), 0)]
    worked.clear()
    assert cache.map(number, messages, state=list) == [1, 2, 3, 4, 5, 6] and worked == messages
