"""One message, seen through to its outcome.

Every request here is safe to repeat, and that is all that recovery needs. A request is first sent so that it
waits for the Run, which is quickest. If its response is lost, to a restart or to a gateway that stops
waiting, it is sent again with `wait: false`, and the Run that it names is then polled. No gateway minds that.

A function is the one thing that must not be repeated. So its call is claimed first, and the Runtime grants a
claim only once.
"""

import math
import threading
import time
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from wisp.client.errors import ApiError, ClientError, OverGatewayLimit, Unsendable
from wisp.client.tools import Tool
from wisp.client.transport import Transport, is_passing, pauses
from wisp.text.jsontext import Json

MAX_RESTARTS = 5  # in one turn, which may itself be what brings the Runtime down
_CANCEL_TIMEOUT_SECONDS = 10
_MAY_HAVE_ACTED = "The call was begun, and its result was lost. It may have acted: check before repeating it."
_UNDELIVERED = "The call ran, so do not repeat it, but its result could not be delivered: {}"

# If two threads send the same message, one would otherwise report the call that the other is still running.
_call_locks = WeakValueDictionary[str, threading.Lock]()
_call_locks_guard = threading.Lock()


class Turn:
    def __init__(
        self, transport: Transport, path: str, body: Json, tools: Sequence[Tool[..., Any]] = ()
    ) -> None:
        """`body` holds a key, unless `path` is that of a Run's retry."""
        self._transport = transport
        self._request = path, body  # which starts or joins the turn's latest Run
        self._tools = {each.declaration["name"]: each for each in tools}
        self._is_webhook_mode = body.get("confirmationMode") == "webhook"
        self._receipt: Json | None = None
        self._restarts = 0

    @classmethod
    def of_run(cls, transport: Transport, run: Json) -> "Turn":
        """The turn of a Run that was started earlier."""
        turn = cls(transport, f"/v1/runs/{run['runId']}/retry", {})
        turn._receipt = run
        return turn

    def receipt(self) -> Json:
        """The latest Run's `runId`, `sessionId` and `status`. This sends the message if need be."""
        path, body = self._request
        receipt: Json = self._receipt or self._transport.call_patiently("POST", path, body | {"wait": False})
        self._receipt = receipt
        return receipt

    def finish(self, seconds: float | None = None) -> Json:
        """The outcome, the Run once it waits for someone else, or after `seconds` the Run as it stands."""
        deadline = math.inf if seconds is None else time.monotonic() + seconds
        run = self._start(deadline)
        while True:
            self._receipt = run
            if self._waits_for_another(run):
                if time.monotonic() >= deadline:
                    return run
                run = self._poll(run["runId"], deadline)
            elif call := next((each for each in run.get("calls", ()) if each["name"] in self._tools), None):
                run = self._answer(run["runId"], call, deadline)
            elif self.continues_after(run):
                run = self._start(deadline)
            else:
                return run

    def continues_after(self, run: Json) -> bool:
        """Whether a restart cut this Run short. If so, the next request starts the Run that follows it."""
        if run.get("failure", {}).get("reason") != "shutdown":
            return False
        if not self._transport.patience or self._restarts == MAX_RESTARTS:
            return False
        self._restarts += 1
        self._request, self._receipt = (f"/v1/runs/{run['runId']}/retry", {}), None
        return True

    def cancel(self) -> None:
        """Cancel the turn's Run and no other. This does not wait for a Runtime that is away."""
        path, body = self._request
        call, timeout = self._transport.call, _CANCEL_TIMEOUT_SECONDS
        run = self._receipt or call("POST", path, body | {"wait": False}, timeout=timeout)
        call("POST", f"/v1/runs/{run['runId']}/cancel", timeout=timeout)

    def _waits_for_another(self, run: Json) -> bool:
        """Whether the Run is parked for someone who has been told so, and will move it on."""
        if run.get("calls"):  # those of a Run that this message has steered are for that Run's sender
            return "joined" in run
        return run["status"] == "parked" and self._is_webhook_mode

    def _start(self, deadline: float) -> Json:
        if not self._receipt and (run := self._send_and_wait(*self._request, deadline)):
            return run
        return self._poll(self.receipt()["runId"], deadline)

    def _send_and_wait(self, path: str, body: Json, deadline: float) -> Json | None:
        """The Run once it has ended or parked, or None if the request has yet to be sent without waiting."""
        if deadline < math.inf:
            return None
        try:
            run: Json = self._transport.call("POST", path, body, timeout=None)
        except ClientError as error:
            if is_passing(error):
                return None
            raise
        return run

    def _poll(self, run_id: str, deadline: float) -> Json:
        pause = pauses()
        while True:
            run: Json = self._transport.call_patiently("GET", f"/v1/runs/{run_id}")
            is_ours = run["status"] == "parked" and not self._waits_for_another(run)
            if is_ours or "output" in run or time.monotonic() >= deadline:
                return run
            time.sleep(next(pause))

    # The caller's own tools.

    def _answer(self, run_id: str, call: Json, deadline: float) -> Json:
        """Give a call its result, and return the Run as it next ends or parks."""
        path = f"/v1/runs/{run_id}/calls/{call['id']}"
        with _call_locks_guard:
            lock = _call_locks.setdefault(path, threading.Lock())
        with lock:
            if self._claim(path):
                answer = self._tools[call["name"]].answer(call["args"])
            else:
                answer = {"error": _MAY_HAVE_ACTED}
            try:
                run = self._deliver(path, answer, deadline)
            except (ApiError, OverGatewayLimit, Unsendable) as error:
                if isinstance(error, ApiError) and error.status not in (400, 413):
                    raise
                run = self._deliver(path, {"error": _UNDELIVERED.format(error)}, deadline)
        return run or self._poll(run_id, deadline)

    def _claim(self, path: str) -> bool:
        try:
            self._transport.call_patiently("POST", f"{path}/claim")
        except ApiError as error:
            if error.status != 410:
                raise
            return False
        return True

    def _deliver(self, path: str, answer: Json, deadline: float) -> Json | None:
        try:
            if run := self._send_and_wait(path, answer, deadline):
                return run
            self._transport.call_patiently("POST", path, answer | {"wait": False})
        except ApiError as error:
            if error.status != 410:  # it has a result already, or its Run has ended
                raise
        return None
