"""JSON-RPC 2.0 with the program that started this one, one message a line."""

import json
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from typing import BinaryIO

from wisp.failures import WispError
from wisp.text.jsontext import Json

PARSE_ERROR, INVALID_REQUEST, METHOD_NOT_FOUND, INVALID_PARAMS = -32700, -32600, -32601, -32602
INTERNAL_ERROR, NOT_FOUND = -32603, -32002
# Above the Runtime's own limit, so that a prompt that is merely too large gets an error with its id.
MAX_LINE_BYTES = 64 * 2**20


class RpcError(WispError):
    """Answers a request. The message may be shown to a person."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Peer:
    """One thread reads `incoming`, and any thread may send."""

    def __init__(self, reader: BinaryIO, writer: BinaryIO) -> None:
        self._reader = reader
        self._writer = writer
        self._write_lock = threading.Lock()
        self._ids = count(1)
        self._waiting: dict[object, Callable[[object], None]] = {}

    @classmethod
    def on_stdio(cls) -> "Peer":
        """The protocol gets stdout to itself: whatever else is printed from here on goes to stderr."""
        writer = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        return cls(sys.stdin.buffer, writer)

    def incoming(self) -> Iterator[Json]:
        """The peer's requests and notifications, until it hangs up. Other lines are dealt with here."""
        while line := self._reader.readline(MAX_LINE_BYTES + 1):
            try:
                if line.strip() and (message := self._parse(line)):
                    yield message
            except RpcError as error:
                self.fail(None, error)

    def _parse(self, line: bytes) -> Json | None:
        if len(line) > MAX_LINE_BYTES:
            while line and not line.endswith(b"\n"):
                line = self._reader.readline(2**20)
            raise RpcError(INVALID_REQUEST, f"The message is over {MAX_LINE_BYTES // 2**20} MiB.")
        try:
            message = json.loads(line)
        except (ValueError, RecursionError):
            raise RpcError(PARSE_ERROR, "The line is not JSON in UTF-8.") from None
        if isinstance(message, dict) and type(message.get("id")) in (int, str, type(None)):
            if isinstance(message.get("method"), str):
                return message
            if "result" in message or "error" in message:
                if on_answer := self._waiting.pop(message.get("id"), None):
                    on_answer(None if message.get("error") else message.get("result"))
                return None
        raise RpcError(INVALID_REQUEST, "The line is not a JSON-RPC request, notification or response.")

    def respond(self, request_id: object, result: Json) -> None:
        self._send({"id": request_id, "result": result})

    def fail(self, request_id: object, error: RpcError) -> None:
        self._send({"id": request_id, "error": {"code": error.code, "message": str(error)}})

    def notify(self, method: str, params: Json) -> None:
        self._send({"method": method, "params": params})

    def request(self, method: str, params: Json, on_answer: Callable[[object], None]) -> int:
        """Returns the request's id. The reading thread gives `on_answer` the result, or None for an error."""
        request_id = next(self._ids)
        self._waiting[request_id] = on_answer
        self._send({"id": request_id, "method": method, "params": params})
        return request_id

    def withdraw(self, request_id: int) -> None:
        if self._waiting.pop(request_id, None):
            self.notify("$/cancel_request", {"requestId": request_id})

    def _send(self, message: Json) -> None:
        line = json.dumps({"jsonrpc": "2.0", **message}, separators=(",", ":")).encode() + b"\n"
        with self._write_lock, suppress(OSError):  # if the peer has gone, `incoming` ends too
            self._writer.write(line)
            self._writer.flush()
