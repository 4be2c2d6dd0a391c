"""The Runtime's HTTP API, through restarts. Every request that this package makes is safe to repeat."""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from wisp.client.api import Client
from wisp.client.errors import ApiError, ClientError, Unreachable

RESTART_TIMEOUT_SECONDS = 30
_POLL_SECONDS = 0.1
_GONE = "The Runtime stopped, and has not come back. Send your message again, or see `wisp status`."


class Host(NamedTuple):
    """How the command that runs the agent reaches its Runtime."""

    connect: Callable[[], Client]
    ensure_running: Callable[[], None]


class Api:
    """Serves one request of the editor's. Once `cancelled` is set, it no longer waits for a Runtime."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self.cancelled = threading.Event()

    def ensure_running(self) -> None:
        """Start the Runtime if it is not up.

        Only a new request from the editor does this. A Runtime that goes away in the middle of one was
        stopped on purpose, or belongs to a supervisor that is about to start it again.
        """
        self._host.ensure_running()

    def call(self, method: str, path: str, body: object = None, **query: Any) -> Any:
        deadline = time.monotonic() + RESTART_TIMEOUT_SECONDS
        while True:
            try:  # with a new Client each time, since a restart can change the port and the token
                return self._host.connect().call(method, path, body, **query)
            except ClientError as error:
                if not _is_down(error):
                    raise
                if self.cancelled.wait(_POLL_SECONDS) or time.monotonic() > deadline:
                    raise Unreachable(_GONE) from None

    def events(self, run_id: str) -> Iterator[tuple[str, Any]]:
        """The name and data of each of a Run's events, once, up to the final one."""
        last_id = 0
        while True:
            try:
                for event_id, name, data in self._host.connect().events(run_id):
                    # A new stream starts over. A gap counts if it reaches past what the last one gave.
                    if (reached := event_id or data["nextId"] - 1) > last_id:
                        last_id = reached
                        yield name, data
                return
            except ClientError as error:
                if not _is_down(error) or self.cancelled.wait(_POLL_SECONDS):
                    raise
            self.call("GET", f"/v1/runs/{run_id}")  # returns once the Runtime is back


def _is_down(error: ClientError) -> bool:
    return isinstance(error, Unreachable) or (isinstance(error, ApiError) and error.status == 503)
