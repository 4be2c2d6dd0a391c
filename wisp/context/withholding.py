"""Withholds history from a provider that refuses it, so that no Session stays refused.

First go the results of abandoned turns, then the turns before the point from which the Session was last
accepted, and then all but the live one. The next Run tries the whole history again, as does this one after a
park. A model that lacks any of these may lack an order, or not know what was done, so it is not let act.
"""

from wisp.context.history import Context
from wisp.context.summary import Summariser
from wisp.records.runs import Run
from wisp.store import history
from wisp.store.store import Store


class Withheld:
    def __init__(self, store: Store, run: Run, context: Context, summariser: Summariser) -> None:
        self._before = 0  # the position of the first message that is still sent
        self._results = False
        self._store = store
        self._run = run
        self._context = context
        self._summariser = summariser

    @property
    def parts(self) -> list[str]:
        """What is withheld, by its name in a warning."""
        withheld = {"results": self._results, "turns": self._before or self._summariser.refused}
        return [name for name in withheld if withheld[name]]

    def withhold_more(self) -> bool:
        """False if there is no more to withhold."""
        context = self._context
        if context.drop_abandoned_results():
            self._results = True
            return True
        # A continued turn keeps its first steps, or the model would not know what it has already done.
        opening = self._store.history.opening_message(self._run)
        own = opening.position if opening else 0
        oldest = 0 if context.compaction.summary else context.messages[0].position
        for position in (self._store.history.accepted_from(self._run.session_id), own):
            if max(self._before, oldest) < position <= own:
                self._before, self._results = position, False
                context.start_from(position)
                return True
        return False

    async def accepted(self) -> None:
        """The provider has taken a request that went without them."""
        if self._before and self._before != self._store.history.accepted_from(self._run.session_id):
            await self._store.db.write(history.save_accepted_from(self._run.session_id, self._before))
