"""MCP over Streamable HTTP: each message is a POST, answered with JSON or with a stream of events."""

import re
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Protocol
from urllib.parse import urljoin

import anyio
from anyio.abc import TaskGroup

from wisp.concurrency.tasks import contain
from wisp.connectors import mcp
from wisp.connectors.connector import Endpoint
from wisp.connectors.mcp import Busy, ErrorReply, McpError, ReplyTooLarge, SessionLost, Undelivered
from wisp.connectors.routing import has_valid_marks, routing_headers
from wisp.http import sse
from wisp.http.client import Client
from wisp.http.connection import ClientResponse, Origin, TooLarge, TransportError
from wisp.oauth.discovery import Challenge
from wisp.text import jsontext
from wisp.text.jsontext import Json

MAX_REDIRECTS = 3
BEST_EFFORT_SECONDS = 1  # for a cancellation or the end of a session, whose answers nobody needs
DEFAULT_RETRY_MS = 1000
MIN_RETRY_MS = 50
MAX_FAILED_RESUMES = 2

_EVENT_ID = re.compile(r"[!-~]{1,4096}")


class Login(Protocol):
    """What the transport needs of a Connector's login."""

    @property
    def bearer(self) -> str | None: ...

    async def fresh_bearer(self) -> str | None: ...

    async def renew(self, refused: str | None) -> bool: ...

    async def note_refusal(self, method: str, challenge: Challenge) -> str: ...

    def note_answer(self, method: str) -> None: ...


@asynccontextmanager
async def connect(endpoint: Endpoint, client: Client, login: Login) -> AsyncIterator["HttpTransport"]:
    async with anyio.create_task_group() as tasks:
        transport = HttpTransport(endpoint, client, login, tasks)
        try:
            yield transport
        finally:
            await transport.close()


class _Progress:
    """How far the answer to one request has come, over however many connections."""

    def __init__(self, request_id: int) -> None:
        self.request_id = request_id
        self.last_id: str | None = None
        self.retry_ms = DEFAULT_RETRY_MS
        self.size = 0
        self.events = 0


