"""The server's time limits, shortened, and what it does when a handler or a client fails."""

import socket
import ssl
import struct
from contextlib import asynccontextmanager, suppress
from socket import SO_LINGER, SOL_SOCKET

import anyio
import pytest
import trustme
from anyio.abc import SocketAttribute
from anyio.streams.tls import TLSStream

from tests.support.wire import head, post
from wisp.http import server
from wisp.http.acceptor import Acceptor
from wisp.http.server import Deferred, Response, Stream
from wisp.http.tcp import listen

pytestmark = pytest.mark.anyio
LIMIT = 0.3


@pytest.fixture(autouse=True)
def short_limits(monkeypatch):
    monkeypatch.setattr(server, "PROGRESS_SECONDS", LIMIT)


async def echo(request):
    return Response(200, await request.body())


@asynccontextmanager
async def connected(handler=echo):
    listener = listen("127.0.0.1", 0)
    with anyio.fail_after(30):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(Acceptor(handler).serve, listener)
            async with await anyio.connect_tcp(*listener.getsockname()) as stream:
                yield stream
            tasks.cancel_scope.cancel()


async def until_closed(stream):
    return b"".join([piece async for piece in stream])


@pytest.mark.parametrize(
    "begun",
    [b"G", head("GET", "/")[:-2], post("/", b"1234")[:-1], head("POST", "/", "Transfer-Encoding: chunked")],
    ids=["line", "head", "body", "chunks"],
)
async def test_an_unfinished_request_that_makes_no_progress_gets_a_408(begun):
    async with connected() as stream:
        await stream.send(begun)
        answer = await until_closed(stream)
    assert answer.startswith(b"HTTP/1.1 408 ") and b'"code":"request_timeout"' in answer


async def test_a_slow_request_that_keeps_making_progress_is_answered(monkeypatch):
    monkeypatch.setattr(server, "PROGRESS_SECONDS", 1)
    async with connected() as stream:
        await stream.send(head("POST", "/", "Content-Length: 12", "Connection: close"))
        for _ in range(12):
            await anyio.sleep(0.1)
            await stream.send(b"x")
        assert (await until_closed(stream)).endswith(b"\r\n" + b"x" * 12)


async def test_neither_a_held_request_nor_the_pause_after_it_counts_as_no_progress():
    async def slow(_):
        await anyio.sleep(2 * LIMIT)
        return Response(204)

    async with connected(slow) as stream:
        await stream.send(head("GET", "/"))
        assert (await stream.receive()).startswith(b"HTTP/1.1 204 ")
        await anyio.sleep(2 * LIMIT)
        await stream.send(head("GET", "/"))
        assert (await stream.receive()).startswith(b"HTTP/1.1 204 ")


async def test_an_idle_connection_is_closed_without_a_word(monkeypatch):
    monkeypatch.setattr(server, "IDLE_SECONDS", 0.05)
    async with connected() as stream:
        assert await until_closed(stream) == b""


async def test_a_client_that_stops_reading_is_dropped_and_its_stream_closed():
    closed = anyio.Event()

    async def endless():
        try:
            while True:
                yield b"x" * 2**16
        finally:
            closed.set()

    async def handler(_):
        return Response(200, Stream(endless()))

    async with connected(handler) as stream:
        await stream.send(head("GET", "/"))
        await closed.wait()


async def test_a_handler_that_fails_gives_a_500_without_its_text_and_the_connection_goes_on(caplog):
    async def failing(request):
        raise KeyError(await request.body())

    async with connected(failing) as stream:
        await stream.send(post("/", b"zanzibar") + post("/", b"zanzibar", "Connection: close"))
        answers = await until_closed(stream)
    assert answers.count(b"HTTP/1.1 500 ") == 2 and b"zanzibar" not in answers
    assert [record.fields["exception"] for record in caplog.records] == ["KeyError"] * 2


async def test_a_client_that_is_gone_before_100_continue_is_no_error(caplog):
    entered, gone, ended = anyio.Event(), anyio.Event(), anyio.Event()

    async def late(request):
        entered.set()
        await gone.wait()
        try:
            return await echo(request)
        finally:
            ended.set()

    async with connected(late) as stream:
        await stream.send(head("POST", "/", "Content-Length: 1", "Expect: 100-continue"))
        await entered.wait()
        stream.extra(SocketAttribute.raw_socket).setsockopt(SOL_SOCKET, SO_LINGER, struct.pack("ii", 1, 0))
        await stream.aclose()
        await anyio.wait_all_tasks_blocked()
        gone.set()
        await ended.wait()
        await anyio.wait_all_tasks_blocked()
    assert not caplog.records


