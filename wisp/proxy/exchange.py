"""One attempt at one request to the proxy. Only the channel calls this."""

import math
from typing import NamedTuple, Protocol

import anyio

from wisp.failures import ProxyError, Reason
from wisp.http.client import Client, PeerCheck
from wisp.http.connection import ClientResponse, TooLarge, TransportError
from wisp.proxy.wire import catalog, errors
from wisp.proxy.wire.parser import AnswerParser
from wisp.proxy.wire.request import Workaround
from wisp.records.model import Reply

CATALOG_SECONDS = 15
MAX_CATALOG_BYTES = 16 * 2**20
_ERROR_SECONDS = 5
_USAGE_SECONDS = 5  # how long a finished answer waits for the chunk that counts its tokens
_UNSEEN_SECONDS = 3600  # how long keep-alives alone can vouch for a model that works unseen
_END_SECONDS = 0.1  # how long it then waits for the end of the body, so that the connection can be reused


class TextListener(Protocol):
    """Is given an answer's text and reasoning while the model writes them."""

    def on_text(self, text: str) -> None: ...

    def on_reasoning(self, text: str) -> None: ...

    def on_reset(self) -> None:
        """The text so far is void: the attempt has failed, or the provider's final response differs."""


class Route(NamedTuple):
    """Where a request goes, with the login's headers and the gate's check of the connection."""

    url: str
    headers: dict[str, str]
    check_peer: PeerCheck | None = None


async def fetch(
    client: Client, path: str, route: Route, body: bytes = b"", seconds: float = CATALOG_SECONDS
) -> bytes:
    """Get a catalog, or post `body` to learn more of a model."""
    method, url = "POST" if body else "GET", route.url + path
    request = client.request(method, url, route.headers, body, check_peer=route.check_peer)
    try:
        with anyio.fail_after(seconds):
            async with request as response:
                if response.status != 200:
                    raise _catalog_error(await _read_error(response, b""))
                return await response.read(MAX_CATALOG_BYTES)
    except TimeoutError:
        raise ProxyError(Reason.NETWORK, f"no catalog came within {seconds:g} s") from None
    except TooLarge:
        raise ProxyError(Reason.SERVER_ERROR, "its catalog is too large") from None
    except TransportError as error:
        raise ProxyError(Reason.NETWORK, str(error)) from None


async def complete(
    client: Client,
    url: str,
    route: Route,
    body: bytes,
    parser: AnswerParser,
    stall_seconds: float,
    listener: TextListener | None,
) -> Reply:
    """Post `body`, and stream the answer through `parser`. Raises ProxyError."""
    headers = {"content-type": "application/json", **route.headers}
    try:
        with anyio.move_on_after(stall_seconds) as timeout:
            async with client.request("POST", url, headers, body, check_peer=route.check_peer) as response:
                if response.status != 200:
                    timeout.deadline = math.inf  # an error whose body is slow is no stall
                    raise await _read_error(response, body)
                progress_at = anyio.current_time()
                while not parser.done:
                    before = parser.progress
                    _feed(parser, await response.receive(), listener)
                    now = anyio.current_time()
                    if not response.complete and before != parser.progress:
                        progress_at = now
                        timeout.deadline = now + (_USAGE_SECONDS if parser.finish_reason else stall_seconds)
                    elif parser.works_unseen and now - progress_at < _UNSEEN_SECONDS:
                        timeout.deadline = now + stall_seconds
                while not response.complete:
                    timeout.deadline = min(timeout.deadline, anyio.current_time() + _END_SECONDS)
                    await response.receive()
    except TransportError as error:
        if not parser.finish_reason:
            raise ProxyError(Reason.NETWORK, str(error)) from None
    if timeout.cancelled_caught and not (parser.finish_reason or parser.done):
        raise ProxyError(Reason.STREAM_STALLED, "")
    if not parser.done:
        _feed(parser, b"", listener)
    return parser.reply()


def _feed(parser: AnswerParser, data: bytes, listener: TextListener | None) -> None:
    text = parser.feed(data)
    if (reasoning := parser.take_reasoning()) and listener:
        listener.on_reasoning(reasoning)
    if listener and parser.text_replaced:
        listener.on_reset()
    if listener and text:
        listener.on_text(text)


def _catalog_error(error: ProxyError) -> ProxyError:
    """A 4xx for the catalog points at the proxy or its URL, so it is not reported as `internal`."""
    if error.reason is not Reason.INTERNAL or error.workaround == Workaround.ANTHROPIC_HEADERS:
        return error
    detail = f"{error.detail} for its catalog: {catalog.ADVICE}"
    return ProxyError(Reason.SERVER_ERROR, detail, error.diagnostics, status=error.status)


async def _read_error(response: ClientResponse, request: bytes) -> ProxyError:
    body = b""
    try:
        with anyio.move_on_after(_ERROR_SECONDS):
            while len(body) < errors.MAX_BODY_BYTES and (chunk := await response.receive()):
                body += chunk
    except TransportError:
        pass  # the status says enough
    return errors.from_response(response.status, response.headers, body, request)
