"""Accepts Runs and owns them until they end: idempotency keys, queues, cancel and the drain.

`submit` looks a key up and binds it without awaiting, so two requests with one key cannot both start a Run.
A Run is a task of the Runtime and not of its connection, so it goes on when its caller hangs up.
A parked Run has no task. It is an entry in `parked`, which holds up its Session's queue.
"""

import asyncio
import hashlib
import json
import os
from collections.abc import Callable, Container, Hashable, Sequence
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields
from functools import cached_property
from heapq import heappop, heappush
from itertools import count
from typing import Generic, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import anyio
from anyio.abc import TaskGroup

from wisp import log, metrics
from wisp.concurrency.tasks import contain
from wisp.failures import Reason, Refusal, RunFailure, StorageError, invalid, not_found, unauthorized
from wisp.records.callers import Caller
from wisp.records.clock import new_id, now
from wisp.records.messages import Content
from wisp.records.runs import Confirmation, Mode, Run, Session, Status
from wisp.runs.events import EventLog, RecentLogs
from wisp.runs.journal import Journal
from wisp.runs.lifecycle import SHUTDOWN, UNWRITABLE, Ending, Outcome, is_final, next_attempt
from wisp.runs.turn import Agent
from wisp.store import history, runs, sessions
from wisp.store.tokens import DAY_MS
from wisp.text.jsontext import Json, dumps

T = TypeVar("T", bound=Hashable)


@dataclass(frozen=True)
class RunRequest:
    """A request for a Run. Two are the same request when they are equal, so a new field counts by default."""

    caller: Caller = field(compare=False)
    key: str | None = field(compare=False)
    session: str | Json  # its id, or the fields that find or make it
    input: str | list[Json] | None
    skill: str | None
    arguments: str | None
    model_preference: str | None
    mode: str = Mode.POLICY
    arguments_author: str = "owner"
    options: Json | None = None  # `outputSchema`, `limits` and `modelParams`, those that say anything

    @cached_property
    def fingerprint(self) -> str:
        """Stored with the key, so a field that a release adds counts only when it is not at its default."""
        given = [(each, getattr(self, each.name)) for each in fields(self) if each.compare]
        values = [v if each.default is MISSING else {each.name: v} for each, v in given if v != each.default]
        return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


@dataclass(eq=False)
class _Task:
    """A Run that has not ended."""

    journal: Journal
    may_start: asyncio.Event = field(default_factory=asyncio.Event)
    done: asyncio.Event = field(default_factory=asyncio.Event)
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    ending: Ending | None = None  # the first one to be set stands

    def stop(self, ending: Ending) -> bool:
        """End the Run this way. False if it is ending already."""
        if self.ending:
            return False
        self.ending = ending
        self.scope.cancel()
        return True


class Ticket(NamedTuple):
    """The Run that answers a request."""

    source: _Task | Run
    replayed: bool

    @property
    def has_ended(self) -> bool:
        return isinstance(self.source, Run) and bool(self.source.ended_at)

    async def accepted(self) -> Run:
        return self.source if isinstance(self.source, Run) else await self.source.journal.accepted()

    async def answer(self) -> Run:
        """The Run, once it has ended or parked."""
        if isinstance(self.source, Run):
            return self.source
        await self.source.done.wait()
        return self.source.journal.run


