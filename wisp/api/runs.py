"""Starting, cancelling and watching Runs."""

import json
import re

import anyio

from wisp.api.access import may_read
from wisp.api.app import Call, Parts, listing
from wisp.api.content import convert
from wisp.api.sessions import DEFAULT_ORIGIN, external_key, find_named, naming, new_session
from wisp.config import RESERVED_PARAMS
from wisp.failures import Refusal, forbidden, invalid, not_found
from wisp.http import sse
from wisp.http.server import Deferred, Response, Stream, json_response
from wisp.project.folder import FolderError
from wisp.records.callers import OWNER
from wisp.records.messages import Content
from wisp.records.runs import Mode, Run, Session, Status
from wisp.runs import confirmations
from wisp.runs.executor import RunRequest, Ticket, require_project
from wisp.runs.lifecycle import describe_run
from wisp.text.jsontext import Json, dumps, without_nulls
from wisp.text.sanitize import clip

MAX_OPTION_BYTES = 64 * 2**10
MAX_SHOWN_INPUT_CHARS = 16_384

_NUMBER = re.compile(r"[0-9]{1,18}")


async def create_run(wisp: Parts, call: Call) -> Response | Deferred:
    request = _request(call, session_id := call.path["id"])
    async with wisp.executor.arrivals(session_id):
        if not (ticket := await _replay(wisp, request)):
            await _check(wisp, call, request)
            ticket = await _start(wisp, request, wisp.executor.session(session_id))
    return await _answer(wisp, ticket, call.unchecked_body)


async def create_run_and_session(wisp: Parts, call: Call) -> Response | Deferred:
    fields = (
        without_nulls(call.unchecked_body.get("session")) if isinstance(call.unchecked_body, dict) else None
    )
    request = _request(call, {"origin": DEFAULT_ORIGIN} | fields if isinstance(fields, dict) else {})
    async with naming(wisp, call, key := external_key(fields)):
        if not (ticket := await _replay(wisp, request)):
            body = await _check(wisp, call, request)
            if known := find_named(wisp, call, key):
                async with wisp.executor.arrivals(known.id):
                    ticket = await _start(wisp, request, wisp.executor.session(known.id))
            else:
                ticket = await _start(wisp, request, await new_session(call, body["session"]), is_new=True)
                await ticket.accepted()
    return await _answer(wisp, ticket, call.unchecked_body)


def _request(call: Call, session: str | Json) -> RunRequest:
    """The body is not checked yet, so any field may hold anything."""
    raw = call.unchecked_body if isinstance(call.unchecked_body, dict) else {}
    body = without_nulls(raw)
    options = {"limits": body["limits"]} if body.get("limits", {}) != {} else {}
    # Inside these two, a null means something.
    if "outputSchema" in body:
        options["outputSchema"] = raw["outputSchema"]
    if "modelParams" in body and raw["modelParams"] != {}:
        options["modelParams"] = raw["modelParams"]
    return RunRequest(
        caller=call.caller,
        key=key if isinstance(key := body.get("idempotencyKey"), str) else None,
        session=session,
        input=body.get("input"),
        skill=body.get("skill"),
        arguments=body.get("arguments"),
        model_preference=body.get("modelPreference"),
        mode=body.get("confirmationMode", Mode.POLICY),
        arguments_author=body.get("argumentsAuthor", "owner"),
        options=options or None,
    )


async def _replay(wisp: Parts, request: RunRequest) -> Ticket | None:
    """The key comes before every other check, so that a repeat is answered whatever has changed since."""
    if request.key:
        await wisp.executor.flush()
    return wisp.executor.find_by_key(request)


async def _check(wisp: Parts, call: Call, request: RunRequest) -> Json:
    body = call.body()
    if ("input" in body) == ("skill" in body):
        raise invalid("Send exactly one of input and skill.")
    for name in ("arguments", "argumentsAuthor"):
        if name in body and "skill" not in body:
            raise invalid(f"{name} goes with skill, not with input.")
    if request.options:
        await _check_options(wisp, call, request.options)
    return body


