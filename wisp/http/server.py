"""The server's side of one connection: it reads requests within limits, and gives each to a handler.

A client may hang up while it waits for a `Deferred` or streamed response. All that the server sees is the
end of its input, and a client that has only closed its sending side, as `nc` does, still wants its answer.
Writing tells the two apart, because a closed socket answers with a reset and the next write fails. So the
server probes with bytes that change nothing: the start of the status line, or a stream's `keep_alive`.
"""

import re
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from itertools import chain
from typing import NamedTuple, TypeVar

import anyio
import h11
from anyio.abc import ByteStream

from wisp import log
from wisp.failures import Refusal
from wisp.http import tcp
from wisp.http.headers import format_head
from wisp.http.stream import TcpStream
from wisp.text import jsontext

T = TypeVar("T")

MAX_HEAD_BYTES = 64 * 2**10
MAX_BODY_BYTES = 32 * 2**20
PROGRESS_SECONDS = 30
IDLE_SECONDS = 300
LINGER_SECONDS = 5

_SEND_BYTES = 2**17
_UNWATCHED_SECONDS = 0.25  # most responses come sooner, and are spared the cost of watching for a hang-up
_VERSION = b"HTTP/1.1 "
_PROBE_DELAYS = (0, 0.02, 0.2, 1, 5, 15, 30, 60, 120)  # in seconds; a probe sends one byte of _VERSION
_BLANK_LINES = b"\r\n"  # some clients end a body with one, and RFC 9112 says to skip it
_ABSOLUTE_FORM = re.compile(r"https?://([^/?]*)(.*)", re.IGNORECASE)


class Request(NamedTuple):
    """Header names are in lower case. No byte of the body is read until `body()` or `piece()` is awaited."""

    method: str
    path: str
    query: str
    headers: dict[str, str]
    body: Callable[[], Awaitable[bytes]]
    piece: Callable[[int], Awaitable[bytes]]  # the next of a body of at most so many bytes; empty at its end
    claim_place: Callable[[str, int | None], bool]  # for a caller, who may hold so many: see `acceptor.py`
    at_end: Callable[[Callable[[], None]], None]  # has a function called once the answer is sent or given up


class Stream(NamedTuple):
    """A body that is sent as it is made. `keep_alive` may be sent between any two of its pieces."""

    pieces: AsyncIterator[bytes]
    keep_alive: bytes = b""
    length: int | None = None  # if the pieces come to less, the connection is closed, and the client can tell
    close: Callable[[], Awaitable[None]] | None = None  # called at the end, even if nothing was sent


class Response(NamedTuple):
    status: int
    body: bytes | Stream = b""
    content_type: str = "application/json"
    headers: tuple[tuple[str, str], ...] = ()


class Deferred(NamedTuple):
    """A response that may be a long time coming.

    `wait` must do nothing but wait: it may be cancelled and called again, and is given up if the client hangs
    up. The handler has returned by then, so the request is no longer in memory.
    """

    wait: Callable[[], Awaitable[Response]]


Handler = Callable[[Request], Awaitable[Response | Deferred]]
Handshake = Callable[[ByteStream], Awaitable[ByteStream]]  # a Refusal that it raises is sent unencrypted


def json_response(value: object, status: int = 200, headers: tuple[tuple[str, str], ...] = ()) -> Response:
    return Response(status, jsontext.dumps(value).encode(), headers=headers)


class _Disconnected(Exception):
    """The client has gone, has stopped reading, or has nothing more to ask."""


