"""Gives each Run a task, and owns it until it ends or parks.

A Run is a task of the Runtime and not of its connection, so it goes on when its caller hangs up.
A parked Run has no task. It is an entry in `parked`, which holds up its Session's queue.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from weakref import WeakValueDictionary

import anyio
from anyio.abc import TaskGroup

from wisp import log, metrics
from wisp.failures import Reason, RunFailure, StorageError
from wisp.project.instructions import Project
from wisp.proxy.channel import Channel
from wisp.records.calls import WaitReason
from wisp.records.clock import now
from wisp.records.runs import Run, Status
from wisp.runs import events, steering
from wisp.runs.budget import Budget
from wisp.runs.caps import Caps
from wisp.runs.event_log import EventLog, RecentLogs
from wisp.runs.journal import Journal
from wisp.runs.lifecycle import SHUTDOWN, UNWRITABLE, Ending
from wisp.runs.outcome import Outcome
from wisp.runs.scheduler import Scheduler
from wisp.runs.turn import Agent, Turn
from wisp.store.runs import Park
from wisp.traces import spans


@dataclass(eq=False)
class Task:
    """A Run that is queued or running."""

    journal: Journal
    project: Project | None  # as it was read for the request, if the Run has not had to wait since
    may_start: asyncio.Event = field(default_factory=asyncio.Event)
    done: asyncio.Event = field(default_factory=asyncio.Event)
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    # The first one to be set stands. It is `running` if the Run's message is joining another Run.
    ending: Ending | None = None
    # A child has these two from its parent.
    budget: Budget | None = None
    channel: Channel | None = None
    keep: bool = False  # a cancel has asked that later Runs see its turn

    @property
    def run(self) -> Run:
        return self.journal.run

    def stop(self, ending: Ending) -> bool:
        """End the Run this way. False if it is ending already."""
        if self.ending:
            return False
        self.ending = ending
        self.scope.cancel()
        return True


class Executor:
    def __init__(self, agent: Agent, group: TaskGroup) -> None:
        self.parked = agent.store.runs.parked()  # by Session
        self.tasks: dict[str, Task] = {}  # by turn, which has at most one Run under way
        self.keyed: dict[tuple[str, str | None], Run] = {}  # by sender and key; these may not be on disk yet
        self.caps = Caps(agent.config, agent.store.runs.parked_by_tokens())
        self.event_logs = RecentLogs(agent.store.calls)
        self.draining = False
        self._agent = agent
        self._group = group
        slots = agent.config.max_concurrent_runs
        self._scheduler = Scheduler[Task](slots, lambda task: task.may_start.set(), held=self.parked)
        self._left_park = WeakValueDictionary[str, asyncio.Event]()  # by Run, while someone waits for that

    @property
    def running(self) -> int:
        return len(self._scheduler.running)

    @property
    def queued(self) -> int:
        return len(self.tasks) - self.running

    def tasks_in(self, session_id: str) -> Sequence[Task]:
        return self._scheduler.lane(session_id)

    def count_unfinished(self, session_id: str) -> int:
        return len(self.tasks_in(session_id)) + (session_id in self.parked)

    def task_of(self, run: Run) -> Task | None:
        """The task of its turn may belong to a later Run."""
        task = self.tasks.get(run.turn_id)
        return task if task and task.run.id == run.id else None

    def is_parked(self, run: Run) -> bool:
        return run.session_id in self.parked and self.parked[run.session_id].run_id == run.id

    def event_log(self, run: Run) -> EventLog:
        return task.journal.event_log if (task := self.task_of(run)) else self.event_logs.get(run)

    def spawn(
        self,
        journal: Journal,
        ending: Ending | None = None,
        project: Project | None = None,
        parent: Task | None = None,
    ) -> Task:
        """With an `ending`, the Run does nothing but end."""
        run, task = journal.run, Task(journal, project)
        self.tasks[run.turn_id] = task
        if run.key:
            self.keyed[run.sender, run.key] = run
        if ending or self.draining:
            task.stop(ending or SHUTDOWN)
        was_parked = run.status is not None
        self._scheduler.enter(run.session_id, task, was_parked, run.sender, parent)
        self._group.start_soon(self._work, task, name=run.id)
        return task

    def unpark(self, run: Run, ending: Ending | None = None) -> Task:
        """The caller holds the Run's `park_lock`: see `waits.py`."""
        store = self._agent.store
        session = store.sessions.get(run.session_id)
        assert session
        journal = Journal(store, run, session, Outcome.of(run), event_log=self.event_logs.take(run))
        del self.parked[session.id]
        is_handed_over = any(call.is_handed_over for call in journal.calls.step)
        reason = WaitReason.CALLER if is_handed_over else WaitReason.PERSON
        spans.wait_ended(run, (run.spent and run.spent.until) or now(), reason)
        if left := self._left_park.pop(run.id, None):
            left.set()
        return self.spawn(journal, ending)

    async def until_unparked(self, run: Run) -> None:
        """Or until the drain."""
        if self.is_parked(run) and not self.draining:
            left = self._left_park.setdefault(run.id, asyncio.Event())
            await left.wait()

    # What a turn asks of its host.

    @asynccontextmanager
    async def without_slot(self, journal: Journal) -> AsyncIterator[None]:
        task = self.tasks[journal.run.turn_id]
        self._scheduler.pause(task)
        yield
        task.may_start.clear()
        self._scheduler.resume(task)
        await task.may_start.wait()

    async def run_child(self, parent: Journal, budget: Budget, channel: Channel, child: Journal) -> Ending:
        """The child ends before its parent does, and if the parent is stopped, then in the same way."""
        above = self.tasks[parent.run.turn_id]
        task = self.spawn(child, parent=above)
        task.budget, task.channel = budget.for_child(), channel
        try:
            await task.done.wait()
        finally:
            task.stop(above.ending or budget.out_of_time)
            with anyio.CancelScope(shield=True):
                await task.done.wait()
        assert task.ending
        return task.ending

    async def take_steers(self, journal: Journal) -> None:
        """Give a live Run the messages that wait to steer it, as far as it can take them in their order."""
        live = journal.run
        behind = self.tasks_in(live.session_id)[1:]
        steers = [task for task in behind if not task.ending and steering.wants_to_steer(task.run, live)]
        taken = list(takewhile(lambda task: bool(task.run.status) and steering.fits(task.run, live), steers))
        if not taken:
            return
        for task in taken:
            task.ending = Status.RUNNING  # from here on, a cancel can stop only the Run that it joins
        try:
            await journal.take_steers([task.journal for task in taken])
        finally:
            for task in taken:
                task.ending = task.ending if task.run.joined else UNWRITABLE
                task.scope.cancel()

    # A Run's task.

    async def _work(self, task: Task) -> None:
        run = task.run
        log.run_id.set(run.id)
        try:
            ending = await self._take_turn(task)
            if task.run.joined:
                return
            # A drain leaves a Run parked, but a cancel that came while it was being parked ends it.
            if ending is Status.PARKED and task.ending is not Status.CANCELLED:
                self.parked[run.session_id] = Park(run.id, task.run.expires_at or 0)
                self._agent.tools.park(run)
                log.info("run.parked", sessionId=run.session_id)
                return
            task.ending = task.ending or ending
            await self._agent.tools.close(run)
            if task.keep:
                await self._keep_message(task)
            task.ending = await task.journal.end(task.ending, task.keep)
            _report(run, task.ending)
        except Exception as error:  # it would end the task group, and with it the Runtime
            log.error("run.crashed", error)
        finally:
            del self.tasks[run.turn_id]
            self.keyed.pop((run.sender, run.key), None)
            self.caps.leave(run, self.is_parked(run))
            self._scheduler.leave(run.session_id, task)
            self.event_logs.add(task.run, task.journal.event_log)
            task.done.set()

    async def _take_turn(self, task: Task) -> Ending:
        config, journal = self._agent.config, task.journal
        try:
            with task.scope:
                await anyio.lowlevel.checkpoint_if_cancelled()
                await self._wait_for_a_slot(task)
                budget = task.budget or Budget(config, self._agent.store.tokens, task.run, journal.outcome)
                if not task.budget:  # a child is stopped by its parent
                    task.scope.deadline = budget.deadline
                with nullcontext(task.channel) if task.channel else self._agent.channels.lease() as channel:
                    status = await Turn(self._agent, channel, journal, budget, task.project, self).take()
            if task.ending:
                return task.ending
            if task.scope.cancelled_caught:
                return budget.out_of_time
            if status is Status.PARKED:
                await journal.park(budget.spent(), config.confirm_timeout_ms)
            return status
        except RunFailure as failure:
            return failure.copy()
        except StorageError:
            return UNWRITABLE
        except Exception as error:
            log.error("run.crashed", error)
            return RunFailure(Reason.INTERNAL)

    async def _wait_for_a_slot(self, task: Task) -> None:
        if task.run.status is not None:  # it was parked
            await task.may_start.wait()
            task.journal.event_log.publish(events.resumed(task.run))
        elif not task.may_start.is_set():
            task.project = None
            await task.journal.queue()
            await task.may_start.wait()
            spans.wait_ended(task.run, task.run.created_at, "queue")

    async def _keep_message(self, task: Task) -> None:
        """A message can go into history only once no Run is ahead of it."""
        while (first := self.tasks_in(task.run.session_id)[0]) is not task and first.ending:
            await first.done.wait()
        is_next = first is task and task.run.session_id not in self.parked
        if is_next and task.run.status != Status.PARKED:
            with suppress(StorageError, RunFailure):
                await task.journal.take_inbox()

    async def drain(self, grace: anyio.CancelScope) -> None:
        """End queued Runs at once, and running ones when `grace` is cancelled."""
        self.draining = True
        for left in self._left_park.values():
            left.set()
        for task in self.tasks.values():
            if not task.may_start.is_set():
                task.stop(SHUTDOWN)
        with grace:
            await self._all_done()
        for task in self.tasks.values():
            task.stop(SHUTDOWN)
        await self._all_done()

    async def _all_done(self) -> None:
        while self.tasks:
            await next(iter(self.tasks.values())).done.wait()


def _report(run: Run, ending: Ending) -> None:
    status, reason = (Status.FAILED, ending.reason) if isinstance(ending, RunFailure) else (ending, None)
    took = now() - run.created_at
    metrics.RUNS.add(status, reason or "none")
    metrics.RUN_SECONDS.observe(took / 1000)
    log.info("run.ended", sessionId=run.session_id, status=status, reason=reason, durationMs=took)
