"""An HTTP/1.1 server: it reads requests within limits, and gives each to one handler.

h11 parses every request. Responses are written directly: their headers are all our own constants, and
having h11 check them again cost a tenth of a Run's CPU time.
"""

import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple

import anyio
import h11

from wisp import jsontext, log
from wisp.failures import Refusal
from wisp.http import tcp

MAX_HEAD_BYTES = 64 * 2**10
MAX_BODY_BYTES = 32 * 2**20
PROGRESS_SECONDS = 30
IDLE_SECONDS = 300
LINGER_SECONDS = 5

_BLANK_LINES = b"\r\n"  # some clients end a body with one, and RFC 9112 says to skip it
_GONE = (anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.EndOfStream, TimeoutError)


class Request(NamedTuple):
    """Header names are in lower case. No byte of the body is read until `body()` is awaited."""

    method: str
    path: str
    query: str
    headers: dict[str, str]
    body: Callable[[], Awaitable[bytes]]


class Response(NamedTuple):
    status: int
    body: bytes | AsyncIterator[bytes] = b""
    content_type: str = "application/json"
    headers: tuple[tuple[str, str], ...] = ()


Handler = Callable[[Request], Awaitable[Response]]


def json_response(value: object, status: int = 200, headers: tuple[tuple[str, str], ...] = ()) -> Response:
    return Response(status, jsontext.dumps(value).encode(), headers=headers)


def error_response(refusal: Refusal) -> Response:
    return json_response({"error": str(refusal), "code": refusal.code}, refusal.status, refusal.headers)


