"""The one door to the tools. `Toolbox.call` is its list of steps, and nothing else can run a tool."""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NamedTuple, Protocol

import anyio

from wisp import log
from wisp.config import Config
from wisp.connectors.registry import Connectors
from wisp.failures import ToolError, invalid
from wisp.project.instructions import Project
from wisp.project.projects import Projects
from wisp.records.clock import new_id, now
from wisp.records.messages import Part, ToolCall
from wisp.records.model import ToolSpec
from wisp.records.rules import Decision, ProjectSettings
from wisp.records.runs import CallRecord, Confirmation, Mode, Run, Session
from wisp.store.database import Change
from wisp.store.rules import Rules
from wisp.store.store import Store
from wisp.text import jsontext
from wisp.text.jsontext import Json
from wisp.text.sanitize import clip, defuse, sanitize
from wisp.text.schema import Checker
from wisp.tools import slips
from wisp.tools.files.tools import FILE_TOOLS, SKILL_LOAD
from wisp.tools.rules import ProjectPath, decide, is_guarded
from wisp.tools.shell.tool import Shell
from wisp.tools.tool import Tool, Workspace

MAX_TOOLS = 128  # OpenAI refuses a request with more
MAX_CONCURRENT_CALLS = 8
INTERRUPTED = (
    "Error: this call was interrupted, and it may have acted. Check its effect before you try it again."
)
_REFUSED = (
    "Error: refused. The owner's Rules do not allow this tool, and it did not run. Do not try it again or"
    " work around it: put a draft of what you would have done in your answer."
)
_DENIED = "Error: denied. A person was asked and did not approve this call, so it did not run."
_UNKNOWN = "Error: there is no such tool. Use only those that you were offered."
_DISABLED = "Error: not run. The owner has taken this tool's Connector out of the Project."
_UNREADABLE = "Error: not run. The arguments were cut off, or are not a JSON object."
_JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}


@dataclass(slots=True)
class CallState:
    """A call on its way through the door. Until it ends, it says what a crash would leave."""

    call_id: str
    record: CallRecord
    arguments: Json = field(default_factory=dict)
    refusal: str | None = None  # why it will not run
    result: str = INTERRUPTED
    attachments: Sequence[Part] = ()
    artifact: str | None = None
    taints: bool = False  # its result holds text that the owner does not vouch for


class Recorder(Protocol):
    async def calls_starting(self, states: Sequence[CallState]) -> None:
        """Return once they are on disk."""

    def calls_ended(self, states: Sequence[CallState]) -> Sequence[Change]:
        """What to commit together with their audit rows."""


class Offer(NamedTuple):
    tools: Sequence[ToolSpec]
    omitted: list[str]  # the Connectors that had tools left out