class Executor:
    def __init__(self, agent: Agent, group: TaskGroup) -> None:
        self._agent = agent
        self._config = agent.config
        self._store = agent.store
        self._group = group
        self.parked = self._store.runs.parked()
        # By Run, for callers that wait through a park.
        self._left_park = WeakValueDictionary[str, asyncio.Event]()
        slots = self._config.max_concurrent_runs
        self._scheduler = Scheduler[_Task](slots, lambda task: task.may_start.set(), held=self.parked)
        self._tasks: dict[str, _Task] = {}  # by turn, which has at most one Run under way
        self._keys: dict[tuple[str, str | None], Run] = {}  # by sender and key; these may not be on disk yet
        self._arrivals = WeakValueDictionary[Hashable, asyncio.Lock]()
        self._deleting: set[str] = set()
        self.draining = False
        self._recent = RecentLogs()

    @property
    def running(self) -> int:
        return len(self._scheduler.running)

    @property
    def queued(self) -> int:
        return len(self._tasks) - self.running

    def is_busy(self, session_id: str) -> bool:
        return session_id in self.parked or bool(self._scheduler.lane(session_id))

    def session(self, session_id: str) -> Session:
        if session_id in self._deleting or not (session := self._store.sessions.get(session_id)):
            raise not_found("Session")
        return session

    def events(self, run: Run) -> EventLog:
        return task.journal.events if (task := self._task_of(run)) else self._recent.get(run)

    def _task_of(self, run: Run) -> _Task | None:
        """The task of its turn may belong to a later Run."""
        task = self._tasks.get(run.turn_id)
        return task if task and task.journal.run.id == run.id else None

    # Starting a Run.

    def arrivals(self, session: Hashable) -> asyncio.Lock:
        """Held while a message is prepared, which can take a while, so that nothing later overtakes it.

        `session` is an id, or else a caller's id and an external key while that Session may not exist yet.
        """
        return self._arrivals.setdefault(session, asyncio.Lock())

    async def flush(self) -> None:
        """Let `find_by_key` and `retry` see writes that are being retried, if the disk now takes them."""
        with suppress(StorageError):  # what is on disk can still be replayed
            await self._store.db.flush()

    def submit(self, request: RunRequest, session: Session, content: Content, is_new: bool = False) -> Ticket:
        """Start a turn, unless the request's key is bound already. A new Session is stored with its Run.

        The caller has held the Session's `arrivals` since it read the Session, so no delete has passed it by.
        """
        if ticket := self.find_by_key(request):
            return ticket
        run_id = new_id("run")
        run = Run(
            run_id,
            session.id,
            turn_id=run_id,
            created_at=now(),
            key=request.key,
            fingerprint=request.fingerprint if request.key else None,
            model_preference=request.model_preference,
            mode=request.mode,
            sender=request.caller.id,
            session_creator=session.creator,
            options=(request.options and dumps(request.options)) or None,
        )
        return self._admit(Journal(self._store, run, session, Outcome(), content, is_new_session=is_new))

    def find_by_key(self, request: RunRequest) -> Ticket | None:
        """The answer to a request whose key is bound. If its turn failed, this starts the next Run."""
        sender, key = request.caller.id, request.key
        if not key or not (first := self._keys.get((sender, key)) or self._store.runs.with_key(sender, key)):
            return None
        latest = self._latest(first)
        ended_at = latest.ended_at if isinstance(latest, Run) else None
        if ended_at and now() - ended_at >= self._config.idempotency_ttl_ms:
            return None
        if first.fingerprint != request.fingerprint:
            conflict = f'The idempotencyKey "{key}" stands for a different request.'
            raise Refusal(409, "idempotency_conflict", conflict)
        return self._join(latest, request.caller)

    def retry(self, run: Run, caller: Caller) -> Ticket:
        return self._join(self._latest(run), caller)

    def _latest(self, run: Run) -> _Task | Run:
        return self._tasks.get(run.turn_id) or self._store.runs.latest_of_turn(run.turn_id) or run

    def _join(self, latest: _Task | Run, caller: Caller) -> Ticket:
        """Join a turn's Run, replay its outcome, or continue the turn after a failure."""
        if isinstance(latest, _Task) or is_final(latest) or self._is_forgotten(latest):
            return Ticket(latest, replayed=True)
        session, outcome = self.session(latest.session_id), Outcome.of(latest).continued()
        return self._admit(Journal(self._store, next_attempt(latest, caller.id), session, outcome))

    def _is_forgotten(self, run: Run) -> bool:
        """After retention or a restore, the model could not know what the turn has already done."""
        store = self._store
        if store.runs.is_restored(run):
            return True
        return not (store.runs.has_waiting_message(run.turn_id) or store.history.opening_message(run))

    def _admit(self, journal: Journal) -> Ticket:
        run, session = journal.run, journal.session
        require_project(session)
        if run.sender:
            self._check_token(run.sender)
        if run.mode not in self._config.confirmation_modes:
            advice = f"The Runtime's confirmationModes does not list {run.mode}."
            raise Refusal(403, "confirmation_mode_not_allowed", advice)
        if run.mode == Mode.WEBHOOK and not self._store.webhooks.hears(
            "confirmation.required", session.project_root
        ):
            raise invalid(
                "No webhook hears confirmation.required for this Project, so nobody would be asked."
            )
        ahead = len(self._scheduler.lane(session.id)) + (session.id in self.parked)
        if ahead > self._config.max_queued_runs_per_session:
            raise Refusal(409, "queue_full", "This Session's queue is full: send the message again later.")
        return Ticket(self._spawn(journal), replayed=False)

    def _check_token(self, token_id: str) -> None:
        if token_id not in self._store.tokens.by_id:
            raise unauthorized("The Service Token has been revoked.")
        if self._store.tokens.is_exhausted(token_id):
            advice = "The Service Token's dailyTokens are spent until 00:00 UTC."
            seconds_left = (DAY_MS - now() % DAY_MS) // 1000 + 1
            raise Refusal(429, "token_budget_exhausted", advice, ("Retry-After", str(seconds_left)))

    def _spawn(self, journal: Journal, ending: Ending | None = None) -> _Task:
        run, task = journal.run, _Task(journal)
        self._tasks[run.turn_id] = task
        if run.key:
            self._keys[run.sender, run.key] = run
        if ending or self.draining:
            task.stop(ending or SHUTDOWN)
        self._scheduler.enter(run.session_id, task, first=run.status is not None)
        self._group.start_soon(self._work, task, name=run.id)
        return task

    # Parked Runs. Whoever changes one holds its Session's `arrivals`.

    def is_parked(self, run: Run) -> bool:
        return run.session_id in self.parked and self.parked[run.session_id][0] == run.id

    def ticket(self, run: Run, replayed: bool) -> Ticket:
        return Ticket(self._task_of(run) or self._reread(run), replayed)

    async def once_parked(self, run: Run) -> Run:
        """The Run as it is now. One that reads as parked may have a task that is parking or ending it."""
        while (run := self._reread(run)).status == Status.PARKED and not self.is_parked(run):
            await self._tasks[run.turn_id].done.wait()
        return run

    def _reread(self, run: Run) -> Run:
        if not (found := self._store.runs.get(run.id)):
            raise not_found("Run")
        return found

    async def through_parks(self, run: Run) -> Run:
        """Wait for a Run to end. At a drain it may still be parked."""
        while run.status == Status.PARKED and not self.draining:
            if self.is_parked(run):
                left = self._left_park.setdefault(run.id, asyncio.Event())
                await left.wait()
            async with self.arrivals(run.session_id):
                ticket = self.ticket(run, replayed=False)
            run = await ticket.answer()
        return run

    def resume(self, run: Run, settled: Sequence[Confirmation]) -> None:
        self._unpark(run, None).journal.settled = settled

    def end_parked(self, run: Run, ending: Ending) -> None:
        self._unpark(run, ending)

    def _unpark(self, run: Run, ending: Ending | None) -> _Task:
        session = self._store.sessions.get(run.session_id)
        assert session
        journal = Journal(self._store, run, session, Outcome.of(run), events=self._recent.take(run))
        del self.parked[session.id]
        if left := self._left_park.pop(run.id, None):
            left.set()
        return self._spawn(journal, ending)

    # A Run's task.

    async def _work(self, task: _Task) -> None:
        run = task.journal.run
        log.run_id.set(run.id)
        try:
            ending = await self._take_turn(task)
            # A drain leaves a Run parked, but a cancel that came while it was being parked ends it.
            if ending is Status.PARKED and task.ending is not Status.CANCELLED:
                self.parked[run.session_id] = run.id, task.journal.run.expires_at or 0
                log.info("run.parked", sessionId=run.session_id)
                return
            task.ending = task.ending or ending
            if workspace := self._agent.tools.workspaces.pop(run.id, None):
                await contain("cleanup", workspace.cleanup.aclose)
            _report(run, await task.journal.end(task.ending))
        except Exception as error:  # it would end the task group, and with it the Runtime
            log.error("run.crashed", error)
        finally:
            del self._tasks[run.turn_id]
            self._keys.pop((run.sender, run.key), None)
            self._scheduler.leave(run.session_id, task)
            self._recent.add(task.journal.run, task.journal.events)
            task.done.set()

    async def _take_turn(self, task: _Task) -> Ending:
        asked: Sequence[Confirmation] = ()
        try:
            with task.scope:
                await anyio.lowlevel.checkpoint_if_cancelled()
                if not task.may_start.is_set():
                    if not task.journal.settled:
                        await task.journal.queue()
                    await task.may_start.wait()
                await task.journal.start()
                if task.journal.budget:
                    task.scope.deadline = task.journal.budget.deadline
                asked = await self._agent.take_turn(task.journal)
            if task.scope.cancelled_caught and task.journal.budget:
                return task.ending or task.journal.budget.out_of_time
            if asked and not task.ending:
                await task.journal.park(asked, self._config.confirm_timeout_ms)
                return Status.PARKED
        except RunFailure as failure:
            return failure.copy()
        except StorageError:
            return UNWRITABLE
        except Exception as error:
            log.error("run.crashed", error)
            return RunFailure(Reason.INTERNAL)
        return Status.COMPLETED

    # Stopping Runs.

    async def cancel(self, session_id: str, which: Callable[[Run], bool] = lambda _: True) -> list[str]:
        """End the Session's Runs, or some of them, and give the ids of those that this stopped."""
        async with self.arrivals(session_id):
            stopped = []
            parked = session_id in self.parked and self._store.runs.get(self.parked[session_id][0])
            if parked and which(parked):
                self.end_parked(parked, Status.CANCELLED)
                stopped.append(parked.id)
            tasks = [task for task in self._scheduler.lane(session_id) if which(task.journal.run)]
        stopped += [task.journal.run.id for task in tasks if task.stop(Status.CANCELLED)]
        for task in tasks:
            await task.done.wait()
        return stopped

    async def cancel_sent_by(self, sender: str) -> None:
        live = (task.journal.run for task in self._tasks.values())  # these may not be on disk yet
        session_ids = self._store.runs.sessions_awaited_by(sender) | {
            run.session_id for run in live if run.sender == sender
        }
        async with anyio.create_task_group() as group:
            for session_id in session_ids:
                group.start_soon(self.cancel, session_id, lambda run: run.sender == sender)

    async def delete(self, session_id: str) -> None:
        session = self.session(session_id)
        self._deleting.add(session_id)
        try:
            await self.cancel(session_id)
            await self._store.db.erase(
                *sessions.delete(session),
                *history.erase(session_id),
                runs.delete_all(session_id),
                self._store.webhooks.drop_unsent(session_id),
            )
        finally:
            self._deleting.discard(session_id)
        self.evict(session_id)
        await self._store.db.truncate_wal()

    def evict(self, session_id: str) -> None:
        """Drop what memory holds of a Session's conversation."""
        self._recent.evict(session_id)
        self._store.history.evict(session_id)

    async def drain(self, grace: anyio.CancelScope) -> None:
        """End queued Runs at once, and running ones when `grace` is cancelled."""
        self.draining = True
        for left in self._left_park.values():
            left.set()
        for task in self._tasks.values():
            if not task.may_start.is_set():
                task.stop(SHUTDOWN)
        with grace:
            await self._all_done()
        for task in self._tasks.values():
            task.stop(SHUTDOWN)
        await self._all_done()

    async def _all_done(self) -> None:
        while self._tasks:
            await next(iter(self._tasks.values())).done.wait()


