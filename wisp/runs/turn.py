"""The agent loop. It has four moves: take the inbox, run the calls that are ready, wait, or ask the model.

The next move is read from the turn's rows and is kept in no variable, so a Run that was parked, even before
a restart, enters the same loop as a new one.
"""

from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import NamedTuple, Protocol

from wisp import log
from wisp.concurrency.threads import in_thread
from wisp.config import Config
from wisp.context import prompt
from wisp.context.ask import Asker
from wisp.context.sizes import BYTES_PER_TOKEN
from wisp.failures import Reason, RunFailure
from wisp.project.errors import FolderError
from wisp.project.instructions import MEMORY_FILE, Project, read_memory
from wisp.project.projects import Projects
from wisp.proxy.channel import Channel
from wisp.proxy.channels import Channels
from wisp.records.calls import Call, CallState
from wisp.records.messages import Message, Role, ToolCall
from wisp.records.model import Finish, Model, ModelRequest, Reply, Usage
from wisp.records.runs import Status
from wisp.records.taint import Taint, TaintKind
from wisp.runs.budget import Budget
from wisp.runs.children import Children
from wisp.runs.journal import Journal
from wisp.runs.lifecycle import Ending
from wisp.runs.meter import Meter
from wisp.store.store import Store
from wisp.tools.output import tool as output
from wisp.tools.registry import ToolRegistry
from wisp.tools.toolbox import Toolbox

_SPARE_CALLS = 1000  # calls beyond toolCallLimit never run, so a reply need not keep them all


class Agent(NamedTuple):
    """The parts of the Runtime that a turn works with."""

    config: Config
    store: Store
    channels: Channels
    projects: Projects
    tools: ToolRegistry


class Host(Protocol):
    """What a turn needs of the executor, which knows the other Runs."""

    async def take_steers(self, journal: Journal) -> None: ...

    def without_slot(self, journal: Journal) -> AbstractAsyncContextManager[None]: ...

    async def run_child(
        self, parent: Journal, budget: Budget, channel: Channel, child: Journal
    ) -> Ending: ...


