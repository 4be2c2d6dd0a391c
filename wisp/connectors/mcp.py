"""The Model Context Protocol's client side, as far as tools and resources go, over any transport.

Revisions up to 2025-11-25 open with a handshake. From 2026-07-28 there is none, and each request names
its revision. Wisp declares no capability in either, so a server can ask nothing of it.
"""

import itertools
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import anyio

from wisp import __version__
from wisp.concurrency.tasks import backoff
from wisp.text import jsontext
from wisp.text.jsontext import Json

HANDSHAKE_REVISIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
STATELESS_REVISION = "2026-07-28"

MAX_MESSAGE_BYTES = 16 * 2**20
MAX_MESSAGES_PER_REPLY = 100_000  # lines or events that a server may send before it replies
MAX_LISTED = 512  # tools, and pages of them
FIRST_POLL, MAX_POLL = 0.05, 1.0  # seconds between the rounds of a call that its server has not finished

METHOD_NOT_FOUND = -32601

_CLIENT_INFO = {"name": "wisp", "version": __version__}
_STATELESS_META = {
    "io.modelcontextprotocol/protocolVersion": STATELESS_REVISION,
    "io.modelcontextprotocol/clientInfo": _CLIENT_INFO,
    "io.modelcontextprotocol/clientCapabilities": {},
}
_HINTS: dict[int | None, str] = {
    403: "; check its login, or the credentials in its headers",
    **dict.fromkeys((404, 405), "; check that its url is a Streamable HTTP endpoint"),
}
_NOT_FINITE = re.compile(rf"({jsontext.STRING})|NaN|-?Infinity")
_OUTER_ID = re.compile(r'^\{[^{]*?"id"\s*:\s*(\d{1,15})\b|"id"\s*:\s*(\d{1,15})\b[^{}]*\}$')


class McpError(Exception):
    """A request got no result, though it may have arrived. The text is Wisp's own, and safe to log."""


class Undelivered(McpError):
    """The request certainly did not reach the server, so it is safe to send again."""


class SessionLost(McpError):
    """The server seems to have forgotten the MCP session. A tool's own 404 can look the same."""


class ErrorReply(McpError):
    """The server answered with an error. `error` is its JSON-RPC error object, which must not be logged."""

    def __init__(self, error: object, status: int | None = None) -> None:
        self.error: Json = error if isinstance(error, dict) else {}
        self.status = status
        code = self.error.get("code")
        self.code = code if type(code) is int and abs(code) < 2**32 else None
        what = f"HTTP {status}" if status else f"error {self.code}" if self.code else "an error"
        super().__init__(f"it answered with {what}{_HINTS.get(status, '')}")


class Busy(ErrorReply):
    """The server, or a gateway before it, cannot answer just now. The MCP session is still good."""


class ReplyTooLarge(McpError):
    def __init__(self) -> None:
        limits = f"{MAX_MESSAGE_BYTES // 2**20} MiB or {MAX_MESSAGES_PER_REPLY} messages"
        super().__init__(f"it sent more than {limits} for one answer")


class Transport(Protocol):
    revision: str | None
    on_notification: Callable[[Json], None]

    async def request(self, message: Json, input_schema: object = None) -> Json:
        """Send a request, once, and return the reply. Cancelling this tells the server to stop."""

    async def notify(self, message: Json) -> None: ...

    def can_call(self, input_schema: object) -> bool:
        """Whether a tool with this schema can be called over this transport."""


