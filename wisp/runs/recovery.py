"""After a crash, and before the port opens: end the Runs that were under way."""

import anyio

from wisp import log
from wisp.records.clock import now
from wisp.records.messages import Message, Role
from wisp.records.runs import CallRecord, Run
from wisp.runs.journal import Journal
from wisp.runs.lifecycle import SHUTDOWN, Ending, Outcome
from wisp.store import history, runs
from wisp.store.database import Change
from wisp.store.store import Store
from wisp.tools.toolbox import INTERRUPTED


async def recover(store: Store, accept_loss: bool = False) -> None:
    # A killed Runtime's last commit may be readable but not yet synced, and the log may still hold what it
    # had deleted. Emptying the log mends both, before anything is told or audited on the strength of it.
    await store.db.truncate_wal()
    await store.audit.reconcile(accept_loss)
    unfinished = store.runs.unfinished()
    interrupted = await end_runs(store, unfinished, SHUTDOWN)
    if unfinished:
        log.warning("runtime.recovered", runs=len(unfinished), toolCalls=interrupted)


async def end_runs(store: Store, unfinished: list[Run], ending: Ending) -> int:
    """Returns how many tool calls they had under way."""
    interrupted = await _close_calls(store, unfinished)
    async with anyio.create_task_group() as group:  # together, so that they share commits
        for run in unfinished:
            if session := store.sessions.get(run.session_id):
                group.start_soon(Journal(store, run, session, Outcome.of(run)).end, ending)
    await store.db.flush()
    return interrupted


async def _close_calls(store: Store, unfinished: list[Run]) -> int:
    """Give each call that was running a result and its audit row, and count them."""
    changes: list[Change] = []
    records: list[CallRecord] = []
    for run in unfinished:
        last = store.history.last(run.session_id)
        calls = store.runs.open_calls(run.id)
        for position, (call_id, record) in enumerate(calls, last.position + 1 if last else 0):
            changes.append(
                history.add(
                    run, Message(position, Role.TOOL, INTERRUPTED, now(), call_id=call_id, failed=True)
                )
            )
            records.append(record)
        changes.append(runs.close_calls(run.id))
    if records:
        await store.audit.append(records, changes)
    return len(records)