async def _check_options(wisp: Parts, call: Call, options: Json) -> None:
    for name, value in options.items():
        if len(dumps(value).encode()) > MAX_OPTION_BYTES:
            raise invalid(f"{name} is over {MAX_OPTION_BYTES // 2**10} KiB.")
    if params := options.get("modelParams"):
        if call.caller is not OWNER:
            raise forbidden("modelParams needs the owner's token.")
        if reserved := params.keys() & RESERVED_PARAMS[wisp.config.proxy_api]:
            raise invalid(f"modelParams cannot set {min(reserved)}, which Wisp fills in.")
    if "outputSchema" in options:
        from wisp.tools.output.checker import parameters_for

        await parameters_for(options["outputSchema"], call.caller.id)


async def _start(wisp: Parts, request: RunRequest, session: Session, is_new: bool = False) -> Ticket:
    content = await _content(wisp, request, session)
    if not request.caller.trusted:
        content = content._replace(third_party=True)
    return wisp.executor.submit(request, session, content, is_new)


async def _content(wisp: Parts, request: RunRequest, session: Session) -> Content:
    """The message that opens the turn."""
    if isinstance(request.input, str) and request.input.strip():
        return Content(request.input)
    require_project(session)
    if request.skill is not None:
        project = await wisp.projects.read(session.project_root)
        for skill in project.skills:
            if skill.name == request.skill.removeprefix("/"):
                has_files = await anyio.to_thread.run_sync(skill.has_files, session.project_root)
                arguments = request.arguments or ""
                if third_party := bool(arguments) and request.arguments_author == "third_party":
                    arguments = (
                        await convert([{"type": "text", "text": arguments, "author": "third_party"}])
                    ).text
                return Content(skill.message(arguments, name_folder=has_files), (), third_party)
        untrusted = any(warning["code"] == "instructions_untrusted" for warning in project.warnings)
        advice = (
            ", or has been changed: see `wisp projects trust`" if untrusted else ": see `wisp skills list`"
        )
        raise Refusal(400, "unknown_skill", f"skill is not one of this Project's{advice}.")
    if isinstance(request.input, list):
        content = await convert(request.input)
        if content.text.strip():
            return content
    raise invalid("input must not be empty.")


async def retry_run(wisp: Parts, call: Call) -> Response | Deferred:
    body = call.body()
    async with wisp.executor.arrivals(_find(wisp, call).session_id):
        await wisp.executor.flush()
        ticket = wisp.executor.retry(_find(wisp, call), call.caller)
    return await _answer(wisp, ticket, body)


async def confirm_call(wisp: Parts, call: Call) -> Response | Deferred:
    body = call.body()
    decision = call.path["confirmationId"], body["decision"], body.get("reason"), call.caller
    if call.caller is not OWNER and body["decision"] not in ("approve", "deny"):
        raise forbidden("Only the owner's decision can write a Rule: approve or deny the call.")
    run = _find(wisp, call)
    ticket = await confirmations.decide(wisp.store, wisp.executor, wisp.tools, run, *decision)
    return await _answer(wisp, ticket, body if may_read(call.caller, run) else {"wait": False}, decider=True)


async def _answer(wisp: Parts, ticket: Ticket, body: Json, decider: bool = False) -> Response | Deferred:
    headers = (("Idempotent-Replayed", "true"),) if ticket.replayed else ()
    if body.get("wait") is False:
        run = await ticket.accepted()
        receipt = {"runId": run.id, "sessionId": run.session_id, "status": run.status}
        return json_response(receipt, 202, headers)

    async def respond() -> Response:
        run = await ticket.answer()
        if run.mode == Mode.WEBHOOK and not decider:
            run = await wisp.executor.through_parks(run)
        if run.ended_at and run.outcome:
            return Response(200, run.outcome.encode(), headers=headers)
        return json_response(describe_run(run), 200, headers)

    return await respond() if ticket.has_ended else Deferred(respond)


