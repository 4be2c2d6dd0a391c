"""What a Run may spend: the config's ceilings, its own `limits`, and its Service Token's `dailyTokens`.

A request's cost is known only once it is answered. So a limit on tokens or cost stops the next request, and
the last one may go past it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace

import anyio

from wisp.config import Config
from wisp.failures import Reason, RunFailure
from wisp.records.clock import now
from wisp.records.model import Price
from wisp.records.runs import Run, Spent
from wisp.runs.outcome import Outcome
from wisp.store.tokens import Tokens

MAX_MISSES = 3
NEAR_CEILING = 10  # calls or replies from it, at most


class Budget:
    """Each method that checks or counts raises RunFailure when there is no more to spend."""

    def __init__(self, config: Config, tokens: Tokens, run: Run, outcome: Outcome) -> None:
        self._max_calls = config.tool_call_limit
        self._max_replies = config.graph_recursion_limit
        self._max_steps = run.options.max_steps
        self._limits = run.options
        self._sender = run.sender
        self._outcome = outcome
        self._service_tokens = tokens
        self._spent = replace(run.spent) if run.spent else Spent()
        self._own = self._spent  # a child shares all the rest with its parent
        self._asking: set[Budget] = set()  # of a parent and its children, those that wait for the model
        self._began = anyio.current_time() - self._spent.seconds  # as if it had never been parked

    def for_child(self) -> "Budget":
        """The same budget, less the last of each ceiling, with which the parent can still give its answer."""
        child = copy(self)
        child._own = Spent()
        child._max_calls -= _margin(self._max_calls)
        child._max_replies -= _margin(self._max_replies)
        if self._max_steps:
            child._max_steps = max(self._max_steps - _margin(self._max_steps), 1)
        return child

    def spent(self) -> Spent:
        """For the Run's row, so that the count goes on after a park."""
        return replace(self._spent, seconds=anyio.current_time() - self._began, until=now())

    # Time.

    @property
    def deadline(self) -> float:
        return self._began + self._limits.timeout_ms / 1000 if self._limits.timeout_ms else float("inf")

    @property
    def out_of_time(self) -> RunFailure:
        return RunFailure(Reason.BUDGET_EXCEEDED, f"timeoutMs is {self._limits.timeout_ms}")

    # Requests.

    @contextmanager
    def asking(self) -> Iterator[None]:
        """Hold this for a step, so that children side by side cannot each take the last one."""
        self.check_request()
        self._asking.add(self)
        try:
            yield
        finally:
            self._asking.remove(self)

    def check_request(self) -> None:
        limits, spent, usage = self._limits, self._spent, self._outcome.usage
        if spent.replies >= self._max_replies:
            raise RunFailure(Reason.STEP_CEILING, f"graphRecursionLimit is {self._max_replies}")
        if self._max_steps and spent.requests + len(self._asking - {self}) >= self._max_steps:
            raise RunFailure(Reason.BUDGET_EXCEEDED, f"maxSteps is {limits.max_steps}")
        if limits.max_total_tokens and usage.total_tokens >= limits.max_total_tokens:
            raise RunFailure(Reason.BUDGET_EXCEEDED, f"maxTotalTokens is {limits.max_total_tokens}")
        if limits.max_cost and (usage.cost or 0) >= limits.max_cost:
            raise RunFailure(Reason.BUDGET_EXCEEDED, f"maxCost is {limits.max_cost}")
        if self._service_tokens.is_exhausted(self._sender):
            detail = "the Service Token's dailyTokens are spent until 00:00 UTC"
            raise RunFailure(Reason.QUOTA_EXHAUSTED, detail)

    def check_price(self, price: Price | None) -> None:
        if self._limits.max_cost and not price:
            raise RunFailure(Reason.BUDGET_EXCEEDED, "maxCost needs the model's price in modelPrices")

    def count_step(self) -> None:
        self._spent.requests += 1

    def count_reply(self) -> None:
        self._spent.replies += 1

    def count_miss(self) -> None:
        self._own.misses += 1
        if self._own.misses >= MAX_MISSES:
            raise RunFailure(Reason.OUTPUT_SCHEMA_UNSATISFIED, f"it missed {MAX_MISSES} times")

    # Tool calls.

    def room_for_calls(self) -> int:
        if self._spent.calls >= self._max_calls:
            raise RunFailure(Reason.STEP_CEILING, f"toolCallLimit is {self._max_calls}")
        return self._max_calls - self._spent.calls

    def count_calls(self, calls: int) -> None:
        self._spent.calls += calls

    def notice(self) -> str | None:
        """What the model is told when a ceiling is near."""
        replies = min(self._max_replies, self._max_steps or self._max_replies)
        near_calls = _near(self._spent.calls, self._max_calls, "tool calls")
        return near_calls or _near(self._spent.replies, replies, "replies")


def _margin(ceiling: int) -> int:
    return min(NEAR_CEILING, max(ceiling // 3, 1))


def _near(spent: int, ceiling: int, what: str) -> str | None:
    if 0 <= (left := ceiling - spent) <= _margin(ceiling):
        return f"Of the {ceiling} {what} allowed, you have {left} left. Finish, and say what is not done."
    return None
