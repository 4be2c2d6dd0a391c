"""Ends the waits of a parked Run's calls, and lets a request wait for a Run.

A parked Run is rows and nothing more: it has no task, so a restart does not disturb it. Whoever ends a wait
commits the call's next state, and `_end_wait` moves the Run back to `running` with the last of them.

A new reason to wait is a `WaitReason`, a place in `Toolbox.plan` that gives it to a call, and a method here,
like `decide`, that checks an answer and passes it to `_end_wait`.
"""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

import anyio

from wisp import metrics
from wisp.failures import Reason, Refusal, RunFailure, invalid, not_found
from wisp.records.callers import Caller
from wisp.records.calls import Call, CallState, Wait, WaitReason
from wisp.records.clock import now
from wisp.records.runs import Run, Status
from wisp.records.taint import Taint, TaintKind
from wisp.runs import calls, events, lifecycle
from wisp.runs.executor import Executor, Task
from wisp.runs.sessions import Sessions
from wisp.store import calls as call_rows
from wisp.store import rules, runs, sessions
from wisp.store.database import Change
from wisp.store.store import Store
from wisp.tools.registry import ToolRegistry

TIMED_OUT = RunFailure(Reason.CONFIRMATION_TIMEOUT)

_MAX_SLEEP_SECONDS = 60  # a sleep does not count the time that the machine is suspended
_EXPIRED_AT_ONCE = 100


class Receipt(NamedTuple):
    """The Run that answers a request."""

    run: Run
    task: Task | None = None  # if it is queued or running
    replayed: bool = False

    async def accepted(self) -> Run:
        """Wait until the Run is on disk. Raises StorageError if it never gets there."""
        return await self.task.journal.accepted() if self.task else self.run


class Waits:
    def __init__(self, store: Store, executor: Executor, sessions: Sessions, tools: ToolRegistry) -> None:
        self._store = store
        self._executor = executor
        self._sessions = sessions
        self._tools = tools
        self._locks = WeakValueDictionary[str, asyncio.Lock]()

    def park_lock(self, session_id: str) -> asyncio.Lock:
        """Held by whoever changes the Session's parked Run, and for no longer than a commit."""
        return self._locks.setdefault(session_id, asyncio.Lock())

    def _reread(self, run: Run) -> Run:
        if not (found := self._store.runs.get(run.id)):
            raise not_found("Run")
        return found

    # A request that waits for a Run.

    async def until_ended_or_parked(self, receipt: Receipt) -> Run:
        run, task = receipt.run, receipt.task
        while True:
            if task:
                await task.done.wait()
                run = task.run
            if run.ended_at:
                return run
            async with self.park_lock(run.session_id):  # a decision may be on its way to the disk
                if not (task := self._executor.task_of(run)):
                    return self._reread(run)

    async def until_ended(self, receipt: Receipt) -> Run:
        """At a drain the Run may still be parked."""
        run = await self.until_ended_or_parked(receipt)
        while run.status == Status.PARKED and not self._executor.draining:
            await self._executor.until_unparked(run)
            run = await self.until_ended_or_parked(Receipt(run))
        return run

    # Ending a wait.

    async def decide(self, run: Run, wait_id: str, decision: str, reason: str | None, by: Caller) -> Receipt:
        """A person's answer. The same one again is harmless."""
        async with self.park_lock(run.session_id):
            run = await self._at_rest(run)
            call = self._store.calls.with_wait(run, wait_id)
            if not (call and call.wait and call.wait.reason == WaitReason.PERSON):
                raise not_found("confirmation")
            if call.wait.answer == decision:
                return Receipt(run, self._executor.task_of(run), replayed=True)
            if call.wait.answer:
                raise Refusal(
                    410, "confirmation_settled", f"This call already has the decision {call.wait.answer}."
                )
            self._check_still_parked(run)

            session, changes = self._sessions.get(run.session_id), []
            if decision in ("allow_project", "allow_global"):
                if call.wait.tainted_by:
                    raise invalid("The Session's taint is why this call waits: approve or deny it.")
                self._tools.check_may_allow(call.tool, session)
                root = session.project_root if decision == "allow_project" else None
                changes.append(rules.allow_from_now_on(call.tool, root))
            if reason and not by.trusted:  # the model will be shown it
                changes.append(sessions.taint(session.id, Taint(TaintKind.TOKEN, by.name)))
            receipt = await self._end_wait(
                run, call, call.wait._replace(answer=decision, note=reason, by=by.name), changes
            )
            self._store.rules.reload()
            metrics.CONFIRMATIONS.add(decision)
            return receipt

    async def _at_rest(self, run: Run) -> Run:
        """A Run that reads as parked may still have a task, which is parking or ending it."""
        while (run := self._reread(run)).status == Status.PARKED and (task := self._executor.task_of(run)):
            await task.done.wait()
        return run

    def _check_still_parked(self, run: Run) -> None:
        if not self._executor.is_parked(run) or now() >= (run.expires_at or 0):
            raise Refusal(410, "confirmation_settled", "The Run was cancelled, or its time to wait ran out.")
        if self._executor.draining:  # the Run could not go on, and would lose its approvals
            advice = "The Runtime is stopping. The Run stays parked: decide once it is back."
            raise Refusal(503, "shutting_down", advice)

    async def _end_wait(self, run: Run, call: Call, wait: Wait, along: Sequence[Change]) -> Receipt:
        event_log = self._executor.event_log(run)  # first, or one that is rebuilt would have the event twice
        wait = wait._replace(event_id=event_log.next_id)
        changes = [call_rows.save(calls.move(call._replace(wait=wait), CallState.READY)), *along]
        if is_last := self._store.calls.count_waiting(run) == 1:
            run = lifecycle.move(run, Status.RUNNING)
            changes.append(runs.save(run))
        with anyio.CancelScope(shield=True):
            await self._store.db.write(*changes)
        event_log.publish(events.wait_ended(wait))
        return Receipt(run, self._executor.unpark(run) if is_last else None)

    async def expire(self, timeout_ms: int) -> None:
        """Fail each parked Run when its time is up."""
        parked = self._executor.parked
        while True:
            due = [(session_id, park) for session_id, park in parked.items() if park.expires_at <= now()]
            for number, (session_id, park) in enumerate(due, 1):
                async with self.park_lock(session_id):
                    if parked.get(session_id) != park or not (run := self._store.runs.get(park.run_id)):
                        continue
                    task = self._executor.unpark(run, TIMED_OUT)
                if number % _EXPIRED_AT_ONCE == 0:
                    await task.done.wait()
            # A Run that parks from now on has a whole timeout before it, so nothing needs to wake this.
            soonest = min((park.expires_at for park in parked.values()), default=now() + timeout_ms)
            await anyio.sleep(min(max(soonest - now(), 10), timeout_ms, 1000 * _MAX_SLEEP_SECONDS) / 1000)
