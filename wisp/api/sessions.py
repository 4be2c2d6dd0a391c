"""Sessions and their history."""

import json

from wisp.api.access import may_use
from wisp.api.handler import Call, Parts, listing
from wisp.failures import invalid, not_found
from wisp.http.server import Response, json_response
from wisp.project.roots import resolve_root, root_for
from wisp.records.callers import Caller, name_of
from wisp.records.clock import now, rfc3339
from wisp.records.messages import Message, Role
from wisp.records.runs import Session
from wisp.runs.outcome import describe_usage
from wisp.runs.sessions import Arrival, SessionName
from wisp.store import sessions
from wisp.text.jsontext import Json

DEFAULT_ORIGIN = "desktop"


async def create_session(wisp: Parts, call: Call) -> Response:
    """A Session is found by its key alone, so the rest of the body is checked only to make one."""
    key = call.unchecked_body.get("externalKey") if isinstance(call.unchecked_body, dict) else None
    key = key if isinstance(key, str) else None
    async with wisp.sessions.key_lock(call.caller, key, Arrival()):
        if known := wisp.sessions.find(call.caller, key):
            return json_response(_view(known))
        body = call.body()
        if fork_of := body.pop("forkOf", None):
            session = await _fork(wisp, call.caller, body, fork_of)
        else:
            name = session_name(body)
            session = name.new_session(call.caller, await root_for(call.caller, name.project_root))
            await wisp.store.db.write(sessions.add(session))
    return json_response(_view(session), 201)


async def _fork(wisp: Parts, caller: Caller, fields: Json, fork_of: Json) -> Session:
    source = wisp.sessions.get(fork_of["sessionId"])
    if not may_use(caller, source):
        raise not_found("Session")
    if "projectRoot" in fields and await root_for(caller, fields["projectRoot"]) != source.project_root:
        raise invalid("A fork stays in its source's Project: leave projectRoot out.")
    inherited = {
        "projectRoot": source.project_root,
        "origin": source.origin,
        "title": source.title,
        "instructions": source.instructions,
        "metadata": source.metadata,
    }
    fork = session_name(inherited | fields).new_session(caller, source.project_root)
    # One at a time for each caller, or many would share a commit, and all other writes would wait for that.
    async with wisp.sessions.lock(f"forks of {caller.id}", Arrival()):
        return await wisp.sessions.add_fork(fork, source.id, fork_of.get("beforeRunId"), wisp.executor.caps)


def session_name(fields: Json) -> SessionName:
    if "forkOf" in fields:
        raise invalid("forkOf goes to POST /v1/sessions: make the fork there, and then send it the message.")
    if "projectRoot" not in fields:
        raise invalid("projectRoot is required.")
    return SessionName(
        fields["projectRoot"],
        fields.get("origin", DEFAULT_ORIGIN),
        fields.get("externalKey"),
        fields.get("title"),
        fields.get("instructions", ""),
        fields.get("metadata", {}),
    )


async def list_sessions(wisp: Parts, call: Call) -> Response:
    root = call.query.get("projectRoot")
    if root is not None:
        root = await resolve_root(root, must_exist=False)
    found, cursor = wisp.store.sessions.page(
        call.page(),
        call.query.get("origin"),
        root,
        call.caller.id or None,
        call.query["order"] == "updated",
        call.query.get("parentRunId"),
    )
    return listing("sessions", [_view(session) for session in found], cursor)


async def get_session(wisp: Parts, call: Call) -> Response:
    return json_response(_view(wisp.sessions.get(call.path["id"])))


async def update_session(wisp: Parts, call: Call) -> Response:
    session = wisp.sessions.get(call.path["id"])
    if "title" in (body := call.body()):
        await wisp.store.db.write(sessions.rename(session.id, body["title"], now()))
    return await get_session(wisp, call)


async def delete_session(wisp: Parts, call: Call) -> Response:
    await wisp.stopper.delete_session(call.path["id"])
    return Response(204)


async def get_history(wisp: Parts, call: Call) -> Response:
    session = wisp.sessions.get(call.path["id"])
    entries, cursor = wisp.store.history.page(call.page(call.query["order"] == "desc"), session.id)
    return listing("messages", [_message(*entry) for entry in entries], cursor)


def _message(id: str, run_id: str, message: Message) -> Json:
    role = Role.USER if message.role == Role.STEER else message.role
    view: Json = {"id": id, "runId": run_id, "role": role, "text": message.text}
    view["createdAt"] = rfc3339(message.created_at)
    if message.role == Role.STEER:
        view["steering"] = True
    if message.calls:
        view["toolCalls"] = [
            {"id": call.id, "name": call.name, "arguments": json.loads(call.arguments or "null")}
            for call in message.calls
        ]
    if message.call_id:
        view |= {"toolCallId": message.call_id, "ok": not message.failed}
    elif message.failed:
        view["stopped"] = True
    return view


def _view(session: Session) -> Json:
    return {
        "id": session.id,
        "projectRoot": session.project_root,
        "origin": session.origin,
        "externalKey": session.external_key,
        "title": session.title,
        "tainted": bool(session.tainted_by),
        "taintedBy": session.tainted_by._asdict() if session.tainted_by else None,
        "token": name_of(session.creator) if session.creator else None,
        "parentRunId": session.parent_run_id,
        "instructions": session.instructions or None,
        "metadata": session.metadata,
        "usage": describe_usage(session.usage),
        "createdAt": rfc3339(session.created_at),
        "updatedAt": rfc3339(session.updated_at),
    }
