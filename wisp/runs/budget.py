"""What a Run may spend: its `limits`, its Service Token's `dailyTokens`, and its misses of an `outputSchema`.

A request's cost is known only once it is answered. So a limit on tokens stops the next request, and the last
one may go past it.
"""

import json

import anyio

from wisp.failures import Reason, RunFailure
from wisp.records.runs import Run
from wisp.store.tokens import Tokens
from wisp.text.jsontext import Json


class Budget:
    def __init__(self, run: Run, limits: Json, tokens: Tokens) -> None:
        self.max_steps: int | None = limits.get("maxSteps")
        self._max_tokens: int | None = limits.get("maxTotalTokens")
        self._timeout_ms: int | None = limits.get("timeoutMs")
        self._sender = run.sender
        self._service_tokens = tokens
        self._steps, self._tokens, self.misses, earlier_seconds = json.loads(run.spent or "[0, 0, 0, 0]")
        self._began: float = anyio.current_time() - earlier_seconds  # as if it had never been parked

    @property
    def deadline(self) -> float:
        return self._began + self._timeout_ms / 1000 if self._timeout_ms else float("inf")

    @property
    def out_of_time(self) -> RunFailure:
        return RunFailure(Reason.BUDGET_EXCEEDED, f"timeoutMs is {self._timeout_ms}")

    def check(self) -> None:
        """Raises RunFailure if no further model request may be made."""
        if self.max_steps and self._steps >= self.max_steps:
            raise RunFailure(Reason.BUDGET_EXCEEDED, f"maxSteps is {self.max_steps}")
        if self._max_tokens and self._tokens >= self._max_tokens:
            raise RunFailure(Reason.BUDGET_EXCEEDED, f"maxTotalTokens is {self._max_tokens}")
        if self._service_tokens.is_exhausted(self._sender):
            raise RunFailure(
                Reason.QUOTA_EXHAUSTED, "the Service Token's dailyTokens are spent until 00:00 UTC"
            )

    def charge(self, tokens: int, is_step: bool) -> None:
        self._steps += is_step
        self._tokens += tokens
        if self._sender:
            self._service_tokens.charge(self._sender, tokens)

    def spent(self) -> str:
        """For the Run's row, so that the count goes on after a park."""
        return json.dumps([self._steps, self._tokens, self.misses, anyio.current_time() - self._began])
