"""Asks the model for a Run's next step, in a request that fits its context window."""

from wisp import log
from wisp.config import Config
from wisp.failures import Reason, RunFailure
from wisp.jsontext import Json
from wisp.proxy.catalog import Model
from wisp.proxy.channel import Channel
from wisp.proxy.errors import ProxyError
from wisp.proxy.stream import Reply
from wisp.runs.compaction import compact
from wisp.runs.context import Context, Encoded
from wisp.runs.journal import Journal
from wisp.runs.tokens import tokens

MAX_OVERFLOWS = 3
_MAX_ANSWER_RESERVE = 8192


class Window:
    def __init__(
        self, config: Config, channel: Channel, model: Model, tools: str, context: Context, journal: Journal
    ) -> None:
        self._channel = channel
        self._model = model
        self._tools = tools
        self._context = context
        self._journal = journal
        self._summary_is_real = True  # or an excerpt stands in, which is not to be stored
        self._fixed = tokens(context.system) + tokens(context.messages[context.opening].text)
        asked = config.model_params.get("max_completion_tokens") or config.model_params.get("max_tokens")
        reserve = asked if type(asked) is int and asked > 0 else min(model.window // 5, _MAX_ANSWER_RESERVE)
        whole = model.window - tokens(tools)
        usual = whole - min(reserve, model.window // 2)
        # A long message takes from the answer's room, or its turn would have none to work in.
        self._budget = min(max(usual, self._fixed + usual // 4), whole)

    async def ask(self) -> Reply:
        self._context.messages += self._journal.take_messages()
        self._context.squeeze = None
        reply = await self._ask_until_it_fits()
        # Only now, so that a message which could never fit has not cost the Session its detail.
        if self._summary_is_real:
            await self._journal.remember(self._context.memory)
        return reply

    async def _ask_until_it_fits(self) -> Reply:
        messages, overflows = await self._fit(), 0
        while True:
            try:
                return await self._channel.complete(self._model, messages.json, self._tools, self._journal)
            except ProxyError as refusal:
                if not self._withhold(refusal):
                    if refusal.reason is not Reason.CONTEXT_OVERFLOW or overflows == MAX_OVERFLOWS:
                        raise
                    # The window or our count of tokens is wrong, by an unknown amount.
                    overflows, self._budget = overflows + 1, min(self._budget, messages.tokens) // 2
                refused, messages = messages, await self._fit()
                if messages == refused:
                    raise

    def _withhold(self, refusal: ProxyError) -> bool:
        """Leave out what earlier turns carry that could get every later request refused too."""
        overflow = refusal.reason is Reason.CONTEXT_OVERFLOW
        if (overflow or _objects_to_content(refusal)) and self._context.drop_attachments():
            self._journal.tally.warn("history_withheld", ["attachments"])
        elif _objects_to_content(refusal) and refusal.status < 500 and self._context.drop_abandoned_results():
            self._journal.tally.warn("history_withheld", ["results"])
        else:
            return False
        self._context.faithful = False
        return True

    async def _fit(self) -> Encoded:
        messages = self._context.encode()
        if (before := messages.tokens) > self._budget:
            self._refuse_if_hopeless(self._fixed)
            await compact(self._context, self._budget, self._summarise)
            messages = self._context.encode()
            log.info("run.compacted", tokensBefore=before, tokensAfter=messages.tokens)
            self._refuse_if_hopeless(messages.tokens)
        return messages

    def _refuse_if_hopeless(self, size: int) -> None:
        # Our count is generous, so a near miss is left to the proxy. It is not left everything: some cut
        # their input without a word.
        if (size + tokens(self._tools)) * 3 // 4 > self._model.window:
            raise RunFailure(Reason.CONTEXT_OVERFLOW, f"the window is {self._model.window} tokens")

    async def _summarise(self, request: list[Json]) -> str:
        try:
            reply = await self._channel.complete(self._model, Encoded().plus(request).json)
        except ProxyError as refusal:
            if not _objects_to_content(refusal):
                raise
            if refusal.passing:  # the next Run may get a real summary
                self._summary_is_real = self._context.faithful = False
            return ""
        self._journal.count(reply)
        return reply.text


def _objects_to_content(refusal: ProxyError) -> bool:
    """Whether it may be what was sent that the proxy minds. A filter gives 400 or 403, and llama.cpp 500."""
    return refusal.reason is Reason.INTERNAL or (
        refusal.reason in (Reason.NOT_ENTITLED, Reason.SERVER_ERROR) and refusal.status in (403, 404, 500)
    )
