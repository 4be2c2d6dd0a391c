"""The shell tool on a Project in a temporary folder."""

import shutil
from contextlib import asynccontextmanager

import anyio

from tests.support.counterparts import need
from tests.support.workspace import workspace_for
from wisp import config, home
from wisp.failures import ToolError
from wisp.project.folder import Folder
from wisp.project.instructions import read_project
from wisp.records.rules import ProjectSettings
from wisp.tools.shell.tool import Shell


class Bench:
    def __init__(self, base):
        self.base = base
        self.root = base / "project"
        self.root.mkdir()
        self.home = base / "wisp-home"
        self.config_file = base / "runtime.json"
        self.settings = {}  # of the config
        self.own = {}  # the Project's, as fields of ProjectSettings
        self.bounds = {}  # further fields of its Folder
        self.workspace = None

    def shell(self):
        return Shell(self._config())

    @asynccontextmanager
    async def one_run(self):
        """The calls made in here share a workspace. Any other call is a Run of its own."""
        settings = self._config()
        self.home.mkdir(parents=True, exist_ok=True)
        if settings.bash_sandbox != "off":
            need(shutil.which("bwrap"), "bubblewrap is not installed")
        own = ProjectSettings(settings.bash_network, bash_read_paths=tuple(settings.bash_read_paths))
        own = own._replace(**self.own)
        self._tool = await self.shell().tool(own)
        need(self._tool, "bubblewrap cannot build a sandbox here")
        folder = Folder(str(self.root), (settings.wisp_home, settings.file), tuple(settings.skill_paths))
        folder = folder._replace(**self.bounds)
        self.workspace = workspace = workspace_for(read_project(folder), own, settings.max_tool_result_chars)
        try:
            yield workspace
        finally:
            self.workspace = None
            with anyio.CancelScope(shield=True):
                await workspace.cleanup.aclose()

    async def run(self, command, **arguments):
        if self.workspace:
            return (await self._tool.run(self.workspace, {"command": command, **arguments})).text
        async with self.one_run():
            return await self.run(command, **arguments)

    async def run_around(self, action, command):
        """Calls `action` once the sandbox stands, and then lets `command` run."""

        async def act():
            while not (self.root / "begun").exists():
                await anyio.sleep(0.01)
            action()
            (self.root / "go").touch()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(act)
            return await self.run(
                f"touch begun; until [ -e go ]; do sleep 0.01; done; rm begun go; {command}"
            )

    async def refusal(self, command, **arguments):
        try:
            text = await self.run(command, **arguments)
        except ToolError as error:
            return str(error)
        raise AssertionError(f"{command[:200]!r} succeeded: {text}")

    def _config(self):
        values = {"agentToken": "t" * 32, **self.settings}
        return config.build(values, home.Location(str(self.home), str(self.config_file)))


def write(path, text="original"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path
