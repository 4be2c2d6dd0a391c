"""The HTTP proxy that a sandboxed command reaches its named hosts through. It opens no TLS, and logs nothing.

A connection carries one CONNECT or one plain request, so it reaches only the host that was checked.
"""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing, suppress
from functools import partial
from urllib.parse import urlsplit

import anyio
import h11
from anyio.abc import ByteStream

from wisp.http import tcp
from wisp.http.dial import Tunnel
from wisp.http.headers import format_head
from wisp.records.hosts import Host
from wisp.tools.shell.egress import Egress, NoConnection, Reason

HEAD_SECONDS = 30
MAX_HEAD_BYTES = 2**16

ERRORS = (*tcp.ERRORS, h11.ProtocolError)  # either end has gone, or does not speak HTTP

_HOP_HEADERS = (
    b"host",
    b"connection",
    b"keep-alive",
    b"proxy-connection",
    b"proxy-authorization",
    b"upgrade",
)
_CLOSE = (b"Connection", b"close")


async def serve(egress: Egress, client: ByteStream) -> None:
    http = h11.Connection(h11.SERVER, MAX_HEAD_BYTES)
    try:
        with anyio.fail_after(HEAD_SECONDS):
            request = await _next_event(http, client)
        if not isinstance(request, h11.Request):
            return
        target, path = _destination(request)
        tunnel = await egress.open(target, "http" if path else "https")
    except (h11.RemoteProtocolError, ValueError):
        await _answer(client, "400 Bad Request")
    except NoConnection as error:
        await _answer(client, "502 Bad Gateway" if error.reason is Reason.UNREACHABLE else "403 Forbidden")
    else:
        async with aclosing(tunnel.socket):
            if path:
                await _pass_request(http, request, target, path, client, tunnel.stream)
            else:
                await client.send(b"HTTP/1.1 200 OK\r\n\r\n")
                await tunnel.stream.send(http.trailing_data[0])
                await _splice(client, tunnel)


async def forward(egress: Egress, target: Host, client: ByteStream) -> None:
    """For a port of the sandbox's loopback that stands for the same port of the owner's."""
    with suppress(NoConnection):
        tunnel = await egress.open(target, "http")
        async with aclosing(tunnel.socket):
            await _splice(client, tunnel)


def _destination(request: h11.Request) -> tuple[Host, str | None]:
    """The host, and the path unless a tunnel is asked for. Raises ValueError."""
    text, path = request.target.decode("ascii"), None
    if request.method == b"CONNECT":
        target = Host.parse(text)
    else:
        url = urlsplit(text)
        if url.scheme != "http":
            raise ValueError("not an http URL")
        target = Host.parse(url.netloc.rpartition("@")[2])
        target = target._replace(port=target.port or 80)
        path = "/" + text.removeprefix(f"{text[:7]}{url.netloc}").removeprefix("/")
    if target.is_wildcard or not target.port:
        raise ValueError("not one host and port")
    return target, path


async def _pass_request(
    http: h11.Connection,
    request: h11.Request,
    target: Host,
    path: str,
    client: ByteStream,
    server: ByteStream,
) -> None:
    onward = h11.Connection(h11.CLIENT, MAX_HEAD_BYTES)
    # Host is set here, or a server that has several names could be asked for one that was not allowed.
    headers = [(b"Host", str(target).removesuffix(":80").encode()), *_end_to_end(request), _CLOSE]
    await _send(onward, server, h11.Request(method=request.method, target=path, headers=headers))

    async def pass_body() -> None:
        while isinstance(event := await _next_event(http, client), h11.Data):
            await _send(onward, server, event)
        await _send(onward, server, h11.EndOfMessage())

    async def pass_answer() -> None:
        while not isinstance(event := await _next_event(onward, server), h11.EndOfMessage):
            if isinstance(event, h11.Response):
                fields = [*_end_to_end(event), _CLOSE]
                event = h11.Response(status_code=event.status_code, reason=event.reason, headers=fields)
            await _send(http, client, event)
        await _send(http, client, h11.EndOfMessage())

    await _exchange(pass_body, pass_answer)


def _end_to_end(head: h11.Request | h11.Response) -> Iterable[tuple[bytes, bytes]]:
    # Given both a length and chunks, a server might take the end of the body for a second request.
    is_chunked = b"transfer-encoding" in dict(head.headers)
    dropped = (*_HOP_HEADERS, b"content-length") if is_chunked else _HOP_HEADERS
    return [(name, value) for name, value in head.headers.raw_items() if name.lower() not in dropped]


async def _splice(client: ByteStream, tunnel: Tunnel) -> None:
    async def upload() -> None:
        await _copy(client, tunnel.stream)
        await tunnel.socket.send_eof()

    await client.send(tunnel.early)
    await _exchange(upload, partial(_copy, tunnel.stream, client))


async def _exchange(upload: Callable[[], Awaitable[None]], download: Callable[[], Awaitable[None]]) -> None:
    """Run both until the download ends. A server may answer, and say why, without reading all it was sent."""

    async def quietly(direction: Callable[[], Awaitable[None]]) -> None:
        with suppress(*ERRORS):
            await direction()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(quietly, upload)
        await quietly(download)
        tasks.cancel_scope.cancel()


async def _copy(source: ByteStream, sink: ByteStream) -> None:
    async for chunk in source:
        await sink.send(chunk)


async def _next_event(http: h11.Connection, stream: ByteStream) -> h11.Event:
    while (event := http.next_event()) is h11.NEED_DATA:
        http.receive_data(await anext(stream, b""))
    if not isinstance(event, h11.Event):
        raise anyio.EndOfStream
    return event


async def _send(http: h11.Connection, stream: ByteStream, event: h11.Event) -> None:
    await stream.send(http.send(event) or b"")


async def _answer(client: ByteStream, status: str) -> None:
    """With no body, which few programs would show. The call's result gives the reason."""
    await client.send(format_head(f"HTTP/1.1 {status}", [("content-length", "0"), ("connection", "close")]))