@dataclass
class Toolbox:
    """One Run's tools. They are fixed for the Run, and the Rules are read afresh at each call."""

    unavailable: list[str]  # the Project's Connectors that are down
    workspace: Workspace
    _tools: Mapping[str, Tool]
    _run: Run
    _store: Store
    _taints: Callable[[Tool], bool]
    _connectors: Connectors
    _repeats: slips.Repeats | None = None

    def allows(self, tool: str) -> bool:
        return tool in self._tools and self._decide(tool) is Decision.ALLOW

    def offer(self, max_chars: int, reserved: int = 0) -> Offer:
        """`reserved` places are left free for tools that the caller adds."""
        decisions = {tool: self._decide(tool.name) for tool in self._tools.values()}
        return make_offer(decisions, max_chars, MAX_TOOLS - reserved)

    def instructions(self, offered: Sequence[ToolSpec]) -> tuple[dict[str, str], bool]:
        """What each Connector with an offered tool says about its tools, and whether showing that taints."""
        tools = [self._tools[spec.name] for spec in offered if spec.connector]
        taints = any(tool.instructions and self._taints(tool) for tool in tools)
        return {str(tool.connector): tool.instructions for tool in tools}, taints

    async def to_confirm(self, calls: Sequence[ToolCall]) -> list[Confirmation]:
        """One for each valid call whose Decision is `ask`."""
        asked, tainted = [], self._is_tainted()
        for state in map(self._validate, calls):
            if not state.refusal and await self._decide_call(state, tainted) is Decision.ASK:
                asked.append(Confirmation(new_id("cfm"), state.call_id, state.record.tool, state.arguments))
        return asked

    async def call(
        self,
        calls: Sequence[ToolCall],
        recorder: Recorder,
        settled: Sequence[Confirmation] = (),
        notice: str | None = None,
    ) -> None:
        """Give each call its result, in order, and add `notice` to the last.

        Raises only for a cancel or a home that cannot be written.
        """
        self._repeats = repeats = self._repeats or slips.Repeats()
        confirmations = {each.call_id: each for each in settled}
        tainted = self._is_tainted()  # once: the model made these calls before it saw any of their results
        for batch in self._batches(calls):
            await self._store.audit.check_writable()

            # 1. Mend slips, and validate.
            states = [self._validate(call) for call in batch]

            # 2. Ask the Rules, and see what a person has decided.
            for state in states:
                await self._authorise(state, tainted, confirmations.pop(state.call_id, None))

            # 3. Record the calls, so that after a crash they are known and are not made again.
            await recorder.calls_starting(states)
            try:
                # 4. Run them, and 5. sanitise their results.
                await self._execute_together(states)
                for call, state in zip(batch, states, strict=True):
                    repeated = repeats.notice(call.name, state.arguments, (state.result, *state.attachments))
                    for text in filter(None, (repeated, state.call_id == calls[-1].id and notice)):
                        state.result += f"\n[{text}]"
            finally:
                # 6. Audit, after a cancel too.
                changes = recorder.calls_ended(states)
                await self._store.audit.append([state.record for state in states], changes)

    def _batches(self, calls: Sequence[ToolCall]) -> Iterator[list[ToolCall]]:
        """Neighbouring read-only calls run together, and every other call runs alone."""
        batch: list[ToolCall] = []
        for call in calls:
            if batch and (
                len(batch) == MAX_CONCURRENT_CALLS or not all(map(self._is_read_only, (batch[0], call)))
            ):
                yield batch
                batch = []
            batch.append(call)
        if batch:
            yield batch

    def _is_read_only(self, call: ToolCall) -> bool:
        return call.name in self._tools and self._tools[call.name].read_only

    def _validate(self, call: ToolCall) -> CallState:
        # Only declared names are recorded, since an invented one might quote the conversation.
        record = CallRecord(self._run.session_id, self._run.id, now(), "unknown", {}, Decision.DENY)
        if (tool := self._tools.get(call.name)) is None:
            return CallState(call.id, record, refusal=_UNKNOWN)
        arguments = slips.mend(tool, json.loads(call.arguments or "{}"))
        declared = tool.parameters.get("properties", {})
        types = {k: _JSON_TYPES.get(type(value), "null") for k, value in arguments.items() if k in declared}
        state = CallState(call.id, record._replace(tool=tool.name, args=types), arguments)
        if call.arguments is None:
            state.refusal = _UNREADABLE
        elif tool.connector:
            # Its server checks the arguments itself.
            if not self._connectors.is_enabled(tool.connector, self.workspace.project.folder.root):
                state.refusal = _DISABLED
        elif error := _checker(tool).first_error(arguments):
            state.refusal = f"Error: not run. The arguments are invalid: {error}"
        return state

    async def _authorise(self, state: CallState, tainted: bool, confirmed: Confirmation | None) -> None:
        if confirmed:
            state.record = state.record._replace(
                confirmation={"decision": confirmed.decision, "by": confirmed.by}
            )
        if state.record.tool not in self._tools:
            return
        state.record = state.record._replace(decision=await self._decide_call(state, tainted))
        approved = confirmed and (confirmed.tool, confirmed.arguments) == (state.record.tool, state.arguments)
        if confirmed and confirmed.decision == "deny":
            state.refusal = (
                f"{_DENIED} Their reason: {defuse(confirmed.reason)}" if confirmed.reason else _DENIED
            )
        elif state.record.decision is Decision.DENY or (
            state.record.decision is Decision.ASK and not approved
        ):
            # Under `policy` this replaces any validation error, since better arguments would not help.
            could_be_asked = state.record.decision is Decision.ASK and self._run.mode != Mode.POLICY
            state.refusal = state.refusal if could_be_asked and state.refusal else _REFUSED

    def _is_tainted(self) -> bool:
        return not (session := self._store.sessions.get(self._run.session_id)) or bool(session.tainted)

    async def _decide_call(self, state: CallState, tainted: bool) -> Decision:
        tool, arguments, folder = (
            self._tools[state.record.tool],
            state.arguments,
            self.workspace.project.folder,
        )
        if tool in FILE_TOOLS and any(rule.args for rule in self._store.rules.all):
            path = None  # which matches no glob
            if "path" in tool.parameters["properties"] and not state.refusal:
                with suppress(ToolError):
                    path = ProjectPath(
                        await anyio.to_thread.run_sync(folder.resolve, arguments.get("path", ""))
                    )
            arguments = arguments | {"path": path}
        return decide(self._store.rules.all, tool.name, folder.root, arguments, tainted)

    def _decide(self, tool: str) -> Decision:
        """For a call with no arguments, which decides only whether the tool is offered."""
        return _decide_by_name(
            self._store.rules, self._store.rules.version, tool, self.workspace.project.folder.root
        )

    async def _execute_together(self, states: Sequence[CallState]) -> None:
        for state in states:
            state.result = state.refusal or state.result
        allowed = [state for state in states if not state.refusal]
        if len(allowed) == 1:  # the usual case, which is spared a task
            await self._execute(allowed[0])
            return
        async with anyio.create_task_group() as group:
            for state in allowed:
                group.start_soon(self._execute, state)

    async def _execute(self, state: CallState) -> None:
        tool, began, ok = self._tools[state.record.tool], time.monotonic(), False
        try:
            await anyio.lowlevel.checkpoint_if_cancelled()
            result = await tool.run(self.workspace, state.arguments)
            (text, state.artifact, state.attachments), ok = result, True
        except ToolError as error:
            text = f"Error: {error}"
        except Exception as error:
            log.error("tool.crashed", error, tool=tool.name)
            text = "Error: the tool broke down, and it may have acted."
        finally:
            took = round(1000 * (time.monotonic() - began))
            state.record = state.record._replace(ok=ok, duration_ms=took)
        state.taints = self._taints(tool)
        clean = sanitize if tool.connector else defuse  # a file's invisible characters may matter to an edit
        state.result = clean(jsontext.fix_surrogates(clip(text, self.workspace.max_result_chars)))


