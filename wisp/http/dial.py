"""Opening a connection to an origin: TCP, a tunnel if HTTPS_PROXY asks for one, and TLS."""

import base64
import ssl
from contextlib import suppress
from ipaddress import ip_address, ip_network
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

import anyio
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from wisp.http import tcp
from wisp.http.connection import ClientConnection, Origin, TransportError
from wisp.http.headers import request_head
from wisp.http.roots import tls_context
from wisp.http.stream import TcpStream, connect

CONNECT_TIMEOUT = 15


class Tunnel(NamedTuple):
    socket: TcpStream
    stream: ByteStream  # the socket, or TLS over it to HTTPS_PROXY
    early: bytes = b""  # what the origin has sent already


class Dialer:
    def __init__(self) -> None:
        self._tls: ssl.SSLContext | None = None

    async def connect(self, origin: Origin) -> ClientConnection:
        try:
            with anyio.fail_after(CONNECT_TIMEOUT):
                if origin.scheme == "https":
                    return await self._connect_tls(origin)
                return ClientConnection(await connect(origin.host, origin.port))
        except TimeoutError:
            raise TransportError("connecting timed out", sent=False) from None
        except ssl.SSLCertVerificationError as error:
            raise TransportError(f"its certificate is refused: {error.verify_message}", sent=False) from None
        except ssl.SSLError:
            raise TransportError("the TLS handshake failed", sent=False) from None
        except (*tcp.ERRORS, ValueError):
            raise TransportError("no connection could be made", sent=False) from None

    async def tunnel(self, origin: Origin, address: str) -> Tunnel:
        """A way for bytes to the origin's port at `address`, with no TLS to the origin and no time limit."""
        relay = _relay_for(origin) if origin.scheme == "https" else None
        if not relay:
            socket = await connect(address, origin.port)
            return Tunnel(socket, socket)
        hop = Origin.of(relay.geturl())
        try:
            socket = await connect(hop.host, hop.port)
        except OSError:
            raise TransportError("HTTPS_PROXY did not answer", sent=False) from None
        try:
            tls = await self._secure(socket, hop) if hop.scheme == "https" else None
            to_hop = ClientConnection(socket, tls)
            await _ask_for_tunnel(to_hop, origin._replace(host=address), relay)
            return Tunnel(socket, to_hop.stream, to_hop.http.trailing_data[0])
        except BaseException:
            await socket.aclose()
            raise

    async def _connect_tls(self, origin: Origin) -> ClientConnection:
        await self._context()
        tunnel = await self.tunnel(origin, origin.host)
        try:
            return ClientConnection(tunnel.socket, await self._secure(tunnel.stream, origin))
        except BaseException:
            await tunnel.socket.aclose()
            raise

    async def _context(self) -> ssl.SSLContext:
        if self._tls is None:
            self._tls = await anyio.to_thread.run_sync(tls_context)
        return self._tls

    async def _secure(self, stream: ByteStream, origin: Origin) -> TLSStream:
        # HTTP frames its own messages, so a missing TLS close_notify is no error.
        return await TLSStream.wrap(
            stream, hostname=origin.host, ssl_context=await self._context(), standard_compatible=False
        )


def _relay_for(origin: Origin) -> SplitResult | None:
    from urllib.request import getproxies, proxy_bypass  # slow to import, and only https needs it

    proxies = getproxies()
    url = proxies.get("https")
    if not url or proxy_bypass(origin.authority) or proxy_bypass(origin.host):  # `::1` has no brackets
        return None
    if _is_in_ranges(origin.host, proxies.get("no", "")):  # `proxy_bypass` compares only text
        return None
    relay = urlsplit(url if "://" in url else f"http://{url}")
    if relay.scheme not in ("http", "https"):
        raise TransportError("HTTPS_PROXY must be an http or https URL", sent=False)
    return relay


def _is_in_ranges(host: str, no_proxy: str) -> bool:
    """Whether `host` is an address in one of NO_PROXY's CIDR ranges.

    A name is never looked up for this: on a network that needs HTTPS_PROXY, often only the relay can do so.
    """
    for entry in no_proxy.split(","):
        with suppress(ValueError):  # the host or the entry is a name
            if ip_address(host) in ip_network(entry.strip(), strict=False):
                return True
    return False


async def _ask_for_tunnel(connection: ClientConnection, origin: Origin, relay: SplitResult) -> None:
    headers = {"host": origin.authority}
    if relay.username:
        secret = base64.b64encode(unquote(f"{relay.username}:{relay.password or ''}").encode())
        headers["proxy-authorization"] = f"Basic {secret.decode()}"
    head = request_head("CONNECT", origin.authority, headers.items())
    try:
        status = (await connection.exchange(head, b"")).status
    except TransportError:
        raise TransportError("HTTPS_PROXY did not answer", sent=False) from None
    if status >= 300:
        raise TransportError(f"HTTPS_PROXY refused the tunnel with HTTP {status}", sent=False)
