"""The `bash_run` tool, which is offered only where its commands can run."""

import time

import anyio
from anyio.to_thread import run_sync

from wisp import log
from wisp.concurrency.threads import run_abandonable
from wisp.config import Config
from wisp.failures import WispError
from wisp.records.rules import ProjectSettings
from wisp.system.paths import NO_SHELL
from wisp.tools.shell import sandbox, scratch, wording
from wisp.tools.shell.command import Runner
from wisp.tools.tool import Tool, parameters

MAX_TIMEOUT_MS = 3_600_000
REPROBE_SECONDS = 30


class Shell:
    """Makes `bash_run` for a Project's settings. While there is no sandbox, `error` says how to get one."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._sandboxed = config.bash_sandbox != "off" or bool(NO_SHELL)
        self._bwrap: str | None = None
        self._probe_lock = anyio.Lock(fast_acquire=True)
        self._next_probe = 0.0
        self._left_by_crash = scratch.find_all(config.wisp_home)
        self._tools: dict[ProjectSettings, Tool] = {}
        self.error: str | None = None

    async def probe(self, *, force: bool = False) -> bool:
        """Look for a sandbox if one is needed, and say whether commands can run.

        After a failure the next attempt waits for REPROBE_SECONDS, unless `force` is set.
        """
        while force and self._left_by_crash:  # the Runtime forces a probe as it starts
            await run_sync(scratch.remove, self._left_by_crash.pop())
        async with self._probe_lock:
            if self._sandboxed and not self._bwrap and (force or time.monotonic() >= self._next_probe):
                await self._find_sandbox()
                self._next_probe = time.monotonic() + REPROBE_SECONDS
        return bool(self._bwrap) or not self._sandboxed

    async def _find_sandbox(self) -> None:
        try:
            self._bwrap = await run_abandonable(sandbox.probe, self._config)
            self.error = None
        except WispError as error:
            if not self.error:
                log.warning("sandbox.unavailable", fix="wisp doctor")
            self.error = str(error)
        except Exception as error:  # a bug here should disable the shell, and not stop the Runtime
            log.error("sandbox.crashed", error)
            self.error = "The sandbox could not be tried; the Runtime's log has the diagnostics."

    async def tool(self, settings: ProjectSettings) -> Tool | None:
        if not await self.probe():
            return None
        if settings not in self._tools:
            self._tools[settings] = self._make_tool(settings)
        return self._tools[settings]

    def _make_tool(self, settings: ProjectSettings) -> Tool:
        default = self._config.bash_timeout_ms
        timeout = {"type": "integer", "minimum": 1, "maximum": max(default, MAX_TIMEOUT_MS)}
        timeout["description"] = f"The time limit; {default} if not given."
        schema = parameters({"command": {"type": "string"}}, timeoutMs=timeout)
        description = wording.describe(settings, sandboxed=self._sandboxed)
        return Tool("bash_run", description, schema, Runner(self._config, self._bwrap).run)
