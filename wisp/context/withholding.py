"""Withholds earlier turns from a provider that refuses them, so that no Session stays refused.

First go the turns before the point from which the Session was last accepted, and then all but the live one.
The next Run tries the whole history again.
"""

from wisp.context.history import Context
from wisp.records.runs import Run
from wisp.store import history
from wisp.store.store import Store


class WithheldTurns:
    def __init__(self, store: Store, run: Run, context: Context) -> None:
        self.before = 0  # the position of the first message that is still sent
        self._store = store
        self._run = run
        self._context = context

    def withhold_more(self) -> bool:
        """False if there are no more to withhold."""
        context = self._context
        # A continued turn keeps its first steps, or the model would not know what it has already done.
        opening = self._store.history.opening_message(self._run)
        own = opening.position if opening else 0
        oldest = 0 if context.compaction.summary else context.messages[0].position
        for position in (self._store.history.accepted_from(self._run.session_id), own):
            if max(self.before, oldest) < position <= own:
                self.before = position
                context.start_from(position)
                return True
        return False

    async def accepted(self) -> None:
        """The provider has taken a request that went without them."""
        if self.before != self._store.history.accepted_from(self._run.session_id):
            await self._store.db.write(history.save_accepted_from(self._run.session_id, self.before))
