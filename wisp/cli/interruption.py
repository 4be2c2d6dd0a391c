"""What Ctrl-C and --timeout do to `wisp run`."""

import signal
import threading
import time
from contextlib import suppress

from wisp.cli.client import Client
from wisp.cli.output import FAILED, Exit

CANCEL_SECONDS = 10


class Interruption:
    """Cancels on the side, while the command goes on waiting: only the outcome says how a Run ended.

    A second Ctrl-C, or a Runtime that does not answer, ends the wait.
    """

    def __init__(self, seconds: float) -> None:
        self.cause: str | None = None
        self._seconds = seconds
        self._session: str | None = None
        self._canceller: Client | None = None

    def __enter__(self) -> "Interruption":
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as it is for a script's background jobs
            signal.signal(signal.SIGINT, self._interrupt)
        signal.signal(signal.SIGALRM, self._interrupt)
        signal.setitimer(signal.ITIMER_REAL, self._seconds)
        return self

    def __exit__(self, *_: object) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        self._canceller = None
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def guard(self, session: str, canceller: Client | None) -> None:
        """From now on there may be a Run in `session`. Without a `canceller`, it is left to go on."""
        self._session, self._canceller = session, canceller

    def _interrupt(self, number: int, _: object) -> None:
        again = self.cause is not None
        self.cause = self.cause or ("timed out" if number == signal.SIGALRM else "interrupted")
        if not self._session:
            raise Exit(FAILED, f"{self.cause} before the message was sent")
        if again or not self._canceller:
            fate = "may go on" if again else "goes on"
            remedy = f"`wisp cancel {self._session}` would stop it"
            raise Exit(FAILED, f"{self.cause}; the Run {fate}, and {remedy}")
        signal.setitimer(signal.ITIMER_REAL, CANCEL_SECONDS)
        threading.Thread(target=self._cancel, daemon=True).start()

    def _cancel(self) -> None:
        path = f"/v1/sessions/{self._session}/cancel"
        with suppress(Exit):  # the wait meets the same fault, and reports it
            # A cancel can overtake the message, and find nothing to stop yet.
            while (client := self._canceller) and not client.call("POST", path):
                time.sleep(0.05)
