"""The life of one Run in this process: it waits its turn, works, and stores exactly one outcome."""

import anyio

from wisp import log
from wisp.failures import Reason, RunFailure, StorageError
from wisp.records import Status
from wisp.runs.journal import Journal
from wisp.runs.outcome import COMPLETED, UNWRITABLE, Ending
from wisp.runs.turn import Agent


class Job:
    def __init__(self, journal: Journal, project_root: str) -> None:
        self.journal = journal
        self.may_start = anyio.Event()
        self.done = anyio.Event()
        self._project_root = project_root
        self._scope = anyio.CancelScope()
        self._ending: Ending | None = None

    def stop(self, ending: Ending) -> bool:
        """End the Run this way. False if its ending is already settled."""
        if self._ending:
            return False
        self._ending = ending
        self._scope.cancel()
        return True

    async def work(self, agent: Agent) -> None:
        log.run_id.set(self.journal.run.id)
        ending = COMPLETED
        try:
            with self._scope:
                await anyio.lowlevel.checkpoint_if_cancelled()
                if not self.may_start.is_set():
                    await self.journal.queue()
                    await self.may_start.wait()
                await agent.take_turn(self.journal, self._project_root)
        except RunFailure as failure:
            ending = Ending(Status.FAILED, failure)
        except StorageError:
            ending = UNWRITABLE
        except Exception as error:
            log.error("run.crashed", error)
            ending = Ending.failed(Reason.INTERNAL)
        self._ending = self._ending or ending
        await self.journal.end(self._ending)
