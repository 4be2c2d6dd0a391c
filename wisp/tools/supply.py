"""Which tools exist for a Project, and how the model is told of them."""

from collections.abc import Iterable
from functools import lru_cache

from wisp import jsontext
from wisp.config import Config
from wisp.connectors.registry import Connectors, RemoteTool
from wisp.jsontext import Json
from wisp.project import Project
from wisp.tools.files import FILE_TOOLS, SKILL_LOAD
from wisp.tools.shell import Shell
from wisp.tools.tool import Result, Tool


class Supply:
    def __init__(self, config: Config, connectors: Connectors) -> None:
        self.shell = Shell(config)
        self._connectors = connectors

    async def tools_for(self, project_root: str | None) -> tuple[list[Tool], list[str]]:
        """The tools, whatever the Rules say of them, and the names of the Connectors that are down."""
        shell = await self.shell.tool()
        remote, down = await self._connectors.tools_for(project_root) if project_root else ([], [])
        return [*FILE_TOOLS, *([shell] if shell else []), SKILL_LOAD, *map(_adopt, remote)], down


def offer(tools: Iterable[Tool]) -> str:
    """The `tools` array of a model request, or "" for none."""
    entries = ",".join(map(_entry, tools))
    return entries and f"[{entries}]"


@lru_cache(maxsize=1024)
def _entry(tool: Tool) -> str:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return jsontext.dumps({"type": "function", "function": function})


@lru_cache(maxsize=1024)
def _adopt(remote: RemoteTool) -> Tool:
    async def run(_: Project, arguments: Json) -> Result:
        return Result(await remote.call(arguments))

    return Tool(remote.name, remote.description, remote.parameters, run, remote.read_only, foreign=True)
