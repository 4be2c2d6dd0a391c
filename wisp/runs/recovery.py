"""After a crash, and before the port opens: end the Runs that were under way."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import anyio

from wisp import log
from wisp.records.runs import Run, Status
from wisp.runs.calls import UNDER_WAY
from wisp.runs.journal import Journal
from wisp.runs.lifecycle import SHUTDOWN, Ending
from wisp.runs.outcome import Outcome
from wisp.store.database import COPY_PREFIX
from wisp.store.store import Store


async def recover(store: Store, accept_loss: bool = False) -> None:
    # A killed Runtime's last commit may be readable but not yet synced, and the log may still hold what it
    # had deleted. Emptying the log mends both, before anything is told or audited on the strength of it.
    await store.db.truncate_wal()
    for copy in Path(store.db.folder).glob(f"{COPY_PREFIX}*"):
        with suppress(OSError):
            copy.unlink()
    await store.audit.reconcile(accept_loss)
    unfinished = store.runs.unfinished()
    interrupted = await end_runs(store, unfinished, SHUTDOWN)
    await end_runs(store, store.runs.parked_for_revoked_tokens(), Status.CANCELLED)
    if unfinished:
        log.warning("runtime.recovered", runs=len(unfinished), toolCalls=interrupted)


async def end_runs(store: Store, unfinished: Sequence[Run], ending: Ending) -> int:
    """Returns how many tool calls they had under way."""
    journals = [
        Journal(store, run, session, Outcome.of(run))
        for run in unfinished
        if (session := store.sessions.get(run.session_id))
    ]
    interrupted = sum(len(journal.calls.in_state(*UNDER_WAY)) for journal in journals)
    async with anyio.create_task_group() as group:  # together, so that they share commits
        for journal in journals:
            group.start_soon(journal.end, ending)
    await store.db.flush()
    return interrupted
