"""A streaming HTTP/1.1 client with kept-alive connections. It follows no redirect."""

import base64
import ssl
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

import anyio
import h11
from anyio.abc import ByteStream
from anyio.streams.tls import TLSAttribute, TLSStream

from wisp import __version__
from wisp.http import tcp

CONNECT_TIMEOUT = 15
IDLE_SECONDS = 30  # past this, a NAT may have dropped the connection without telling either end
MAX_IDLE = 64
MAX_HEAD_BYTES = 100 * 2**10
_BUFFERED = 2**16  # what the system takes from us whether or not the peer reads

# Given the peer's DER certificate (None without TLS) before each request; raises to stop it.
PeerCheck = Callable[[bytes | None], None]

_BROKEN = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.EndOfStream)


class TransportError(Exception):
    """The exchange broke. The text quotes nothing of it; `sent` is whether the request may have arrived."""

    def __init__(self, message: str, *, sent: bool) -> None:
        super().__init__(message)
        self.sent = sent


class TooLarge(TransportError):
    def __init__(self) -> None:
        super().__init__("the answer is too large", sent=True)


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


class _Connection:
    def __init__(self, socket: tcp.Socket, tls: TLSStream | None = None) -> None:
        self.socket = socket
        self.stream = tls or socket
        self.certificate = tls.extra(TLSAttribute.peer_certificate_binary) if tls else None
        self.http = h11.Connection(h11.CLIENT, max_incomplete_event_size=MAX_HEAD_BYTES)
        self.idle_since = 0.0
        self.all_sent = False

    async def exchange(self, request: h11.Request, body: bytes) -> "Response":
        events = (request, h11.Data(body), h11.EndOfMessage())
        data, self.all_sent = b"".join(self.http.send(event) or b"" for event in events), False
        if len(data) <= _BUFFERED:
            await self._send(data)
            return await self._read_head()
        # A server may refuse a large body without reading it, and only a client that is listening hears why.
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._send, data)
                response = await self._read_head()
                if response.status >= 300 and not self.all_sent:
                    await response.read_ahead()  # a cancelled write leaves a TLS stream unreadable
                    tasks.cancel_scope.cancel()
        except* TransportError as errors:
            failure = errors.exceptions[0]
        else:
            return response
        raise failure

    async def _send(self, data: bytes) -> None:
        with suppress(*_BROKEN):  # the answer, or the lack of one, says more than the failed write
            await self.stream.send(data)
            self.all_sent = True

    async def _read_head(self) -> "Response":
        while not isinstance(event := self.next_event(), h11.Response):
            if event is h11.NEED_DATA:
                await self.receive()
            elif not isinstance(event, h11.InformationalResponse):
                raise TransportError("the connection closed early", sent=True)
        return Response(event, self)

    def next_event(self) -> object:
        try:
            return self.http.next_event()
        except h11.RemoteProtocolError:
            closed = self.http.trailing_data[1]
            cause = "the connection closed early" if closed else "the answer is not HTTP"
            raise TransportError(cause, sent=True) from None

    async def receive(self) -> None:
        try:
            self.http.receive_data(await self.stream.receive())
        except anyio.EndOfStream:
            self.http.receive_data(b"")
        except _BROKEN:
            raise TransportError("the connection was reset", sent=True) from None

    async def close(self) -> None:
        await self.socket.aclose()


class Response:
    """A response whose body is still to be read. Header names are in lower case."""

    def __init__(self, head: h11.Response, connection: _Connection) -> None:
        self.status = head.status_code
        self.headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
        self.peer_certificate = connection.certificate
        self._connection = connection
        self._ahead = b""

    @property
    def complete(self) -> bool:
        return not self._ahead and self._connection.http.their_state is not h11.SEND_BODY

    async def read_ahead(self) -> None:
        with suppress(TransportError):
            self._ahead = await self.read(_BUFFERED)

    async def receive(self) -> bytes:
        """As much of the body as has arrived, waiting for some; b"" at its end."""
        parts = [self._ahead] if self._ahead else []
        self._ahead = b""
        while not self.complete:
            event = self._connection.next_event()
            if isinstance(event, h11.Data):
                parts.append(event.data)
            elif event is h11.NEED_DATA:
                if parts:
                    break
                await self._connection.receive()
        return b"".join(parts)

    async def read(self, limit: int) -> bytes:
        body = bytearray()
        while chunk := await self.receive():
            body += chunk
            if len(body) > limit:
                raise TooLarge
        return bytes(body)


