"""A streaming HTTP/1.1 client with kept-alive connections. It follows no redirect."""

import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import anyio

from wisp import __version__
from wisp.http.connection import ClientConnection, ClientResponse, Origin, TransportError
from wisp.http.dial import Dialer
from wisp.http.headers import request_head

IDLE_SECONDS = 30  # past this, a NAT may have dropped the connection without telling either end
MAX_IDLE = 64

# Given the peer's DER certificate (None without TLS) before each request; raises to stop it.
PeerCheck = Callable[[bytes | None], None]

_FRAMING = ("content-length", "transfer-encoding")  # set here, whatever the caller says


class Client:
    """Uses the system's trust store, and obeys SSL_CERT_FILE, HTTPS_PROXY and NO_PROXY."""

    def __init__(self) -> None:
        self._idle: dict[Origin, list[ClientConnection]] = {}
        self._dialer = Dialer()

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
    ) -> AsyncIterator[ClientResponse]:
        """Send a request. Only connecting has a time limit; the caller sets any other.

        A server may close an idle connection at any moment, so a request that gets no answer on a reused
        one is sent again on a new one. `at_most_once` rules that out by starting on a new one.
        """
        await anyio.lowlevel.checkpoint_if_cancelled()
        origin, head = _prepare(method, url, headers or {}, len(body))
        connection = None if at_most_once else await self._reuse(origin)
        try:
            response = None
            if connection:
                if check_peer:
                    check_peer(connection.certificate)
                with suppress(TransportError):
                    response = await connection.exchange(head, body)
            if response is None:
                if connection:
                    await connection.close()
                connection = await self._dialer.connect(origin)
                if check_peer:
                    check_peer(connection.certificate)
                response = await connection.exchange(head, body)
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

    async def _reuse(self, origin: Origin) -> ClientConnection | None:
        idle = self._idle.get(origin)
        while idle and idle[0].idle_since < time.monotonic() - IDLE_SECONDS:
            await idle.pop(0).close()
        while idle and idle[-1].socket.is_readable:  # an idle server only ever sends its close, or a 408
            await idle.pop().close()
        return idle.pop() if idle else None

    async def _release(self, origin: Origin, connection: ClientConnection) -> None:
        idle = self._idle.setdefault(origin, [])
        if connection.reusable and len(idle) < MAX_IDLE:
            connection.mark_idle()
            idle.append(connection)
        else:
            await connection.close()


def _prepare(method: str, url: str, headers: Mapping[str, str], length: int) -> tuple[Origin, bytes]:
    try:
        origin, parts = Origin.of(url), urlsplit(url)
        host = origin.authority.removesuffix(":443" if origin.scheme == "https" else ":80")
        fields = {"host": host, "user-agent": f"wisp/{__version__}"}
        for name, value in headers.items():
            if name.lower() not in _FRAMING:
                fields[name.lower()] = value.strip(" \t")
        if length or method == "POST":
            fields["content-length"] = str(length)
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        return origin, request_head(method, target, fields.items())
    except ValueError:
        raise TransportError("the URL or a header is malformed", sent=False) from None
