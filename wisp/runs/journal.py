"""One Run's progress: each step is committed, and only then told to whoever watches its events.

The Runtime can be killed between any two commits, so each commit leaves a state that is safe to start from:

- Until the Run ends, its row holds the `shutdown` outcome that a crash at that moment should give.
- A reply that calls tools is committed with its first calls, or with its park. Until then nothing has acted.
- A call is `started` on disk before it runs, and becomes `done` together with its result and its audit row.
- The model's last answer is committed with the outcome, so a turn that looks finished has one.

`end` is the only way in which a Run ends: on success, failure, cancel, drain or recovery.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from wisp import log, metrics
from wisp.failures import RunFailure, StorageError
from wisp.records.callers import name_of
from wisp.records.calls import Call, CallState
from wisp.records.clock import now
from wisp.records.messages import FROM_USER, Content, Message, Role
from wisp.records.model import Finish, Reply, Usage
from wisp.records.runs import Run, Session, Spent, Status
from wisp.runs import calls, continuing, events
from wisp.runs.event_log import ID_AFTER_CRASH, EventLog
from wisp.runs.events import Event
from wisp.runs.lifecycle import SHUTDOWN, UNWRITABLE, Ending, is_final, move, status_of
from wisp.runs.outcome import Outcome, describe_run
from wisp.store import calls as call_rows
from wisp.store import history, inbox, runs, seen, sessions, usage
from wisp.store.database import Change
from wisp.store.store import Store
from wisp.text.jsontext import dumps, fix_surrogates
from wisp.tools.output.bounded import is_bounded
from wisp.tools.toolbox import Attempt
from wisp.traces import spans

ANSWER_WARNINGS = {
    Finish.LENGTH: "answer_cut",
    Finish.FILTERED: "answer_filtered",
    Finish.BAD_CALL: "tool_call_unparsed",
}


class Journal:
    def __init__(
        self,
        store: Store,
        run: Run,
        session: Session,
        outcome: Outcome,
        *,
        message: Content | None = None,
        event_log: EventLog | None = None,
        along: Sequence[Change] = (),
        parent: "Journal | None" = None,
    ) -> None:
        """`run` is new, was parked, or was unfinished at a crash.

        A new turn has its `message`. `along` goes into the first commit, as a new Session does.
        """
        self.run = run
        self.session = session
        self.outcome = outcome
        self.calls = calls.Calls([] if message else store.calls.of_turn(run.turn_id))
        self.event_log = event_log or EventLog(ID_AFTER_CRASH if run.status else 1)
        self._store = store
        self._parent = parent
        self._message = message  # until it is on disk
        self._deferred = list(along)  # for the next commit
        self._answer: list[Change] | None = None  # for the commit that completes the Run
        self._next_position: int | None = None  # in the Session's history
        self._streamed: list[str] = []  # the text of the reply under way that has been published
        self._accepted = asyncio.Event()
        self._lost = False  # the Run has ended without ever reaching the disk
        if run.status:
            self._accepted.set()
        else:  # nobody can ask for its events until it is on disk
            self.event_log.publish(events.queued(run))

    async def accepted(self) -> Run:
        """Wait until the Run is on disk. Raises StorageError if it never gets there."""
        await self._accepted.wait()
        if self._lost:
            raise StorageError("the home cannot be written, so the Run was not accepted")
        return self.run

    async def _commit(self, run: Run, *changes: Change, then: Sequence[Event] = ()) -> None:
        """Store `run` with all that has waited for a commit, and `then` publish."""
        unsaved = map(call_rows.save, self.calls.unsaved.values())
        own_row = [runs.save(run)] if run != self.run else []
        await self._store.db.write(*self._deferred, *unsaved, *own_row, *changes)
        self.run, self._message, self._deferred, self.calls.unsaved = run, None, [], {}
        self._accepted.set()
        self.event_log.publish(*then)

    def _checkpoint(self, status: Status | None = None) -> Run:
        run = move(self.run, status) if status else self.run
        return run._replace(outcome=self.outcome.to_json(run, SHUTDOWN))

    def _add(self, role: Role, text: str, run_id: str = "", **rest: Any) -> Change:
        if self._next_position is None:
            last = self._store.history.last(self.run.session_id)
            self._next_position = last.position + 1 if last else 0
        message = Message(self._next_position, role, text, now(), **rest)
        self._next_position += 1
        return history.add(self.run._replace(id=run_id) if run_id else self.run, message)

    # The inbox.

    async def queue(self) -> None:
        await self._commit(self._checkpoint(Status.QUEUED), *self._leave_in_inbox())

    def _leave_in_inbox(self) -> list[Change]:
        return [inbox.add(self.run, self._message)] if self._message else []

    async def take_inbox(self) -> None:
        """Put the turn's message at the end of history, in the commit that starts the Run."""
        run, store = self.run, self._store
        if run.status == Status.RUNNING:
            return
        await store.db.flush()  # what earlier Runs did must be readable
        if run.retry_of:
            self.calls = calls.Calls(store.calls.of_turn(run.turn_id))
        last = store.history.last(run.session_id)
        self._next_position = last.position + 1 if last else 0
        changes = []
        if message := self._message or store.inbox.message(run.turn_id):
            changes += self._take(Role.USER, message, run)
        elif not last or last.turn_id != run.turn_id:
            reminder = continuing.reminder(store.history, run)
            changes.append(self._add(Role.NOTE, reminder.text, parts=reminder.parts))
        if changes and last and last.role in FROM_USER:
            changes.append(history.mark_unanswered(run.session_id, last.position))
        if run.retry_of and (again := continuing.repeat_calls_to_children(store.history, run, self.calls)):
            changes.append(self._add(Role.ASSISTANT, "", calls=again))
        await self._commit(self._checkpoint(Status.RUNNING), *changes, then=[events.started(run)])

    async def take_steers(self, steers: Sequence["Journal"]) -> None:
        """Make the messages of queued Runs a part of this turn. Those Runs then stand for it."""
        joined, changes = [], []
        for steer in steers:
            run = move(steer.run, Status.RUNNING)
            joined.append(run := run._replace(joined=self.run.turn_id, last_event_id=steer.event_log.next_id))
            message = self._store.inbox.message(run.turn_id)
            assert message
            changes += [*self._take(Role.STEER, message, run), runs.save(run)]
        await self._commit(self._checkpoint(), *changes, then=[events.steered(run) for run in joined])
        for journal, run in zip(steers, joined, strict=True):
            journal.run = run
            journal.event_log.close(run)

    def _take(self, role: Role, message: Content, of: Run) -> list[Change]:
        changes = [self._add(role, message.text, of.id, parts=message.parts), inbox.remove(of.turn_id)]
        return [*changes, sessions.taint(of.session_id, message.taint)] if message.taint else changes

    # The model's replies.

    def count(self, usage: Usage) -> None:
        self.outcome.usage = self.outcome.usage.plus(usage)
        if self._parent:
            self._parent.outcome.usage = self._parent.outcome.usage.plus(usage)
            self._store.db.write_later(runs.save(self._parent._checkpoint()))
        if self.run.sender:  # the charge and the outcome share a commit, so that they agree after a crash
            self._store.tokens.charge(self.run.sender, usage.total_tokens)
            self._store.db.write_later(runs.save(self._checkpoint()))

    def stream_text(self, text: str) -> None:
        self._streamed.append(text)
        self.event_log.publish(events.text_delta(text))

    def stream_reasoning(self, text: str) -> None:
        self.event_log.publish(events.reasoning_delta(text))

    def void_text(self) -> None:
        if self._streamed:
            self.event_log.publish(events.text_reset())
        self._streamed = []

    def replied(self, reply: Reply) -> None:
        """A reply that calls no tool is the answer."""
        outcome, self._streamed = self.outcome, []
        outcome.model = reply.model
        outcome.truncated = reply.finish is not Finish.COMPLETE and not reply.calls
        # An earlier step's text may stand in for an empty answer, but not for a value or for one cut off.
        if reply.text or outcome.truncated or outcome.structured is not None:
            outcome.text = reply.text
        if outcome.truncated:
            outcome.warn(ANSWER_WARNINGS[reply.finish], reply.model)
        text = reply.text
        if outcome.structured is not None and dumps(outcome.structured) not in text:
            text = f"{text}\n\n{dumps(outcome.structured)}".lstrip()  # for later turns to see
        if reply.is_refusal:
            self._answer = []  # the turn stays unanswered, so that later Runs are not refused for its message
        elif reply.calls:
            self._deferred.append(self._add(Role.ASSISTANT, text, calls=reply.calls, native=reply.native))
        else:
            self._answer = [self._add(Role.ASSISTANT, text, native=reply.native)]

    @property
    def has_answer(self) -> bool:
        return self._answer is not None

    # Tool calls. The toolbox calls the first three.

    async def calls_starting(self, attempts: Sequence[Attempt]) -> None:
        started = [calls.move(attempt.call, CallState.STARTED) for attempt in attempts]
        announced = [events.call_started(attempt.call, attempt.arguments) for attempt in attempts]
        await self._commit(self._checkpoint(), *map(call_rows.save, started), then=announced)
        for attempt, call in zip(attempts, started, strict=True):
            # Only now, since a call whose start was not committed is void.
            attempt.call = self.calls.by_number[call.number] = call

    def call_printed(self, call: Call, text: str, skipped: int) -> None:
        self.event_log.publish(events.call_output(call, text, skipped))

    async def calls_ended(self, attempts: Sequence[Attempt], *, publish: bool = True) -> None:
        """These have happened, so if the disk refuses their commit, it is retried until the disk takes it."""
        finished, changes, done = [], [], []
        for attempt in attempts:
            if attempt.handover:  # it is stored with the park, or before the child starts
                self.calls.move(attempt.call._replace(handover=attempt.handover), CallState.HANDED_OVER)
            else:
                finished.append(attempt)
        if not finished:
            return
        for attempt in finished:
            call, result = calls.move(attempt.call, CallState.DONE), attempt.result
            self.calls.by_number[call.number] = call
            done.append(call)
            changes.append(call_rows.save(call))
            changes.append(
                self._add(
                    Role.TOOL, result.text, parts=result.attachments, call_id=call.id, failed=not call.ok
                )
            )
            if result.seen and self._next_position:
                changes.append(seen.add(self.run.session_id, self._next_position - 1, call, result.seen))
            metrics.TOOL_CALLS.add(call.decision, str(call.ok).lower())
            spans.call_ended(self.run, call)
            log.debug("tool.called", tool=call.tool, decision=call.decision, ok=call.ok)
        # A parked Run that is being ended has nothing left to wait for, so a crash must not find it parked.
        run = self._checkpoint(Status.RUNNING if self.run.status == Status.PARKED else None)
        if run != self.run:
            changes.append(runs.save(run))
            self.run = run
        ended = [events.call_ended(attempt.call, attempt.result) for attempt in finished if publish]
        announce = partial(self.event_log.publish, *ended)
        await self._store.audit.append(self.run.session_id, done, changes, on_commit=announce)

    async def collect_calls(self, notice: str | None = None, *, publish: bool = True) -> None:
        """End the started calls that nothing here is running: with their answer, or as interrupted."""
        attempts = [Attempt(call) for call in self.calls.in_state(*calls.UNDER_WAY)]
        for attempt in attempts:
            self.calls.unsaved.pop(attempt.call.number, None)
            if attempt.call.handover and attempt.call.handover.result:
                attempt.result = attempt.call.handover.result
        if attempts and notice:
            attempts[-1].add_notice(notice)
        await self.calls_ended(attempts, publish=publish)

    async def save_calls(self) -> None:
        await self._commit(self._checkpoint())

    async def park(self, spent: Spent, timeout_ms: int) -> None:
        waiting = self.calls.waiting
        run = self._checkpoint(Status.PARKED)._replace(
            spent=spent, expires_at=now() + timeout_ms, last_event_id=self.event_log.next_id + len(waiting)
        )
        event = "call.required" if waiting[0].is_handed_over else "confirmation.required"
        await self._commit(run, *self._webhooks(event, run, waiting), then=events.parked(run, waiting))

    # Ending.

    async def end(self, ending: Ending, keep: bool = False) -> Ending:
        """Store the outcome, and only then publish it. Returns the ending, which a full disk can change.

        With `keep`, the answer so far closes the turn, so that later Runs see the turn.
        """
        with suppress(StorageError):  # it is retried, ahead of the ending
            await self.collect_calls(publish=False)
        if keep and self.run.status in (Status.RUNNING, Status.PARKED):
            self._keep_answer()
        elif ending is not Status.COMPLETED:
            self._answer = None
            self.void_text()
        for call in self.calls.in_state(*calls.MAY_YET_RUN):
            self.calls.move(call, CallState.VOID)
        run = self._ended(ending)
        try:
            await self._commit(run, *self._changes_at_end(run))
        except Exception:
            # An answer that is not on disk is never given, since a crash would lose it. A cancel or a final
            # failure is kept as it is, because a failure that can be retried would let a repeat undo it.
            if ending is Status.COMPLETED or not is_final(run):
                run, self._answer = self._ended(ending := UNWRITABLE), None
            if self.run.status:
                unsaved = map(call_rows.save, self.calls.unsaved.values())
                self._store.runs.save_with_retry(run, *unsaved, *self._changes_at_end(run))
            else:
                self._lost = True
            self.run, self._message = run, None
            self._accepted.set()
        self.event_log.close(run)
        spans.run_ended(run, self.outcome.usage, ending.reason if isinstance(ending, RunFailure) else None)
        return ending

    def _changes_at_end(self, run: Run) -> list[Change]:
        """What is committed with the row of the Run that has ended."""
        at, outcome = now(), self.outcome
        changes = [sessions.count_run(run.session_id, at, outcome.usage), runs.end_joined(run)]
        if not run.parent_run_id:  # a child's usage is in its parent's
            root = self.session.project_root
            changes.append(usage.add(at, outcome.model or "", root, name_of(run.sender), outcome.usage))
        elif not is_bounded(run.options.output_schema):
            # Even with no answer, since an undo tells the parent's model the names of the child's files.
            changes.append(sessions.pass_taint_up(self.session))
        if run.status == Status.CANCELLED:
            changes.append(inbox.remove(run.turn_id))
        else:  # a retry will need the message
            changes += self._leave_in_inbox()
        return [*changes, *(self._answer or ()), *self._webhooks(f"run.{run.status}", run)]

    def _keep_answer(self) -> None:
        if not self._answer:
            text = "".join(self._streamed)
            self.outcome.text = text or self.outcome.text
            self._answer = [self._add(Role.ASSISTANT, text, failed=True)]

    def _ended(self, ending: Ending) -> Run:
        run = move(self.run, status_of(ending))._replace(ended_at=now())
        if isinstance(ending, RunFailure) and ending.diagnostics:
            run = run._replace(diagnostics=dumps(ending.diagnostics._asdict()))
        made = self.calls.by_number.values()
        changed = self._store.changes.artifacts(run.turn_id) if made else ()
        outcome = self.outcome.to_json(run, ending, made, [fix_surrogates(each.path) for each in changed])
        return run._replace(last_event_id=self.event_log.next_id, outcome=outcome)

    def _webhooks(self, event: str, run: Run, waiting: Sequence[Call] = ()) -> list[Change]:
        webhooks = self._store.webhooks
        if run.parent_run_id or not webhooks.all:
            return []
        return webhooks.announce(event, self.session, describe_run(run, waiting))
