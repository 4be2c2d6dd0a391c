import random

from wisp.acp.content import describe_call
from wisp.acp.transcript import BROKE_OFF, ReplyText


def test_whatever_breaks_off_the_last_message_is_the_answer_and_the_others_are_marked():
    rng = random.Random(1)
    for _ in range(3000):
        messages = {}
        reply = ReplyText(lambda key, text, to=messages: to.setdefault(key, []).append(text))
        answer = "".join(rng.choices("ab", k=rng.randrange(7)))
        attempts = [
            rng.choice([answer, "".join(rng.choices("ab", k=6))])[: rng.randrange(7)]
            for _ in range(rng.randrange(4))
        ]
        for attempt in attempts:
            reply.reset()
            rest = attempt
            while rest:
                reply.add(rest[: (size := rng.randint(1, 3))])
                rest = rest[size:]
        reply.end(answer)
        shown = ["".join(pieces) for pieces in messages.values()]
        broken = [text for text in shown if text.endswith(BROKE_OFF)]
        assert shown == broken + [answer] * bool(answer)
        assert bool(broken) != all(map(answer.startswith, attempts))


def test_a_call_to_a_sub_agent_is_titled_with_its_task():
    assert (
        describe_call("agent_run", {"task": "Count the files."}, "/")["title"]
        == "agent_run: Count the files."
    )
