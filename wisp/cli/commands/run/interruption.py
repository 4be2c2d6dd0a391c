"""What Ctrl-C, --timeout and SIGTERM do to `wisp run`.

The first two cancel the command's own Run. A thread sends the cancel while the command goes on waiting,
because the Run may complete first, and only its outcome says which happened. A second Ctrl-C, or a Runtime
that does not answer, ends the wait. SIGTERM ends the command and leaves the Run.

A signal that comes while the message is on its way takes effect once the Runtime has named the Run.
"""

import os
import threading
from contextlib import suppress

from wisp.cli.exits import FAILED, Exit
from wisp.cli.terminal.output import note
from wisp.client.api import Client
from wisp.client.errors import ClientError
from wisp.system import shutdown

CANCEL_TIMEOUT_SECONDS = 10
_RECEIPT_TIMEOUT_SECONDS = 2


class Interruption:
    _client: Client

    def __init__(self, timeout: float) -> None:
        self.cause: str | None = None
        self.ends_runtime = False  # the Runtime stops with this command
        self._timeout = timeout
        self._is_sent = False
        self._is_terminated = False
        self._run_id: str | None = None

    def __enter__(self) -> "Interruption":
        shutdown.on_ctrl_c(lambda: self._interrupt("interrupted"))
        shutdown.on_terminate(self._terminate)
        shutdown.set_alarm(self._timeout, self._time_out)
        return self

    def __exit__(self, *_: object) -> None:
        shutdown.clear_alarm()
        shutdown.on_ctrl_c(None)
        shutdown.on_terminate(None)

    def sending(self) -> None:
        self._is_sent = True

    def accepted(self, client: Client, run_id: str) -> None:
        self._client = client
        self._run_id = run_id
        if self._is_terminated:
            self._die()
        elif self.cause:
            threading.Thread(target=self._cancel, daemon=True).start()

    def _terminate(self) -> None:
        self._is_terminated = True
        if self._is_sent and not self._run_id:
            shutdown.set_alarm(_RECEIPT_TIMEOUT_SECONDS, self._die)
        else:
            self._die()

    def _die(self) -> None:
        if self.ends_runtime:
            note("wisp: terminated; the Runtime stops too, and the same --key would continue the turn")
        elif self._run_id:
            note(f"wisp: terminated; the Run {self._run_id} goes on until `wisp cancel {self._run_id}`")
        elif self._is_sent:
            note("wisp: terminated; the Run may go on: see `wisp runs list`")
        shutdown.on_terminate(None)
        shutdown.request_stop(os.getpid())  # so that whoever sent the signal sees it end the command

    def _time_out(self) -> None:
        self._interrupt("timed out")

    def _interrupt(self, cause: str) -> None:
        if not self._is_sent:
            raise Exit(FAILED, f"{cause} before the message was sent")
        if self.cause:
            fix = (
                f"`wisp cancel {self._run_id}` would stop it" if self._run_id else "`wisp runs list` shows it"
            )
            raise Exit(FAILED, f"{self.cause}; the Run may go on, and {fix}")
        self.cause = cause
        shutdown.set_alarm(CANCEL_TIMEOUT_SECONDS, self._time_out)
        if self._run_id:
            threading.Thread(target=self._cancel, daemon=True).start()

    def _cancel(self) -> None:
        with suppress(ClientError):  # the main thread's request fails in the same way, and reports it
            self._client.call("POST", f"/v1/runs/{self._run_id}/cancel")
