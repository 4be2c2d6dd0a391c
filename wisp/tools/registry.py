"""Knows which tools a Project has. It hands out their descriptions, or a Toolbox, and never a tool."""

from collections.abc import Callable, Sequence

from wisp.concurrency.tasks import contain
from wisp.config import Config
from wisp.connectors.registry import Connectors
from wisp.connectors.translate import RemoteTool
from wisp.failures import invalid
from wisp.project.instructions import Project
from wisp.project.projects import Projects
from wisp.project.taint import SessionTaint
from wisp.project.turn_record import TurnRecord
from wisp.records.model import ToolSpec
from wisp.records.runs import Run, Session
from wisp.records.taint import Taint, TaintKind
from wisp.store.store import Store
from wisp.tools.agent import AGENT_RUN, for_child
from wisp.tools.caller import caller_tool
from wisp.tools.files.tools import FILE_TOOLS, SKILL_LOAD
from wisp.tools.output.tool import submit_tool
from wisp.tools.rules import has_trusted_only_rule
from wisp.tools.shell import parked
from wisp.tools.shell.tool import Shell
from wisp.tools.tool import Tool, Workspace
from wisp.tools.toolbox import Toolbox


class ToolRegistry:
    def __init__(self, config: Config, store: Store, connectors: Connectors, projects: Projects) -> None:
        self._projects = projects
        self._config = config
        self._store = store
        self._connectors = connectors
        self._shell = Shell(config)
        self._workspaces: dict[str, Workspace] = {}  # by Run, from `open` until it ends or parks
        self._parked: dict[str, Workspace] = {}  # those of parked Runs that have used the shell's /tmp

    async def open(self, run: Run, project: Project, with_tools: bool, warn: Callable[..., None]) -> Toolbox:
        """Follow it with `park` or `close`."""
        root = project.folder.root
        tools, unavailable = await self._find(root) if with_tools else ([], [])
        warn("connector_unavailable", *unavailable)
        if not any(skill.for_model for skill in project.skills):
            tools = [tool for tool in tools if tool is not SKILL_LOAD]
        projects_own = [*tools]
        if run.parent_run_id:
            tools = for_child(tools, run.options)
        elif with_tools:
            tools.append(AGENT_RUN)
            tools += [await caller_tool(declared, run.sender) for declared in run.options.tools]
        if run.options.output_schema is not None:
            tools.append(await submit_tool(run.options.output_schema, run.sender))
        settings, limit = self._projects.settings(root), self._config.max_tool_result_chars
        # What a child changes is a part of its parent's turn, and is undone with that.
        turn_id = ((run.parent_run_id and self._store.runs.get(run.parent_run_id)) or run).turn_id
        taint = SessionTaint(self._store, run._replace(turn_id=turn_id), project.folder)
        record = TurnRecord(self._projects.records, taint, project.folder, turn_id, warn)
        workspace = Workspace(project, settings, limit, self._projects.trust, record, taint, warn, run.sender)
        workspace.tools_for_children = projects_own
        if earlier := self._parked.pop(run.id, None):
            workspace.scratch, workspace.cleanup = earlier.scratch, earlier.cleanup
            workspace.scratch_bytes, workspace.lost_scratch = earlier.scratch_bytes, earlier.lost_scratch
        self._workspaces[run.id] = workspace
        return Toolbox(tools, workspace, run, self._store, self._connectors, unavailable)

    def park(self, run: Run) -> None:
        """A parked Run takes no memory, unless it has a /tmp to come back to."""
        workspace = self._workspaces.pop(run.id, None)
        if workspace and (workspace.scratch or workspace.lost_scratch):
            self._parked[run.id] = workspace
            parked.make_room(self._parked.values())

    async def close(self, run: Run) -> None:
        if workspace := self._workspaces.pop(run.id, None) or self._parked.pop(run.id, None):
            await contain("cleanup", workspace.cleanup.aclose)

    def check_may_allow(self, tool: str, session: Session) -> None:
        """Raises Refusal if a decision in this Session must not write a Rule for the tool."""
        if session.tainted_by and has_trusted_only_rule(self._store.rules.all, tool, session.project_root):
            raise invalid(
                "The Session is tainted, and this tool has a trustedOnly Rule: approve or deny the call."
            )
        # A later Connector of the same name would inherit the Rule.
        if tool.startswith("mcp__") and tool.split("__")[1] not in self._connectors.by_name:
            raise invalid("This tool's Connector has been removed: deny the call.")

    async def specs(self, project_root: str | None) -> Sequence[ToolSpec]:
        """Every tool, whatever the Rules say of it."""
        tools, _ = await self._find(project_root)
        return [*tools, AGENT_RUN]

    async def probe_sandbox(self) -> str | None:
        """Why there is no shell, or None if there is one."""
        await self._shell.probe(force=True)
        return self._shell.error

    async def _find(self, project_root: str | None) -> tuple[list[Tool], list[str]]:
        """The tools, and the names of the Connectors that are down."""
        shell = await self._shell.tool(self._projects.settings(project_root or ""))
        built_in = [*FILE_TOOLS, *([shell] if shell else []), SKILL_LOAD]
        if not project_root:
            return built_in, []
        remote, unavailable = await self._connectors.tools_for(project_root)
        return [*built_in, *map(self._adopt, remote)], unavailable

    def _adopt(self, remote: RemoteTool) -> Tool:
        def taint() -> Taint | None:
            name = str(remote.connector)
            connector = self._connectors.by_name.get(name)
            return None if connector and connector.trusted else Taint(TaintKind.CONNECTOR, name)

        return Tool(
            remote.name,
            remote.description,
            remote.parameters,
            lambda workspace, arguments: remote.call(arguments, workspace.call_meta),
            remote.instructions,
            taint,
            checks_arguments=True,
            connector=remote.connector,
            read_only=remote.read_only,
            sends=remote.sends,
        )
