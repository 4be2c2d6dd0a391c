import itertools
import json
import random
import re

import pytest

from wisp.proxy.wire.calls import ChatCalls, finish_calls

AWKWARD = ["}{", "{}", '"', "\\", '\\"', '"}', '{"a":', " ", "\n", "é", "😀", "x"]


def part(arguments=None, name=None, **rest):
    return {"function": {"name": name, "arguments": arguments}, **rest}


def finish(*fragments, cut_off=False):
    calls = ChatCalls(1000)
    for fragment in fragments:
        calls.feed(fragment)
    return finish_calls(calls.drafts, cut_off), [draft.extra for draft in calls.drafts]


def assemble(*fragments, **options):
    return finish(*fragments, **options)[0]


def made(*fragments, **options):
    return [(c.name, c.arguments and json.loads(c.arguments)) for c in assemble(*fragments, **options)]


def cut(rng, text):
    edges = [0, *sorted(rng.sample(range(1, len(text)), rng.randrange(len(text)))), len(text)]
    return [text[start:end] for start, end in itertools.pairwise(edges)]


def headed(head, tail):
    """A style that opens a call with its name and `head`, and marks each piece with `tail`."""
    return lambda n, name, pieces: [
        part("", name, **head(n)),
        *(part(piece, **tail(n, k)) for k, piece in enumerate(pieces)),
    ]


def both(n):
    return {"id": f"c{n}", "index": n}


tidy = headed(both, lambda n, k: {"index": n})

# In these, parallel calls may take turns.
INTERLEAVED = {
    "tidy": tidy,
    "index from 7, in steps": headed(
        lambda n: {"id": f"c{n}", "index": 7 * n + 7}, lambda n, k: {"index": 7 * n + 7}
    ),
    "no id": headed(lambda n: {"index": n}, lambda n, k: {"index": n}),
    "empty id": headed(lambda n: {"id": "", "index": n}, lambda n, k: {"id": "", "index": n}),
    "one id for all": headed(lambda n: {"id": "c", "index": n}, lambda n, k: {"id": "c", "index": n}),
    "id alone": headed(lambda n: {"id": f"c{n}"}, lambda n, k: {"id": f"c{n}"}),
    "a new id for each piece": headed(both, lambda n, k: {"id": f"c{n}.{k}", "index": n}),
    "id and name repeated": lambda n, name, pieces: [part(p, name, **both(n)) for p in pieces],
    "name repeated": lambda n, name, pieces: [part(p, name, index=n) for p in pieces],
    "id late": lambda n, name, pieces: [part("", name, index=n), *(part(p, name, **both(n)) for p in pieces)],
    "name last": lambda n, name, pieces: [*(part(p, **both(n)) for p in pieces), part("", name, index=n)],
    "name again at the end": lambda n, name, pieces: [*tidy(n, name, pieces), part("", name, index=n)],
    "all again at the end": lambda n, name, pieces: [
        *tidy(n, name, pieces),
        part("".join(pieces), name, index=n),
    ],
    "placeholder first": lambda n, name, pieces: tidy(n, name, ["{}", *pieces]),
    "placeholder last": lambda n, name, pieces: tidy(n, name, [*pieces, "{}"]),
}
IN_ORDER = {
    "no index": headed(lambda n: {"id": f"c{n}"}, lambda n, k: {}),
    "index always 0": headed(lambda n: {"id": f"c{n}", "index": 0}, lambda n, k: {"index": 0}),
    "a new index for each piece": headed(both, lambda n, k: {"index": 1000 * (n + 1) + k}),
    "whole": lambda n, name, pieces: [part("".join(pieces), name, id=f"c{n}", index=0)],
    "whole, with no id or index": lambda n, name, pieces: [part("".join(pieces), name, id="")],
    "as an object": lambda n, name, pieces: [part(json.loads("".join(pieces)), name, **both(n))],
}


