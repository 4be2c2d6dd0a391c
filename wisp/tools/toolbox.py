"""The one door to the tools. `Toolbox.call` is its list of steps, and nothing else can run a tool."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import anyio

from wisp import log
from wisp.connectors.registry import Connectors
from wisp.failures import ToolError
from wisp.records.calls import Call, CallState, Handover, Preview, Result, Wait, WaitReason
from wisp.records.clock import new_id, now
from wisp.records.messages import ToolCall
from wisp.records.model import ToolSpec
from wisp.records.rules import Decision
from wisp.records.runs import Mode, Run
from wisp.records.seen import Shown
from wisp.records.taint import Taint
from wisp.store.store import Store
from wisp.text import jsontext
from wisp.text.jsontext import Json
from wisp.text.sanitize import clip, defuse, sanitize
from wisp.tools import slips
from wisp.tools.offer import CALL, make_offer, search_tool, unwrap
from wisp.tools.permits import Permit, Permits
from wisp.tools.tool import Draft, Rehearsal, Tool, Workspace

MAX_CONCURRENT_CALLS = 8
# Each decision is answered with all the calls that still wait, so those of a step share this much preview.
STEP_PREVIEW_CHARS = 2**20
INTERRUPTED = Result(
    "Error: this call was interrupted, and it may have acted. Check its effect before you try it again."
)
_REFUSED = (
    "Error: refused. The owner's Rules do not allow this tool, and it did not run. Do not try it again or"
    " work around it: put a draft of what you would have done in your answer."
)
_TAINTED = (
    "Error: refused, and it did not run. You have been shown text that the owner does not vouch for, so this"
    " call needs their approval. Do not try it again or work around it: put a draft of it in your answer."
)
_DENIED = "Error: denied. A person was asked and did not approve this call, so it did not run."
_UNKNOWN = "Error: there is no such tool. Use only those that you were offered."
_DISABLED = "Error: not run. The owner has taken this tool's Connector out of the Project."
_UNREADABLE = "Error: not run. The arguments were cut off, or are not a JSON object."
_WITHOUT_HISTORY = (
    "Error: refused, and it did not run. Part of this conversation is withheld from you, so no tool that"
    " writes or sends can run. Do not work around it: put a draft of what you would have done in your answer."
)
_LOOPING = (
    f"Error: refused, and it did not run. You have made this same call {slips.MAX_SAME_SENDS} times in a row"
    " already. Do not make it again: go on with the task, or give your answer."
)
_CHECKED_EARLY = "It was checked before any call of its step ran. If it needed one of them, make it again."
_JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}


@dataclass(slots=True)
class Attempt:
    """A call on its way through the door. Until it ends, it says what a crash would leave."""

    call: Call
    arguments: Json = field(default_factory=dict)  # mended
    refusal: str | None = None  # why it will not run
    approved: Preview | None = None  # the call itself loses this as it starts
    result: Result = INTERRUPTED
    handover: Handover | None = None  # in place of a result

    def add_notice(self, notice: str) -> None:
        self.result = self.result._replace(text=f"{self.result.text}\n[{notice}]")


class Recorder(Protocol):
    """The two that are awaited return once their record is on disk."""

    async def calls_starting(self, attempts: Sequence[Attempt]) -> None: ...

    def call_printed(self, call: Call, text: str, skipped: int) -> None: ...

    async def calls_ended(self, attempts: Sequence[Attempt]) -> None: ...


class Toolbox:
    """One Run's tools. They are fixed for the Run, and the Rules are read afresh at each call."""

    def __init__(
        self,
        tools: Sequence[Tool],
        workspace: Workspace,
        run: Run,
        store: Store,
        connectors: Connectors,
        unavailable: Sequence[str],
    ) -> None:
        self.workspace = workspace
        self.unavailable = unavailable  # the Project's Connectors that are down
        self._tools = {tool.name: tool for tool in tools}
        if any(tool.connector for tool in tools):  # offered or not: a park may outlast the offer
            self._tools |= {tool.name: tool for tool in (search_tool(self._findable), CALL)}
        self._root = workspace.project.folder.root
        self._run = run
        self._store = store
        self._connectors = connectors
        self._permits = Permits(store, run, workspace.project.folder)
        self._repeats = slips.Repeats()

    # What the model is told.

    def allows(self, name: str) -> bool:
        return name in self._tools and self._permits.by_name(self._tools[name]) is Decision.ALLOW

    def offer(self, window_chars: int) -> Sequence[ToolSpec]:
        return make_offer(self._not_denied(), window_chars)

    def _not_denied(self) -> list[Tool]:
        tools = (tool for tool in self._tools.values() if not tool.always_allowed)
        return [tool for tool in tools if self._permits.by_name(tool) is not Decision.DENY]

    def _findable(self) -> list[Tool]:
        is_enabled = self._connectors.is_enabled
        return [
            tool for tool in self._not_denied() if tool.connector and is_enabled(tool.connector, self._root)
        ]

    def instructions(self, offered: Sequence[ToolSpec]) -> dict[str, str]:
        """What each Connector with an offered tool says about its tools, for the model to be shown."""
        tools = [self._tools[spec.name] for spec in offered if spec.connector]
        for tool in tools:
            if tool.instructions and (taint := tool.taint()):
                self.workspace.taint.add(taint)
        return {str(tool.connector): tool.instructions for tool in tools}

    # Calls.

    def ends_turn(self, call: Call) -> bool:
        return call.name in self._tools and self._tools[call.name].ends_turn

    def unwrap(self, made: Iterable[ToolCall]) -> list[ToolCall]:
        """History keeps a `tool_call` as it was written. All else sees the call inside it."""
        return [unwrap(call, self._tools) for call in made]

    def screen(
        self, made: Sequence[ToolCall], earlier: Iterable[Call], lacks_history: bool
    ) -> list[str | None]:
        """For each call of a new reply, why it must never run, whatever the Rules or a person may say.

        `earlier` are the turn's calls so far. The refusal goes on the call's row, so it outlasts a park.
        """
        tools = [self._tools.get(call.name) for call in made]
        if lacks_history:
            return [None if tool and not tool.acts else _WITHOUT_HISTORY for tool in tools]
        if not any(tool and tool.sends for tool in tools):
            return [None] * len(made)
        done = {call.id for call in earlier if call.state == CallState.DONE}
        before = self.unwrap(call for call in self._store.history.latest_calls(self._run) if call.id in done)
        return [_LOOPING if looping else None for looping in slips.looping(before, made, self._tools)]

    async def plan(self, calls: Sequence[Call]) -> list[Call]:
        """The calls of a step, each with a Wait if something must happen before it can run."""
        if self._run.mode == Mode.POLICY:
            return [*calls]
        attempts, taint = [self._validate(call) for call in calls], self.workspace.taint.by
        permits = [
            Permit(Decision.DENY) if each.refusal else await self._permit(each, taint) for each in attempts
        ]
        calls = [call._replace(grant=permit.grant) for call, permit in zip(calls, permits, strict=True)]
        if not any(permit.decision is Decision.ASK for permit in permits):
            return calls
        planned: list[Call] = []
        drafts: dict[str, Draft] = {}
        for call, attempt, permit in zip(calls, attempts, permits, strict=True):
            asks, is_denied = permit.decision is Decision.ASK, permit.decision is Decision.DENY
            try:  # an allowed call is checked too, since a later one may build on it
                preview = None if is_denied else await self._check(attempt, drafts, taint)
            except ToolError as error:
                refusal = f"Error: {error}" + (f"\n[{_CHECKED_EARLY}]" if planned else "")
                planned.append(call._replace(refusal=self._clean(refusal)) if asks else call)
                continue
            if asks:
                arguments = jsontext.dumps(attempt.arguments)
                preview = preview and _shorten(preview, 2 * len(arguments) + STEP_PREVIEW_CHARS // len(calls))
                wait = Wait(WaitReason.PERSON, new_id("cfm"), preview=preview, tainted_by=permit.tainted_by)
                call = attempt.call._replace(wait=wait, arguments=arguments)
            planned.append(call)
        return planned

    async def _check(self, attempt: Attempt, drafts: dict[str, Draft], taint: Taint | None) -> Preview | None:
        if not (check := self._tools[attempt.call.tool].check):
            return None
        may_read = False
        if reader := self._tools.get("fs_read"):
            permit = await self._permits.permit(reader, {"path": attempt.arguments.get("path", "")}, taint)
            may_read = permit == Permit(Decision.ALLOW)
        return await check(self._workspace_for(attempt), attempt.arguments, Rehearsal(drafts, may_read))

    def _workspace_for(self, attempt: Attempt) -> Workspace:
        if self._tools[attempt.call.tool].connector:
            run = self._run
            meta = {"wisp/sessionId": run.session_id, "wisp/runId": run.id, "wisp/callId": attempt.call.id}
            return replace(self.workspace, call_meta=meta)
        if not self._tools[attempt.call.tool].check:
            return self.workspace
        knows = partial(self._store.seen.knows, self._run.session_id, attempt.call)
        return replace(self.workspace, knows=knows, approved=attempt.approved)

    async def call(self, calls: Sequence[Call], recorder: Recorder, notice: str | None = None) -> None:
        """Give each call its result or its Handover, in order, and add `notice` to the last.

        Raises only for a cancel or a home that cannot be written.
        """
        taint = self.workspace.taint.by  # once: the model made these calls before it saw any of their results
        calls = sorted(calls, key=self._hands_over)
        for batch in self._batches(calls):
            await self._store.audit.check_writable()

            # 1. Mend slips, and validate.
            attempts = [self._validate(call) for call in batch]

            # 2. Ask the Rules, and see what a person has decided.
            for attempt in attempts:
                await self._authorise(attempt, taint)

            # 3. Record the calls, so that after a crash they are known and are not made again.
            await recorder.calls_starting(attempts)
            self.workspace.show_output = partial(recorder.call_printed, batch[0])  # a command runs alone
            try:
                # 4. Run them, and sanitise their results.
                await self._execute_together(attempts)
                for call, attempt in zip(batch, attempts, strict=True):
                    if attempt.handover:
                        continue
                    if repeated := self._repeats.notice(call.name, attempt.arguments, attempt.result):
                        attempt.add_notice(repeated)
                if notice and batch[-1] is calls[-1]:
                    attempts[-1].add_notice(notice)
            finally:
                # 5. Record and audit their results, after a cancel too.
                await recorder.calls_ended(attempts)

    async def submit(self, call: Call) -> Result:
        """Make a call that ends the turn. It acts on nothing, so it needs no Rule, record or audit row."""
        attempt = self._validate(call)
        if attempt.refusal:
            return Result(attempt.refusal)
        try:
            result = await self._tools[call.name].run(self.workspace, attempt.arguments)
        except ToolError as error:  # any other is the machine's fault, and must not count as the model's
            return Result(defuse(f"Error: {error}"))
        assert isinstance(result, Result)
        return result

    def _batches(self, calls: Sequence[Call]) -> Iterator[list[Call]]:
        """Neighbouring calls that only read or hand over run together, and every other call runs alone."""
        batch: list[Call] = []
        for call in calls:
            if batch and (
                len(batch) == MAX_CONCURRENT_CALLS
                or not all(map(self._changes_nothing_here, (batch[0], call)))
            ):
                yield batch
                batch = []
            batch.append(call)
        if batch:
            yield batch

    def _changes_nothing_here(self, call: Call) -> bool:
        return self._hands_over(call) or (call.name in self._tools and self._tools[call.name].read_only)

    def _hands_over(self, call: Call) -> bool:
        return call.name in self._tools and self._tools[call.name].hands_over

    def _validate(self, call: Call) -> Attempt:
        call = call._replace(started_at=now())
        if (tool := self._tools.get(call.name)) is None:
            return Attempt(call, refusal=_UNKNOWN)
        arguments = slips.mend(tool, json.loads(call.arguments or "{}"))
        declared = tool.parameters.get("properties", {})
        types = {k: _JSON_TYPES.get(type(value), "null") for k, value in arguments.items() if k in declared}
        attempt = Attempt(call._replace(tool=tool.name, argument_types=types), arguments)
        if call.arguments is None:
            attempt.refusal = _UNREADABLE
        elif tool.connector and not self._connectors.is_enabled(tool.connector, self._root):
            attempt.refusal = _DISABLED
        elif not tool.checks_arguments and (error := tool.checker.first_error(arguments)):
            attempt.refusal = f"Error: not run. The arguments are invalid: {error}"
        else:
            attempt.refusal = call.refusal
        return attempt

    async def _permit(self, attempt: Attempt, taint: Taint | None) -> Permit:
        call = attempt.call
        permit = await self._permits.permit(self._tools[call.tool], attempt.arguments, taint, call.grant)
        if attempt.refusal:  # a call that will not run uses no grant
            return permit._replace(grant=call.grant)
        self._permits.take(permit.grant, call.grant)
        return permit

    async def _authorise(self, attempt: Attempt, taint: Taint | None) -> None:
        call, wait = attempt.call, attempt.call.wait
        if call.name not in self._tools:
            return
        permit = await self._permit(attempt, taint)
        attempt.call = call._replace(decision=permit.decision, grant=permit.grant)
        attempt.approved = wait.preview if wait else None
        # A tool whose schema has changed during the wait may now read the arguments in another way.
        approved = wait and wait.approves and attempt.arguments == json.loads(call.arguments or "null")
        if wait and wait.answer == "deny":
            attempt.refusal = f"{_DENIED} Their reason: {defuse(wait.note)}" if wait.note else _DENIED
        elif permit.decision is Decision.DENY or (permit.decision is Decision.ASK and not approved):
            # Where nobody could be asked this replaces any other refusal, as better arguments would not help.
            could_be_asked = permit.decision is Decision.ASK and self._run.mode != Mode.POLICY
            if could_be_asked and attempt.refusal:
                return
            attempt.refusal = _TAINTED if permit.tainted_by else _REFUSED
            if permit.tainted_by:
                self.workspace.warn("taint_refused", call.tool)

    async def _execute_together(self, attempts: Sequence[Attempt]) -> None:
        async with anyio.create_task_group() as group:
            for attempt in attempts:
                if attempt.refusal:
                    attempt.result = Result(attempt.refusal)
                else:
                    group.start_soon(self._execute, attempt)

    async def _execute(self, attempt: Attempt) -> None:
        tool, began, ok = self._tools[attempt.call.tool], time.monotonic(), False
        try:
            await anyio.lowlevel.checkpoint_if_cancelled()
            result, ok = await tool.run(self._workspace_for(attempt), attempt.arguments), True
        except ToolError as error:
            result = Result(f"Error: {error}")
        except Exception as error:
            log.error("tool.crashed", error, tool=tool.name)
            result = Result("Error: the tool broke down, and it may have acted.")
        finally:
            attempt.call = attempt.call._replace(ok=ok, duration_ms=round(1000 * (time.monotonic() - began)))
        if isinstance(result, Handover):
            # A call that is made again goes to the child that it had.
            earlier = attempt.call.handover
            attempt.handover = earlier._replace(arguments=result.arguments) if earlier else result
            attempt.call = attempt.call._replace(ok=False)
            return
        if isinstance(result.seen, Shown) and len(result.text) > self.workspace.max_result_chars:
            result = result._replace(seen=None)
        # A file's invisible characters may matter to an edit.
        text = self._clean(result.text, sanitize if tool.connector else defuse)
        attempt.result = result._replace(text=text)
        if taint := tool.taint():
            self.workspace.taint.add(taint)

    def _clean(self, text: str, clean: Callable[[str], str] = defuse) -> str:
        return clean_result(text, self.workspace.max_result_chars, clean)


def clean_result(text: str, max_chars: int, clean: Callable[[str], str] = sanitize) -> str:
    return clean(jsontext.fix_surrogates(clip(text, max_chars)))


def _shorten(preview: Preview, room: int) -> Preview:
    if len(preview.diff) <= room:
        return preview
    return preview._replace(diff=preview.diff[: preview.diff.rfind("\n", 0, room) + 1], truncated=True)