class McpClient:
    """The requests that Wisp makes of one server. Each may raise McpError."""

    def __init__(self, transport: Transport) -> None:
        self.capabilities: Json = {}
        self.instructions = ""
        self._transport = transport
        self._ids = itertools.count(1)
        self._on_progress: dict[int, Callable[[], None]] = {}  # by the token of each call in flight
        transport.on_notification = self._notified

    @property
    def revision(self) -> str | None:
        return self._transport.revision

    async def negotiate(self) -> None:
        """The handshake is tried first, because some older servers crash on a method they do not know."""
        try:
            return await self._initialize(HANDSHAKE_REVISIONS[0])
        except ErrorReply as error:
            handshake_error = error
        supported = _field(handshake_error.error.get("data"), "supported", list) or []
        if older := next((each for each in HANDSHAKE_REVISIONS[1:] if each in supported), None):
            return await self._initialize(older)
        self._transport.revision = STATELESS_REVISION
        with suppress(ErrorReply):
            greeting = await self._request("server/discover", {})
            supported = _field(greeting, "supportedVersions", list) or []
            if STATELESS_REVISION in supported:
                return self._greeted(greeting)
        raise _no_common_revision() if supported else handshake_error

    async def list_tools(self) -> list[Json]:
        """Every page's tools that have a name and can be called, cut down to what Wisp uses."""
        tools: list[Json] = []
        params: Json = {}
        size = 0
        for _ in range(MAX_LISTED):
            try:
                page = await self._request("tools/list", params)
            except ErrorReply as error:
                if error.code == METHOD_NOT_FOUND and not params:  # it has only prompts or resources
                    return []
                raise
            if not isinstance(page.get("tools"), list):
                raise McpError("its answer to tools/list holds no list of tools")
            if len(tools) + len(page["tools"]) > MAX_LISTED:
                break
            tools += (
                {key: tool.get(key) for key in ("name", "description", "inputSchema", "annotations")}
                for tool in page["tools"]
                if _field(tool, "name", str)
                and _field(tool.get("execution"), "taskSupport", str) != "required"
                and self._transport.can_call(tool.get("inputSchema"))
            )
            # An empty cursor is a cursor by the specification, but many servers mean "no more" by it.
            if not (cursor := _field(page, "nextCursor", str)):
                return tools
            if (size := size + len(jsontext.dumps(page))) > MAX_MESSAGE_BYTES:
                raise ReplyTooLarge
            params = {"cursor": cursor}
        raise McpError(f"its list has more than {MAX_LISTED} tools or pages")

    async def call_tool(
        self, tool: Json, arguments: Json, meta: Json, on_progress: Callable[[], None]
    ) -> Json:
        token = next(self._ids)
        params = {"name": tool["name"], "arguments": arguments, "_meta": meta | {"progressToken": token}}
        self._on_progress[token] = on_progress
        try:
            return await self.call("tools/call", params, tool["inputSchema"])
        finally:
            del self._on_progress[token]

    async def call(self, method: str, params: Json, input_schema: object = None) -> Json:
        """A request that the server may answer with a `requestState`, to be asked again with that state."""
        result, rounds = await self._request(method, params, input_schema), 0
        while result.get("resultType") == "input_required":
            await anyio.sleep(backoff(rounds := rounds + 1, FIRST_POLL, MAX_POLL))
            try:
                state = {"requestState": result["requestState"]}
                result = await self._request(method, params | state, input_schema)
            # An earlier round did arrive, so no failure may now pass for proof that the tool has not run.
            except ErrorReply as error:
                raise ErrorReply({"message": error.error.get("message")}) from None
            except McpError as error:
                raise McpError(str(error)) from None
        return result

    def _notified(self, message: Json) -> None:
        token = _field(message.get("params"), "progressToken", int)
        if message["method"] == "notifications/progress" and token in self._on_progress:
            self._on_progress[token]()

    def _greeted(self, greeting: Json) -> None:
        self.capabilities = _field(greeting, "capabilities", dict) or {}
        self.instructions = _field(greeting, "instructions", str) or ""

    async def _initialize(self, revision: str) -> None:
        hello = {"protocolVersion": revision, "capabilities": {}, "clientInfo": _CLIENT_INFO}
        greeting = await self._request("initialize", hello)
        if (agreed := greeting.get("protocolVersion")) not in HANDSHAKE_REVISIONS:
            raise _no_common_revision()
        self._greeted(greeting)
        self._transport.revision = agreed
        await self._transport.notify({"jsonrpc": "2.0", "method": "notifications/initialized"})

    async def _request(self, method: str, params: Json, input_schema: object = None) -> Json:
        await anyio.lowlevel.checkpoint_if_cancelled()
        if self.revision == STATELESS_REVISION:
            params = params | {"_meta": params.get("_meta", {}) | _STATELESS_META}
        message = {"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params}
        reply = await self._transport.request(message, input_schema)
        if reply.get("error") is not None:
            raise ErrorReply(reply["error"])
        result = reply.get("result")
        if isinstance(result, ValueError):
            raise McpError(f"its answer is not usable JSON: {result}")
        if not isinstance(result, dict):
            raise McpError("its answer is not a result that Wisp can read")
        if result.get("resultType") == "input_required":
            if result.get("inputRequests") or not isinstance(result.get("requestState"), str):
                raise McpError("it asked for input (sampling, roots or elicitation), which Wisp refuses")
        elif result.get("resultType") not in ("complete", None):
            raise McpError("its result is of a type that Wisp does not know")
        return result


def parse(text: str) -> list[Json]:
    """The JSON-RPC messages in a line, a body or an event: none in a banner, several in a batch."""
    text = text.removeprefix("\ufeff").strip()
    if not text.startswith(("{", "[")):
        return []
    try:
        value = _load(text)
    except ValueError as error:
        # If it is a reply, its caller should hear why now, rather than wait for the timeout.
        found = '"jsonrpc"' in text and (_OUTER_ID.match(text[:100]) or _OUTER_ID.search(text[-100:]))
        return [{"id": int(found[1] or found[2]), "result": error}] if found else []
    batch = value if isinstance(value, list) else [value]
    return [each for each in batch[:MAX_MESSAGES_PER_REPLY] if isinstance(each, dict)]


def reply_id(message: Json) -> int | None:
    """The id of Wisp's request that `message` answers, if it is an answer."""
    answers = "method" not in message and ("result" in message or "error" in message)
    return message["id"] if answers and type(message.get("id")) is int else None


def answer_request(message: Json) -> Json | None:
    """The answer to `message`, if it is a request: a ping is answered, and anything else is refused."""
    if "method" not in message or not isinstance(message.get("id"), int | str):
        return None
    answer: Json = {"jsonrpc": "2.0", "id": message["id"]}
    if message["method"] == "ping":
        return answer | {"result": {}}
    return answer | {"error": {"code": METHOD_NOT_FOUND, "message": "Wisp takes no requests from servers"}}


def cancellation(request: Json) -> Json | None:
    """The notification that cancels a call. MCP forbids one for `initialize`, and a listing is cheap."""
    if request["method"] not in ("tools/call", "resources/read"):
        return None
    return {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": request["id"]}}


def _load(text: str) -> object:
    try:
        return jsontext.loads(text)
    except ValueError:  # Python's servers write NaN and Infinity where JavaScript's write null
        finite = _NOT_FINITE.sub(lambda found: found[1] or "null", text, count=2 * jsontext.MAX_VALUES)
        return jsontext.loads(finite)


def _field(value: object, key: str, kind: type) -> Any:
    return value[key] if isinstance(value, dict) and isinstance(value.get(key), kind) else None


def _no_common_revision() -> McpError:
    return McpError(f"it speaks no MCP revision from {HANDSHAKE_REVISIONS[-1]} to {STATELESS_REVISION}")
