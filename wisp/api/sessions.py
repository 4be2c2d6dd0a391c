"""Sessions and their history."""

import json
from contextlib import AbstractAsyncContextManager, nullcontext

from wisp.api.app import Call, Parts, listing, resolve_root
from wisp.failures import Refusal
from wisp.http.server import Response, json_response
from wisp.records.callers import name_of
from wisp.records.clock import new_id, now, rfc3339
from wisp.records.messages import Message
from wisp.records.runs import Session
from wisp.store import sessions
from wisp.text.jsontext import Json

DEFAULT_ORIGIN = "desktop"


async def create_session(wisp: Parts, call: Call) -> Response:
    key = external_key(call.unchecked_body)
    async with naming(wisp, call, key):
        if known := find_named(wisp, call, key):
            return json_response(_view(known))
        await wisp.store.db.write(sessions.add(session := await new_session(call, call.body())))
    return json_response(_view(session), 201)


def external_key(unchecked: object) -> str | None:
    key = unchecked.get("externalKey") if isinstance(unchecked, dict) else None
    return key if isinstance(key, str) else None


def naming(wisp: Parts, call: Call, key: str | None) -> AbstractAsyncContextManager[None]:
    """Held from looking a key up until its Session is on disk, so that racing callers meet in one Session."""
    return wisp.executor.arrivals((call.caller.id, key)) if key else nullcontext()


def find_named(wisp: Parts, call: Call, key: str | None) -> Session | None:
    if not key:
        return None
    session = wisp.store.sessions.with_key(call.caller.id, key)
    if session is None and wisp.store.sessions.is_retired(call.caller.id, key):
        raise Refusal(410, "session_deleted", "This externalKey's Session was deleted: use a new key.")
    return session


async def new_session(call: Call, fields: Json) -> Session:
    root, origin, at = await call.project(fields["projectRoot"]), fields.get("origin", DEFAULT_ORIGIN), now()
    key, title = fields.get("externalKey"), fields.get("title")
    return Session(new_id("ses"), root, origin, key, title, at, at, creator=call.caller.id)


async def list_sessions(wisp: Parts, call: Call) -> Response:
    root = call.query.get("projectRoot")
    if root is not None:
        root = await resolve_root(root, must_exist=False)
    found, cursor = wisp.store.sessions.page(
        call.page(), call.query.get("origin"), root, call.caller.id or None
    )
    return listing("sessions", [_view(session) for session in found], cursor)


async def get_session(wisp: Parts, call: Call) -> Response:
    return json_response(_view(wisp.executor.session(call.path["id"])))


async def update_session(wisp: Parts, call: Call) -> Response:
    session = wisp.executor.session(call.path["id"])
    if "title" in (body := call.body()):
        await wisp.store.db.write(sessions.rename(session.id, body["title"], now()))
    return await get_session(wisp, call)


async def delete_session(wisp: Parts, call: Call) -> Response:
    await wisp.executor.delete(call.path["id"])
    return Response(204)


async def get_history(wisp: Parts, call: Call) -> Response:
    session = wisp.executor.session(call.path["id"])
    entries, cursor = wisp.store.history.page(call.page(call.query["order"] == "desc"), session.id)
    return listing("messages", [_message(*entry) for entry in entries], cursor)


def _message(id: str, run_id: str, message: Message) -> Json:
    view: Json = {"id": id, "runId": run_id, "role": message.role, "text": message.text}
    view["createdAt"] = rfc3339(message.created_at)
    if message.calls:
        view["toolCalls"] = [
            {"id": call.id, "name": call.name, "arguments": json.loads(call.arguments or "null")}
            for call in message.calls
        ]
    if message.call_id:
        view |= {"toolCallId": message.call_id, "ok": not message.failed}
    return view


def _view(session: Session) -> Json:
    return {
        "id": session.id,
        "projectRoot": session.project_root,
        "origin": session.origin,
        "externalKey": session.external_key,
        "title": session.title,
        "tainted": bool(session.tainted),
        "token": name_of(session.creator) if session.creator else None,
        "createdAt": rfc3339(session.created_at),
        "updatedAt": rfc3339(session.updated_at),
    }
