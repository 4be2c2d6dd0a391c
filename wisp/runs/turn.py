"""The agent loop: run the tools that the model has called, ask it again, and stop when it calls none.

What comes next is read from the store and not kept in a variable, so the loop can be entered at any step.
"""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

from wisp.concurrency.threads import run_abandonable
from wisp.config import Config
from wisp.failures import Reason, RunFailure
from wisp.project.instructions import read_memory
from wisp.project.projects import Projects
from wisp.proxy.channel import Channel
from wisp.records.messages import Message
from wisp.records.model import Finish, Model, ModelRequest, Reply, ToolSpec
from wisp.records.runs import Confirmation, Mode
from wisp.runs.compaction import Compactor
from wisp.runs.context import BYTES_PER_TOKEN, connectors_section, correction, memory_section, system_prompt
from wisp.runs.journal import Journal
from wisp.store import sessions
from wisp.store.store import Store
from wisp.tools.toolbox import Toolbox, ToolRegistry

NextStep = Callable[[Compactor, Sequence[Message]], Awaitable[Reply]]

NEAR_CEILING = 10  # calls or steps from it, at most
_SPARE_CALLS = 1000  # calls beyond toolCallLimit never run, so a reply need not keep them all


class Agent(NamedTuple):
    config: Config
    store: Store
    channel: Channel
    projects: Projects
    tools: ToolRegistry

    async def take_turn(self, journal: Journal) -> Sequence[Confirmation]:
        """Returns when the model has answered, or with what a person must decide before the turn can go on.

        Raises RunFailure or StorageError.
        """
        run, warn = journal.run, journal.outcome.warn
        params = self.config.model_params | journal.options.get("modelParams", {})
        model = await self.channel.choose(run.model_preference, params)
        project = await self.projects.read(journal.session.project_root)
        for warning in project.warnings:
            warn(warning["code"], warning["name"])
        toolbox = await self.tools.open(run, project, model.supports_tools, warn)
        system, tools = await self._brief(journal, model, toolbox)
        next_step: NextStep = partial(_ask, journal)
        if "outputSchema" in journal.options:
            from wisp.runs.output.submit import Output

            output = await Output.open(journal, next_step, model.supports_tools)
            system, tools, next_step = system + output.instructions, [*tools, *output.tools], output.next_step
        request = ModelRequest(
            model.id,
            system,
            (),
            tools,
            params,
            self.config.tool_call_limit + _SPARE_CALLS,
            model.output_limit,
        )
        new_compactor = partial(Compactor, self.config, self.store, self.channel, journal, model, request)
        try:
            return await self._loop(journal, toolbox, new_compactor, next_step)
        finally:
            if toolbox.workspace.scratch:  # the executor cleans it up when the Run ends
                self.tools.workspaces[run.id] = toolbox.workspace

    async def _brief(
        self, journal: Journal, model: Model, toolbox: Toolbox
    ) -> tuple[str, Sequence[ToolSpec]]:
        """The system prompt, and the tools that are offered."""
        # Tools may take half of the context window, the list of skills a fifth, and Connectors a tenth.
        project, window_bytes = toolbox.workspace.project, model.context_window * BYTES_PER_TOKEN
        offered, omitted = toolbox.offer(window_bytes // 2, reserved="outputSchema" in journal.options)
        journal.outcome.warn("connector_unavailable", *toolbox.unavailable)
        journal.outcome.warn("tools_omitted", *omitted)
        system = system_prompt(project, journal.run.mode, {tool.name for tool in offered}, window_bytes // 5)
        instructions, taints = toolbox.instructions(offered)
        if instructions:
            system += connectors_section(instructions, window_bytes // 10)
        if toolbox.workspace.settings.memory:
            notes = await run_abandonable(read_memory, project.folder)
            system += memory_section(notes, toolbox.allows("fs_write") or toolbox.allows("fs_edit"))
            taints |= bool(notes)
        if taints:
            await self.store.db.write(sessions.taint(journal.run.session_id))
        return system, offered

    async def _loop(
        self, journal: Journal, toolbox: Toolbox, new_compactor: Callable[[], Compactor], next_step: NextStep
    ) -> Sequence[Confirmation]:
        max_calls, max_steps = self.config.tool_call_limit, self.config.graph_recursion_limit
        may_park, settled, compactor = journal.run.mode != Mode.POLICY, journal.settled, None
        step, calls_made = self.store.history.progress(journal.run) if settled else (0, 0)
        calls_left = max_calls - calls_made
        steps_allowed = min(max_steps, (journal.budget and journal.budget.max_steps) or max_steps)
        while True:
            if calls := journal.pending_calls():
                allowed, calls_left = calls[: max(calls_left, 0)], calls_left - len(calls)
                if may_park and not settled and (asked := await toolbox.to_confirm(allowed)):
                    return asked
                notice = _near(calls_left, max_calls, "tool calls")
                notice = notice or _near(steps_allowed - step, steps_allowed, "replies")
                await toolbox.call(allowed, journal, settled, notice)
                if calls_left < 0:
                    raise RunFailure(Reason.STEP_CEILING, f"toolCallLimit is {max_calls}")
            if step >= max_steps:
                raise RunFailure(Reason.STEP_CEILING, f"graphRecursionLimit is {max_steps}")
            compactor = compactor or new_compactor()  # only now has a resumed Run's last step its results
            reply = await next_step(compactor, ())
            journal.replied(reply)
            if not reply.calls:
                return ()
            step, settled = step + 1, ()


async def _ask(journal: Journal, compactor: Compactor, postscript: Sequence[Message]) -> Reply:
    reply = await compactor.ask(postscript)
    if reply.finish is Finish.BAD_CALL:
        journal.discard(reply)
        reply = await compactor.ask([*postscript, *correction(reply)])
    return reply


def _near(left: int, ceiling: int, what: str) -> str | None:
    if 0 <= left <= min(NEAR_CEILING, max(ceiling // 3, 1)):
        return f"Of the {ceiling} {what} allowed, you have {left} left. Finish, and say what is not done."
    return None
