"""One Telegram account through Telethon: what each of the Connector's tools does."""

import asyncio
import logging
import re
import struct
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import telethon  # type: ignore[import-untyped, import-not-found, unused-ignore]
from telethon import errors, functions, sessions, types, utils

from wisp import __version__
from wisp.failures import ToolError, WispError
from wisp.text.jsontext import Json

API_ID, API_HASH, SESSION = "TELEGRAM_API_ID", "TELEGRAM_API_HASH", "TELEGRAM_SESSION"
TIMEOUT_SECONDS = 60
# When Telegram asks for a wait of up to this long, a read waits. A longer one is reported to the model.
MAX_FLOOD_WAIT_SECONDS = 10

_SIGN_IN = "remove this Connector and run `wisp connectors add telegram`"
_SIGNED_OUT = f"Telegram has ended this sign-in: {_SIGN_IN}."
_SIGN_OUTS = (errors.UnauthorizedError, errors.AuthKeyDuplicatedError, errors.AuthKeyNotFound)
_NotAcceptable = errors.AuthKeyError  # Telethon's name for every error 406, though few are about the key
# After any other error, it is not known whether Telegram acted.
_REFUSALS = (errors.BadRequestError, errors.ForbiddenError, errors.FloodError, _NotAcceptable, *_SIGN_OUTS)
_READS = (
    functions.contacts.ResolveUsernameRequest,
    functions.messages.GetDialogsRequest,
    functions.messages.GetHistoryRequest,
    functions.messages.SearchGlobalRequest,
    functions.messages.SearchRequest,
)
# Telegram's own accounts, which send login codes: its service notifications, and "Verification Codes".
_CODE_SENDERS = {777000, 489000}
_SKIPPED_DIALOG = SimpleNamespace(peer=types.PeerUser(0), top_message=0)


class _TelegramClient(telethon.TelegramClient):  # type: ignore[misc]
    async def __call__(self, request: Any, *args: Any, **options: Any) -> Any:
        if isinstance(request, functions.messages.SearchGlobalRequest) and request.offset_rate is None:
            # The last page had no `next_rate`. Telegram then takes the date of that page's last message,
            # which Telethon has put in `offset_date`.
            request.offset_rate = int(request.offset_date.timestamp())
        while True:  # within TIMEOUT_SECONDS
            try:
                result = await super().__call__(request, *args, **options)
                break
            except errors.FloodWaitError as error:
                if not isinstance(request, _READS) or error.seconds > MAX_FLOOD_WAIT_SECONDS:
                    raise
                await asyncio.sleep(error.seconds)
        if isinstance(request, functions.messages.GetDialogsRequest):
            # Telethon fails on the row of a community or a folder, and skips that of an unknown user.
            # So the row is replaced, not removed: Telethon takes a short page for the last one.
            result.dialogs = [
                row if isinstance(row, types.Dialog) else _SKIPPED_DIALOG for row in result.dialogs
            ]
        return result


def new_client(session: str, api_id: int, api_hash: str, **options: Any) -> Any:
    logging.disable()  # Telethon's log lines can quote messages, and this process has none of its own
    return _TelegramClient(
        sessions.StringSession(session),
        api_id,
        api_hash,
        device_model="Wisp",  # its name in Telegram's list of devices
        app_version=__version__,
        receive_updates=False,
        connection_retries=1,
        flood_sleep_threshold=0,
        raise_last_call_error=True,
        **options,
    )


def explain(error: BaseException) -> str:
    """A sentence for a failed request. An error's own text may quote the request, so its type is used."""
    if isinstance(error, errors.FloodError) and hasattr(error, "seconds"):
        return f"Telegram asks for a wait of {error.seconds} seconds."
    if isinstance(error, errors.RPCError):
        # Only errors that Telethon has no class for keep Telegram's own code.
        generic = type(error).__module__ == errors.RPCError.__module__
        return f"Telegram answered {error.message if generic else type(error).__name__}."
    if isinstance(error, OSError | EOFError | asyncio.CancelledError):
        return "Telegram could not be reached, or stopped answering."
    return f"The request to Telegram failed ({type(error).__name__})."


