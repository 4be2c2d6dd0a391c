"""Erases what the retention settings say has grown too old. The audit is kept.

A wrong clock could make everything look old, so age is judged by a time that follows the clock with caution:

- It passes while the Runtime runs, and goes back with the clock at once.
- A jump forward counts once it has lasted for an hour of running. The time that the Runtime was stopped or
  suspended is such a jump, since nothing tells it from a wrong date.
- What ended while the clock was set back looks older than it is. So the jump that puts such a clock right
  must last for the whole retention.
"""

import time

import anyio

from wisp.config import Config
from wisp.project.changes.records import Records
from wisp.records.clock import now
from wisp.runs.executor import Executor
from wisp.store import clocks, history, runs
from wisp.store.clocks import Belief
from wisp.store.store import Store

_BATCH = 200
_HOUR_MS = 3_600_000
_DRIFT_MS = 1000  # between two sweeps, this much is no jump
_SET_BACK_MS = 60_000  # less is an ordinary correction


def revise(belief: Belief, passed_ms: int, clock: int, retention_ms: int) -> Belief:
    """The belief after this much more running, at the end of which the clock reads `clock`."""
    trusted = min(belief.trusted + passed_ms, clock)
    claimed = min(belief.claimed + passed_ms, clock)
    highest = belief.highest + passed_ms
    claimed_for = belief.claimed_for + passed_ms
    proof_ms = min(_HOUR_MS, 15 * retention_ms)  # or a retention of seconds would be late by an hour
    if trusted < highest - _SET_BACK_MS:
        proof_ms = max(proof_ms, retention_ms)
    if claimed_for >= proof_ms or claimed <= trusted + _DRIFT_MS:
        return Belief(claimed, max(highest, claimed), clock)
    return Belief(trusted, highest, claimed, claimed_for)


class _Retention:
    def __init__(self, store: Store, name: str, retention_ms: int) -> None:
        self._db = store.db
        self._name = name
        self._retention_ms = retention_ms
        self._belief = clocks.load(store.db, name, now())
        self._read_at = time.monotonic_ns() // 1_000_000
        self._saved_at: int | None = None
        self.cutoff()

    def cutoff(self) -> int:
        """What ended before this time is too old."""
        steady, clock, before = time.monotonic_ns() // 1_000_000, now(), self._belief
        belief = self._belief = revise(before, steady - self._read_at, clock, self._retention_ms)
        self._read_at = steady
        # One that is lost only delays an erasure, so it need not wake an idle disk.
        is_news = belief.trusted < max(clock, before.trusted) - _DRIFT_MS or before.claimed_for > 0
        if is_news or self._saved_at is None or steady - self._saved_at >= _HOUR_MS:
            self._db.write_later(clocks.save(self._name, belief))
            self._saved_at = steady
        return belief.trusted - self._retention_ms


async def sweep(config: Config, store: Store, executor: Executor, records: Records) -> None:
    records_ms = max(config.run_record_retention_ms, config.idempotency_ttl_ms or 0)
    history_ms = config.history_retention_ms
    shortest = min(records_ms, history_ms or records_ms) / 1000
    of_runs = _Retention(store, "runs", records_ms)
    of_history = _Retention(store, "history", history_ms) if history_ms else None
    while True:
        await anyio.sleep(min(max(shortest / 4, 0.1), 60))
        cutoff = of_runs.cutoff()
        erased = await _erase_runs(store, executor, cutoff)
        if erased:
            await store.db.erase(runs.forget_keys(cutoff, config.idempotency_ttl_ms is None))
        if of_history:
            erased += await _erase_histories(store, executor, of_history.cutoff())
        if erased:
            await store.db.truncate_wal()
        await records.sweep()


async def _erase_runs(store: Store, executor: Executor, cutoff: int) -> int:
    def still_ended(run_id: str) -> bool:
        """A turn may have been continued while the scan was under way."""
        return run_id not in executor.tasks

    erased = 0
    while expired := list(filter(still_ended, await store.runs.expired(cutoff, _BATCH))):
        await store.db.erase(*(change for run_id in expired for change in runs.delete(run_id)))
        erased += len(expired)
    return erased


async def _erase_histories(store: Store, executor: Executor, cutoff: int) -> int:
    def still_idle(session_id: str) -> bool:
        session = store.sessions.get(session_id)
        is_old = session is not None and session.updated_at < cutoff
        return is_old and not executor.count_unfinished(session_id)

    erased = 0
    while idle := list(filter(still_idle, await store.sessions.idle_with_history(cutoff, _BATCH))):
        for session_id in idle:
            executor.event_logs.evict(session_id)
        erasures = [change for session_id in idle for change in history.erase(session_id)]
        # A Run that starts now waits for this kind of write, so it never reads what is about to go.
        await store.db.write_with_retry(*erasures).wait()
        erased += len(idle)
    return erased
