"""Each of a Run's model requests passes here, summaries too, so none escapes its budget or its outcome."""

import anyio

from wisp.context.sizes import BYTES_PER_TOKEN, estimate_tokens
from wisp.failures import RunFailure
from wisp.proxy.channel import Channel
from wisp.records.model import ModelRequest, Reply
from wisp.runs.budget import Budget
from wisp.runs.journal import Journal


class Meter:
    def __init__(self, channel: Channel, journal: Journal, budget: Budget) -> None:
        self._channel = channel
        self._journal = journal
        self._budget = budget
        self._streamed_chars = 0  # of the request under way, void text too

    async def request(self, request: ModelRequest, *, is_step: bool) -> Reply:
        self._budget.check_request()
        self._streamed_chars = 0
        try:
            reply = await self._channel.complete(request, self if is_step else None)
        except (RunFailure, anyio.get_cancelled_exc_class()) as error:
            # Otherwise a caller could read each answer from the events, cancel, and never be charged.
            if self._streamed_chars or not isinstance(error, RunFailure):
                tokens = estimate_tokens(request) + self._streamed_chars // BYTES_PER_TOKEN
                self._budget.count_request(tokens, is_step)
            raise
        stated = reply.usage.input_tokens + reply.usage.output_tokens
        self._budget.count_request(stated or estimate_tokens(request, reply), is_step)
        self._journal.outcome.usage = self._journal.outcome.usage.plus(reply.usage)
        return reply

    def discard_reply(self) -> None:
        self._journal.void_text()

    def warn(self, code: str, *names: str) -> None:
        self._journal.outcome.warn(code, *names)

    # The channel calls these while a reply streams.

    def on_text(self, text: str) -> None:
        self._streamed_chars += len(text)
        self._journal.stream_text(text)

    def on_reset(self) -> None:
        self._journal.void_text()
