"""Shows a Run while a command waits for it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from wisp.cli.terminal.live import INCLUDE, LiveView
from wisp.cli.terminal.spinner import Spinner
from wisp.client.api import Client
from wisp.client.errors import ClientError

_QUEUE_POLL_SECONDS = 1


@contextmanager
def watch_queue(client: Client, session_id: str, run_id: str | None, spinner: Spinner) -> Iterator[None]:
    """Say so if another Run of the Session is parked, or parks later, since that wait may last for hours."""
    done = threading.Event()

    def watch() -> None:
        with suppress(ClientError):  # the main thread's request fails in the same way, and reports it
            while not done.wait(_QUEUE_POLL_SECONDS):
                if (notice := parked_ahead(client, session_id, run_id)) and not done.is_set():
                    spinner.note(notice)
                    return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def parked_ahead(client: Client, session_id: str, run_id: str | None) -> str | None:
    for run in client.call("GET", "/v1/runs", sessionId=session_id, status="parked")["runs"]:
        if run["runId"] != run_id:
            queued = f"This Run is queued behind {run['runId']}, which waits for"
            if run["confirmations"]:
                return f"{queued} a decision: see `wisp confirm`."
            return f"{queued} the program that sent it: see `wisp runs show {run['runId']}`."
    return None


def follow(client: Client, run_id: str, spinner: Spinner, live: bool, on_park: Callable[[Any], Any]) -> Any:
    """Read a Run's events until it ends or is left parked. If `live`, also show them."""
    view = LiveView(spinner)
    for _, name, data in client.events(run_id, INCLUDE if live else ()):
        if live:
            view.show(name, data)
        if name == "run.parked":
            spinner.hide()
            if parked := on_park(data):
                return parked
            spinner.show()
    return data
