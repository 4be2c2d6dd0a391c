"""Cancels Runs and deletes Sessions. A live Run is told to stop before anything is waited for."""

from collections.abc import Callable
from contextlib import suppress

import anyio

from wisp.failures import StorageError
from wisp.project.changes.records import Records
from wisp.records.runs import Run, Status
from wisp.runs.executor import Executor
from wisp.runs.sessions import Sessions
from wisp.runs.waits import Waits
from wisp.store import history, runs, sessions
from wisp.store.store import Store


class Stopper:
    def __init__(
        self, store: Store, sessions: Sessions, executor: Executor, waits: Waits, records: Records
    ) -> None:
        self._store = store
        self._sessions = sessions
        self._executor = executor
        self._waits = waits
        self._records = records

    # These two give the ids of the Runs that they have stopped, or None if there was nothing to stop.

    async def cancel_session(self, session_id: str, keep: bool) -> list[str] | None:
        had_arrivals = self._sessions.cancel_arrivals(self._sessions.get(session_id))  # which have no id yet
        stopped = await self._cancel_for_good(session_id, lambda _: True, keep)
        return stopped if stopped or had_arrivals else None

    async def cancel_run(self, run: Run, keep: bool) -> list[str] | None:
        stopped = await self._cancel_for_good(run.session_id, lambda each: each.id == run.id, keep)
        if not stopped and (latest := self._store.runs.get(run.id)) and latest.joined:  # just now
            stopped = await self._cancel_for_good(
                run.session_id, lambda each: each.turn_id == latest.joined, keep
            )
        return stopped or None

    async def cancel_sent_by(self, sender: str) -> None:
        session_ids = self._store.runs.sessions_awaited_by(sender)
        # A live Run may not be on disk yet.
        session_ids |= {
            task.run.session_id for task in self._executor.tasks.values() if task.run.sender == sender
        }
        async with anyio.create_task_group() as group:
            for session_id in session_ids:
                group.start_soon(self._cancel, session_id, lambda run: run.sender == sender)

    async def delete_session(self, session_id: str) -> None:
        session = self._sessions.get(session_id)
        self._sessions.being_deleted.add(session_id)
        try:
            await self._cancel(session_id, lambda _: True)
            changes = [self._store.webhooks.drop_unsent(session_id)]
            for each in (doomed := [session, *self._store.sessions.children(session_id)]):
                changes += [*sessions.delete(each), *history.erase(each.id), *runs.delete_all(each.id)]
            await self._store.db.erase(*changes)
        finally:
            self._sessions.being_deleted.discard(session_id)
        for each in doomed:
            self._executor.event_logs.evict(each.id)
        with suppress(StorageError):  # the next sweep does it then
            await self._records.tidy(session.project_root)
        await self._store.db.truncate_wal()

    async def _cancel_for_good(self, session_id: str, which: Callable[[Run], bool], keep: bool) -> list[str]:
        """Raises StorageError if a restart could bring a parked Run back."""
        stopped = await self._cancel(session_id, which, keep)
        if self._store.runs.may_be_parked_on_disk(session_id):
            await self._store.db.flush()
        return stopped

    async def _cancel(self, session_id: str, which: Callable[[Run], bool], keep: bool = False) -> list[str]:
        executor, stopped = self._executor, []
        async with self._waits.park_lock(session_id):  # only ever held while none of its Runs is working
            park = executor.parked.get(session_id)
            if park and (run := self._store.runs.get(park.run_id)) and which(run):
                executor.unpark(run, Status.CANCELLED)
                stopped.append(run.id)
            tasks = [task for task in executor.tasks_in(session_id) if which(task.run)]
            stopped += [task.run.id for task in tasks if task.stop(Status.CANCELLED)]
            for task in tasks:
                task.keep |= keep and task.run.id in stopped
        for task in tasks:
            await task.done.wait()
        return stopped
