"""Decisions on a parked Run's calls, and the timeout that ends the wait for them.

A parked Run is a row and nothing more: it has no task, so a restart does not disturb it. Its confirmations
are a column of that row, and each decision is one commit. The last also moves the Run back to `running`.

From then on the approvals are in memory alone. So they cannot outlive their Run, and cannot be used twice:
after a crash a running Run has failed, and the Run that continues its turn asks afresh.
"""

import anyio

from wisp import metrics
from wisp.failures import Reason, Refusal, RunFailure, not_found
from wisp.records.callers import Caller
from wisp.records.clock import now
from wisp.records.runs import Run, Status
from wisp.runs.executor import Executor, Ticket
from wisp.runs.lifecycle import confirmations_of, move, with_confirmations, without_arguments
from wisp.store import rules, runs, sessions
from wisp.store.store import Store
from wisp.tools.toolbox import ToolRegistry

TIMED_OUT = RunFailure(Reason.CONFIRMATION_TIMEOUT)

_MAX_SLEEP_SECONDS = 60  # a sleep does not count the time that the machine is suspended
_EXPIRED_AT_ONCE = 100


async def decide(
    store: Store,
    executor: Executor,
    tools: ToolRegistry,
    run: Run,
    confirmation_id: str,
    decision: str,
    reason: str | None,
    by: Caller,
) -> Ticket:
    """Returns what now answers for the Run."""
    async with executor.arrivals(run.session_id):
        run = await executor.once_parked(run)
        known = {each.id: each for each in confirmations_of(run)}
        if not (asked := known.get(confirmation_id)):
            raise not_found("confirmation")
        if asked.decision == decision:
            return executor.ticket(run, replayed=True)
        if asked.decision:
            raise Refusal(
                410, "confirmation_settled", f"This call already has the decision {asked.decision}."
            )
        if not executor.is_parked(run) or now() >= (run.expires_at or 0):
            raise Refusal(410, "confirmation_settled", "The Run was cancelled, or its time to wait ran out.")
        if executor.draining:  # the Run could not go on, and would lose its approvals
            raise Refusal(
                503, "shutting_down", "The Runtime is stopping. The Run stays parked: decide once it is back."
            )
        session, writes_rule = executor.session(run.session_id), decision.startswith("allow_")
        if writes_rule:
            tools.check_may_allow(asked.tool, session)

        events = executor.events(run)  # before the commit, or one that is rebuilt would have the event twice
        known[asked.id] = asked._replace(
            decision=decision, reason=reason, by=by.name, event_id=events.next_id
        )
        settled = [each for each in known.values() if each.arguments is not None]
        run = with_confirmations(run, known.values())._replace(last_event_id=events.next_id)
        if is_last := all(each.decision for each in settled):
            run = without_arguments(move(run, Status.RUNNING))
        with anyio.CancelScope(shield=True):
            if writes_rule:
                root = session.project_root if decision == "allow_project" else None
                await store.rules.write(runs.save(run), rules.allow_from_now_on(asked.tool, root))
            else:
                taints = bool(reason) and not by.trusted  # the model will be shown the reason
                await store.db.write(runs.save(run), *[sessions.taint(session.id)] * taints)
            events.resolved(known[asked.id])
            metrics.CONFIRMATIONS.add(decision)
            if is_last:
                executor.resume(run, settled)
        return executor.ticket(run, replayed=False)


async def expire(store: Store, executor: Executor, timeout_ms: int) -> None:
    """Fail each parked Run when its time is up."""
    while True:
        due = [(session, run_id) for session, (run_id, at) in executor.parked.items() if at <= now()]
        for number, (session_id, run_id) in enumerate(due, 1):
            async with executor.arrivals(session_id):
                run = store.runs.get(run_id)
                if not (run and executor.is_parked(run) and (run.expires_at or 0) <= now()):
                    continue
                executor.end_parked(run, TIMED_OUT)
            if number % _EXPIRED_AT_ONCE == 0:
                await executor.ticket(run, replayed=False).answer()
        # A Run that parks from now on has a whole timeout before it, so nothing needs to wake this.
        soonest = min((at for _, at in executor.parked.values()), default=now() + timeout_ms)
        await anyio.sleep(min(max(soonest - now(), 10), timeout_ms, 1000 * _MAX_SLEEP_SECONDS) / 1000)
