"""The protocol, in the revisions that begin with `initialize`. Each tool call has a thread of its own."""

import threading
import time
from collections.abc import Callable

from wisp import __version__
from wisp.failures import WispError
from wisp.jsonrpc import INVALID_PARAMS, METHOD_NOT_FOUND, Peer, RpcError
from wisp.mcp.tasks import TOOLS, Tasks
from wisp.text.jsontext import Json

EXIT_TIMEOUT_SECONDS = 10
_REVISIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
_TOOL_NAMES = [each["name"] for each in TOOLS]


class Server:
    def __init__(self, open_tasks: Callable[[], Tasks], peer: Peer) -> None:
        """`open_tasks` is called for each tool call, so that the agent is told of any fault in the setup."""
        self._open_tasks = open_tasks
        self._peer = peer
        self._calls: dict[object, tuple[threading.Thread, threading.Event]] = {}  # by their requests' ids

    def serve(self) -> None:
        """Answer the client until it hangs up, and then cancel the calls that it was waiting for."""
        try:
            for message in self._peer.incoming():
                try:
                    self._accept(message)
                except RpcError as error:
                    self._peer.fail(message["id"], error)
        finally:
            calls, deadline = self._calls.copy().values(), time.monotonic() + EXIT_TIMEOUT_SECONDS
            for _, cancelled in calls:
                cancelled.set()
            for worker, _ in calls:
                worker.join(deadline - time.monotonic())

    def _accept(self, message: Json) -> None:
        match message["method"], message.get("params"):
            case "notifications/cancelled", {"requestId": int() | str() as request_id}:
                if call := self._calls.get(request_id):
                    call[1].set()
            case _ if "id" not in message:
                pass
            case "initialize", {"protocolVersion": asked}:
                greeting: Json = {
                    "protocolVersion": asked if asked in _REVISIONS else _REVISIONS[-1],
                    "capabilities": {"tools": {}},
                    "serverInfo": {"name": "wisp", "version": __version__},
                }
                self._peer.respond(message["id"], greeting)
            case "ping", _:
                self._peer.respond(message["id"], {})
            case "tools/list", _:
                self._peer.respond(message["id"], {"tools": TOOLS})
            case "tools/call", {"name": name, "arguments": dict(arguments)} if name in _TOOL_NAMES:
                cancelled = threading.Event()
                work = message["id"], name, arguments, cancelled
                worker = threading.Thread(target=self._call, args=work, daemon=True)
                self._calls[message["id"]] = worker, cancelled
                worker.start()
            case "initialize" | "tools/call", _:
                raise RpcError(
                    INVALID_PARAMS, "A parameter is missing or mistyped, or there is no such tool."
                )
            case _:
                raise RpcError(METHOD_NOT_FOUND, "Wisp serves tools alone.")

    def _call(self, request_id: object, name: str, arguments: Json, cancelled: threading.Event) -> None:
        try:
            result = self._open_tasks().call(name, arguments, cancelled)
        except WispError as error:
            result = _error(str(error))
        except Exception as error:  # or the client would wait for ever; its text could quote the conversation
            cause = error.strerror if isinstance(error, OSError) else type(error).__name__
            result = _error(f"`wisp mcp` could not go on: {cause}")
        if not cancelled.is_set():
            self._peer.respond(request_id, result)
        self._calls.pop(request_id, None)


def _error(text: str) -> Json:
    return {"content": [{"type": "text", "text": text}], "isError": True}
