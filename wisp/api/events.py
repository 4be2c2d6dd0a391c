"""A Run's events, as a stream."""

import re
from collections.abc import AsyncIterator

import anyio

from wisp.api.handler import Call, Parts
from wisp.api.runs import named_run
from wisp.failures import invalid
from wisp.http import sse
from wisp.http.server import Response, Stream
from wisp.runs.event_log import KEEP_ALIVE_SECONDS
from wisp.runs.outcome import as_joined, describe_run
from wisp.runs.waits import Receipt
from wisp.text.jsontext import dumps

_NUMBER = re.compile(r"[0-9]{1,18}")


async def stream_events(wisp: Parts, call: Call) -> Response:
    run = named_run(wisp, call)
    after, log = call.headers.get("last-event-id") or "0", wisp.executor.event_log(run)
    last_id = log.next_id if run.joined else log.next_id - 1
    if not _NUMBER.fullmatch(after) or int(after) > last_id:  # or it would miss the final event
        raise invalid("Last-Event-ID must be the id of one of this Run's events.")
    pieces = log.follow(int(after), call.query.get("include", "").split(","))
    if run.options.steer and int(after) < log.next_id:
        pieces = _with_joined_ending(wisp, run.id, pieces)
    headers = (("Cache-Control", "no-store"),)
    return Response(200, Stream(pieces, sse.KEEP_ALIVE), "text/event-stream; charset=utf-8", headers)


async def _with_joined_ending(wisp: Parts, run_id: str, own: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """The log of a Run that has joined another ends there, and its final event comes with the other's."""
    async for piece in own:
        yield piece
    while (steer := wisp.store.runs.get(run_id)) and steer.joined and steer.last_event_id:
        with anyio.move_on_after(KEEP_ALIVE_SECONDS) as quiet:
            run = (await wisp.waits.until_ended(Receipt(steer))).run
        if quiet.cancelled_caught:
            yield sse.KEEP_ALIVE
            continue
        if run.ended_at:
            outcome = dumps(as_joined(describe_run(run), steer))
            yield sse.encode(f"run.{run.status}", outcome, steer.last_event_id + 1)
        return
