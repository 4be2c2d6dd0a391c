import random

import pytest

from wisp.http.sse import Event, Parser, encode

LETTERS = "ab: \t\u00e9\u20ac\U0001f600\u2028\x85\x0b\x0c\x1c"


def cut(data, chance):
    edges = sorted(chance.choices(range(len(data) + 1), k=chance.choice([0, 3, 2 * len(data)])))
    return [data[start:end] for start, end in zip([0, *edges], [*edges, len(data)], strict=True)]


def parse(*pieces, **options):
    parser = Parser(**options)
    return [event for piece in pieces for event in parser.feed(piece)]


@pytest.mark.parametrize("seed", range(5))
def test_events_survive_any_line_end_any_comment_and_any_cuts(seed):
    chance = random.Random(seed)
    for _ in range(100):
        expected, lines, last_id = [], [], None
        for number in range(chance.randrange(5)):
            data = [
                "".join(chance.choices(LETTERS, k=chance.randrange(6))) for _ in range(chance.randint(1, 3))
            ]
            name = chance.choice(["message", "text.delta"])
            block = [f"data: {line}" for line in data]
            extras = [": comment", "other: field", *[f"event:{name}"] * (name != "message")]
            if chance.random() < 0.5:
                extras.append(f"id: {(last_id := str(number))}")
            for extra in extras:
                block.insert(chance.randint(0, len(block)), extra)
            lines += block + [""] * chance.randint(1, 2)
            expected.append(Event("\n".join(data), name, last_id))
        end = chance.choice(["\n", "\r", "\r\n"])
        stream = chance.choice(["", "\ufeff"]) + "".join(line + end for line in lines)
        assert parse(*cut(stream.encode(), chance)) == expected


@pytest.mark.parametrize("seed", range(5))
def test_where_noise_is_cut_makes_no_difference(seed):
    chance = random.Random(seed)
    odd = b"data,id,event,retry,:, ,\r,\n,\n,7,\0,\xff,\xc3,id: 7\n,event: \n".split(b",")
    usual = [b"data: a\n\n", b"data: \xc3\n\n", b"data: \n\n", b"event: b\n"]
    for _ in range(300):
        words = odd + usual * chance.choice([0, 3, 30])
        noise = b"".join(chance.choices(words, k=chance.choice([8, 60])))
        byte_by_byte = parse(*(noise[at : at + 1] for at in range(len(noise))))
        assert parse(*cut(noise, chance)) == parse(noise) == byte_by_byte


def test_a_stream_may_change_its_line_ends():
    assert parse(b"data: a\n\ndata: b\r\n\n") == [Event("a"), Event("b")]


def test_an_event_that_is_cut_off_is_not_given_and_its_id_not_kept():
    parser = Parser()
    events = parser.feed(encode("a", "{}", 1) + b"retry: 250\n" + encode("b", "{}", 2)[:-1])
    assert (events, parser.last_id, parser.retry_ms) == ([Event("{}", "a", "1")], "1", 250)


@pytest.mark.parametrize(
    "pieces",
    [
        [b"data: " + b"x" * 200],
        [b"data: x\n"] * 50,
        [b"data: " + b"x" * 200 + b"\n\n"],
        [b"data: x\n\ndata: " + b"x" * 200 + b"\n\n"],
    ],
)
def test_an_event_over_the_limit_is_refused_however_it_arrives(pieces):
    with pytest.raises(ValueError, match="too large"):
        parse(*pieces, limit=100)


def test_the_limit_is_on_each_event_and_not_on_the_stream():
    assert len(parse(b"data: x\n\n: comment\n" * 100, limit=100)) == 100