class Turn:
    def __init__(
        self,
        agent: Agent,
        channel: Channel,
        journal: Journal,
        budget: Budget,
        project: Project | None,
        host: Host,
    ) -> None:
        self._host = host
        self._agent = agent
        self._channel = channel
        self._journal = journal
        self._budget = budget
        self._project = project
        self._options = journal.run.options
        self._params = channel.config.model_params | (self._options.model_params or {})
        # Each is opened when it is first needed, so an approved call runs even if no model can be had.
        self._model: Model | None = None
        self._toolbox: Toolbox | None = None
        self._asker: Asker | None = None
        # With an outputSchema: a reply that is the answer if its value passes, and those whose value did not.
        self._draft: Reply | None = None
        self._misses: list[Message] = []

    async def take(self) -> Status:
        """Gives `completed` or `parked`. Raises RunFailure or StorageError."""
        journal = self._journal
        while not journal.has_answer:
            await journal.take_inbox()
            if waiting := journal.calls.waiting:
                for_children = [call for call in waiting if call.is_handed_over and call.is_for_a_child]
                if not for_children:
                    return Status.PARKED
                await self._wait_for_children(for_children)
            elif journal.calls.in_state(CallState.ANSWERED):
                await journal.collect_calls(self._budget.notice())
            elif runnable := journal.calls.in_state(CallState.PLANNED, CallState.READY):
                await self._run_calls(runnable)
            else:
                await self._ask()
        return Status.COMPLETED

    # Running calls.

    async def _run_calls(self, runnable: list[Call]) -> None:
        toolbox = await self._open_toolbox()
        if toolbox.ends_turn(runnable[0]):  # it is always its step's last
            await self._submit(toolbox, runnable[0])
            return
        wanted = [call for call in runnable if not toolbox.ends_turn(call)]
        calls = wanted[: self._budget.room_for_calls()]
        if planned := [call for call in calls if call.state == CallState.PLANNED]:
            for call in await toolbox.plan(planned):
                self._journal.calls.move(call, CallState.WAITING if call.wait else CallState.READY)
        else:
            self._budget.count_calls(len(calls))
            await toolbox.call(calls, self._journal, self._budget.notice() if calls == wanted else None)

    async def _wait_for_children(self, calls: list[Call]) -> None:
        """This is no park, since nobody outside has anything to answer."""
        journal, workspace = self._journal, (await self._open_toolbox()).workspace
        run_child = partial(self._host.run_child, journal, self._budget, self._channel)
        async with self._host.without_slot(journal):
            await Children(self._agent.store, journal, workspace, run_child).answer(calls)

    async def _submit(self, toolbox: Toolbox, call: Call) -> None:
        journal, submitted = self._journal, ToolCall(call.id, call.name, call.arguments)
        journal.calls.move(call, CallState.VOID)
        if not all(other.ok for other in journal.calls.step[:-1]):
            return  # the model wrote the value expecting its other calls to succeed
        reply = self._draft or Reply(
            "", [submitted], None, Finish.COMPLETE, journal.outcome.model or "", Usage()
        )
        result = await toolbox.submit(call)
        if result.answer is not None:
            journal.outcome.structured = result.answer
            journal.replied(_without_submission(reply))
            return
        journal.void_text()
        journal.outcome.model = reply.model
        self._budget.count_miss()
        # Its position is outside history, and is different for each miss.
        said = Message(
            -2 - len(self._misses), Role.ASSISTANT, reply.text, 0, (), reply.calls, native=reply.native
        )
        model = await self._choose_model()
        self._misses += output.correction(said, submitted, result.text, model.supports_tools)

    # Asking the model.

    async def _ask(self) -> None:
        journal = self._journal
        self._asker = self._asker or await self._open_asker()
        with self._budget.asking():  # first, so that a message does not join a Run which will never read it
            await self._host.take_steers(journal)
            reply = await self._asker.ask(self._misses)
        submission = None if self._options.output_schema is None else output.submission(reply)
        kept = _without_submission(reply) if submission else reply
        if submission and not kept.calls:
            self._draft = reply
        else:
            self._draft, self._misses = None, []
            self._budget.count_reply()
            journal.replied(kept)
        made, toolbox = [*kept.calls, submission] if submission else kept.calls, await self._open_toolbox()
        made = toolbox.unwrap(made)
        refusals = toolbox.screen(made, journal.calls.by_number.values(), self._asker.lacks_history)
        journal.calls.plan(journal.run, made, refusals)

    # Opening.

    async def _choose_model(self) -> Model:
        preference = self._journal.run.model_preference
        self._model = self._model or await self._channel.choose(preference, self._params)
        return self._model

    async def _open_toolbox(self) -> Toolbox:
        if not self._toolbox:
            journal = self._journal
            project = self._project or await self._agent.projects.read(journal.session.project_root)
            for warning in project.warnings:
                journal.outcome.warn(warning["code"], warning["name"])
            # If no model has been chosen yet, there are calls to run.
            with_tools = not self._model or self._model.supports_tools
            self._toolbox = await self._agent.tools.open(
                journal.run, project, with_tools, journal.outcome.warn
            )
        return self._toolbox

    async def _open_asker(self) -> Asker:
        agent, run = self._agent, self._journal.run
        model = await self._choose_model()
        toolbox = await self._open_toolbox()
        # Here and no earlier, so that a call which was approved during a park still runs.
        if cause := toolbox.workspace.project.unreadable:
            log.warning("run.instructions_unreadable", sessionId=run.session_id, cause=cause)
            raise RunFailure(Reason.INTERNAL, f"instructions_unreadable: {cause.removesuffix('.')}")
        # The list of skills may take a fifth of the context window, and Connectors' instructions a tenth.
        project, window = toolbox.workspace.project, model.context_window * BYTES_PER_TOKEN
        tools = toolbox.offer(window) if model.supports_tools else ()
        system = prompt.system_prompt(project, run.mode, {tool.name for tool in tools}, window // 5)
        system += prompt.session_section(self._journal.session.instructions)
        if run.parent_run_id:
            system += prompt.CHILD_SECTION
        if instructions := toolbox.instructions(tools):
            system += prompt.connectors_section(instructions, window // 10)
        if toolbox.unavailable:
            system += prompt.unavailable_section(toolbox.unavailable)
        if toolbox.workspace.settings.memory:
            notes = await self._read_memory(project)
            system += prompt.memory_section(notes, toolbox.allows("fs_write") or toolbox.allows("fs_edit"))
            if notes:
                toolbox.workspace.taint.add(Taint(TaintKind.MEMORY, MEMORY_FILE))
        if self._options.output_schema is not None:
            system += output.instructions(self._options.output_schema, model.supports_tools)
        await agent.store.db.flush()  # any taint is on disk before the model sees its cause
        max_calls = agent.config.tool_call_limit + _SPARE_CALLS
        template = ModelRequest(model.id, system, (), tools, self._params, max_calls, model.output_limit)
        if not model.window_guessed:
            template = template._replace(window=model.context_window)
        price = self._channel.price_of(model.id)
        self._budget.check_price(price)
        meter = Meter(self._channel, self._journal, self._budget, price)
        return Asker(agent.store, run, meter, model, template, agent.config.zone)

    async def _read_memory(self, project: Project) -> str:
        try:
            return await in_thread(project.folder.root, read_memory, project.folder)
        except FolderError as error:
            self._journal.outcome.warn("memory_unreadable", MEMORY_FILE)
            return f"[{error}]"  # or the model would take its notes for empty, and write them anew


def _without_submission(reply: Reply) -> Reply:
    """Native items may refer to each call, so they go when one does."""
    others = [call for call in reply.calls if call.name != output.NAME]
    return reply._replace(calls=others, native=None) if len(others) < len(reply.calls) else reply
