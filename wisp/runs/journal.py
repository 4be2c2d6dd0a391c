"""One Run's progress: each step is written to disk, and then told to whoever watches its events.

The Runtime can be killed between any two commits, so each commit leaves a state that is safe to start from:

- Until the Run ends, its row holds the `shutdown` outcome that a crash at that moment should give.
- A reply that calls tools is committed with its first calls, or with its park. Until then nothing has acted.
- A tool call is stored as open before it runs, and its result replaces that. A call found open after a crash
  may have acted, so it is reported as interrupted and never run again.
- The model's last answer is committed with the outcome, so a turn that looks finished has one.

`end` is the only way in which a Run ends: on success, failure, cancel, drain or recovery.
"""

import asyncio
import json
from collections.abc import Sequence
from typing import Any

from wisp import log, metrics
from wisp.failures import Reason, RunFailure, StorageError
from wisp.records.callers import name_of
from wisp.records.clock import now
from wisp.records.messages import TURN_OPENERS, Content, Message, Role, ToolCall
from wisp.records.model import Finish, Reply
from wisp.records.runs import CallRecord, Confirmation, Run, Session, Status
from wisp.runs.budget import Budget
from wisp.runs.events import ID_AFTER_CRASH, EventLog
from wisp.runs.lifecycle import (
    SHUTDOWN,
    UNWRITABLE,
    Ending,
    Outcome,
    confirmations_of,
    describe_call,
    describe_run,
    is_final,
    move,
    status_of,
    with_confirmations,
    without_arguments,
)
from wisp.store import history, runs, sessions, usage
from wisp.store.database import Change
from wisp.store.store import Store
from wisp.text.jsontext import Json, dumps
from wisp.text.sanitize import frame
from wisp.tools.toolbox import CallState

_WARNINGS = {Finish.FILTERED: "answer_filtered", Finish.BAD_CALL: "tool_call_unparsed"}


