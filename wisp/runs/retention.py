"""Erases what the retention settings say has grown too old. The audit is kept."""

import time
from collections import deque

import anyio

from wisp.config import Config
from wisp.project.changes.records import Records
from wisp.records.clock import now
from wisp.runs.executor import Executor
from wisp.store import history, runs
from wisp.store.store import Store

_BATCH = 200
_SWEEPS_TO_BELIEVE_A_JUMP = 60  # an hour, unless the retention is very short


class _CautiousClock:
    """The time, but a jump forward counts only once it has lasted. A wrong one would erase everything."""

    def __init__(self) -> None:
        self._offsets: deque[int] = deque(maxlen=_SWEEPS_TO_BELIEVE_A_JUMP)  # from the clock that never jumps
        self.read()

    def read(self) -> int:
        steady = time.monotonic_ns() // 1_000_000
        self._offsets.append(now() - steady)
        return steady + min(self._offsets)


async def sweep(config: Config, store: Store, executor: Executor, records: Records) -> None:
    records_ms = max(config.run_record_retention_ms, config.idempotency_ttl_ms or 0)
    shortest = min(records_ms, config.history_retention_ms or records_ms) / 1000
    clock = _CautiousClock()
    while True:
        await anyio.sleep(min(max(shortest / 4, 0.1), 60))
        at = clock.read()
        erased = await _erase_runs(store, executor, at - records_ms)
        if erased:
            await store.db.erase(runs.forget_keys(at - records_ms, config.idempotency_ttl_ms is None))
        if config.history_retention_ms:
            erased += await _erase_histories(store, executor, at - config.history_retention_ms)
        if erased:
            await store.db.truncate_wal()
        await records.sweep()


async def _erase_runs(store: Store, executor: Executor, cutoff: int) -> int:
    erased = 0
    # A turn may have been continued while the scan was under way.
    while expired := [
        each for each in await store.runs.expired(cutoff, _BATCH) if each not in executor.tasks
    ]:
        await store.db.erase(*(change for run_id in expired for change in runs.delete(run_id)))
        erased += len(expired)
    return erased


async def _erase_histories(store: Store, executor: Executor, cutoff: int) -> int:
    def still_idle(session_id: str) -> bool:
        session = store.sessions.get(session_id)
        return (
            session is not None and session.updated_at < cutoff and not executor.count_unfinished(session_id)
        )

    erased = 0
    while idle := list(filter(still_idle, await store.sessions.idle_with_history(cutoff, _BATCH))):
        for session_id in idle:
            executor.event_logs.evict(session_id)
        # A Run that starts now waits for this kind of write, so it never reads what is about to go.
        await store.db.write_with_retry(
            *(change for session_id in idle for change in history.erase(session_id))
        ).wait()
        erased += len(idle)
    return erased
