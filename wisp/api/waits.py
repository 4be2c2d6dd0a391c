"""Answers to a parked Run: a person's decisions, and the results of the caller's own tools."""

import hashlib
import json

from wisp.api.access import may_read
from wisp.api.handler import Call, Parts
from wisp.api.runs import answer, find_run
from wisp.failures import forbidden, invalid
from wisp.http.server import Deferred, Response
from wisp.records.callers import OWNER
from wisp.records.calls import Result
from wisp.records.messages import Content
from wisp.records.runs import Run
from wisp.runs.content import convert
from wisp.runs.waits import Answer
from wisp.tools.toolbox import clean_result


async def confirm_call(wisp: Parts, call: Call) -> Response | Deferred:
    body = call.body()
    if call.caller is not OWNER and body["decision"] not in ("approve", "deny"):
        raise forbidden("Only the owner's decision can write a Rule: approve or deny the call.")
    run, wait_id = find_run(wisp, call), call.path["confirmationId"]
    receipt = await wisp.waits.decide(
        run, wait_id, body["decision"], body.get("reason"), call.caller, body.get("onBehalfOf")
    )
    return await answer(wisp, receipt, body if may_read(call.caller, run) else {"wait": False}, decider=True)


async def claim_call(wisp: Parts, call: Call) -> Response:
    await wisp.waits.claim(_own_run(wisp, call), call.path["callId"])
    return Response(204)


async def answer_call(wisp: Parts, call: Call) -> Response | Deferred:
    body, run = call.body(), _own_run(wisp, call)
    if (ok := "result" in body) == ("error" in body):
        raise invalid("Send exactly one of result and error.")
    given = body["result"] if ok else f"Error: {body['error']}"
    content = Content(given) if isinstance(given, str) else await convert(given, "result")
    text = clean_result(content.text, wisp.config.max_tool_result_chars)
    result = Result(text, [part for part in content.parts if not isinstance(part, str)])
    digest = hashlib.sha256(json.dumps([ok, given], sort_keys=True).encode()).hexdigest()
    said = Answer(ok, result, digest, content.taint)
    return await answer(wisp, await wisp.waits.answer(run, call.path["callId"], said, call.caller), body)


def _own_run(wisp: Parts, call: Call) -> Run:
    run = find_run(wisp, call)
    if call.caller is not OWNER and run.sender != call.caller.id:
        raise forbidden("Only the Run's sender or the owner can carry out its calls.")
    return run