class Server:
    """A handler may raise Refusal. Any other exception is logged and answered with a 500."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._accepting = anyio.CancelScope()
        self._connections: set[_Connection] = set()

    async def serve(self, listener: socket.socket) -> None:
        """Serve until `close`, then return once the requests in hand are answered."""
        async with anyio.create_task_group() as tasks:
            with listener, self._accepting:
                while True:
                    connection = _Connection(await tcp.accept(listener), self._handler)
                    self._connections.add(connection)
                    if self._accepting.cancel_called:
                        connection.close_when_idle()
                    tasks.start_soon(self._converse, connection)

    def close(self) -> None:
        self._accepting.cancel()
        for connection in self._connections:
            connection.close_when_idle()

    async def _converse(self, connection: "_Connection") -> None:
        try:
            await connection.serve()
        except Exception as error:
            log.error("http.connection_failed", error)
        finally:
            self._connections.discard(connection)


class _Connection:
    def __init__(self, stream: tcp.Socket, handler: Handler) -> None:
        self._stream = stream
        self._handler = handler
        self._http = _new_parser()
        self._scope = anyio.CancelScope()
        self._closing = False
        self._busy = False
        self._declared_length = 0
        self._body_read = False
        self._head_only = False
        self._last = False  # the request in hand is the connection's last

    def close_when_idle(self) -> None:
        self._closing = True
        if not self._busy:
            self._scope.cancel()

    async def serve(self) -> None:
        async with self._stream:
            with self._scope, suppress(*_GONE):
                while await self._exchange():
                    ahead, self._http = self._http.trailing_data[0].lstrip(_BLANK_LINES), _new_parser()
                    if ahead:
                        self._http.receive_data(ahead)
                        await anyio.lowlevel.checkpoint()  # a long pipeline must not keep others waiting

    async def _exchange(self) -> bool:
        """Answer one request, and say whether the connection can carry another."""
        self._head_only = self._body_read = False
        request = None
        try:
            request = await self._read_head()
            self._busy = True
            response = await self._handler(request)
        except Refusal as refusal:
            response = error_response(refusal)
        except _Hangup:
            return False
        except Exception as error:
            log.error("http.handler_failed", error)
            response = error_response(Refusal(500, "internal", "The Runtime failed; its log has more."))
        unread = request is None or not (self._body_read or self._skip_body())
        self._last |= unread
        await self._respond(response)
        self._busy = False
        if unread and not self._closing:
            await self._linger()
        return not (self._last or self._closing)

    async def _read_head(self) -> Request:
        head = await self._next_event()
        if not isinstance(head, h11.Request):
            raise _Hangup
        fields, self._head_only = head.headers.raw_items(), head.method == b"HEAD"
        if len(head.target) + sum(len(name) + len(value) + 4 for name, value in fields) > MAX_HEAD_BYTES:
            raise _head_too_large()
        headers = {name.decode().lower(): value.decode("latin-1") for name, value in fields}
        if "content-length" in headers and "transfer-encoding" in headers:
            raise _not_http()  # a relay in front of us might take the other one for the request's end
        self._last = head.http_version < b"1.1" or "close" in headers.get("connection", "").lower()
        self._declared_length = int(headers.get("content-length", 0))
        path, _, query = head.target.decode("latin-1").partition("?")
        return Request(head.method.decode(), path, query, headers, self._read_body)

    async def _read_body(self) -> bytes:
        too_large = self._declared_length > MAX_BODY_BYTES
        if self._http.they_are_waiting_for_100_continue and not too_large:
            with suppress(*_GONE):  # the next read finds that out too
                await self._send(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = bytearray()
        while not too_large:
            if isinstance(event := await self._next_event(), h11.Data):
                body += event.data
            if not isinstance(event, h11.Data) or len(body) == self._declared_length:
                self._body_read = True
                return bytes(body)
            too_large = len(body) > MAX_BODY_BYTES
        raise Refusal(413, "body_too_large", f"The body is over {MAX_BODY_BYTES // 2**20} MiB.")

    async def _next_event(self) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                begun = self._busy or bool(self._http.trailing_data[0])
                patience = PROGRESS_SECONDS if begun else IDLE_SECONDS
                data = await self._stream.receive(patience=patience)
                if data := data if begun else data.lstrip(_BLANK_LINES):
                    self._http.receive_data(data)
        except TimeoutError:
            raise _stalled() if begun else _Hangup from None
        except _GONE:
            raise _Hangup from None
        except h11.RemoteProtocolError as error:
            raise _head_too_large() if error.error_status_hint == 431 else _not_http() from None
        return event

    def _skip_body(self) -> bool:
        """Pass over what has arrived of a body that nobody asked for. True if that was all of it."""
        with suppress(h11.RemoteProtocolError):
            while self._http.their_state is h11.SEND_BODY and self._http.next_event() is not h11.NEED_DATA:
                pass
        return self._http.their_state not in (h11.SEND_BODY, h11.ERROR)

    async def _respond(self, response: Response) -> None:
        status, body, headers = response.status, response.body, list(response.headers)
        chunked = not isinstance(body, bytes) and (self._http.their_http_version or b"") >= b"1.1"
        if status != 204:
            headers.append(("Content-Type", response.content_type))
            if isinstance(body, bytes):
                headers.append(("Content-Length", str(len(body))))
        if chunked:
            headers.append(("Transfer-Encoding", "chunked"))
        if self._last or self._closing:
            headers.append(("Connection", "close"))
        fields = "".join([f"{name}: {value}\r\n" for name, value in headers])
        head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{fields}\r\n".encode("ascii")
        if self._head_only:
            await self._send(head)
        elif isinstance(body, bytes):
            await self._send(head + body)
        else:
            await self._send(head)
            async for piece in body:
                if piece:
                    await self._send(b"%x\r\n%s\r\n" % (len(piece), piece) if chunked else piece)
            await self._send(b"0\r\n\r\n" if chunked else b"")

    async def _send(self, data: bytes) -> None:
        await self._stream.send(data, PROGRESS_SECONDS)

    async def _linger(self) -> None:
        # Closing on unread input resets the connection, and a client that is still sending loses the answer.
        await self._stream.send_eof()
        with anyio.move_on_after(LINGER_SECONDS):
            while True:
                await self._stream.receive()


class _Hangup(Exception):
    """The client has gone, or has nothing more to ask."""


def _new_parser() -> h11.Connection:
    return h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD_BYTES)


def _stalled() -> Refusal:
    return Refusal(408, "request_timeout", f"The request made no progress for {PROGRESS_SECONDS} s.")


def _not_http() -> Refusal:
    return Refusal(400, "bad_http", "The request is not valid HTTP/1.1.")


def _head_too_large() -> Refusal:
    return Refusal(431, "head_too_large", f"The request's head is over {MAX_HEAD_BYTES // 2**10} KiB.")
