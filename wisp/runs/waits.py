"""Ends the waits of a parked Run's calls, and lets a request wait for a Run.

A parked Run is rows and nothing more: it has no task, so a restart does not disturb it. Whoever ends a wait
commits the call's next state, and `_end_wait` moves the Run back to `running` with the last of them.
"""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

import anyio

from wisp import metrics
from wisp.failures import Reason, Refusal, RunFailure, invalid, not_found
from wisp.records.callers import Caller
from wisp.records.calls import Call, CallState, Handover, Result, Wait, WaitReason
from wisp.records.clock import now
from wisp.records.runs import CALLER_PREFIX, Run, Status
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
    steer: Run | None = None  # the Run that was asked about, if it has joined this one's turn

    async def accepted(self) -> Run:
        """Wait until the Run is on disk. Raises StorageError if it never gets there."""
        return await self.task.journal.accepted() if self.task else self.run


class Answer(NamedTuple):
    """What a caller says of a call that was handed over to it."""

    ok: bool
    result: Result  # fit to show to the model
    digest: str
    taint: Taint | None  # if the caller says that some of it is a third party's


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

    async def until_ended_or_parked(self, receipt: Receipt) -> Receipt:
        run, task, steer = receipt.run, receipt.task, receipt.steer
        while True:
            if task:
                await task.done.wait()
                run = task.run
            if run.joined:
                run, steer = self._store.runs.standing_for(run), run
            if run.ended_at:
                return Receipt(run, steer=steer)
            async with self.park_lock(run.session_id):  # a decision may be on its way to the disk
                if not (task := self._executor.task_of(run)):
                    return Receipt(self._reread(run), steer=steer)

    async def until_ended(self, receipt: Receipt, or_handover: bool = False) -> Receipt:
        """At a drain the Run may still be parked."""
        while (receipt := await self.until_ended_or_parked(receipt)).run.status == Status.PARKED:
            if self._executor.draining or (or_handover and self._store.calls.has_handover(receipt.run)):
                break
            await self._executor.until_unparked(receipt.run)
        return receipt

    # Ending a wait.

    async def decide(
        self,
        run: Run,
        wait_id: str,
        decision: str,
        reason: str | None,
        by: Caller,
        on_behalf_of: str | None = None,
    ) -> Receipt:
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
            self._check_still_parked(run, call)

            session, changes = self._sessions.get(run.session_id), []
            if decision in ("allow_project", "allow_global"):
                if call.wait.tainted_by:
                    raise invalid("The Session's taint is why this call waits: approve or deny it.")
                self._tools.check_may_allow(call.tool, session)
                root = session.project_root if decision == "allow_project" else None
                changes.append(rules.allow_from_now_on(call.tool, root))
            if reason and not by.trusted:  # the model will be shown it
                changes.append(sessions.taint(session.id, Taint(TaintKind.TOKEN, by.name)))
            wait = call.wait._replace(answer=decision, note=reason, by=by.name, on_behalf_of=on_behalf_of)
            receipt = await self._end_wait(run, call, wait, changes)
            self._store.rules.reload()
            metrics.CONFIRMATIONS.add(decision)
            return receipt

    async def claim(self, run: Run, handover_id: str) -> None:
        """The right to carry out a call, which is given once."""
        async with self.park_lock(run.session_id):
            run, call, handover = await self._find_handover(run, handover_id)
            if handover.claimed:
                raise Refusal(
                    410, "call_claimed", "This call has been claimed, and may have been carried out."
                )
            if handover.digest:
                raise Refusal(410, "call_settled", "This call already has its result.")
            self._check_still_parked(run, call)
            claimed = call._replace(handover=handover._replace(claimed=True))
            await self._store.db.write(call_rows.save(claimed))

    async def answer(self, run: Run, handover_id: str, answer: Answer, by: Caller) -> Receipt:
        """The result of a call that the caller has carried out. The same one again is harmless."""
        async with self.park_lock(run.session_id):
            run, call, handover = await self._find_handover(run, handover_id)
            if handover.digest == answer.digest:
                return Receipt(run, self._executor.task_of(run), replayed=True)
            if handover.digest:
                raise Refusal(410, "call_settled", "This call already has another result.")
            self._check_still_parked(run, call)

            taint = answer.taint if by.trusted else Taint(TaintKind.TOKEN, by.name)
            if not any(CALLER_PREFIX + tool.name == call.tool and tool.trusted for tool in run.options.tools):
                taint = taint or Taint(TaintKind.CALLER_TOOL, call.tool.removeprefix(CALLER_PREFIX))
            call = call._replace(ok=answer.ok, duration_ms=max(now() - call.started_at, 0))
            handover = handover._replace(digest=answer.digest, result=answer.result)
            changes = [sessions.taint(run.session_id, taint)] if taint else []
            return await self._end_wait(run, call, handover, changes)

    async def _find_handover(self, run: Run, handover_id: str) -> tuple[Run, Call, Handover]:
        run = await self._at_rest(run)
        call = self._store.calls.with_handover(run, handover_id)
        if not (call and call.handover and call.handover.reason == WaitReason.CALLER):
            raise not_found("call")
        return run, call, call.handover

    async def _at_rest(self, run: Run) -> Run:
        """A Run that reads as parked may still have a task, which is parking or ending it."""
        while (run := self._reread(run)).status == Status.PARKED and (task := self._executor.task_of(run)):
            await task.done.wait()
        return run

    def _check_still_parked(self, run: Run, call: Call) -> None:
        if not self._executor.is_parked(run) or now() >= (run.expires_at or 0):
            why = "The Run was cancelled, or its time to wait ran out."
            if call.handover:
                raise Refusal(410, "call_settled", why)
            raise Refusal(410, "confirmation_settled", why)
        if self._executor.draining:  # the Run could not go on, and would lose its approvals
            advice = "The Runtime is stopping. The Run stays parked: answer once it is back."
            raise Refusal(503, "shutting_down", advice)

    async def _end_wait(
        self, run: Run, call: Call, wait: Wait | Handover, along: Sequence[Change]
    ) -> Receipt:
        event_log = self._executor.event_log(run)  # first, or one that is rebuilt would have the event twice
        wait = wait._replace(event_id=event_log.next_id)
        if isinstance(wait, Wait):
            call = calls.move(call._replace(wait=wait), CallState.READY)
        else:
            call = calls.move(call._replace(handover=wait), CallState.ANSWERED)
        changes = [call_rows.save(call), *along]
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
