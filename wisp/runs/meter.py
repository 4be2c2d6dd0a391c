"""The one count of a Run's model requests. Summaries pass here too, and so does each attempt at a request.

The count is the outcome's `usage`. The Run's limits read it, the ledger is given it, and a Service Token is
charged each addition to it, so they cannot disagree.
"""

from urllib.parse import urlsplit

from wisp import metrics
from wisp.context.sizes import BYTES_PER_TOKEN, estimate_tokens
from wisp.failures import RunFailure
from wisp.proxy.channel import Channel
from wisp.records.clock import now
from wisp.records.model import ModelRequest, Price, Reply, Usage
from wisp.runs.budget import Budget
from wisp.runs.journal import Journal
from wisp.traces import spans


class Meter:
    def __init__(self, channel: Channel, journal: Journal, budget: Budget, price: Price | None) -> None:
        self._channel = channel
        self._journal = journal
        self._budget = budget
        self._price = price
        self._is_step = False  # the request under way is for a step, and not for a summary
        self._attempts = 0  # at that request
        self._usage = Usage()  # of those attempts

    async def request(self, request: ModelRequest, *, is_step: bool) -> Reply:
        self._is_step = is_step
        self._attempts, self._usage, began = 0, Usage(), now()
        failure: str | None = "cancelled"
        try:
            reply, failure = await self._channel.complete(request, self), None
        except RunFailure as error:
            failure = error.reason
            raise
        finally:
            if spans.export and self._attempts:
                self._trace(request, began, failure)
        if is_step:
            self._budget.count_step()
        return reply

    def _trace(self, request: ModelRequest, began: int, failure: str | None) -> None:
        config, catalog = self._channel.config, self._channel.monitor.catalog
        # Any other name is whatever text a caller has sent.
        is_known = request.model == config.model or (catalog and request.model in catalog.limits)
        more: spans.Attributes = {
            "gen_ai.provider.name": "anthropic" if config.proxy_api == "messages" else "openai",
            "server.address": urlsplit(config.proxy_url or "").hostname,
            "wisp.request.purpose": "step" if self._is_step else "summary",
            "wisp.request.attempts": self._attempts,
            "error.type": failure,
        }
        spans.request_ended(self._journal.run, began, request.model if is_known else None, self._usage, more)

    def discard_reply(self) -> None:
        self._journal.void_text()

    def warn(self, code: str, *names: str) -> None:
        self._journal.outcome.warn(code, *names)

    # The channel calls these.

    def on_attempt(self) -> None:
        self._budget.check_request()
        self._attempts += 1

    def on_text(self, text: str) -> None:
        if self._is_step:
            self._journal.stream_text(text)

    def on_reasoning(self, text: str) -> None:
        if self._is_step:
            self._journal.stream_reasoning(text)

    def on_reset(self) -> None:
        self._journal.void_text()

    def on_usage(self, request: ModelRequest, stated: Usage, unstated_chars: int) -> None:
        usage = stated._replace(
            input_tokens=stated.input_tokens or estimate_tokens(request),
            output_tokens=max(stated.output_tokens, -(-unstated_chars // BYTES_PER_TOKEN)),
        )
        usage = usage._replace(estimated=usage != stated)
        if usage.cost is None and self._price:
            usage = usage._replace(cost=self._price.of(usage))
        metrics.TOKENS.add("input", amount=usage.input_tokens)
        metrics.TOKENS.add("output", amount=usage.output_tokens)
        self._usage = self._usage.plus(usage)
        self._journal.count(usage)
