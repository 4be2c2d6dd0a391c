"""Finding, making and forking Sessions, and keeping what arrives for one in its order."""

import asyncio
from collections.abc import AsyncIterator, Hashable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

from wisp.failures import Refusal, not_found
from wisp.records.callers import Caller
from wisp.records.clock import new_id, now
from wisp.records.moves import Move
from wisp.records.runs import Session
from wisp.records.taint import Taint, TaintKind
from wisp.runs.caps import MAX_FORK_BYTES, Caps
from wisp.store import forks, sessions
from wisp.store.store import Store


class SessionName(NamedTuple):
    """What finds a caller's Session by its key, or else makes one."""

    project_root: str
    origin: str
    external_key: str | None
    title: str | None
    instructions: str = ""
    metadata: Mapping[str, str] = {}

    def new_session(self, caller: Caller, root: str) -> Session:
        """`root` is where its `project_root` leads."""
        at, is_tainted = now(), self.instructions and not caller.trusted
        return Session(
            new_id("ses"),
            root,
            self.origin,
            self.external_key,
            self.title,
            created_at=at,
            updated_at=at,
            tainted_by=Taint(TaintKind.TOKEN, caller.name) if is_tainted else None,
            creator=caller.id,
            metadata=self.metadata,
            instructions=self.instructions,
        )


@dataclass(eq=False)
class Arrival:
    """A request that is not a Run yet. Reading its blocks or checking its schema can take seconds."""

    cancelled: bool = False


@dataclass
class _SessionLock:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    arrivals: set[Arrival] = field(default_factory=set)  # the one that holds it, and those that wait


class Sessions:
    def __init__(self, store: Store) -> None:
        self.being_deleted: set[str] = set()
        self._move: Move | None = None  # that is under way
        self._store = store
        self._locks = WeakValueDictionary[Hashable, _SessionLock]()

    def get(self, session_id: str) -> Session:
        if session_id in self.being_deleted or not (session := self._store.sessions.get(session_id)):
            raise not_found("Session")
        return session

    @contextmanager
    def moving(self, move: Move) -> Iterator[None]:
        """No Run starts in either folder meanwhile, since it might find its Rules gone."""
        self._move = move
        try:
            yield
        finally:
            self._move = None

    def check_root(self, session: Session, root: str) -> None:
        """For a request that is about to act in `root`, which it took from the Session a while ago."""
        if root != session.project_root or (self._move and self._move.touches(root)):
            raise Refusal(409, "project_moved", "The Project is being moved: send the request again.")

    def find(self, caller: Caller, key: str | None) -> Session | None:
        if not key:
            return None
        session = self._store.sessions.with_key(caller.id, key)
        if session is None and self._store.sessions.is_retired(caller.id, key):
            raise Refusal(410, "session_deleted", "This externalKey's Session was deleted: use a new key.")
        return session

    async def add_fork(self, fork: Session, source_id: str, before_run_id: str | None, caps: Caps) -> Session:
        """Store a new Session with the source's history and taint, in one commit."""
        store = self._store
        stop = await forks.fork_point(store.db, source_id, before_run_id)
        if fork.creator and stop is not None:
            caps.admit_fork(fork.creator, await forks.size_of_copy(store.db, source_id, stop, MAX_FORK_BYTES))
        # Read only now, so that its taint covers all that is copied, and no delete or move can come between.
        source = self.get(source_id)
        self.check_root(source, fork.project_root)
        if stop is None:
            raise Refusal(404, "not_found", "forkOf.beforeRunId is not a Run of that Session.")
        fork = fork._replace(tainted_by=source.tainted_by or fork.tainted_by)
        history = forks.copy_history(fork.id, source.id, stop, store.history.compaction(source.id))
        await store.db.write(sessions.add(fork), *history)
        return fork

    # Only arrivals take these locks. Nothing that stops a Run does, so stopping never waits behind a message.

    def lock(self, session_id: str, arrival: Arrival) -> AbstractAsyncContextManager[None]:
        """Held while a message is prepared, so that no later one overtakes it."""
        return self._hold(session_id, arrival)

    def key_lock(
        self, caller: Caller, key: str | None, arrival: Arrival
    ) -> AbstractAsyncContextManager[None]:
        """Held from looking a key up until its Session is on disk, so that racing callers meet in one."""
        return self._hold((caller.id, key), arrival) if key else nullcontext()

    @asynccontextmanager
    async def _hold(self, name: Hashable, arrival: Arrival) -> AsyncIterator[None]:
        session_lock = self._locks.setdefault(name, _SessionLock())
        session_lock.arrivals.add(arrival)
        try:
            async with session_lock.lock:
                yield
        finally:
            session_lock.arrivals.remove(arrival)

    def cancel_arrivals(self, session: Session) -> bool:
        """Each becomes a Run that is cancelled at once. False if there are none."""
        locks = filter(None, map(self._locks.get, (session.id, (session.creator, session.external_key))))
        arrivals = [arrival for each in locks for arrival in each.arrivals]
        for arrival in arrivals:
            arrival.cancelled = True
        return bool(arrivals)
