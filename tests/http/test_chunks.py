"""The client's own decoder of chunked bodies answers as h11 does."""

import random

import h11
import pytest

from wisp.http.connection import Chunks, TransportError


def by_h11(wire):
    http = h11.Connection(h11.SERVER)
    http.receive_data(b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n" + wire)
    http.next_event()
    body = b""
    while isinstance(event := http.next_event(), h11.Data):
        body += event.data
    return body, isinstance(event, h11.EndOfMessage)


def by_wisp(wire, rng):
    chunks, body = Chunks(b""), b""
    while wire and not chunks.ended:
        size = rng.choice([1, 2, 7, 500])
        chunks.unread, wire = chunks.unread + wire[:size], wire[size:]
        body += chunks.take()
    return body, chunks.ended


@pytest.mark.parametrize("seed", range(4))
def test_wherever_a_body_is_split_or_cut_off(seed):
    rng = random.Random(seed)
    for _ in range(300):
        wire = b""
        for _ in range(rng.randrange(5)):
            data = b"".join(rng.choices([b"a", b"\r\n", b"0\r\n\r\n", b"5"], k=rng.randint(1, 20)))
            size = rng.choice([b"%x", b"%X", b"00%x", b"%x;a=b", b"%x "]) % len(data)
            wire += b"%s\r\n%s\r\n" % (size, data)
        wire += rng.choice([b"0\r\n\r\n", b"000;a\r\n\r\n", b"0\r\nA: b\r\nC: d\r\n\r\n"])
        for sent in (wire, wire[: rng.randrange(len(wire))]):
            assert by_wisp(sent, rng) == by_h11(sent)


@pytest.mark.parametrize("wire", [b"x\r\n", b"1\r\nabc", b"-1\r\n", b"1\na\n", b"\r\n", b"1" * 200_000])
def test_a_malformed_body_fails_without_waiting_for_more(wire):
    with pytest.raises(TransportError, match="not HTTP"):
        Chunks(wire).take()