class Journal:
    def __init__(
        self,
        store: Store,
        run: Run,
        session: Session,
        outcome: Outcome,
        content: Content | None = None,
        events: EventLog | None = None,
        is_new_session: bool = False,
    ) -> None:
        """`run` is new, was parked, or was unfinished at a crash. `content` is a new turn's message."""
        self.run = run
        self.session = session
        self.outcome = outcome
        self.options: Json = json.loads(run.options) if run.options else {}
        self.budget: Budget | None = None  # from its start, if it has any limit
        self.events = events or EventLog(ID_AFTER_CRASH if run.status else 1)
        self.settled: Sequence[Confirmation] = ()  # for the step at which the Run was parked
        self._store = store
        self._content = content  # until it is on disk
        self._is_new_session = is_new_session
        self._deferred = [sessions.add(session)] if is_new_session else []  # for the next commit
        self._deferred_calls: Sequence[ToolCall] = ()  # of a reply that is among them
        self._accepted = asyncio.Event()
        self._lost = False  # the Run has ended without ever reaching the disk
        self.next_position = 0  # in the Session's history
        self.streamed_chars = 0  # in all, void text too
        self._answer: list[Change] = []
        self._streaming = False  # text of the reply under way has been published
        if run.status:
            self._accepted.set()
        else:
            self.events.emit("run.queued", {"runId": run.id, "sessionId": run.session_id})

    async def accepted(self) -> Run:
        """Wait until the Run is on disk. Raises StorageError if it never gets there."""
        await self._accepted.wait()
        if self._lost:
            raise StorageError("the home cannot be written, so the Run was not accepted")
        return self.run

    # Starting.

    async def queue(self) -> None:
        """The message waits outside history, where the Run that is ahead of this one would see it."""
        await self._move(Status.QUEUED, *self._save_waiting_message())

    async def start(self) -> None:
        """Put the turn's message at the end of history, unless the turn is there already."""
        run, store = self.run, self._store
        if run.sender or self.options:
            self.budget = Budget(run, self.options.get("limits", {}), store.tokens)
        await store.db.flush()
        last = None if self._is_new_session else store.history.last(run.session_id)
        self.next_position = last.position + 1 if last else 0
        if self.settled:  # the last decision has moved it already
            self.events.emit("run.resumed", {"runId": run.id, "sessionId": run.session_id})
            return
        changes = []
        if content := self._content or store.runs.waiting_message(run.turn_id):
            changes.append(self._add(Role.USER, content.text, parts=content.parts))
            changes += [sessions.taint(run.session_id)] * content.third_party
        elif not last or last.turn_id != run.turn_id:
            changes.append(self._reopen_turn())
        if changes and last and last.role in TURN_OPENERS:
            changes.append(history.mark_unanswered(run.session_id, last.position))
        if not self._content:
            changes.append(runs.delete_waiting_message(run.turn_id))
        await self._move(Status.RUNNING, *changes)
        self.events.emit("run.started", {"runId": run.id, "sessionId": run.session_id})

    def _reopen_turn(self) -> Change:
        """Other turns have come since this one failed, so the model is reminded of what it was asked."""
        opening = self._store.history.opening_message(self.run)
        if opening is None:
            raise RunFailure(Reason.INTERNAL, "the turn's history has been erased")
        note = frame("note", "Your work on the owner's earlier message, which follows, was interrupted.")
        note += "\nFinish it now, and repeat no action that was already taken:"
        return self._add(Role.NOTE, f"{note}\n{opening.text}", parts=opening.parts and [note, *opening.parts])

    async def _move(self, status: Status, *changes: Change) -> None:
        run = move(self.run, status)
        await self._commit(self._checkpoint(run), *changes)
        self.run, self._content = run, None
        self._accepted.set()

    async def _commit(self, *changes: Change) -> None:
        await self._store.db.write(*self._deferred, *changes)
        self._deferred, self._deferred_calls = [], ()

    # The model's steps. The channel calls the first two.

    def on_text(self, text: str) -> None:
        self._streaming = True
        self.streamed_chars += len(text)
        self.events.emit("text.delta", {"text": text})

    def on_reset(self) -> None:
        if self._streaming:
            self.events.emit("text.reset", {})
        self._streaming = False

    def discard(self, reply: Reply) -> None:
        """The model will be asked again, so only the reply's cost counts."""
        self.on_reset()
        self.outcome.add_usage(reply.usage)

    def replied(self, reply: Reply) -> None:
        outcome, self._streaming = self.outcome, False
        outcome.add_usage(reply.usage)
        outcome.truncated, outcome.model = reply.finish is not Finish.COMPLETE, reply.model
        # An earlier step's text may stand in for an empty answer, but not for one that was cut off.
        if reply.text or (outcome.truncated and not reply.calls):
            outcome.text = reply.text
        if reply.finish in _WARNINGS:
            outcome.warn(_WARNINGS[reply.finish], reply.model)
        if reply.is_refusal:
            return  # so the turn stays unanswered, and later Runs are not refused for its message
        text = reply.text
        if outcome.structured is not None and dumps(outcome.structured) not in text:
            # Later turns must know what was answered.
            text = f"{text}\n\n{dumps(outcome.structured)}".lstrip()
        message = self._add(Role.ASSISTANT, text, calls=reply.calls, native=reply.native)
        if reply.calls:
            self._deferred, self._deferred_calls = [message], reply.calls
        else:
            self._answer = [message]

    def pending_calls(self) -> Sequence[ToolCall]:
        """The last reply's calls that have no result. `outcome.model` is None until there is a reply."""
        if self._deferred_calls or self.outcome.model is None:
            return self._deferred_calls
        return self._store.history.pending_calls(self.run)

    # The tools' steps. The toolbox calls these.

    async def calls_starting(self, states: Sequence[CallState]) -> None:
        records = [state.record for state in states]
        opened = [runs.open_call(state.call_id, state.record) for state in states]
        await self._commit(self._checkpoint(self.run, records), *opened)
        for state, record in zip(states, records, strict=True):
            started = {"name": record.tool, "args": record.args, "decision": record.decision}
            self.events.emit("tool_call.started", started | {"toolCallId": state.call_id})

    def calls_ended(self, states: Sequence[CallState]) -> list[Change]:
        changes = [runs.close_calls(self.run.id)]
        changes += [sessions.taint(self.run.session_id)] * any(state.taints for state in states)
        for state in states:
            record = state.record
            changes.append(
                self._add(
                    Role.TOOL,
                    state.result,
                    parts=state.attachments,
                    call_id=state.call_id,
                    failed=not record.ok,
                )
            )
            self.outcome.calls.append(ended := describe_call(record))
            if state.artifact and state.artifact not in self.outcome.artifacts:
                self.outcome.artifacts.append(state.artifact)
            self.events.emit("tool_call", ended | {"toolCallId": state.call_id})
            metrics.TOOL_CALLS.add(record.decision, str(record.ok).lower())
            log.debug("tool.called", tool=record.tool, decision=record.decision, ok=record.ok)
        return [*changes, self._checkpoint(self.run)]

    async def park(self, asked: Sequence[Confirmation], timeout_ms: int) -> None:
        run = with_confirmations(move(self.run, Status.PARKED), [*confirmations_of(self.run), *asked])
        run = run._replace(expires_at=now() + timeout_ms, last_event_id=self.events.next_id + len(asked))
        run = run._replace(
            outcome=self.outcome.to_json(run, SHUTDOWN), spent=self.budget.spent() if self.budget else None
        )
        await self._commit(runs.save(run), *self._announce(run))
        self.run = run
        self.events.parked(run)

    # Ending.

    async def end(self, ending: Ending) -> Ending:
        """Store the outcome, and only then publish it. Returns the ending, which a full disk can change."""
        run = self._ended(ending)
        at, outcome = now(), self.outcome
        changes = [sessions.touch(run.session_id, at)]
        changes.append(
            usage.add(at, outcome.model or "", self.session.project_root, name_of(run.sender), outcome.usage)
        )
        if ending is Status.CANCELLED:
            changes.append(runs.delete_waiting_message(run.turn_id))
        else:  # a retry will need the message
            changes += self._save_waiting_message()
        answer = self._answer if ending is Status.COMPLETED else []
        try:
            await self._commit(runs.save(run), *changes, *answer, *self._announce(run))
        except Exception:
            # An answer that is not on disk is never given, since a crash would lose it. A cancel or a final
            # failure is kept as it is, because a failure that can be retried would let a repeat undo it.
            if ending is Status.COMPLETED or not is_final(run):
                run = self._ended(ending := UNWRITABLE)
            if self.run.status:
                self._store.runs.save_with_retry(run, *changes, *self._announce(run))
            else:
                self._lost = True
        self.run, self._content = run, None
        self._accepted.set()
        self.events.close(run)
        return ending

    def _ended(self, ending: Ending) -> Run:
        run, outcome = move(self.run, status_of(ending)), self.outcome.to_json(self.run, ending)
        if run.confirmations:
            run = without_arguments(run)
        if isinstance(ending, RunFailure) and ending.diagnostics:
            run = run._replace(diagnostics=dumps(ending.diagnostics._asdict()))
        return run._replace(ended_at=now(), last_event_id=self.events.next_id, outcome=outcome)

    def _announce(self, run: Run) -> list[Change]:
        webhooks = self._store.webhooks
        if not webhooks.all:
            return []
        event = "confirmation.required" if run.status == Status.PARKED else f"run.{run.status}"
        return webhooks.announce(event, self.session, describe_run(run))

    # Changes that several steps make.

    def _checkpoint(self, run: Run, under_way: Sequence[CallRecord] = ()) -> Change:
        return runs.save(run._replace(outcome=self.outcome.to_json(run, SHUTDOWN, under_way)))

    def _save_waiting_message(self) -> list[Change]:
        return [runs.save_waiting_message(self.run, self._content)] if self._content else []

    def _add(self, role: Role, text: str, **rest: Any) -> Change:
        message = Message(self.next_position, role, text, now(), **rest)
        self.next_position += 1
        return history.add(self.run, message)
