"""The Telegram Connector: an MCP server on stdio, for the revisions that begin with `initialize`.

It runs as a process of its own, on plain asyncio as Telethon does. The account is in account.py.
"""

import asyncio
import json
import os
import sys
from collections.abc import Awaitable, Callable

from wisp import __version__
from wisp.connectors.mcp import HANDSHAKE_REVISIONS
from wisp.failures import ToolError, WispError
from wisp.jsonrpc import INVALID_PARAMS, INVALID_REQUEST, METHOD_NOT_FOUND, PARSE_ERROR
from wisp.text import jsontext
from wisp.text.jsontext import Json
from wisp.text.schema import Checker

MAX_LINE_BYTES = 2**20
NO_EXTRA = "The Telegram Connector needs its extra: pip install 'wisp-runtime[telegram]'"

_CHAT = {"type": "string", "description": "An id from list_chats, an @username, or me for Saved Messages."}
_MESSAGE_ID = {"type": "integer", "minimum": 1, "maximum": 2**31 - 1}
_LIMIT = {"type": "integer", "minimum": 1, "maximum": 200, "default": 30}
_QUERY = {"type": "string", "minLength": 1, "maxLength": 256}
_AUTHORSHIP = " Newest first. Text is the account owner's own only where fromMe is true."


def _tool(name: str, description: str, required: list[str], read_only: bool, **properties: Json) -> Json:
    schema = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    hints = {"readOnlyHint": read_only, "destructiveHint": False, "idempotentHint": read_only}
    return {"name": name, "description": description, "inputSchema": schema, "annotations": hints}


TOOLS = [
    _tool(
        "list_chats",
        "List Telegram chats with their ids and unread counts, pinned and then most recent first.",
        [],
        read_only=True,
        query=_QUERY | {"description": "Only chats whose name or username holds this."},
        limit=_LIMIT,
    ),
    _tool(
        "read_messages",
        "Read a Telegram chat, marking nothing as read." + _AUTHORSHIP,
        ["chat"],
        read_only=True,
        chat=_CHAT,
        limit=_LIMIT,
        beforeId=_MESSAGE_ID | {"description": "Only messages older than this one."},
    ),
    _tool(
        "search_messages",
        "Search one Telegram chat, or all of them, marking nothing as read." + _AUTHORSHIP,
        ["query"],
        read_only=True,
        query=_QUERY,
        chat=_CHAT,
        limit=_LIMIT,
    ),
    _tool(
        "send_message",
        "Send plain text to a Telegram chat, as the account's owner. Markup is not interpreted.",
        ["chat", "text"],
        read_only=False,
        chat=_CHAT,
        text={"type": "string", "minLength": 1, "maxLength": 4096},
        replyTo=_MESSAGE_ID | {"description": "The message to reply to."},
    ),
]
_CHECKERS = {tool["name"]: Checker(tool["inputSchema"], "arguments") for tool in TOOLS}

ToolHandler = Callable[[str, Json], Awaitable[Json]]


def main() -> None:
    try:
        from wisp.connectors.telegram.account import Account
    except ImportError:
        sys.exit(NO_EXTRA)
    try:
        account = Account(os.environ)
    except WispError as error:
        sys.exit(str(error))

    async def run() -> None:
        try:
            await _serve(account.call)
        finally:
            await account.disconnect()

    asyncio.run(run())


async def _serve(call: ToolHandler) -> None:
    """Answer requests until stdin closes. Each has a task, so that it can be cancelled."""
    running: dict[str, asyncio.Task[None]] = {}
    while line := await asyncio.to_thread(_read_line):
        try:
            message = jsontext.loads(line)
        except ValueError:
            advice = f"A message is one line of JSON, of at most {MAX_LINE_BYTES} bytes."
            _write(None, _error(PARSE_ERROR, advice))
            continue
        match message:
            case {"id": str() | int() as id_, "method": str(method)}:
                running = {key: task for key, task in running.items() if not task.done()}
                running[repr(id_)] = asyncio.create_task(_reply(call, id_, method, message.get("params")))
            case {"method": "notifications/cancelled", "params": {"requestId": id_}} if repr(id_) in running:
                running[repr(id_)].cancel()
            case {"method": str()}:
                pass
            case _:
                _write(None, _error(INVALID_REQUEST, "That is not a request."))
    await asyncio.gather(*running.values(), return_exceptions=True)


async def _reply(call: ToolHandler, id_: str | int, method: str, params: object) -> None:
    _write(id_, await _answer(call, method, params))


async def _answer(call: ToolHandler, method: str, params: object) -> Json:
    match method, params:
        case "initialize", {"protocolVersion": asked}:
            result: Json = {
                "protocolVersion": asked if asked in HANDSHAKE_REVISIONS else HANDSHAKE_REVISIONS[0],
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "wisp-telegram", "version": __version__},
            }
        case "ping", _:
            result = {}
        case "tools/list", _:
            result = {"tools": TOOLS}
        case "tools/call", {"name": str(name), **rest} if name in _CHECKERS:
            result = await _call_tool(call, name, rest.get("arguments") or {})
        case "initialize" | "tools/call", _:
            return _error(
                INVALID_PARAMS, "The parameters name no protocol version, or no tool that is known here."
            )
        case _:
            return _error(METHOD_NOT_FOUND, "There is no such method.")
    return {"result": result}


async def _call_tool(call: ToolHandler, name: str, arguments: object) -> Json:
    if isinstance(arguments, dict):
        # Models write null for what they leave out, and an id as a number.
        arguments = {key: value for key, value in arguments.items() if value is not None}
        if isinstance(arguments.get("chat"), int):
            arguments["chat"] = str(arguments["chat"])
    try:
        if fault := _CHECKERS[name].first_error(arguments):
            raise ToolError(fault)
        assert isinstance(arguments, dict)
        found = await call(name, {"limit": _LIMIT["default"], **arguments})
    except ToolError as error:
        return {"content": [{"type": "text", "text": str(error)}], "isError": True}
    return {"content": [{"type": "text", "text": jsontext.dumps(found)}], "structuredContent": found}


def _error(code: int, message: str) -> Json:
    return {"error": {"code": code, "message": message}}


def _read_line() -> bytes:
    """The next line, or the start of one that is too long. Empty at the end."""
    line = part = sys.stdin.buffer.readline(MAX_LINE_BYTES)
    while part and not part.endswith(b"\n"):
        part = sys.stdin.buffer.readline(MAX_LINE_BYTES)
    return line


def _write(id_: str | int | None, outcome: Json) -> None:
    print(json.dumps({"jsonrpc": "2.0", "id": id_, **outcome}), flush=True)