class Account:
    """Connects on first use, and again after a fault."""

    def __init__(self, env: Mapping[str, str]) -> None:
        try:
            self._api = int(env[API_ID]), env[API_HASH].strip()
            self._session = env[SESSION].strip()
            if not (all(self._api) and sessions.StringSession(self._session).auth_key):
                raise ValueError
        except (KeyError, ValueError, struct.error):
            raise WispError(f"{API_ID}, {API_HASH} or {SESSION} is missing or damaged: {_SIGN_IN}.") from None
        self._client: Any = None
        self._me: Any = None
        self._peers: dict[int, Any] = {}
        self._lock = asyncio.Lock()  # one call at a time, since a failed call drops the connection
        self._sending = False

    async def call(self, tool: str, arguments: Json) -> Json:
        """Run a tool on checked arguments. Raises ToolError."""
        tools = {
            "list_chats": self._list_chats,
            "read_messages": self._find_messages,
            "search_messages": self._find_messages,
            "send_message": self._send_message,
        }
        async with self._lock:
            self._sending = False
            try:
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    await self._connect()
                    return await tools[tool](arguments)
            except ToolError:
                raise
            except (Exception, asyncio.CancelledError) as error:
                refused = isinstance(error, _REFUSALS)
                if not refused:
                    await self.disconnect()  # so that nothing left in a queue goes out later
                # Telethon also cancels what is pending when it loses a connection.
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                message = _SIGNED_OUT if isinstance(error, _SIGN_OUTS) else explain(error)
                if self._sending and not refused:
                    message += " The message may have been sent: read the chat before sending it again."
                elif tool == "send_message":
                    message += " Nothing was sent."
                raise ToolError(message) from None

    async def disconnect(self) -> None:
        client, self._client, self._me = self._client, None, None
        if client:
            await client.disconnect()

    async def _connect(self) -> None:
        if self._me and self._client.is_connected():
            return
        await self.disconnect()
        # Left to itself, Telethon repeats a request after an error or a reconnection.
        self._client = new_client(self._session, *self._api, request_retries=0, auto_reconnect=False)
        await self._client.connect()
        self._me = await self._client.get_me()
        if not self._me:
            raise ToolError(_SIGNED_OUT)

    async def _list_chats(self, arguments: Json) -> Json:
        query = arguments.get("query", "").removeprefix("@").casefold()
        chats: list[Json] = []
        async for dialog in self._client.iter_dialogs(ignore_migrated=True):
            self._peers[dialog.id] = dialog.input_entity
            if dialog.id in _CODE_SENDERS:
                continue
            chat = _describe_peer(dialog.id, dialog.entity)
            if any(query in chat.get(key, "").casefold() for key in ("name", "username")):
                kind = "user" if dialog.is_user else "group" if dialog.is_group else "channel"
                chats.append(chat | {"kind": kind, "unread": dialog.unread_count})
            if len(chats) == arguments["limit"]:
                break
        return {"chats": chats}

    async def _find_messages(self, arguments: Json) -> Json:
        peer = await self._peer(arguments["chat"]) if "chat" in arguments else None
        if getattr(peer, "user_id", None) in _CODE_SENDERS:
            raise ToolError("Telegram's own messages hold login codes, so they cannot be read here.")
        wanted = limit = int(arguments["limit"])
        while True:  # a page that came short would tell that a search had matched a code
            found = await self._client.get_messages(
                peer, limit=limit, offset_id=int(arguments.get("beforeId", 0)), search=arguments.get("query")
            )
            messages = [message for message in found if not _may_hold_login_code(message)]
            if len(messages) >= wanted or len(found) < limit:
                return {"messages": [_describe_message(message, self._me) for message in messages[:wanted]]}
            limit *= 2

    async def _send_message(self, arguments: Json) -> Json:
        peer = await self._peer(arguments["chat"])
        self._sending = True
        message = await self._client.send_message(
            peer,
            arguments["text"],
            reply_to=int(arguments.get("replyTo", 0)) or None,
            parse_mode=None,
            link_preview=False,
        )
        return {"sent": True, "id": message.id if message else None, "fromMe": True}

    async def _peer(self, chat: str) -> Any:
        """Not Telethon's own lookup, which matches display names and can take a group's id for a user's."""
        chat = chat.strip()
        if chat == "me":
            return types.InputPeerSelf()
        if re.fullmatch(r"@\w{1,32}", chat, re.ASCII):
            found = await self._client(functions.contacts.ResolveUsernameRequest(chat[1:]))
            for entity in (*found.users, *found.chats):
                if utils.get_peer_id(entity) == utils.get_peer_id(found.peer):
                    return self._peers.setdefault(utils.get_peer_id(entity), utils.get_input_peer(entity))
        if re.fullmatch(r"-?[0-9]{1,19}", chat):
            if int(chat) in self._peers:
                return self._peers[int(chat)]
            async for dialog in self._client.iter_dialogs():
                self._peers[dialog.id] = dialog.input_entity
                if dialog.id == int(chat):
                    return dialog.input_entity
        raise ToolError("There is no such chat. Give an id from list_chats, an @username, or me.")


def _may_hold_login_code(message: Any) -> bool:
    origin = message.fwd_from and message.fwd_from.from_id
    return bool(_CODE_SENDERS & {message.chat_id, message.sender_id, origin and utils.get_peer_id(origin)})


def _describe_message(message: Any, me: Any) -> Json:
    # In a private chat, the owner's messages carry no sender.
    sender_id = message.sender_id or (me.id if message.out else None)
    sent_by_me = bool(message.out) or sender_id == me.id
    author = _original_author(message.forward) if message.forward else None
    by_bot = message.via_bot_id or message.via_business_bot_id
    fields = {
        "id": message.id,
        "chat": _describe_peer(message.chat_id, message.chat),
        "date": message.date and message.date.strftime("%Y-%m-%dT%H:%M:%SZ"),
        # A message that the owner forwarded, or sent through a bot, was written by someone else.
        "fromMe": sent_by_me and not by_bot and (author is None or author.get("id") == str(me.id)),
        "sender": sender_id and _describe_peer(sender_id, me if sender_id == me.id else message.sender),
        "forwardedFrom": author,
        "viaBot": True if by_bot else None,
        "replyTo": message.reply_to_msg_id,
        "media": _kind(message.media or message.rich_message, "MessageMedia"),
        "event": _kind(message.action, "MessageAction"),
        "text": message.message or "",
    }
    return {name: value for name, value in fields.items() if value is not None}


def _original_author(forward: Any) -> Json:
    if not forward.from_id:  # the author keeps the account private, and Telegram gives a name alone
        return {"name": forward.from_name or ""}
    signature = {"signature": forward.post_author} if forward.post_author else {}
    return _describe_peer(utils.get_peer_id(forward.from_id), forward.sender or forward.chat) | signature


def _describe_peer(marked_id: int, entity: Any) -> Json:
    party = {"id": str(marked_id), "name": utils.get_display_name(entity)}
    # An account with several usernames has them in a list, and none in `username`.
    listed = (each.username for each in getattr(entity, "usernames", None) or () if each.active)
    username = getattr(entity, "username", None) or next(listed, None)
    return party | {"username": f"@{username}"} if username else party


def _kind(part: object, prefix: str) -> str | None:
    return None if part is None else type(part).__name__.removeprefix(prefix)