class Client:
    """Uses the system's trust store, and obeys SSL_CERT_FILE, HTTPS_PROXY and NO_PROXY."""

    def __init__(self) -> None:
        self._idle: dict[Origin, list[_Connection]] = {}
        self._tls: ssl.SSLContext | None = None

    @asynccontextmanager
    async def request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str] | None = None,
        body: bytes = b"",
        *,
        check_peer: PeerCheck | None = None,
        at_most_once: bool = False,
    ) -> AsyncIterator[Response]:
        """Send a request. Only connecting has a time limit; the caller sets any other.

        A server may close an idle connection at any moment, so a request that gets no answer on a reused
        one is sent again on a new one. `at_most_once` rules that out by starting on a new one.
        """
        await anyio.lowlevel.checkpoint_if_cancelled()
        origin, request = _prepare(method, url, headers or {}, len(body))
        connection = None if at_most_once else await self._reuse(origin)
        try:
            response = None
            if connection:
                if check_peer:
                    check_peer(connection.certificate)
                with suppress(TransportError):
                    response = await connection.exchange(request, body)
            if response is None:
                if connection:
                    await connection.close()
                connection = await self._connect(origin)
                if check_peer:
                    check_peer(connection.certificate)
                response = await connection.exchange(request, body)
            yield response
        finally:
            if connection:
                await self._release(origin, connection)

    async def aclose(self) -> None:
        """Close the idle connections. The client can still be used."""
        idle, self._idle = self._idle, {}
        for connections in idle.values():
            for connection in connections:
                await connection.close()

    async def _reuse(self, origin: Origin) -> _Connection | None:
        idle = self._idle.get(origin)
        while idle and idle[0].idle_since < time.monotonic() - IDLE_SECONDS:
            await idle.pop(0).close()
        while idle and idle[-1].socket.has_spoken:  # it can only have said goodbye, perhaps with a 408
            await idle.pop().close()
        return idle.pop() if idle else None

    async def _release(self, origin: Origin, connection: _Connection) -> None:
        http, idle = connection.http, self._idle.setdefault(origin, [])
        clean = http.our_state is http.their_state is h11.DONE and http.trailing_data == (b"", False)
        if clean and connection.all_sent and len(idle) < MAX_IDLE:
            http.start_next_cycle()
            connection.idle_since = time.monotonic()
            idle.append(connection)
        else:
            await connection.close()

    async def _connect(self, origin: Origin) -> _Connection:
        try:
            with anyio.fail_after(CONNECT_TIMEOUT):
                if origin.scheme == "https":
                    return await self._connect_tls(origin)
                return _Connection(await tcp.connect(origin.host, origin.port))
        except TimeoutError:
            raise TransportError("connecting timed out", sent=False) from None
        except ssl.SSLCertVerificationError as error:
            raise TransportError(f"its certificate is refused: {error.verify_message}", sent=False) from None
        except ssl.SSLError:
            raise TransportError("the TLS handshake failed", sent=False) from None
        except (*_BROKEN, ValueError):
            raise TransportError("no connection could be made", sent=False) from None

    async def _connect_tls(self, origin: Origin) -> _Connection:
        if self._tls is None:
            self._tls = await anyio.to_thread.run_sync(ssl.create_default_context)
        relay = _relay_for(origin)
        hop = Origin.of(relay.geturl()) if relay else origin
        try:
            socket = await tcp.connect(hop.host, hop.port)
        except OSError:
            if relay:
                raise TransportError("HTTPS_PROXY did not answer", sent=False) from None
            raise
        try:
            to_hop = _Connection(socket, await self._secure(socket, hop) if hop.scheme == "https" else None)
            if not relay:
                return to_hop
            await _tunnel(to_hop, origin, relay)
            return _Connection(socket, await self._secure(to_hop.stream, origin))
        except BaseException:
            await socket.aclose()
            raise

    async def _secure(self, stream: ByteStream, origin: Origin) -> TLSStream:
        # HTTP frames its own messages, so a missing TLS close is no fault.
        return await TLSStream.wrap(
            stream, hostname=origin.host, ssl_context=self._tls, standard_compatible=False
        )


def _prepare(method: str, url: str, headers: Mapping[str, str], length: int) -> tuple[Origin, h11.Request]:
    try:
        origin, host, target = _split(url)
        fields = {
            "host": host,
            "user-agent": f"wisp/{__version__}",
            **{name.lower(): value for name, value in headers.items()},
        }
        if length or method == "POST":
            fields["content-length"] = str(length)
        return origin, h11.Request(method=method, target=target, headers=list(fields.items()))
    except (h11.LocalProtocolError, ValueError):
        raise TransportError("the URL or a header is malformed", sent=False) from None


@lru_cache(maxsize=16)
def _split(url: str) -> tuple[Origin, str, str]:
    origin, parts = Origin.of(url), urlsplit(url)
    host = origin.authority.removesuffix(":443" if origin.scheme == "https" else ":80")
    return origin, host, (parts.path or "/") + (f"?{parts.query}" if parts.query else "")


def _relay_for(origin: Origin) -> SplitResult | None:
    from urllib.request import getproxies, proxy_bypass  # slow to import, and only https needs it

    url = getproxies().get("https")
    if not url or proxy_bypass(origin.authority) or proxy_bypass(origin.host):  # `::1` has no brackets
        return None
    relay = urlsplit(url if "://" in url else f"http://{url}")
    if relay.scheme not in ("http", "https"):
        raise TransportError("HTTPS_PROXY must be an http or https URL", sent=False)
    return relay


async def _tunnel(connection: _Connection, origin: Origin, relay: SplitResult) -> None:
    headers = [("host", origin.authority)]
    if relay.username:
        secret = base64.b64encode(unquote(f"{relay.username}:{relay.password or ''}").encode())
        headers.append(("proxy-authorization", f"Basic {secret.decode()}"))
    request = h11.Request(method="CONNECT", target=origin.authority, headers=headers)
    try:
        status = (await connection.exchange(request, b"")).status
    except TransportError:
        raise TransportError("HTTPS_PROXY did not answer", sent=False) from None
    if status >= 300:
        raise TransportError(f"HTTPS_PROXY refused the tunnel with HTTP {status}", sent=False)
