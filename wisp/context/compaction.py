"""Shortens a context until it fits the model's window.

There are three stages: old tool results are clipped, older messages are replaced by a summary that the model
writes, and the newest results are clipped too. `verbatim.py` says what is spared.

No result of the live turn goes before the model has had a chance to note what it needs from it. The first
stage takes one only if the model has read it along with a reminder to take notes. Otherwise it is left to the
second, where the model reads it again. The third tells the model what it has missed.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from wisp import log
from wisp.context import reminders, verbatim
from wisp.context.history import OLD_RESULT_CHARS, Context
from wisp.context.sizes import BYTES_PER_TOKEN, size
from wisp.context.summary import MAX_REQUESTS, Summariser
from wisp.context.turns import opens_turn
from wisp.failures import Reason, RunFailure
from wisp.records.messages import Kept, Role
from wisp.records.model import Model, ToolSpec

_MAX_ANSWER_RESERVE = 8192  # tokens


class Compactor:
    def __init__(
        self, context: Context, model: Model, tools: Sequence[ToolSpec], summariser: Summariser
    ) -> None:
        self._context = context
        self._summariser = summariser
        self._window = model.context_window
        # The system prompt and the turn's own message are never shortened.
        fixed_bytes = size(context.system) + size(context.messages[context.opening].text)
        self._fixed_tokens = fixed_bytes // BYTES_PER_TOKEN
        self._tool_tokens = sum(tool.size for tool in tools) // BYTES_PER_TOKEN
        # Room for the answer: the request's limit, up to half the window, or else a fifth of the window.
        for_answer = model.output_limit or min(self._window // 5, _MAX_ANSWER_RESERVE)
        most = self._window - self._tool_tokens
        usual = most - min(for_answer, self._window // 2)
        # A long message takes from the answer's room, or its turn would have none to work in.
        self._max_tokens = min(max(usual, self._fixed_tokens + usual // 4), most)
        self._reminder_room = self._max_tokens * BYTES_PER_TOKEN - size(context.system)

    def aim_lower(self) -> None:
        """Sizes are only estimates, and the provider has found this one too low."""
        self._max_tokens = min(self._max_tokens, self._measure()) // 2

    async def fit(self) -> int:
        """Gives the context's tokens. Raises RunFailure if it cannot be made to fit."""
        if (before := self._measure()) <= self._max_tokens:
            return before
        self._refuse_if_hopeless(self._fixed_tokens)
        await self._compact()
        after = self._measure()
        log.info("run.compacted", tokensBefore=before, tokensAfter=after)
        self._refuse_if_hopeless(after)
        return after

    def _measure(self) -> int:
        """Place the reminders, and give the context's tokens."""
        context, sizes = self._context, self._context.sizes()
        context.reminders = reminders.places(context.messages, sizes, self._reminder_room)
        return context.tokens(sizes)

    def _refuse_if_hopeless(self, tokens: int) -> None:
        # The estimate is high, so a near miss is left to the provider. A clear miss is not, because some
        # servers cut their input short without saying so.
        if (tokens + self._tool_tokens) * 3 // 4 > self._window:
            raise RunFailure(Reason.CONTEXT_OVERFLOW, f"the window is {self._window} tokens")

    async def _compact(self) -> None:
        """Shrink the context to well under its room, so that the next compaction is a long way off."""
        context = self._context
        messages, opening, step = context.messages, context.opening, context.latest_step
        own_size = size(messages[opening].text)
        room = max(self._max_tokens * BYTES_PER_TOKEN - size(context.system) - own_size, 0)

        # 1. The newest results stay whole, up to a quarter of the window.
        for_results = min(self._window * BYTES_PER_TOKEN // 4, room * 2 // 5)
        whole_from = verbatim.newest_results_from(messages, context.sizes(), step, for_results)
        was_reminded = any(index < step for index in context.reminders)
        whole_from = min(whole_from, _unnoted_from(context, was_reminded))
        whole_from = max(whole_from, context.compaction.whole_results_from)
        context.compaction = context.compaction._replace(whole_results_from=whole_from)
        self._keep(verbatim.loaded_skills(messages, whole_from), room)

        # 2. A summary.
        sizes = context.sizes()
        sizes[opening] -= own_size  # it stays, wherever the cut falls
        # Clipped results take little room here, but the summariser must be able to read them all.
        unclipped = [max(each, len(message.text)) for each, message in zip(sizes, messages, strict=True)]
        unclipped[opening] = sizes[opening]
        if sum(unclipped) > self._summary_room * MAX_REQUESTS // 3:
            sizes = unclipped
        # Where the latest step alone is what fills the room, a summary would only blur the model's notes.
        would_help = sum(sizes[:step]) > room // 8 or not was_reminded
        if sum(sizes) > room * 3 // 4 and would_help:
            for_newest = min(max(sum(sizes[opening:]), room // 3), room * 2 // 5)  # more for a long turn
            cut = _choose_cut(context, sizes, for_newest)
            old = [message for index, message in enumerate(messages[:cut]) if index != opening]
            await self._summarise_before(cut)
            self._keep(
                [*verbatim.owners_words(old), *verbatim.loaded_skills(old, messages[cut].position)], room
            )

        # 3. The latest step's results.
        newest = [message.text for message in messages[step:] if message.role == Role.TOOL]
        longest = max(map(len, [context.compaction.summary, *newest]))
        while longest > OLD_RESULT_CHARS and self._measure() > self._max_tokens:
            longest = max(longest * 2 // 3, OLD_RESULT_CHARS)
            context.compaction = context.compaction._replace(max_result_chars=longest)

    @property
    def _summary_room(self) -> int:
        """In bytes. A request for a summary offers no tools."""
        return (self._max_tokens + self._tool_tokens) * BYTES_PER_TOKEN

    def _keep(self, more: Iterable[Kept], room: int) -> None:
        compaction = self._context.compaction
        self._context.compaction = compaction._replace(kept=verbatim.choose([*compaction.kept, *more], room))

    async def _summarise_before(self, cut: int) -> None:
        context = self._context
        messages, opening = context.messages, context.opening
        pinned = [messages[opening]] if cut > opening else []
        if cut > len(pinned):
            room = self._summary_room
            context.compaction = context.compaction._replace(
                summary=await self._summariser.summarise(context.compaction.summary, messages[:cut], room),
                messages_from=messages[cut].position,
                pinned=pinned[0].position if pinned else -1,
            )
            context.messages = pinned + messages[cut:]


def _unnoted_from(context: Context, was_reminded: bool) -> int:
    """The position from which the model has had no chance to take notes on results."""
    turn = [each for each in context.messages if each.turn_id == context.messages[-1].turn_id]
    replies = [each for each in turn if each.calls]
    return (replies[-1] if was_reminded and replies else turn[0]).position


def _choose_cut(context: Context, sizes: list[int], room: int) -> int:
    """The earliest message from which the rest fits in `room` bytes.

    It opens a turn, or a step of the live turn, so calls and their results stay on one side.
    """
    messages, opening = context.messages, context.opening
    before = list(accumulate(sizes, initial=0))
    cut = context.latest_step
    for index in range(cut, -1, -1):
        if before[-1] - before[index] > room:
            break
        if opens_turn(messages, index) or (index > opening and messages[index].role == Role.ASSISTANT):
            cut = index
    return cut
