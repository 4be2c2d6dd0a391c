"""Carries out a step's calls to `agent_run`. Each child is an ordinary Run in a Session of its own.

The call's row names the child's turn before the child exists. So when the parent's turn is continued after a
crash, its call finds the same child, and takes its answer or continues it.
"""

import json
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio

from wisp.failures import RunFailure
from wisp.records.calls import Call, CallState, Result
from wisp.records.clock import new_id, now
from wisp.records.messages import Content
from wisp.records.runs import Options, Run, Session, Status
from wisp.records.taint import Taint
from wisp.runs.calls import move
from wisp.runs.continuing import has_message
from wisp.runs.journal import ANSWER_WARNINGS, Journal
from wisp.runs.lifecycle import SHUTDOWN, UNWRITABLE, Ending, is_final, next_attempt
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
        self, store: Store, parent: Journal, workspace: Workspace, run: Callable[[Journal], Awaitable[Ending]]
    ) -> None:
        """`run` takes a child to its end."""
        self._store = store
        self._parent = parent
        self._workspace = workspace
        self._run = run
        self._places = anyio.Semaphore(MAX_CONCURRENT_CALLS)
        self._cut_off: RunFailure | None = None  # it ends the parent too, so that a retry continues both

    async def answer(self, calls: list[Call]) -> None:
        """Move each call to `answered`. Raises RunFailure if a drain or a full disk has stopped a child."""
        await self._parent.save_calls()
        taint = self._workspace.taint.by  # once, or one child's taint would reach those that start later
        async with anyio.create_task_group() as group:
            for call in calls:
                group.start_soon(self._carry_out, call, taint)
        if self._cut_off:
            raise self._cut_off.copy()

    async def _carry_out(self, call: Call, taint: Taint | None) -> None:
        assert call.handover
        runs, turn_id = self._store.runs, call.handover.id
        claimed = call._replace(handover=call.handover._replace(claimed=True))
        async with self._places:
            child = runs.latest_of_turn(turn_id)
            if child and has_message(self._store, child) and not is_final(child):
                journal = self._continue(claimed, child)
            elif not (child or call.handover.claimed):
                journal = self._begin(claimed, taint)
            else:
                self._take_answer(claimed, child)
                return
            self._parent.calls.update(claimed)
            ending = await self._run(journal)
        if isinstance(ending, RunFailure) and ending in (SHUTDOWN, UNWRITABLE):
            self._cut_off = ending
            if not runs.latest_of_turn(turn_id):  # it never reached the disk, so a retry may begin it
                self._parent.calls.update(call)
        else:
            self._take_answer(claimed, journal.run)

    def _take_answer(self, call: Call, child: Run | None) -> None:
        assert call.handover
        ok, text = self._report(child) if child else (False, _GONE)
        result = Result(clean_result(text, self._workspace.max_result_chars, defuse))
        handover = call.handover._replace(digest=child.id if child else "gone", result=result)
        call = call._replace(ok=ok, duration_ms=max(now() - call.started_at, 0), handover=handover)
        self._parent.calls.update(call := move(call, CallState.ANSWERED))
        # At once, so that a crash cuts off only the children that are still at work.
        self._store.db.write_with_retry(call_rows.save(call))

    def _begin(self, call: Call, taint: Taint | None) -> Journal:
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
        return Journal(self._store, child, session, Outcome(), message=task, along=along, parent=self._parent)

    def _continue(self, call: Call, failed: Run) -> Journal:
        parent, session = self._parent.run, self._store.sessions.get(failed.session_id)
        assert session
        options = failed.options._replace(traceparent=spans.traceparent_under(parent, call))
        child = next_attempt(failed, parent.sender)._replace(parent_run_id=parent.id, options=options)
        return Journal(self._store, child, session, Outcome(), parent=self._parent)

    def _report(self, child: Run) -> tuple[bool, str]:
        """Whether the child succeeded, and what its parent's model is told. `Journal.end` passes on taint."""
        outcome = json.loads(child.outcome or "")
        for warning in outcome["warnings"]:
            if warning["code"] not in ANSWER_WARNINGS.values():  # they would read as the parent's
                self._workspace.warn(warning["code"], warning["name"])
        output, schema = outcome["output"], child.options.output_schema
        if schema and is_bounded(schema):
            with suppress(KeyError, ValueError):
                return True, dumps(rebuild(schema, output["structured"]))
            return False, _NO_VALUE
        if child.status == Status.CANCELLED:
            return False, f"Error: the sub-agent was cancelled. {_MAY_HAVE_ACTED}"
        if child.status == Status.FAILED:
            return False, f"Error: the sub-agent failed ({outcome['failure']['reason']}). {_MAY_HAVE_ACTED}"
        if "structured" in output:
            return True, dumps(output["structured"])
        return True, f"{output['text']}\n{_CUT}" if output["truncated"] else output["text"]
