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
from wisp.runs.context import Context, tokens
from wisp.runs.journal import Journal

MAX_OVERFLOWS = 3
_MAX_ANSWER_RESERVE = 8192
_REFUSALS = (Reason.INTERNAL, Reason.SERVER_ERROR, Reason.NOT_ENTITLED, Reason.CONTEXT_OVERFLOW)


class Window:
    def __init__(self, config: Config, channel: Channel, model: Model, tools: str, journal: Journal) -> None:
        self._channel = channel
        self._model = model
        self._tools = tools
        self._journal = journal
        asked = config.model_params.get("max_completion_tokens") or config.model_params.get("max_tokens")
        reserve = asked if type(asked) is int and asked > 0 else min(model.window // 5, _MAX_ANSWER_RESERVE)
        self._budget = model.window - tokens(tools) - min(reserve, model.window // 2)

    async def ask(self, context: Context) -> Reply:
        context.result_chars = None
        messages, size = await self._fit(context)
        overflows = 0
        while True:
            try:
                return await self._channel.complete(self._model, messages, self._tools, self._journal)
            except ProxyError as refusal:
                if refusal.reason in _REFUSALS and context.carries_earlier_attachments:
                    context.earlier_attachments = False
                    messages, size = await self._fit(context)
                    continue
                if refusal.reason is not Reason.CONTEXT_OVERFLOW or overflows == MAX_OVERFLOWS:
                    raise
                # The window or our count of tokens is wrong, by an unknown amount.
                overflows += 1
                self._budget = min(self._budget, size) // 2
                before = messages
                messages, size = await self._fit(context)
                if messages == before:
                    raise

    async def _fit(self, context: Context) -> tuple[list[Json], int]:
        messages = context.render()
        if (size := tokens(messages)) > self._budget:
            self._refuse_if_hopeless(tokens(context.system) + tokens(context.messages[context.opening].text))
            await compact(context, self._budget, self._summarise)
            await self._journal.remember(context.memory)
            messages, before = context.render(), size
            log.info("run.compacted", tokensBefore=before, tokensAfter=(size := tokens(messages)))
            self._refuse_if_hopeless(size)
        return messages, size

    def _refuse_if_hopeless(self, size: int) -> None:
        # Our count is generous, so a near miss is left to the proxy. It is not left everything: some cut
        # their input without a word.
        if (size + tokens(self._tools)) * 3 // 4 > self._model.window:
            raise RunFailure(Reason.CONTEXT_OVERFLOW, f"the window is {self._model.window} tokens")

    async def _summarise(self, request: list[Json]) -> str:
        reply = await self._channel.complete(self._model, request)
        self._journal.count(reply)
        return reply.text
