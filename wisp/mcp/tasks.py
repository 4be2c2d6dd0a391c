"""The server's two tools: how they are declared, and what each does."""

import hashlib
import os
import threading
import time
from contextlib import suppress

from wisp.client.api import Client, quote_segment
from wisp.client.errors import Unreachable
from wisp.client.turn import Turn
from wisp.failures import WispError
from wisp.records.keys import random_key
from wisp.text.jsontext import Json
from wisp.text.run_warnings import describe_warning

MAX_THREAD_CHARS = 200
_LOOK_SECONDS = 0.25  # how long a cancel may go unnoticed

TOOLS = [
    {
        "name": "run",
        "description": (
            "Hand a task to Wisp, an agent that works in one folder with its own model and tools."
            " It sees nothing of your conversation, so say all that it needs."
            " If the task is slow, this returns a runId to give to `result`."
        ),
        "inputSchema": {
            "type": "object",
            "properties": {
                "message": {"type": "string", "description": "The task."},
                "thread": {
                    "type": "string",
                    "description": "A name of your choice. Tasks with the same one share a conversation.",
                    "maxLength": MAX_THREAD_CHARS,
                },
            },
            "required": ["message"],
            "additionalProperties": False,
        },
    },
    {
        "name": "result",
        "description": "Wait a while longer for a task that `run` has started, and give its answer.",
        "inputSchema": {
            "type": "object",
            "properties": {"runId": {"type": "string", "description": "As `run` gave it."}},
            "required": ["runId"],
            "additionalProperties": False,
        },
    },
]


class Tasks:
    def __init__(self, client: Client, root: str, wait_seconds: float) -> None:
        self._client = client
        self._root = root
        self._wait_seconds = wait_seconds

    def call(self, name: str, arguments: Json, cancelled: threading.Event) -> Json:
        given = {key: value for key, value in arguments.items() if value is not None}
        match name, given:
            case "run", {"message": str(message), **rest} if rest.keys() <= {"thread"}:
                thread = rest.get("thread", "")
                if isinstance(thread, str) and len(thread) <= MAX_THREAD_CHARS:
                    return self._run(message, thread, cancelled)
            case "result", {"runId": str(run_id), **rest} if run_id and not rest:
                run = self._client.call_patiently("GET", f"/v1/runs/{quote_segment(run_id)}")
                return _report(self._wait(Turn.of_run(self._client, run), cancelled))
        raise WispError(f"The arguments do not fit the inputSchema of {name}, so nothing was done.")

    def _run(self, message: str, thread: str, cancelled: threading.Event) -> Json:
        # With the folder in the key, a token that was given for several keeps their threads apart.
        external_key = f"mcp:{self._folder_tag()}:{thread}" if thread else None
        session = {"projectRoot": self._root, "origin": "cli", "externalKey": external_key}
        body = {"session": session, "input": message, "idempotencyKey": random_key()}
        turn = Turn(self._client, "/v1/runs", body)
        run = turn.receipt() | {"status": "running"}
        # Told of an error, the agent would send the task again, and repeat what this Run has done so far.
        with suppress(Unreachable):
            run = self._wait(turn, cancelled)
        if cancelled.is_set():  # nobody has its id, so nobody could collect it
            turn.cancel()
        return _report(run)

    def _folder_tag(self) -> str:
        return hashlib.sha256(os.fsencode(self._root)).hexdigest()[:12]

    def _wait(self, turn: Turn, cancelled: threading.Event) -> Json:
        deadline = time.monotonic() + self._wait_seconds
        while True:
            run = turn.finish(_LOOK_SECONDS)
            goes_on = run["status"] in ("queued", "running")
            if not goes_on or cancelled.is_set() or time.monotonic() >= deadline:
                return run


def _report(run: Json) -> Json:
    """Some clients show their model the text alone, and others the structured content alone."""
    status = run["status"]
    if status == "completed":
        lines = [run["output"]["text"]]
    elif status == "failed":
        lines = ["The task failed: {reason}. {message}".format(**run["failure"])]
    elif status == "cancelled":
        lines = ["The task was cancelled."]
    else:
        lines = [f"The task goes on, so do not send it again. Call `result` with the runId {run['runId']}."]
    if unsuccessful := sorted({call["name"] for call in run.get("toolCalls", ()) if not call["ok"]}):
        lines.append(
            f"Wisp notes that calls to these tools failed or were refused: {', '.join(unsuccessful)}."
        )
    lines += [f"Wisp warns: {describe_warning(warning)}" for warning in run.get("warnings", ())]
    text = "\n\n".join(lines)
    return {
        "content": [{"type": "text", "text": text}],
        "structuredContent": {"runId": run["runId"], "status": status, "text": text},
        "isError": status in ("failed", "cancelled"),
    }