@pytest.mark.parametrize("style", INTERLEAVED | IN_ORDER)
def test_every_style_of_fragments_gives_the_same_calls(style):
    for seed in range(150):
        rng = random.Random(seed)
        wanted = [
            (rng.choice(["fs_read", "fs_list"]), {"a": {"n": n}, "s": "".join(rng.choices(AWKWARD, k=6))})
            for n in range(rng.randint(1, 4))
        ]
        queues = [
            (INTERLEAVED | IN_ORDER)[style](n, name, cut(rng, json.dumps(value, ensure_ascii=seed % 2)))
            for n, (name, value) in enumerate(wanted)
        ]
        fragments = [queue.pop(0) for queue in queues] if style in INTERLEAVED else []
        while left := [queue for queue in queues if queue]:
            fragments.append((rng.choice(left) if style in INTERLEAVED else left[0]).pop(0))
        assert made(*fragments) == wanted, seed
        assert len({call.id for call in assemble(*fragments)} - {""}) == len(wanted), seed


def test_the_providers_id_is_kept_and_a_missing_one_is_made():
    kept, new = assemble(part("{}", "a", id="call_1", index=0), part("{}", "b", index=1))
    assert kept.id == "call_1"
    assert re.fullmatch(r"[A-Za-z0-9]{9}", new.id)


def test_calls_that_are_alike_are_two_only_if_an_id_or_an_index_says_so():
    same = '{"a":1}'
    assert len(made(part(same, "t", id="x"), part(same, "t", id="y"))) == 2
    assert len(made(part(same, "t", index=0), part(same, "t", index=1))) == 2
    assert len(made(part(same, "t", index=0), part(same, "t", index=0))) == 1
    assert len(made(part(same, "t", id="x"), part(same, "t", id="x"))) == 1


def test_another_name_is_another_call_even_under_the_same_id():
    first, second = part("{}", "a", id="x", index=0), part('{"n":1}', "b", id="x", index=0)
    assert made(first, second) == [("a", {}), ("b", {"n": 1})]


@pytest.mark.parametrize("arguments", [None, "", " \n", "null", "{}", "{ }", {}])
def test_no_arguments_are_an_empty_object(arguments):
    assert made(part(arguments, "t")) == [("t", {})]


@pytest.mark.parametrize(
    "pieces",
    [
        ['{"a": "'],
        ["[]"],
        ["0"],
        ['"{}"'],
        ['{"a":NaN}'],
        ['{"a":1}', '{"a":2}'],
        ['{"a":' * 99 + "1" + "}" * 99],
    ],
)
def test_arguments_that_are_not_one_object_are_marked(pieces):
    assert made(*tidy(0, "t", pieces)) == [("t", None)]


def test_a_call_cut_off_before_its_arguments_is_not_taken_for_one_with_none():
    assert made(*tidy(0, "a", []), *tidy(1, "b", []), cut_off=True) == [("a", {}), ("b", None)]


def test_a_piece_that_repeats_an_unfinished_start_is_no_repeat():
    assert made(*tidy(0, "t", ['{"a":', '{"a":', "1}}"])) == [("t", {"a": {"a": 1}})]


@pytest.mark.parametrize("name", ["", "fs read", "a" * 65, "fs_read<|channel|>", "\ud83d"])
def test_a_name_that_providers_would_refuse_is_replaced(name):
    assert made(*tidy(0, "a", ['{"n":0}']), *tidy(1, name, ["{}"])) == [("a", {"n": 0}), ("unknown", {})]


def test_empty_fragments_make_no_call():
    assert made({}, {"index": 3}, part(id="x"), {"function": None}) == []


def test_halves_of_a_character_are_joined_or_replaced():
    assert made(*tidy(0, "t", ['{"a":"\ud83d', '\ude00 \\ud83d"}'])) == [("t", {"a": "😀 \ufffd"})]


def test_a_calls_extra_content_is_kept_whichever_fragment_brings_it():
    extra = {"google": {"thought_signature": "abc"}}
    (call,), extras = finish(*tidy(0, "t", ["{"]), {"index": 0, "extra_content": extra}, part("}", index=0))
    assert (call.arguments, extras) == ("{}", [extra])


def test_a_call_without_an_id_that_comes_again_after_another_is_still_one():
    first, second = part('{"n":1}', "t"), part('{"n":2}', "t")
    assert made(first, second, first) == [("t", {"n": 1}), ("t", {"n": 2})]