async def cancel_runs(wisp: Parts, call: Call) -> Response:
    session = wisp.executor.session(call.path["id"])
    return await _cancelled(wisp, session.id, await wisp.executor.cancel(session.id))


async def cancel_run(wisp: Parts, call: Call) -> Response:
    run = _find(wisp, call)
    stopped = await wisp.executor.cancel(run.session_id, lambda each: each.id == run.id)
    return await _cancelled(wisp, run.session_id, stopped)


async def _cancelled(wisp: Parts, session_id: str, stopped: list[str]) -> Response:
    if wisp.store.runs.may_be_parked_on_disk(session_id):
        await wisp.store.db.flush()
    return json_response({"runIds": stopped}, 202) if stopped else Response(204)


async def list_runs(wisp: Parts, call: Call) -> Response:
    filters = call.query.get("sessionId"), call.query.get("status")
    found, cursor = wisp.store.runs.page(call.page(), *filters, call.caller)
    # On a full disk, a Run that is parked there may have ended in memory, and then holds its answer.
    visible = (run for run in found if run.status == Status.PARKED or may_read(call.caller, run))
    return listing("runs", [_view(wisp, call, run) for run in visible], cursor)


async def get_run(wisp: Parts, call: Call) -> Response:
    return json_response(_view(wisp, call, _find(wisp, call)))


def _view(wisp: Parts, call: Call, run: Run) -> Json:
    view = describe_run(run)
    if not may_read(call.caller, run):  # it may decide, but cannot look up where the calls would run
        session = wisp.store.sessions.get(run.session_id)
        view["projectRoot"] = session.project_root if session else ""
    elif run.status == Status.QUEUED and (
        message := wisp.store.runs.waiting_message(run.turn_id) or wisp.store.history.opening_message(run)
    ):
        view["input"] = clip(message.text, MAX_SHOWN_INPUT_CHARS)
    return view


async def get_diagnostics(wisp: Parts, call: Call) -> Response:
    if not (diagnostics := _find(wisp, call).diagnostics):
        raise Refusal(404, "not_found", "This Run has no diagnostics: no error from the proxy ended it.")
    return Response(200, diagnostics.encode())


async def get_artifact(wisp: Parts, call: Call) -> Response:
    run, index = _find(wisp, call), call.path["index"]
    artifacts = json.loads(run.outcome or "")["artifacts"]
    if not _NUMBER.fullmatch(index) or int(index) >= len(artifacts):
        raise not_found("artifact")
    folder = wisp.projects.folder(wisp.executor.session(run.session_id).project_root)
    try:
        data = await anyio.to_thread.run_sync(folder.read_bytes, artifacts[int(index)])
    except FolderError as error:
        if error.missing:
            raise Refusal(404, "not_found", "The artifact's file no longer exists.") from None
        raise Refusal(403, "artifact_refused", "The file tools may not read that path now.") from None
    return Response(200, data, "application/octet-stream", (("X-Content-Type-Options", "nosniff"),))


async def stream_events(wisp: Parts, call: Call) -> Response:
    after, events = call.headers.get("last-event-id") or "0", wisp.executor.events(_find(wisp, call))
    if not _NUMBER.fullmatch(after) or int(after) >= events.next_id:  # or it would miss the final event
        raise invalid("Last-Event-ID must be the id of one of this Run's events.")
    stream = Stream(events.follow(int(after)), sse.KEEP_ALIVE)
    return Response(200, stream, "text/event-stream; charset=utf-8", (("Cache-Control", "no-store"),))


def _find(wisp: Parts, call: Call) -> Run:
    if not (run := wisp.store.runs.get(call.path["id"])):
        raise not_found("Run")
    return run
