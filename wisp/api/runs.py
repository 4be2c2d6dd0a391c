"""Starting, cancelling and watching Runs."""

import re

from wisp.api import run_requests
from wisp.api.access import may_read
from wisp.api.app import Call, Parts, listing
from wisp.failures import Refusal, forbidden, invalid, not_found
from wisp.http import sse
from wisp.http.server import Deferred, Response, Stream, json_response
from wisp.project.roots import resolve_root
from wisp.records.callers import OWNER
from wisp.records.runs import Mode, Run, Status
from wisp.runs.outcome import describe_run
from wisp.runs.sessions import Arrival
from wisp.runs.waits import Receipt
from wisp.store.inbox import PREVIEW_CHARS
from wisp.text.jsontext import Json
from wisp.text.sanitize import clip

_NUMBER = re.compile(r"[0-9]{1,18}")


async def create_run(wisp: Parts, call: Call) -> Response | Deferred:
    try:
        request = run_requests.parse(call, wisp.config)
    except Refusal:
        if not (receipt := await wisp.starter.repeat(call.caller, run_requests.key_of(call), Arrival())):
            raise
    else:
        receipt = await wisp.starter.start(request)
    return await _answer(wisp, receipt, call.unchecked_body)


create_run_and_session = create_run


async def retry_run(wisp: Parts, call: Call) -> Response | Deferred:
    body = call.body()
    return await _answer(wisp, await wisp.starter.retry(find_run(wisp, call), call.caller), body)


async def confirm_call(wisp: Parts, call: Call) -> Response | Deferred:
    body = call.body()
    if call.caller is not OWNER and body["decision"] not in ("approve", "deny"):
        raise forbidden("Only the owner's decision can write a Rule: approve or deny the call.")
    run, wait_id = find_run(wisp, call), call.path["confirmationId"]
    receipt = await wisp.waits.decide(run, wait_id, body["decision"], body.get("reason"), call.caller)
    return await _answer(wisp, receipt, body if may_read(call.caller, run) else {"wait": False}, decider=True)


async def _answer(wisp: Parts, receipt: Receipt, body: Json, decider: bool = False) -> Response | Deferred:
    headers = (("Idempotent-Replayed", "true"),) if receipt.replayed else ()
    if body.get("wait") is False:
        run = await receipt.accepted()
        return json_response(
            {"runId": run.id, "sessionId": run.session_id, "status": run.status}, 202, headers
        )

    async def respond() -> Response:
        if receipt.run.mode == Mode.WEBHOOK and not decider:  # someone else is asked
            run = await wisp.waits.until_ended(receipt)
        else:
            run = await wisp.waits.until_ended_or_parked(receipt)
        if run.ended_at and run.outcome:
            return Response(200, run.outcome.encode(), headers=headers)
        return json_response(describe_run(run, wisp.store.calls.waiting(run)), 200, headers)

    return await respond() if receipt.run.ended_at else Deferred(respond)


async def cancel_runs(wisp: Parts, call: Call) -> Response:
    return _cancelled(await wisp.stopper.cancel_session(call.path["id"]))


async def cancel_run(wisp: Parts, call: Call) -> Response:
    return _cancelled(await wisp.stopper.cancel_run(find_run(wisp, call)))


def _cancelled(run_ids: list[str] | None) -> Response:
    return Response(204) if run_ids is None else json_response({"runIds": run_ids}, 202)


async def list_runs(wisp: Parts, call: Call) -> Response:
    root = (
        await resolve_root(call.query["changedIn"], False, "changedIn") if "changedIn" in call.query else None
    )
    filters = call.query.get("sessionId"), call.query.get("status"), root
    found, cursor = wisp.store.runs.page(call.page(), *filters, call.caller)
    # On a full disk, a Run that is parked there may have ended in memory, and then holds its answer.
    visible = (run for run in found if run.status == Status.PARKED or may_read(call.caller, run))
    return listing("runs", [_view(wisp, call, run) for run in visible], cursor)


async def get_run(wisp: Parts, call: Call) -> Response:
    return json_response(_view(wisp, call, find_run(wisp, call)))


def _view(wisp: Parts, call: Call, run: Run) -> Json:
    store = wisp.store
    waiting = store.calls.waiting(run) if run.status == Status.PARKED else []
    if run.status == Status.PARKED and not waiting:  # its last wait has ended since its row was read
        run = run._replace(status=Status.RUNNING)
    view = describe_run(run, waiting)
    if not may_read(call.caller, run):  # it may decide, but cannot look up where the calls would run
        session = store.sessions.get(run.session_id)
        view["projectRoot"] = session.project_root if session else ""
    elif run.status == Status.QUEUED:
        if preview := store.inbox.preview(run.turn_id):
            view["input"] = preview
        elif opening := store.history.opening_message(run):
            view["input"] = clip(opening.text, PREVIEW_CHARS)
    return view


async def get_diagnostics(wisp: Parts, call: Call) -> Response:
    if not (diagnostics := find_run(wisp, call).diagnostics):
        raise Refusal(404, "not_found", "This Run has no diagnostics: no error from the proxy ended it.")
    return Response(200, diagnostics.encode())


async def stream_events(wisp: Parts, call: Call) -> Response:
    after, events = call.headers.get("last-event-id") or "0", wisp.executor.event_log(find_run(wisp, call))
    if not _NUMBER.fullmatch(after) or int(after) >= events.next_id:  # or it would miss the final event
        raise invalid("Last-Event-ID must be the id of one of this Run's events.")
    include = call.query.get("include", "").split(",")
    stream = Stream(events.follow(int(after), include), sse.KEEP_ALIVE)
    return Response(200, stream, "text/event-stream; charset=utf-8", (("Cache-Control", "no-store"),))


def find_run(wisp: Parts, call: Call) -> Run:
    if not (run := wisp.store.runs.get(call.path["id"])):
        raise not_found("Run")
    return run