class ToolRegistry:
    """Knows which tools a Project has. It hands out their descriptions, or a Toolbox, and never a tool."""

    def __init__(self, config: Config, store: Store, connectors: Connectors, projects: Projects) -> None:
        self._projects = projects
        self._config = config
        self._store = store
        self._connectors = connectors
        self._shell = Shell(config)
        self.workspaces: dict[str, Workspace] = {}  # by Run, those that have something to clean up

    async def open(
        self, run: Run, project: Project, with_tools: bool, warn: Callable[[str, str], None]
    ) -> Toolbox:
        tools, unavailable = await self._find(project.folder.root) if with_tools else ([], [])
        by_name = {tool.name: tool for tool in tools}
        if not any(skill.for_model for skill in project.skills):
            by_name.pop(SKILL_LOAD.name, None)
        settings, limit = self._projects.settings(project.folder.root), self._config.max_tool_result_chars
        workspace = Workspace(project, settings, limit, self._projects.trust, warn)
        if earlier := self.workspaces.get(run.id):  # the Run was parked, and its /tmp has waited for it
            workspace.scratch, workspace.cleanup = earlier.scratch, earlier.cleanup
        taints = partial(self._taints, settings)
        return Toolbox(unavailable, workspace, by_name, run, self._store, taints, self._connectors)

    def _taints(self, settings: ProjectSettings, tool: Tool) -> bool:
        if tool.connector:
            return not ((connector := self._connectors.by_name.get(tool.connector)) and connector.trusted)
        return tool.name == "bash_run" and (settings.bash_network or self._config.bash_sandbox == "off")

    def check_may_allow(self, tool: str, session: Session) -> None:
        """Raises Refusal if a decision in this Session must not write a Rule for the tool."""
        if session.tainted and is_guarded(self._store.rules.all, tool, session.project_root):
            raise invalid(
                "The Session is tainted, and this tool has a trustedOnly Rule: approve or deny the call."
            )
        # A later Connector of the same name would inherit the Rule.
        if tool.startswith("mcp__") and tool.split("__")[1] not in self._connectors.by_name:
            raise invalid("This tool's Connector has been removed: deny the call.")

    async def specs(self, project_root: str | None) -> Sequence[ToolSpec]:
        """Every tool, whatever the Rules say of it."""
        return (await self._find(project_root))[0]

    async def probe_sandbox(self) -> str | None:
        """Why there is no shell, or None if there is one."""
        await self._shell.probe(force=True)
        return self._shell.error

    async def _find(self, project_root: str | None) -> tuple[list[Tool], list[str]]:
        settings = self._projects.settings(project_root or "")
        shell = await self._shell.tool(settings)
        built_in = [*FILE_TOOLS, *([shell] if shell else []), SKILL_LOAD]
        if not (project_root and self._connectors.by_name):
            return built_in, []
        remote, unavailable = await self._connectors.tools_for(project_root)
        return built_in + remote, unavailable


def make_offer(decisions: Mapping[Tool, Decision], max_chars: int, max_tools: int = MAX_TOOLS) -> Offer:
    """Offer the model every tool that is not denied, as far as there is room.

    Without a limit, one server with huge schemas would fail every Run of its Project. Built-in tools always
    fit. Of the rest, allowed ones come first, and then those of the Connectors that take the least room.
    """
    tools = [tool for tool, decision in decisions.items() if decision is not Decision.DENY]
    if not (remote := [tool for tool in tools if tool.connector]):
        return Offer(tools, [])
    sizes = Counter[str | None]()
    for tool in tools:
        sizes[tool.connector] += tool.size
    room, places = max_chars - sizes[None], max_tools - len(tools) + len(remote)
    omitted = set()
    for tool in sorted(remote, key=lambda t: (decisions[t] is not Decision.ALLOW, sizes[t.connector])):
        if places and tool.size <= room:
            room, places = room - tool.size, places - 1
        else:
            omitted.add(tool)
    return Offer([t for t in tools if t not in omitted], sorted({str(t.connector) for t in omitted}))


@lru_cache(maxsize=1024)
def _decide_by_name(rules: Rules, version: int, tool: str, project_root: str) -> Decision:
    return decide(rules.all, tool, project_root)


@lru_cache(maxsize=32)
def _checker(tool: Tool) -> Checker:
    """For built-in tools only. A Connector's would stay here, with its secrets, after it was deleted."""
    return Checker(tool.parameters, "the arguments")