class HttpTransport:
    def __init__(self, endpoint: Endpoint, client: Client, login: Login, tasks: TaskGroup) -> None:
        self.revision: str | None = None
        self.on_notification: Callable[[Json], None] = lambda _: None
        self._url = endpoint.url
        self._headers = endpoint.headers
        self._client = client
        self._login = login
        self._tasks = tasks
        self._session_id: str | None = None
        self._closed = False
        self._failing = False  # the last answer to a request was an HTTP error

    @property
    def _stateless(self) -> bool:
        return self.revision == mcp.STATELESS_REVISION

    async def request(self, message: Json, input_schema: object = None) -> Json:
        headers = routing_headers(message, input_schema) if self._stateless else {}
        progress = _Progress(message["id"])
        try:
            async with self._exchange("POST", message, headers) as response:
                if response.status >= 400:
                    raise await self._read_error(response)
                self._failing = False
                if message["method"] == "initialize":
                    self._session_id = response.headers.get("mcp-session-id")
                reply = await self._read(response, progress)
            return reply or await self._resume(progress)
        except anyio.get_cancelled_exc_class():
            # In the stateless revision, closing the connection is what cancels a request.
            if (notice := mcp.cancellation(message)) and not (self._stateless or self._closed):
                self._tasks.start_soon(
                    contain, "connector.cancel", partial(self._send_best_effort, "POST", notice)
                )
            raise

    async def notify(self, message: Json) -> None:
        async with self._exchange("POST", message) as response:
            if response.status >= 400:
                raise ErrorReply(None, response.status)
            if response.headers.get("content-length") == "0":
                await response.receive()  # read to the end, so that the connection can be reused

    def can_call(self, input_schema: object) -> bool:
        return not self._stateless or has_valid_marks(input_schema)

    async def close(self) -> None:
        self._closed = True
        if self._session_id:
            await self._send_best_effort("DELETE")

    async def probe(self) -> Challenge | None:
        """The server's challenge, if it refuses a request that has no token and does nothing."""
        message = {"jsonrpc": "2.0", "id": secrets.token_hex(8), "method": "tools/list", "params": {}}
        with suppress(McpError):
            async with self._send("POST", None, message, routing_headers(message, None)) as response:
                return _challenge(response)
        return None

    async def _send_best_effort(self, method: str, message: Json | None = None) -> None:
        with anyio.move_on_after(BEST_EFFORT_SECONDS, shield=True), suppress(McpError):
            async with self._send(method, self._login.bearer, message):
                pass

    @asynccontextmanager
    async def _exchange(
        self, method: str, message: Json | None = None, extra: dict[str, str] | None = None
    ) -> AsyncIterator[ClientResponse]:
        """Send with the login's token. After a 401, renew it, and repeat any request but a tool call."""
        kind = (message or {}).get("method", method)
        for is_retry in (False, True):
            token = await self._login.fresh_bearer()
            async with self._send(method, token, message, extra) as response:
                if (challenge := _challenge(response)) is None:
                    self._login.note_answer(kind)
                    yield response
                    return
            if challenge.insufficient_scope:
                raise McpError(await self._login.note_refusal(kind, challenge))
            if kind == "tools/call":
                raise McpError(await self._renew_for_next_call(token, challenge))
            if is_retry or not await self._login.renew(token):
                raise Undelivered(await self._login.note_refusal(kind, challenge))

    async def _renew_for_next_call(self, token: str | None, challenge: Challenge) -> str:
        """Say why a call failed. It is not sent again: a tool can act, then pass on another service's 401."""
        try:
            if await self._login.renew(token):
                return "it answered with HTTP 401, and Wisp has renewed its login since"
        except Undelivered as error:
            return str(error)
        return await self._login.note_refusal("tools/call", challenge)

    @asynccontextmanager
    async def _send(
        self, method: str, token: str | None, message: Json | None, extra: dict[str, str] | None = None
    ) -> AsyncIterator[ClientResponse]:
        headers = self._headers | {"accept": "application/json, text/event-stream"} | (extra or {})
        if token:
            headers = {name.lower(): value for name, value in headers.items()}
            headers["authorization"] = f"Bearer {token}"
        if message:
            headers["content-type"] = "application/json"
        if self.revision:
            headers["mcp-protocol-version"] = self.revision
        if self._session_id:
            headers["mcp-session-id"] = self._session_id
        body = jsontext.dumps(message).encode() if message else b""
        once = message is not None and message.get("method") == "tools/call"
        try:
            for _ in range(MAX_REDIRECTS + 1):
                url = self._url
                async with self._client.request(method, url, headers, body, at_most_once=once) as response:
                    if not 300 <= response.status < 400:
                        yield response
                        return
                    self._url = _redirected(url, response)
        except TooLarge:
            raise ReplyTooLarge from None
        except TransportError as error:
            raise (McpError if error.sent else Undelivered)(str(error)) from None
        raise McpError("it redirects in a loop")

    async def _read_error(self, response: ClientResponse) -> McpError:
        text = ""
        with suppress(TransportError):
            text = (await response.read(2**16)).decode(errors="replace")
        error = next((each.get("error") for each in mcp.parse(text)), None)
        reply, was_failing, self._failing = ErrorReply(error, response.status), self._failing, True
        # The specification says 404. Servers built on the TypeScript SDK's examples say 400 with this code,
        # and early releases of the Python SDK say 400 in plain text.
        words = str(reply.error.get("message")) if reply.code == -32000 else "" if reply.error else text
        unknown = response.status == 400 and "session" in words.lower()
        if self._session_id and (response.status == 404 or unknown):
            return SessionLost("it no longer knows the session")
        # A new session would only add to the load of a server that is throttling. A gateway's error that
        # comes twice in a row may mean that the server is gone.
        if response.status == 429 or (response.status in (502, 503, 504) and not was_failing):
            return Busy(error, response.status)
        return reply

    async def _read(self, response: ClientResponse, progress: _Progress) -> Json | None:
        """The reply; None if the stream ended before it."""
        if not response.headers.get("content-type", "").lower().startswith("text/event-stream"):
            body = await response.read(mcp.MAX_MESSAGE_BYTES)
            if reply := await self._find_reply(body.decode(errors="replace"), progress):
                return reply
            raise McpError("its answer is not an MCP reply")
        parser = sse.Parser()
        with suppress(TransportError):
            while chunk := await response.receive():
                progress.size += len(chunk)
                if progress.size > mcp.MAX_MESSAGE_BYTES or progress.events > mcp.MAX_MESSAGES_PER_REPLY:
                    raise ReplyTooLarge
                for event in parser.feed(chunk):
                    progress.events += 1
                    if event.name == "message" and (reply := await self._find_reply(event.data, progress)):
                        return reply
        if parser.last_id and _EVENT_ID.fullmatch(parser.last_id):
            progress.last_id = parser.last_id
        if parser.retry_ms is not None:
            progress.retry_ms = max(parser.retry_ms, MIN_RETRY_MS)
        return None

    async def _find_reply(self, text: str, progress: _Progress) -> Json | None:
        for message in mcp.parse(text):
            if mcp.reply_id(message) == progress.request_id:
                return message
            if message.get("id") is None and message.get("error"):  # the server could not read our id
                return message
            if "method" in message and "id" not in message:
                self.on_notification(message)
            if (answer := mcp.answer_request(message)) and not self._stateless:
                with suppress(McpError):
                    await self.notify(answer)
        return None

    async def _resume(self, progress: _Progress) -> Json:
        """Pick up a stream that ended early. The request has arrived, so nothing here is Undelivered."""
        failures = 0
        while progress.last_id and not self._stateless and failures < MAX_FAILED_RESUMES:
            await anyio.sleep(progress.retry_ms / 1000)
            try:
                async with self._exchange("GET", None, {"last-event-id": progress.last_id}) as response:
                    if response.status != 200:
                        raise ErrorReply(None, response.status)
                    if reply := await self._read(response, progress):
                        return reply
                failures = 0
            except ReplyTooLarge:
                raise
            except McpError:
                failures += 1
        raise McpError("its stream ended before the answer")


def _challenge(response: ClientResponse) -> Challenge | None:
    """What the server asks for, if this answer is one that another token could change."""
    if response.status not in (401, 403):
        return None
    challenge = Challenge.parse(response.header_list("www-authenticate"))
    return challenge if response.status == 401 or challenge.insufficient_scope else None


def _redirected(url: str, response: ClientResponse) -> str:
    """The URL to follow a redirect to. The headers hold credentials, so they never leave the origin."""
    with suppress(ValueError):
        target = urljoin(url, response.headers.get("location", ""))
        if Origin.of(target) == Origin.of(url):
            if response.status in (307, 308):
                return target
            raise McpError(f"it redirects with HTTP {response.status}, which does not repeat a POST")
    raise McpError("it redirects to another origin, which Wisp refuses")
