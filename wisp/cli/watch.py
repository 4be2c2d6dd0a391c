"""Following a Run's events, and showing them to a person at a terminal."""

import json
import sys
from collections.abc import Iterator
from typing import Any

from wisp.cli.client import Client, segment
from wisp.cli.output import NO_RUNTIME, Exit, note, say
from wisp.cli.spinner import Spinner
from wisp.http import sse

_FINAL = ("run.completed", "run.failed", "run.cancelled")


def events(client: Client, run_id: str) -> Iterator[tuple[int | None, str, Any]]:
    """Each event's id, name and data, up to the final one."""
    parser = sse.Parser(limit=sys.maxsize)
    with client.open("GET", f"/v1/runs/{segment(run_id)}/events", None, None, {}) as response:
        while chunk := response.read1(2**16):
            for event in parser.feed(chunk):
                event_id = int(event.id) if event.id and event.name != "gap" else None
                yield event_id, event.name, json.loads(event.data)
                if event.name in _FINAL:
                    return
    raise Exit(NO_RUNTIME, f"the Runtime went away; once it is back, see `wisp runs show {run_id}`")


def show_live(client: Client, run_id: str, spinner: Spinner) -> Any:
    """Write the answer as it arrives and the tool calls as they end. Returns the outcome."""
    step: list[str] = []
    shown = ""
    for _, name, data in events(client, run_id):
        spinner.hide()
        if name == "text.delta":
            step.append(data["text"])
            say(data["text"], end="")
            continue
        if step:
            shown, step = "".join(step), []
            say("", end="" if shown.endswith("\n") else "\n")
        if name == "text.reset":
            shown = ""
            note("[that answer broke off]")
        elif name == "tool_call":
            result = "ok" if data["ok"] else "error" if data["decision"] == "allow" else "refused"
            note(f"[{data['name']}: {result}, {data['durationMs']} ms]")
        elif name == "run.completed" and data["output"]["text"].strip() not in ("", shown.strip()):
            say(data["output"]["text"])  # its deltas are no longer held
        spinner.show()
    return data
