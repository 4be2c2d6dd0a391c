"""What Ctrl-C, --timeout and SIGTERM do to `wisp run`.

The first two cancel the command's own Run. A thread sends the cancel while the command goes on waiting,
because the Run may complete first, and only its outcome says which happened. A second Ctrl-C, or a Runtime
that does not answer, ends the wait. SIGTERM ends the command and leaves the Run.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress

from wisp.cli.exits import FAILED, Exit
from wisp.cli.terminal.output import note
from wisp.client.api import Client
from wisp.client.errors import ClientError
from wisp.system import shutdown

CANCEL_TIMEOUT_SECONDS = 10
_LOOKUP_SECONDS = 2


class Interruption:
    _find_run: Callable[[], str]

    def __init__(self, timeout: float) -> None:
        self.cause: str | None = None
        self.ends_runtime = False  # the Runtime stops with this command
        self._timeout = timeout
        self._client: Client | None = None
        self._run_id: str | None = None
        self._canceller = threading.Thread(target=self._cancel, daemon=True)

    def __enter__(self) -> "Interruption":
        shutdown.on_ctrl_c(lambda: self._interrupt("interrupted"))
        shutdown.on_terminate(self._terminate)
        shutdown.set_alarm(self._timeout, self._time_out)
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        shutdown.set_alarm(0, self._time_out)
        shutdown.on_ctrl_c(None)
        shutdown.on_terminate(None)
        # If the Run had just failed, asking for its id has continued the turn, so the cancel must go out.
        if self.cause and not error_type:
            self._canceller.join(CANCEL_TIMEOUT_SECONDS)

    def watch(self, client: Client, find_run: Callable[[], str]) -> None:
        """Call before sending the message. `find_run` gives its Run's id, and may ask the Runtime for it."""
        self._find_run = find_run
        self._client = client

    def _terminate(self) -> None:
        if self.ends_runtime:
            note("wisp: terminated; the Runtime stops too, and the same --key would continue the turn")
        elif self._client:
            (lookup := threading.Thread(target=self._look_up, daemon=True)).start()
            lookup.join(_LOOKUP_SECONDS)
            if self._run_id:
                note(f"wisp: terminated; the Run {self._run_id} goes on until `wisp cancel {self._run_id}`")
            else:
                note("wisp: terminated; the Run may go on: see `wisp runs list`")
        shutdown.on_terminate(None)
        shutdown.request_stop(os.getpid())  # so that whoever sent the signal sees it end the command

    def _time_out(self) -> None:
        self._interrupt("timed out")

    def _interrupt(self, cause: str) -> None:
        if not self._client:
            raise Exit(FAILED, f"{cause} before the message was sent")
        if self.cause:
            fix = f"`wisp cancel {self._run_id}` would stop it" if self._run_id else "see `wisp runs list`"
            raise Exit(FAILED, f"{self.cause}; the Run may go on: {fix}")
        self.cause = cause
        shutdown.set_alarm(CANCEL_TIMEOUT_SECONDS, self._time_out)
        self._canceller.start()

    def _look_up(self) -> None:
        with suppress(ClientError):  # the main thread's request fails in the same way, and reports it
            self._run_id = self._find_run()

    def _cancel(self) -> None:
        self._look_up()
        if self._client and self._run_id:
            with suppress(ClientError):
                self._client.call("POST", f"/v1/runs/{self._run_id}/cancel")
