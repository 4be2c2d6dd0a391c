"""What a Run leaves out when the provider refuses its request, so that no Session stays refused.

A filter may object to one word, a model to an image, or a server to one tool's schema, and every later
request would carry it again. Errors rarely say where it is, so each refusal costs the Run the next of these:

1. the images and files of earlier turns and of tools' results;
2. the tool results of turns that were abandoned;
3. the turns before the point from which the Session was last accepted;
4. every earlier turn.

An overflow or a server error leads no further than 1, a 404 no further than 2, and an error about the
settings nowhere. An empty answer from a filter counts as a refusal, from 2 on.

Nothing stored changes, and the next Run tries the whole history again.
"""

from collections.abc import Sequence

from wisp.failures import Blame, ProxyError, Reason
from wisp.records.messages import Compaction
from wisp.records.model import ToolSpec
from wisp.runs.context import Context, visible
from wisp.runs.journal import Journal
from wisp.store import history
from wisp.store.store import Store


class Fallback:
    def __init__(self, store: Store, journal: Journal, context: Context) -> None:
        self.first_position = 0  # the turns before it are withheld
        self._store = store
        self._run = journal.run
        self._outcome = journal.outcome
        self._context = context
        self._last_accepted = store.history.accepted_from(journal.run.session_id)

    def without_tool(self, error: ProxyError, tools: Sequence[ToolSpec]) -> list[ToolSpec] | None:
        """The tools to offer if a Connector's is to blame. An error that names none costs them all."""
        suspects = {tool for tool in tools if tool.connector and error.tool in (None, tool.name)}
        if error.blame is not Blame.TOOLS or not suspects:
            return None
        self._outcome.warn("tools_omitted", *sorted({str(tool.connector) for tool in suspects}))
        return [tool for tool in tools if tool not in suspects]

    def withhold(self, error: ProxyError) -> bool:
        """Take the next part of history out of the context. False if none is left that could be the cause."""
        overflow = error.reason is Reason.CONTEXT_OVERFLOW
        if (overflow or error.may_be_content) and self._context.drop_attachments():
            self._outcome.warn("history_withheld", "attachments")
            return True
        if not error.may_be_content or error.status >= 500:  # an outage must not cost a Run its memory
            return False
        return self.withhold_text(turns_too=error.status != 404)

    def withhold_text(self, turns_too: bool = True) -> bool:
        if self._context.drop_abandoned_results():
            self._outcome.warn("history_withheld", "results")
            return True
        return turns_too and self._drop_turns()

    def _drop_turns(self) -> bool:
        # A continued turn keeps its first steps, or the model would not know what it has already done.
        stored, context = self._store.history, self._context
        opening = stored.opening_message(self._run)
        own = opening.position if opening else 0
        oldest = 0 if context.compaction.summary else context.messages[0].position
        starts = [p for p in (self._last_accepted, own) if max(self.first_position, oldest) < p <= own]
        if not starts:
            return False
        # Read afresh, since a summary may have replaced some of them, and may hold what is refused.
        self.first_position, context.compaction = starts[0], Compaction()
        context.messages = visible(stored.after(self._run.session_id, self.first_position - 1), context.cache)
        context.limit_attachments()
        return True

    async def accepted(self) -> None:
        """The provider has taken a request that went without earlier turns."""
        self._outcome.warn("history_withheld", "turns")
        if self.first_position != self._last_accepted:
            await self._store.db.write(history.save_accepted_from(self._run.session_id, self.first_position))
            self._last_accepted = self.first_position
