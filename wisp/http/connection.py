"""One client connection, which carries one exchange at a time."""

import re
import time
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

import anyio
import h11
from anyio.streams.tls import TLSAttribute, TLSStream

from wisp.http import tcp
from wisp.http.stream import TcpStream

MAX_HEAD_BYTES = 100 * 2**10
_BUFFERED = 2**16  # bytes that the kernel accepts even if the peer is not reading
_ANY_REQUEST = h11.Request(method="GET", target="/", headers=[("host", "")])

# What stands between two chunks' data: a line break and the next size. Or the last chunk, and any trailers.
_NEXT_CHUNK = re.compile(
    rb"\r\n(?:0*+([0-9A-Fa-f]{1,15})[ \t]*+(?:;.*)?\r\n|0++[ \t]*+(?:;.*)?\r\n(?:[^\r\n]++\r\n)*+\r\n)"
)
_START_OF_NEXT_CHUNK = re.compile(rb"\r?|\r\n(?:[^\n]*+|0++[ \t]*+(?:;.*)?\r\n(?s:.*))")


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int

    @classmethod
    def of(cls, url: str) -> "Origin":
        """Raises ValueError unless `url` is an http or https URL."""
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("not an http or https URL")
        host = parts.hostname if parts.hostname.isascii() else parts.hostname.encode("idna").decode()
        return cls(parts.scheme, host, parts.port or (443 if parts.scheme == "https" else 80))

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}"


class TransportError(Exception):
    """The exchange broke. The text quotes nothing of it; `sent` is whether the request may have arrived."""

    def __init__(self, message: str, *, sent: bool) -> None:
        super().__init__(message)
        self.sent = sent


class TooLarge(TransportError):
    def __init__(self) -> None:
        super().__init__("the answer is too large", sent=True)


class Chunks:
    """Decodes a chunked body. A model sends a chunk for each word, and h11 spends far longer on each."""

    def __init__(self, first_bytes: bytes) -> None:
        self.unread = b"\r\n" + first_bytes  # as if a chunk had just ended
        self.ended = False
        self._left = 0  # bytes of the present chunk

    def take(self) -> bytes:
        """As much of the body as `unread` holds. Raises TransportError."""
        data, at = self.unread, self._left
        pieces = [data[:at]]
        while (found := _NEXT_CHUNK.match(data, at)) and (size := found[1]):
            start = found.end()
            at = start + int(size, 16)
            pieces.append(data[start:at])
        if found:
            at, self.ended = found.end(), True
        self.unread, self._left = data[at:], max(at - len(data), 0)
        is_too_long = len(self.unread) > MAX_HEAD_BYTES
        if not self.ended and (is_too_long or not _START_OF_NEXT_CHUNK.fullmatch(self.unread)):
            raise TransportError("the answer is not HTTP", sent=True)
        return b"".join(pieces)