def require_project(session: Session) -> None:
    if not os.path.isdir(session.project_root):
        raise Refusal(400, "project_missing", "The Session's projectRoot is no longer a folder: restore it.")


def _report(run: Run, ending: Ending) -> None:
    status, reason = (Status.FAILED, ending.reason) if isinstance(ending, RunFailure) else (ending, None)
    took = now() - run.created_at
    metrics.RUNS.add(status, reason or "none")
    metrics.RUN_SECONDS.observe(took / 1000)
    log.info("run.ended", sessionId=run.session_id, status=status, reason=reason, durationMs=took)


class Scheduler(Generic[T]):
    """Decides who goes next: one item at a time in each lane, `slots` lanes at once, in order of arrival.

    Nothing starts in a lane while it is in `held`. The caller lets it go by entering an item as `first`.
    """

    def __init__(self, slots: int, start: Callable[[T], None], held: Container[str] = ()) -> None:
        self._held = held
        self.running: set[T] = set()
        self._slots = slots
        self._start = start
        self._lanes: dict[str, list[T]] = {}
        self._numbers = count()
        self._waiting: dict[T, int] = {}  # each with its number of arrival
        self._ready: list[tuple[int, T]] = []  # a heap of those that have been first in their lane

    def lane(self, name: str) -> Sequence[T]:
        return tuple(self._lanes.get(name, ()))

    def enter(self, name: str, item: T, first: bool = False) -> None:
        self._waiting[item] = next(self._numbers)
        lane = self._lanes.setdefault(name, [])
        lane.insert(0 if first else len(lane), item)
        if lane[0] == item:
            self._advance(name)

    def leave(self, name: str, item: T) -> None:
        was_first = self._lanes[name][0] == item
        self._lanes[name].remove(item)
        self._waiting.pop(item, None)
        self.running.discard(item)
        if was_first:
            self._advance(name)

    def _advance(self, name: str) -> None:
        if not (lane := self._lanes[name]):
            del self._lanes[name]
        elif name not in self._held:
            heappush(self._ready, (self._waiting[lane[0]], lane[0]))
        while self._ready and len(self.running) < self._slots:
            _, item = heappop(self._ready)
            if self._waiting.pop(item, None) is not None:  # else it has left meanwhile
                self.running.add(item)
                self._start(item)
