"""The one way in: `Starter.start` turns a request into a Run, or finds the Run that its key already names.

Whatever is slow comes first. The key is then looked up once more and bound with no `await` in between, so two
requests with one key cannot both start a Run.
"""

from contextlib import suppress

from wisp.failures import Refusal, StorageError, invalid, unauthorized
from wisp.project.instructions import Project
from wisp.records.callers import Caller
from wisp.records.clock import new_id, now
from wisp.records.messages import Content
from wisp.records.runs import Mode, Run, Session, Status
from wisp.runs.continuing import has_message
from wisp.runs.executor import Executor
from wisp.runs.journal import Journal
from wisp.runs.lifecycle import is_final, next_attempt
from wisp.runs.outcome import Outcome
from wisp.runs.request import Key, RunRequest, read_message
from wisp.runs.sessions import Arrival, SessionName, Sessions
from wisp.runs.turn import Agent
from wisp.runs.waits import Receipt
from wisp.store import sessions
from wisp.store.tokens import DAY_MS
from wisp.tools.output.checker import parameters_for

_KEY_EXPIRED = (
    "This key has been used, and its Run's record has since been erased, so nothing was run."
    " To run the message again, send it with a new key."
)


class Starter:
    def __init__(self, agent: Agent, sessions: Sessions, executor: Executor) -> None:
        self._config = agent.config
        self._store = agent.store
        self._channels = agent.channels
        self._projects = agent.projects
        self._sessions = sessions
        self._executor = executor

    async def start(self, request: RunRequest) -> Receipt:
        """Raises Refusal. The key comes before every check, so a repeat is answered whatever has changed."""
        arrival = Arrival()
        if isinstance(request.session, SessionName):
            async with self._sessions.key_lock(request.caller, request.session.external_key, arrival):
                replayed = await self.repeat(request.caller, request.key, arrival)
                return replayed or await self._start_by_name(request, request.session, arrival)
        async with self._sessions.lock(request.session, arrival):
            replayed = await self.repeat(request.caller, request.key, arrival)
            return replayed or await self._start_in(self._sessions.get(request.session), request, arrival)

    async def _start_by_name(self, request: RunRequest, name: SessionName, arrival: Arrival) -> Receipt:
        if known := self._sessions.find(request.caller, name.external_key):
            async with self._sessions.lock(known.id, arrival):
                return await self._start_in(known, request, arrival)
        project = await self._projects.find(request.caller, name.project_root)
        session = name.new_session(request.caller, project.folder.root)
        receipt = await self._start_turn(request, session, project, arrival, is_new=True)
        await receipt.accepted()  # the Session is stored with its Run
        return receipt

    async def _start_in(self, session: Session, request: RunRequest, arrival: Arrival) -> Receipt:
        if session.parent_id:
            raise invalid(
                "This is a sub-agent's Session, which takes no message: fork it, or use its parent's."
            )
        project = await self._projects.require(session.project_root)
        return await self._start_turn(request, session, project, arrival)

    async def _start_turn(
        self, request: RunRequest, session: Session, project: Project, arrival: Arrival, is_new: bool = False
    ) -> Receipt:
        if request.options.max_cost and self._channels.current.is_unpriced(request.model_preference):
            raise invalid("maxCost needs the model's price: set it in the Runtime's modelPrices.")
        if request.options.output_schema is not None:
            await parameters_for(request.options.output_schema, request.caller.id)
        for index, tool in enumerate(request.options.tools):
            await parameters_for(tool.input_schema, request.caller.id, f"tools[{index}].inputSchema")
        message = await read_message(request, project)

        if first := self._bound_to(request.caller, request.key):
            return await self._join(first, request.caller, arrival)
        run_id = new_id("run")
        run = Run(
            run_id,
            session.id,
            turn_id=run_id,
            created_at=now(),
            key=request.key.value if request.key else None,
            fingerprint=request.key.fingerprint if request.key else None,
            model_preference=request.model_preference,
            mode=request.mode,
            sender=request.caller.id,
            session_creator=session.creator,
            external_key=session.external_key,
            options=request.options,
        )
        if is_new:
            journal = Journal(
                self._store, run, session, Outcome(), message=message, along=[sessions.add(session)]
            )
        else:  # it may have been deleted meanwhile
            journal = Journal(self._store, run, self._sessions.get(session.id), Outcome(), message=message)
        return self._admit(journal, arrival, project, message)

    # A turn that exists.

    async def repeat(self, caller: Caller, key: Key | None, arrival: Arrival) -> Receipt | None:
        """The answer to a request whose key is bound. If its turn failed, this starts the next Run."""
        if key:
            await self._flush()
        first = self._bound_to(caller, key)
        return await self._join(first, caller, arrival) if first else None

    async def retry(self, run: Run, caller: Caller) -> Receipt:
        arrival = Arrival()
        async with self._sessions.lock(run.session_id, arrival):
            await self._flush()
            return await self._join(run, caller, arrival)

    async def _flush(self) -> None:
        """Let reads see the writes that are being retried, if the disk now takes them."""
        with suppress(StorageError):  # what is on disk can still be replayed
            await self._store.db.flush()

    def _bound_to(self, caller: Caller, key: Key | None) -> Run | None:
        """The first Run of the turn that the key names."""
        if key is None:
            return None
        under_way = self._executor.keyed.get((caller.id, key.value))
        first = under_way or self._store.runs.with_key(caller.id, key.value)
        spent_at = self._store.runs.key_spent_at(caller.id, key.value)
        # A key that has freed itself may have named several turns, and it stands for the latest.
        if spent_at is not None and not (first and self._is_later(first, spent_at)):
            if self._has_freed_itself(spent_at):
                return None
            raise Refusal(410, "key_expired", _KEY_EXPIRED)
        if first is None or self._has_freed_itself(self._latest(first).run.ended_at):
            return None
        if first.fingerprint != key.fingerprint:
            conflict = f'The idempotencyKey "{key.value}" stands for a different request.'
            raise Refusal(409, "idempotency_conflict", conflict)
        return first

    def _is_later(self, first: Run, spent_at: int) -> bool:
        return first.turn_id in self._executor.tasks or first.created_at >= spent_at

    def _has_freed_itself(self, ended_at: int | None) -> bool:
        ttl_ms = self._config.idempotency_ttl_ms
        return ttl_ms is not None and ended_at is not None and now() - ended_at >= ttl_ms

    def _latest(self, run: Run) -> Receipt:
        task = self._executor.tasks.get(run.turn_id)
        latest = task.run if task else self._store.runs.latest_of_turn(run.turn_id) or run
        if latest.joined and (host := self._store.runs.get(latest.joined)):
            return self._latest(host)._replace(steer=latest)
        return Receipt(latest, task, replayed=True)

    async def _join(self, run: Run, caller: Caller, arrival: Arrival) -> Receipt:
        """Join a turn's Run, replay its outcome, or continue the turn after a failure."""
        if self._may_continue(self._latest(run)):
            await self._projects.require(self._sessions.get(run.session_id).project_root)
        if not self._may_continue(latest := self._latest(run)):  # again, as another request may have done so
            return latest
        session, failed = self._sessions.get(run.session_id), latest.run
        journal = Journal(self._store, next_attempt(failed, caller.id), session, Outcome())
        return self._admit(journal, arrival)._replace(steer=latest.steer)

    def _may_continue(self, latest: Receipt) -> bool:
        """Not after retention or a restore, when the model could not know what the turn has already done."""
        store, run = self._store, latest.run
        if latest.task or run.parent_run_id or is_final(run) or store.runs.is_restored(run):
            return False
        return has_message(store, run)

    # Admission.

    def _admit(
        self,
        journal: Journal,
        arrival: Arrival,
        project: Project | None = None,
        message: Content | None = None,
    ) -> Receipt:
        run, session = journal.run, journal.session
        self._sessions.check_root(session, project.folder.root if project else session.project_root)
        if run.sender:
            self._check_token(run.sender)
        self._check_mode(run.mode, session)
        if self._executor.count_unfinished(session.id) > self._config.max_queued_runs_per_session:
            raise Refusal(409, "queue_full", "This Session's queue is full: send the message again later.")
        if run.sender:  # last, since it counts the Run
            self._executor.caps.admit(run, message)
        ending = Status.CANCELLED if arrival.cancelled else None
        return Receipt(run, self._executor.spawn(journal, ending, project))

    def _check_token(self, token_id: str) -> None:
        if token_id not in self._store.tokens.by_id:
            raise unauthorized("The Service Token has been revoked.")
        if self._store.tokens.is_exhausted(token_id):
            advice = "The Service Token's dailyTokens are spent until 00:00 UTC."
            seconds_left = (DAY_MS - now() % DAY_MS) // 1000 + 1
            raise Refusal(429, "token_budget_exhausted", advice, ("Retry-After", str(seconds_left)))

    def _check_mode(self, mode: str, session: Session) -> None:
        if mode not in self._config.confirmation_modes:
            advice = f"The Runtime's confirmationModes does not list {mode}."
            raise Refusal(403, "confirmation_mode_not_allowed", advice)
        hears = self._store.webhooks.hears
        if mode == Mode.WEBHOOK and not hears("confirmation.required", session.project_root):
            raise invalid(
                "No webhook hears confirmation.required for this Project, so nobody would be asked."
            )
