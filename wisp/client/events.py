"""Reads a Run's events as they happen."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from http.client import HTTPException
from typing import Any

from wisp.client.api import Client, quote_segment
from wisp.client.errors import Unreachable
from wisp.http import sse

_FINAL_EVENTS = ("run.completed", "run.failed", "run.cancelled")


def stream_events(client: Client, run_id: str) -> Iterator[tuple[int | None, str, Any]]:
    """Each event's id, name and data, up to the final one."""
    parser = sse.Parser(limit=sys.maxsize)
    path = f"/v1/runs/{quote_segment(run_id)}/events"
    with client.open("GET", path, None, None, {}) as response, suppress(OSError, HTTPException):
        while chunk := response.read1(2**16):
            for event in parser.feed(chunk):
                event_id = int(event.id) if event.id and event.name != "gap" else None
                yield event_id, event.name, json.loads(event.data)
                if event.name in _FINAL_EVENTS:
                    return
    raise Unreachable(f"the Runtime went away; once it is back, see `wisp runs show {run_id}`")
