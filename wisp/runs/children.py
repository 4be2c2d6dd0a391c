"""Carries out a step's calls to `agent_run`. Each child is an ordinary Run in a Session of its own.

The call's row names the child's turn before the child exists. So when the parent's turn is continued after a
crash, its call finds the same child, and takes its answer or continues it.
"""

import json
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio

from wisp.failures import Reason
from wisp.records.calls import Call, CallState, Result
from wisp.records.clock import new_id, now
from wisp.records.messages import Content
from wisp.records.runs import Options, Run, Session, Status
from wisp.records.taint import Taint
from wisp.runs.journal import ANSWER_WARNINGS, Journal
from wisp.runs.lifecycle import SHUTDOWN, is_final, next_attempt
from wisp.runs.outcome import Outcome
from wisp.store import calls as call_rows
from wisp.store import sessions
from wisp.store.store import Store
from wisp.text.jsontext import dumps
from wisp.text.sanitize import defuse
from wisp.tools.output.bounded import is_bounded, rebuild
from wisp.tools.tool import Workspace
from wisp.tools.toolbox import MAX_CONCURRENT_CALLS, clean_result
from wisp.traces import spans

_NO_VALUE = "Error: the sub-agent gave no answer."
_GONE = "Error: the sub-agent's record has been erased. It may have acted, so check before you try again."
_MAY_HAVE_ACTED = "It may have done a part of its task."
_CUT = "[The sub-agent's answer was cut off.]"


class Children:
    def __init__(
        self, store: Store, parent: Journal, workspace: Workspace, run: Callable[[Journal], Awaitable[Run]]
    ) -> None:
        """`run` takes a child to its end."""
        self._store = store
        self._parent = parent
        self._workspace = workspace
        self._run = run
        self._places = anyio.Semaphore(MAX_CONCURRENT_CALLS)

    async def answer(self, calls: list[Call]) -> None:
        """Move each call to `answered`. Raises RunFailure if a drain has stopped a child."""
        await self._parent.save_calls()
        taint = self._workspace.taint.by  # once, or one child's taint would reach those that start later
        async with anyio.create_task_group() as group:
            for call in calls:
                group.start_soon(self._answer, call, taint)
        if any(call.is_for_a_child for call in self._parent.calls.waiting):
            raise SHUTDOWN.copy()

    async def _answer(self, call: Call, taint: Taint | None) -> None:
        assert call.handover
        handover = call.handover
        async with self._places:
            child = self._store.runs.latest_of_turn(handover.id)
            if child and self._may_continue(child):
                child = await self._continue(call, child)
            elif not (child or handover.claimed):
                handover = handover._replace(claimed=True)
                call = call._replace(handover=handover)
                self._parent.calls.update(call)
                child = await self._begin(call, taint)
        if child and _failure_of(child) == Reason.SHUTDOWN and self._may_continue(child):
            return
        ok, text = self._report(child) if child else (False, _GONE)
        result = Result(clean_result(text, self._workspace.max_result_chars, defuse))
        call = call._replace(ok=ok, duration_ms=max(now() - call.started_at, 0))
        answered = handover._replace(digest=child.id if child else "gone", result=result)
        self._parent.calls.move(call._replace(handover=answered), CallState.ANSWERED)
        # At once, so that a crash cuts off only the children that are still at work.
        self._store.db.write_with_retry(call_rows.save(self._parent.calls.by_number[call.number]))

    async def _begin(self, call: Call, taint: Taint | None) -> Run:
        assert call.handover
        arguments = json.loads(call.handover.arguments or "{}")
        parent, theirs, at = self._parent.run, self._parent.session, now()
        session = Session(
            new_id("ses"),
            theirs.project_root,
            theirs.origin,
            external_key=None,
            title=None,
            created_at=at,
            updated_at=at,
            tainted_by=taint,
            creator=theirs.creator,
            parent_id=theirs.id,
            parent_run_id=parent.id,
            instructions=theirs.instructions,
        )
        child = Run(
            call.handover.id,
            session.id,
            turn_id=call.handover.id,
            created_at=at,
            model_preference=parent.model_preference,
            sender=parent.sender,
            session_creator=session.creator,
            parent_run_id=parent.id,
            options=Options(
                output_schema=arguments.get("outputSchema"),
                model_params=parent.options.model_params,
                only_tools=arguments.get("tools"),
                traceparent=spans.traceparent_under(parent, call),
            ),
        )
        along = [sessions.add(session), call_rows.save(call)]
        task = Content(arguments["task"])
        return await self._run(
            Journal(self._store, child, session, Outcome(), message=task, along=along, parent=self._parent)
        )

    def _may_continue(self, child: Run) -> bool:
        store = self._store
        has_task = store.inbox.preview(child.turn_id) is not None or store.history.opening_message(child)
        return bool(has_task) and not is_final(child)

    async def _continue(self, call: Call, failed: Run) -> Run:
        parent, session = self._parent.run, self._store.sessions.get(failed.session_id)
        assert session
        options = failed.options._replace(traceparent=spans.traceparent_under(parent, call))
        child = next_attempt(failed, parent.sender)._replace(parent_run_id=parent.id, options=options)
        return await self._run(Journal(self._store, child, session, Outcome(), parent=self._parent))

    def _report(self, child: Run) -> tuple[bool, str]:
        """Whether the child succeeded, and what its parent's model is told. `Journal.end` passes on taint."""
        outcome = json.loads(child.outcome or "")
        for warning in outcome["warnings"]:
            if (
                warning["code"] not in ANSWER_WARNINGS.values()
            ):  # they would seem to be of the parent's answer
                self._workspace.warn(warning["code"], warning["name"])
        output, schema = outcome["output"], child.options.output_schema
        if schema and is_bounded(schema):
            with suppress(KeyError, ValueError):
                return True, dumps(rebuild(schema, output["structured"]))
            return False, _NO_VALUE
        if child.status == Status.CANCELLED:
            return False, f"Error: the sub-agent was cancelled. {_MAY_HAVE_ACTED}"
        if child.status == Status.FAILED:
            return False, f"Error: the sub-agent failed ({_failure_of(child)}). {_MAY_HAVE_ACTED}"
        if "structured" in output:
            return True, dumps(output["structured"])
        return True, f"{output['text']}\n{_CUT}" if output["truncated"] else output["text"]


def _failure_of(child: Run) -> str | None:
    return (
        str(json.loads(child.outcome or "")["failure"]["reason"]) if child.status == Status.FAILED else None
    )