@pytest.mark.parametrize(
    "fields",
    [
        {"headers": (("Location", "/a\r\nSet-Cookie: forged"),)},
        {"headers": (("Set-Cookie: forged\r\nLocation", "/a"),)},
        {"headers": (("Location", "forged\n"),)},
        {"content_type": "text/plain\r\n\r\nforged"},
        {"content_type": "forged \u2028"},
    ],
    ids=range(5),
)
async def test_a_response_with_a_malformed_header_is_replaced_by_a_500(fields):
    async def handler(_):
        return Response(200, b"{}", **fields)

    async with connected(handler) as stream:
        await stream.send(head("GET", "/", "Connection: close"))
        answer = await until_closed(stream)
    assert answer.startswith(b"HTTP/1.1 500 ") and b"forged" not in answer


class Waiting:
    """A handler whose response, deferred or streamed, ends with b"done" once it is released."""

    def __init__(self, streamed):
        self.began, self.released, self.ended = anyio.Event(), anyio.Event(), anyio.Event()
        self._streamed = streamed

    async def __call__(self, _):
        return Response(200, Stream(self._pieces(), b"~")) if self._streamed else Deferred(self._response)

    async def _pieces(self):
        yield (await self._response()).body

    async def _response(self):
        self.began.set()
        try:
            await self.released.wait()
        finally:
            self.ended.set()
        return Response(200, b"done")


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    "behind", [b"", head("GET", "/"), b"x" * 70_000], ids=["alone", "pipelined", "flood"]
)
async def test_a_client_that_hangs_up_ends_the_wait_for_its_response(streamed, behind, caplog):
    async with connected(handler := Waiting(streamed)) as stream:
        await stream.send(head("GET", "/") + behind)
        await handler.began.wait()
        if streamed:
            await stream.receive()  # with nothing unread, closing sends no reset
        await stream.aclose()
        await handler.ended.wait()
    assert not caplog.records


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_client_that_only_stops_sending_is_probed_and_gets_a_whole_response(streamed):
    async with connected(handler := Waiting(streamed)) as stream:
        await stream.send(head("GET", "/", version="1.0"))
        await stream.send_eof()
        answer = b""
        while not (answer.endswith(b"~~") if streamed else len(answer) >= 2):
            answer += await stream.receive()
        handler.released.set()
        answer += await until_closed(stream)
    assert answer.startswith(b"HTTP/1.1 200 OK\r\n") and answer.replace(b"~", b"").endswith(b"\r\n\r\ndone")


async def test_a_request_that_arrives_behind_a_deferred_response_is_answered_next():
    async with connected(handler := Waiting(streamed=False)) as stream:
        await stream.send(head("GET", "/"))
        await handler.began.wait()
        await stream.send(head("GET", "/", "Connection: close"))
        await anyio.wait_all_tasks_blocked()
        handler.released.set()
        assert (await until_closed(stream)).count(b"\r\n\r\ndone") == 2


async def test_tls_can_wrap_a_connection():
    authority, listener = trustme.CA(), listen("127.0.0.1", 0)
    ours, theirs = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").configure_cert(ours)
    authority.configure_trust(theirs)
    waiting = Waiting(streamed=False)

    async def handshake(stream):
        return await TLSStream.wrap(stream, server_side=True, ssl_context=ours, standard_compatible=False)

    with listener, anyio.fail_after(30):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(Acceptor(waiting, handshake).serve, listener)
            address = listener.getsockname()
            async with await anyio.connect_tcp(
                *address, ssl_context=theirs, tls_standard_compatible=False
            ) as stream:
                await stream.send(head("GET", "/"))
                await waiting.began.wait()
                waiting.released.set()
                assert (await stream.receive()).endswith(b"done")
                await stream.send(b"GET / HT")
                assert (await stream.receive()).startswith(b"HTTP/1.1 408 ")
            tasks.cancel_scope.cancel()


async def test_what_a_client_sends_while_its_handler_is_busy_is_not_taken_into_memory():
    async def busy(_):
        await anyio.sleep_forever()

    listener, sent = listen("127.0.0.1", 0), 0
    with socket.create_connection(listener.getsockname()) as client:
        client.sendall(head("GET", "/"))  # before the connection is accepted
        client.setblocking(False)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(Acceptor(busy).serve, listener)
            for _ in range(2000):
                with suppress(BlockingIOError):
                    sent += client.send(b"x" * 2**16)
                await anyio.lowlevel.checkpoint()
            tasks.cancel_scope.cancel()
    assert sent < 32 * 2**20  # the kernel's buffers hold a few MiB


@pytest.mark.parametrize("pieces", [[b"abc"], [b"abc", b"defg"]])
async def test_a_stream_that_misses_its_length_ends_the_connection_short_of_it(pieces):
    async def source():
        for piece in pieces:
            yield piece

    async def handler(_):
        return Response(200, Stream(source(), length=5))

    async with connected(handler) as stream:
        await stream.send(head("GET", "/"))
        received = b"".join([data async for data in stream])
    assert received.partition(b"\r\n\r\n")[2] == b"abc"
