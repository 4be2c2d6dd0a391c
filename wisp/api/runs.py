"""Starting, cancelling and watching Runs."""

from wisp.api import run_requests
from wisp.api.access import may_read
from wisp.api.caps import REPLAYED
from wisp.api.handler import Call, Parts, listing
from wisp.failures import Refusal, invalid, not_found
from wisp.http.server import Deferred, Response, json_response
from wisp.project.roots import resolve_root
from wisp.records.callers import Scope
from wisp.records.clock import parse_rfc3339
from wisp.records.runs import Mode, Run, Status
from wisp.runs.outcome import as_joined, describe_run, for_monitor
from wisp.runs.sessions import Arrival
from wisp.runs.waits import Receipt
from wisp.store.inbox import PREVIEW_CHARS
from wisp.store.runs import RunFilter
from wisp.store.tokens import DAY_MS
from wisp.text.jsontext import Json
from wisp.text.sanitize import clip


async def create_run(wisp: Parts, call: Call) -> Response | Deferred:
    try:
        request = run_requests.parse(call, wisp.channel.config)
    except Refusal:
        if not (receipt := await wisp.starter.repeat(call.caller, run_requests.key_of(call), Arrival())):
            raise
    else:
        receipt = await wisp.starter.start(request)
    return await answer(wisp, receipt, call.unchecked_body)


create_run_and_session = create_run


async def retry_run(wisp: Parts, call: Call) -> Response | Deferred:
    body = call.body()
    return await answer(wisp, await wisp.starter.retry(named_run(wisp, call), call.caller), body)


async def answer(wisp: Parts, receipt: Receipt, body: Json, decider: bool = False) -> Response | Deferred:
    headers = (REPLAYED,) if receipt.replayed else ()
    if body.get("wait") is False:
        run = await receipt.accepted()
        view = {"runId": run.id, "sessionId": run.session_id, "status": run.status}
        return json_response(as_joined(view, receipt.steer) if receipt.steer else view, 202, headers)

    async def respond() -> Response:
        if receipt.run.mode == Mode.WEBHOOK and not decider:  # someone else is asked
            run, _, _, steer = await wisp.waits.until_ended(receipt, or_handover=True)
        else:
            run, _, _, steer = await wisp.waits.until_ended_or_parked(receipt)
        if run.ended_at and run.outcome and not steer:
            return Response(200, run.outcome.encode(), headers=headers)
        view = describe_run(run, wisp.store.calls.waiting(run))
        return json_response(as_joined(view, steer) if steer else view, 200, headers)

    return await respond() if receipt.run.ended_at else Deferred(respond)


async def cancel_runs(wisp: Parts, call: Call) -> Response:
    return _cancelled(await wisp.stopper.cancel_session(call.path["id"], call.body().get("keep", False)))


async def cancel_run(wisp: Parts, call: Call) -> Response:
    return _cancelled(await wisp.stopper.cancel_run(find_run(wisp, call), call.body().get("keep", False)))


def _cancelled(run_ids: list[str] | None) -> Response:
    return Response(204) if run_ids is None else json_response({"runIds": run_ids}, 202)


async def list_runs(wisp: Parts, call: Call) -> Response:
    if (root := call.query.get("changedIn")) is not None:
        root = await resolve_root(root, must_exist=False, field="changedIn")
    wanted = RunFilter(
        session_id=call.query.get("sessionId"),
        status=call.query.get("status"),
        parent_run_id=call.query.get("parentRunId"),
        changed_in=root,
        token=call.query.get("token"),
        since=_bound(call, "since"),
        before=_bound(call, "until", whole_day=True),
    )
    if wanted.since is not None and wanted.before is not None and wanted.since > wanted.before:
        raise invalid("since must not be after until.")
    found, cursor = await wisp.store.runs.page(call.page(), wanted, call.caller)
    views = []
    for run in found:
        # Asked again of each: on a full disk, a Run that is parked there may have ended in memory.
        if may_read(call.caller, run) or wisp.access.may_decide(call.caller, run):
            views.append(_view(wisp, call, run))
        elif Scope.MONITOR in call.caller.scopes:
            views.append(for_monitor(_view(wisp, call, run)))
    return listing("runs", views, cursor)


def _bound(call: Call, name: str, whole_day: bool = False) -> int | None:
    """A time, or a UTC day's start. With `whole_day`, a day's end."""
    if (text := call.query.get(name)) is None:
        return None
    is_day = len(text) == len("2026-01-31")
    if (moment := parse_rfc3339(f"{text}T00:00:00Z" if is_day else text)) is None:
        raise invalid(f"{name} must be a UTC day like 2026-01-31, or a time like 2026-01-31T18:00:00Z.")
    return moment + DAY_MS if is_day and whole_day else moment


async def get_run(wisp: Parts, call: Call) -> Response:
    return json_response(_view(wisp, call, named_run(wisp, call)))


def _view(wisp: Parts, call: Call, run: Run) -> Json:
    store = wisp.store
    if (host := store.runs.standing_for(run)) is not run:
        return as_joined(_view(wisp, call, host), run)
    waiting = store.calls.waiting(run) if run.status == Status.PARKED else []
    if run.status == Status.PARKED and not waiting:  # its last wait has ended since its row was read
        run = run._replace(status=Status.RUNNING)
    view = describe_run(run, waiting)
    if not may_read(call.caller, run):  # it may decide, but cannot look up where the calls would run
        session = store.sessions.get(run.session_id)
        view["projectRoot"] = session.project_root if session else ""
        view["externalKey"] = None  # it may name a person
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


def find_run(wisp: Parts, call: Call) -> Run:
    """The Run in the path, or the one that it has joined."""
    return wisp.store.runs.standing_for(named_run(wisp, call))


def named_run(wisp: Parts, call: Call) -> Run:
    if not (run := wisp.store.runs.get(call.path["id"])):
        raise not_found("Run")
    return run
