"""Which tools exist for a Project."""

from functools import lru_cache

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


@lru_cache(maxsize=1024)
def _adopt(remote: RemoteTool) -> Tool:
    async def run(_: Project, arguments: Json) -> Result:
        return Result(await remote.call(arguments))

    return Tool(remote.name, remote.description, remote.parameters, run, remote.read_only, remote.connector)