class ClientConnection:
    def __init__(self, socket: TcpStream, tls: TLSStream | None = None) -> None:
        self.socket = socket
        self.stream = tls or socket
        self.certificate = tls.extra(TLSAttribute.peer_certificate_binary) if tls else None
        self.idle_since = 0.0
        self.http: h11.Connection
        self.chunks: Chunks | None = None  # reads the body in h11's place, if it is chunked
        self._keep_alive = False
        self._all_sent = False

    @property
    def reusable(self) -> bool:
        if self.chunks:
            return self._all_sent and self.chunks.ended and not self.chunks.unread and self._keep_alive
        ended = self._all_sent and self.http.their_state is h11.DONE
        return ended and self.http.trailing_data == (b"", False)

    def mark_idle(self) -> None:
        """Note that it has gone back to the pool. It is `reusable` again only after another good exchange."""
        self.idle_since, self._all_sent = time.monotonic(), False

    async def exchange(self, head: bytes, body: bytes) -> "ClientResponse":
        self.http, self.chunks = h11.Connection(h11.CLIENT, MAX_HEAD_BYTES), None
        self.http.send(_ANY_REQUEST)  # h11 must know of a request, though it does not write ours
        if len(head) + len(body) <= _BUFFERED:
            await self._send(head + body)
            return await self._read_head()
        # A server may refuse a large body without reading it, and only a client that is listening hears why.
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._send, head, body)
                response = await self._read_head()
                if response.status >= 300 and not self._all_sent:
                    await response.read_ahead()  # a cancelled write leaves a TLS stream unreadable
                    tasks.cancel_scope.cancel()
        except* TransportError as errors:
            failure = errors.exceptions[0]
        else:
            return response
        raise failure

    async def _send(self, *pieces: bytes) -> None:
        with suppress(*tcp.ERRORS):  # the answer, or the lack of one, says more than the failed write
            for piece in pieces:
                await self.stream.send(piece)
            self._all_sent = True

    async def _read_head(self) -> "ClientResponse":
        event: object = h11.NEED_DATA
        while not isinstance(event, h11.Response):
            if event is h11.NEED_DATA:
                await self.receive()
            elif not isinstance(event, h11.InformationalResponse):
                raise TransportError("the connection closed early", sent=True)
            event = self.next_event()
        fields = dict(event.headers)
        if b"transfer-encoding" in fields and event.status_code not in (204, 304):  # h11 takes only `chunked`
            self.chunks = Chunks(self.http.trailing_data[0])
            will_close = b"close" in fields.get(b"connection", b"").lower()
            self._keep_alive = event.http_version >= b"1.1" and not will_close
        return ClientResponse(event, self)

    def next_event(self) -> object:
        try:
            return self.http.next_event()
        except h11.RemoteProtocolError:
            closed = self.http.trailing_data[1]
            cause = "the connection closed early" if closed else "the answer is not HTTP"
            raise TransportError(cause, sent=True) from None

    async def receive(self) -> None:
        self.http.receive_data(await self.read())

    async def read(self) -> bytes:
        try:
            return await self.stream.receive()
        except anyio.EndOfStream:
            return b""
        except tcp.ERRORS:
            raise TransportError("the connection was reset", sent=True) from None

    async def close(self) -> None:
        await self.socket.aclose()


class ClientResponse:
    """A response whose body is still to be read."""

    def __init__(self, head: h11.Response, connection: ClientConnection) -> None:
        self.status = head.status_code
        self.peer_certificate = connection.certificate
        self._head = head
        self._connection = connection
        self._ahead = b""
        self._ended = False

    @property
    def headers(self) -> dict[str, str]:
        """Names are in lower case."""
        return {name.decode(): value.decode("latin-1") for name, value in self._head.headers}

    def header_list(self, name: str) -> str:
        """For a header that may come on several lines, of which `headers` has only the last."""
        values = [value for key, value in self._head.headers if key == name.encode()]
        return b", ".join(values).decode("latin-1")

    @property
    def complete(self) -> bool:
        return self._ended and not self._ahead

    async def read_ahead(self) -> None:
        with suppress(TransportError):
            self._ahead = await self.read(_BUFFERED)

    async def receive(self) -> bytes:
        """As much of the body as has arrived, waiting for some; b"" at its end."""
        if self._ahead:
            ahead, self._ahead = self._ahead, b""
            return ahead
        while (chunks := self._connection.chunks) and not self._ended:
            body, self._ended = chunks.take(), chunks.ended
            if body or self._ended:
                return body
            if not (data := await self._connection.read()):
                raise TransportError("the connection closed early", sent=True)
            chunks.unread += data
        parts = []
        while not self._ended:
            event = self._connection.next_event()
            if isinstance(event, h11.Data):
                parts.append(event.data)
            elif event is not h11.NEED_DATA:
                self._ended = True
            elif parts:
                break
            else:
                await self._connection.receive()
        return b"".join(parts)

    async def read(self, limit: int) -> bytes:
        body = bytearray()
        while chunk := await self.receive():
            body += chunk
            if len(body) > limit:
                raise TooLarge
        return bytes(body)