class ServerConnection:
    def __init__(
        self,
        accepted: socket.socket,
        handler: Handler,
        handshake: Handshake | None,
        claim_place: Callable[["ServerConnection", str, int | None], bool],
    ) -> None:
        self._stream: ByteStream = TcpStream(accepted, PROGRESS_SECONDS)
        self._handler = handler
        self._handshake = handshake  # until it is done
        self._claim_place = claim_place
        self._http = _new_parser()
        self._scope = anyio.CancelScope()
        self._closing = False  # the request in hand, if there is one, is the last
        # The rest describes the request in hand.
        self._busy = False
        self._in_handler = False
        self._at_end: list[Callable[[], None]] = []
        self._head_only = False
        self._declared_length = 0
        self._length_read = 0
        self._probes_sent = 0

    @property
    def is_idle(self) -> bool:
        return not self._busy

    @property
    def is_acting(self) -> bool:
        """Whether the handler has a whole request, so that `abort` might leave it half done."""
        return self._in_handler and self._http.their_state is not h11.SEND_BODY

    def close_when_idle(self) -> None:
        self._closing = True
        if not self._busy:
            self._scope.cancel()

    def abort(self) -> None:
        self._scope.cancel()

    async def serve(self) -> None:
        async with self._stream:
            with self._scope, suppress(_Disconnected):
                while not self._closing:
                    try:
                        await self._exchange()
                    finally:
                        while self._at_end:
                            self._at_end.pop()()
                    ahead, self._http = self._http.trailing_data[0].lstrip(_BLANK_LINES), _new_parser()
                    if ahead:
                        self._http.receive_data(ahead)

    async def _exchange(self) -> None:
        """Read one request and answer it."""
        self._head_only, self._probes_sent = False, 0
        response = await _or_error_response(self._handle)
        input_left = not (self._busy and self._skip_body())
        if isinstance(response, Deferred):
            response = await self._wait_for(response)
        self._closing |= input_left  # what follows it could not be told from the next request
        try:
            await self._respond(response)
        finally:
            if isinstance(response.body, Stream) and response.body.close:
                await response.body.close()
        self._busy = False
        if input_left:
            await self._linger()

    async def _handle(self) -> Response | Deferred:
        if self._handshake:
            await self._secure(self._handshake)
        request = await self._read_head()
        if self._scope.cancel_called:  # just as the head came: the handler would be cancelled part way
            raise _Disconnected
        self._busy = self._in_handler = True
        try:
            return await self._handler(request)
        finally:
            self._in_handler = False

    # Reading.

    async def _secure(self, handshake: Handshake) -> None:
        try:
            with anyio.fail_after(PROGRESS_SECONDS):
                self._stream, self._handshake = await handshake(self._stream), None
        except tcp.ERRORS:
            raise _Disconnected from None

    async def _read_head(self) -> Request:
        head = await self._next_event()
        if not isinstance(head, h11.Request):
            raise _Disconnected
        fields, self._head_only = head.headers.raw_items(), head.method == b"HEAD"
        if len(head.target) + sum(map(len, chain(*fields))) + 4 * len(fields) > MAX_HEAD_BYTES:
            raise _head_too_large()
        headers = {name.decode().lower(): value.decode("latin-1") for name, value in fields}
        if "content-length" in headers and "transfer-encoding" in headers:
            raise _not_http()  # a relay in front of us might take the other one for the request's end
        self._closing |= head.http_version < b"1.1" or "close" in headers.get("connection", "").lower()
        self._declared_length, self._length_read = int(headers.get("content-length", 0)), 0
        target = head.target.decode("latin-1")
        if absolute := _ABSOLUTE_FORM.fullmatch(target):  # its host replaces the header (RFC 9112, 3.2.2)
            headers["host"], target = absolute.groups()
        path, _, query = target.partition("?")
        return Request(
            head.method.decode(),
            path or "/",
            query,
            headers,
            body=self._read_body,
            piece=self._read_piece,
            claim_place=partial(self._claim_place, self),
            at_end=self._at_end.append,
        )

    async def _read_body(self) -> bytes:
        body = bytearray()
        while piece := await self._read_piece(MAX_BODY_BYTES):
            body += piece
        return bytes(body)

    async def _read_piece(self, limit: int) -> bytes:
        if self._declared_length > limit:
            raise _body_too_large(limit)
        if self._http.they_are_waiting_for_100_continue:
            go_on = h11.InformationalResponse(status_code=100, reason="Continue", headers=[])
            await self._send(self._http.send(go_on))
        if not isinstance(event := await self._next_event(), h11.Data):
            return b""
        self._length_read += len(event.data)
        if self._length_read > limit:
            raise _body_too_large(limit)
        return event.data

    async def _next_event(self) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                begun = self._busy or bool(self._http.trailing_data[0])
                with anyio.move_on_after(PROGRESS_SECONDS if begun else IDLE_SECONDS) as timeout:
                    data = await self._stream.receive()
                if timeout.cancelled_caught:
                    raise _stalled() if begun else _Disconnected
                if data := data if begun else data.lstrip(_BLANK_LINES):
                    self._http.receive_data(data)
        except tcp.ERRORS:
            raise _Disconnected from None
        except h11.RemoteProtocolError as error:
            raise _head_too_large() if error.error_status_hint == 431 else _not_http() from None
        return event

    def _skip_body(self) -> bool:
        """Discard what has arrived of a body that the handler did not read. True if that was all of it."""
        with suppress(h11.RemoteProtocolError):
            while self._http.their_state is h11.SEND_BODY and self._http.next_event() is not h11.NEED_DATA:
                pass
        return self._http.their_state not in (h11.SEND_BODY, h11.ERROR)

    async def _linger(self) -> None:
        # Closing on unread input resets the connection, and a client that is still sending loses the answer.
        with anyio.move_on_after(LINGER_SECONDS), suppress(*tcp.ERRORS):
            with suppress(NotImplementedError):  # TLS cannot close one side alone
                await self._stream.send_eof()
            while True:
                await self._stream.receive()

    # Writing.

    async def _respond(self, response: Response) -> None:
        chunked = (self._http.their_http_version or b"") >= b"1.1"  # or else the close ends a stream
        try:
            head = _head(response, chunked, self._closing)
        except ValueError:
            log.error("http.bad_header")
            response = _error_response(_internal())
            head = _head(response, chunked, self._closing)
        head = head[self._probes_sent :]
        body = b"" if self._head_only else response.body
        if isinstance(body, Stream):
            await self._send(head)
            await self._send_stream(body, chunked and body.length is None)
        else:  # a small body shares a packet with its head, and a large one is never copied whole
            await self._send(head + body[:_SEND_BYTES])
            await self._send(body, start=_SEND_BYTES)

    async def _send_stream(self, body: Stream, chunked: bool) -> None:
        sending = anyio.Lock(fast_acquire=True)  # so that a probe never lands inside a piece

        async def send(piece: bytes) -> None:
            async with sending:
                for start in range(0, len(piece), _SEND_BYTES):  # never copy a large piece whole
                    part = piece[start : start + _SEND_BYTES]
                    await self._send(b"%x\r\n%s\r\n" % (len(part), part) if chunked else part)

        async def send_all() -> None:
            length = 0
            async for piece in body.pieces:
                length += len(piece)
                if body.length is not None and length > body.length:
                    break  # the excess would be taken for the next response
                await send(piece)
            if body.length not in (None, length):
                raise _Disconnected

        await self._until_disconnect(send_all, partial(send, body.keep_alive))
        if chunked:
            await self._send(b"0\r\n\r\n")

    async def _send(self, data: bytes, start: int = 0) -> None:
        try:
            for at in range(start, len(data), _SEND_BYTES):  # TLS copies all that it is given
                await self._stream.send(data[at : at + _SEND_BYTES])
        except tcp.ERRORS:
            raise _Disconnected from None

    # Noticing that the client has hung up.

    async def _wait_for(self, deferred: Deferred) -> Response:
        wait = partial(_or_error_response, deferred.wait)
        with anyio.move_on_after(_UNWATCHED_SECONDS):
            return await wait()
        return await self._until_disconnect(wait, self._probe_with_status_line)

    async def _until_disconnect(
        self, work: Callable[[], Awaitable[T]], probe: Callable[[], Awaitable[None]]
    ) -> T:
        """Await `work`. If the client hangs up first, the connection's scope is cancelled."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._watch, probe)
            try:
                return await work()
            except _Disconnected:  # caught here, or the task group would wrap it
                pass
            finally:
                tasks.cancel_scope.cancel()
        raise _Disconnected

    async def _watch(self, probe: Callable[[], Awaitable[None]]) -> None:
        try:
            with suppress(anyio.EndOfStream):
                while len(self._http.trailing_data[0]) < MAX_HEAD_BYTES:  # pipelined requests are kept
                    self._http.receive_data(await self._stream.receive())
            for delay in _PROBE_DELAYS:
                await anyio.sleep(delay)
                with anyio.CancelScope(shield=True):  # half a probe would corrupt the response
                    await probe()
        except (_Disconnected, *tcp.ERRORS):
            self._scope.cancel()

    async def _probe_with_status_line(self) -> None:
        await self._send(_VERSION[self._probes_sent : self._probes_sent + 1])
        self._probes_sent += 1


async def _or_error_response(respond: Callable[[], Awaitable[T]]) -> T | Response:
    try:
        return await respond()
    except Refusal as refusal:
        return _error_response(refusal)
    except _Disconnected:
        raise
    except Exception as error:
        log.error("http.handler_failed", error)
        return _error_response(_internal())


def _error_response(refusal: Refusal) -> Response:
    return json_response({"error": str(refusal), "code": refusal.code}, refusal.status, refusal.headers)


def _head(response: Response, chunked: bool, closing: bool) -> bytes:
    headers = [("Date", time.strftime("%a, %d %b %Y %H:%M:%S GMT", time.gmtime())), *response.headers]
    if response.status != 204:
        headers.append(("Content-Type", response.content_type))
        if isinstance(response.body, bytes):
            headers.append(("Content-Length", str(len(response.body))))
        elif response.body.length is not None:
            headers.append(("Content-Length", str(response.body.length)))
        else:
            headers.append(("X-Accel-Buffering", "no"))  # or nginx holds each piece until its buffer is full
            if chunked:
                headers.append(("Transfer-Encoding", "chunked"))
    if closing:
        headers.append(("Connection", "close"))
    return format_head(f"HTTP/1.1 {response.status} {HTTPStatus(response.status).phrase}", headers)


def _new_parser() -> h11.Connection:
    return h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD_BYTES)


def _internal() -> Refusal:
    return Refusal(500, "internal", "The Runtime failed; its log has more.")


def _stalled() -> Refusal:
    return Refusal(408, "request_timeout", f"The request made no progress for {PROGRESS_SECONDS} s.")


def _not_http() -> Refusal:
    return Refusal(400, "bad_http", "The request is not valid HTTP/1.1.")


def _head_too_large() -> Refusal:
    return Refusal(431, "head_too_large", f"The request's head is over {MAX_HEAD_BYTES // 2**10} KiB.")


def _body_too_large(limit: int) -> Refusal:
    return Refusal(413, "body_too_large", f"The body is over {limit // 2**20} MiB.")
