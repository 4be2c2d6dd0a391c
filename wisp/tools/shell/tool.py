"""The `bash_run` tool."""

import os
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from functools import partial
from subprocess import PIPE, STDOUT

import anyio
from anyio.abc import Process
from anyio.to_thread import run_sync

from wisp import log
from wisp.concurrency.threads import run_abandonable
from wisp.config import Config
from wisp.failures import ToolError, WispError
from wisp.records.rules import ProjectSettings
from wisp.system import process
from wisp.system.paths import NO_SHELL, SYSTEM_BIN
from wisp.text.jsontext import Json, fix_surrogates
from wisp.tools.shell import sandbox, scratch, wording
from wisp.tools.shell.mounts import HOME, Mounts
from wisp.tools.shell.output import Output
from wisp.tools.tool import Result, Tool, Workspace

MAX_COMMAND_BYTES = 2**20
MAX_TIMEOUT_MS = 3_600_000
MAX_CACHED_TOOLS = 64
REPROBE_SECONDS = 30
MEASURE_SECONDS = 1.0  # how often /tmp is measured while a command runs

# The command arrives on stdin, because every user of a machine can read a process's arguments. It ends in
# NUL, so that half a command, from a Runtime that died while sending it, is never run.
_BASH = (
    "bash",
    "--norc",
    "-c",
    'IFS= read -rd "" BASH_EXECUTION_STRING && exec </dev/null && eval -- "$BASH_EXECUTION_STRING"',
)


class Shell:
    """Makes `bash_run` for a Project's settings. While there is no sandbox, `error` says how to get one.

    A sandbox that has been found is not looked for again, so callers can write
    `tools.get(settings) or await make_tool(settings)`.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._sandboxed = config.bash_sandbox != "off" or bool(NO_SHELL)
        self._bwrap = ""
        self._probe_lock = anyio.Lock(fast_acquire=True)
        self._next_probe = 0.0
        self._left_by_crash = scratch.find_all(config.wisp_home)
        self.tools: dict[ProjectSettings, Tool] = {}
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

    async def make_tool(self, settings: ProjectSettings) -> Tool | None:
        if not await self.probe():
            return None
        default = self._config.bash_timeout_ms
        timeout = {"type": "integer", "minimum": 1, "maximum": max(default, MAX_TIMEOUT_MS)}
        parameters = {
            "type": "object",
            "properties": {
                "command": {"type": "string"},
                "timeoutMs": timeout | {"description": f"The time limit; {default} if not given."},
            },
            "required": ["command"],
            "additionalProperties": False,
        }
        if len(self.tools) >= MAX_CACHED_TOOLS:
            self.tools.clear()
        description = wording.describe(settings, sandboxed=self._sandboxed)
        return self.tools.setdefault(settings, Tool("bash_run", description, parameters, self._run))

    async def _run(self, workspace: Workspace, arguments: Json) -> Result:
        command = _encode_command(arguments["command"])
        timeout_ms = int(arguments.get("timeoutMs") or self._config.bash_timeout_ms)
        if workspace.settings.bash_read_only and not self._sandboxed:
            raise ToolError(
                "The command did not run. This Project's shell is read-only, which needs the sandbox, and "
                "bashSandbox is off. The owner must change one of the two."
            )
        try:
            tmp = workspace.scratch = workspace.scratch or self._make_scratch(workspace)
            with closing(Output(workspace.max_result_chars, tmp)) as output:
                problems, hints = await self._execute(workspace, command, timeout_ms, output)
                notes = fix_surrogates("".join(f"\n[{n}]" for n in ("; ".join(problems), *hints) if n))
                room = workspace.max_result_chars - len(f"Error: {notes}")  # or the toolbox would cut again
                text = output.sample()
                if text and output.chars > room:
                    text = output.cut(room, await run_sync(output.save, HOME if self._sandboxed else tmp))
        except OSError as error:
            raise ToolError(fix_surrogates(f"The shell could not be started: {error}")) from None
        text = text + notes if text else notes.removeprefix("\n")
        if problems:
            raise ToolError(text)
        return Result(text or "[no output]")

    def _make_scratch(self, workspace: Workspace) -> str:
        tmp = scratch.create(self._config.wisp_home)
        workspace.cleanup.push_async_callback(run_sync, scratch.remove, tmp)
        return tmp

    async def _execute(
        self, workspace: Workspace, command: bytes, timeout_ms: int, output: Output
    ) -> tuple[list[str], list[str | None]]:
        """Returns what made the call fail, and hints for the model."""
        folder, tmp, home = workspace.project.folder, workspace.scratch, self._config.wisp_home
        assert tmp
        problems: list[str] = []
        status = None
        earlier = await run_sync(_versions, folder.root, await workspace.trust.settle(folder))
        async with workspace.trust.shell_call(folder) as untrusted, self._start(workspace, problems) as shell:
            with anyio.move_on_after(timeout_ms / 1000) as deadline:
                async with anyio.create_task_group() as watchers:
                    watchers.start_soon(_kill_when_full, shell, tmp)
                    if status := await _communicate(shell, command, output):
                        problems.append(f"exit status {status if status > 0 else 128 - status}")
                    watchers.cancel_scope.cancel()
            if deadline.cancelled_caught:
                problems.append(f"timed out after {timeout_ms} ms")
        output.add(b"", final=True)
        if await run_sync(_empty_if_full, tmp):
            problems.append(f"/tmp held more than {scratch.MAX_BYTES >> 20} MiB, and has been emptied")

        hints: list[str | None] = []
        if changed := (await run_sync(_versions, folder.root, untrusted)).items() - earlier.items():
            hints.append(wording.untrusted(sorted(path for path, _ in changed), folder.root, home))
        if self._sandboxed:
            text = output.sample()
            hints.append(wording.missing_program(text, status, folder.root, home))
            hints.append(
                await run_sync(wording.missing_repository, text, workspace.settings, folder.root, home)
            )
        return problems, hints

    @asynccontextmanager
    async def _start(self, workspace: Workspace, problems: list[str]) -> AsyncIterator[Process]:
        spawn = partial(process.spawn, stdin=PIPE, stderr=STDOUT, env=self._env(workspace.settings))
        root = workspace.project.folder.root
        if not self._sandboxed:
            async with spawn(_BASH, cwd=root) as shell:
                yield shell
            return
        mounts = await run_sync(Mounts, stack := ExitStack())
        try:
            prefix = await run_sync(sandbox.prepare, workspace, self._bwrap, self._config, mounts)
            async with spawn([*prefix, *_BASH], pass_fds=mounts.descriptors) as shell:
                yield shell
        finally:
            with anyio.CancelScope(shield=True):
                await run_sync(stack.close)
            for path in mounts.lifted:
                workspace.warn("guard_lifted", fix_surrogates(str(path).removeprefix(f"{root}/")))
        problems += mounts.reverted

    def _env(self, settings: ProjectSettings) -> dict[str, str]:
        env = {"LANG": "C.UTF-8", "TERM": "dumb", "PYTHONUNBUFFERED": "1"}
        env["PYTHONDONTWRITEBYTECODE"] = "1"  # or running a skill's script would change the skill
        if zone := self._config.timezone or os.environ.get("TZ"):
            env["TZ"] = zone
        if not self._sandboxed:
            path = [*settings.bash_path, *os.get_exec_path()]
            return env | {"PATH": os.pathsep.join(path), "HOME": os.path.expanduser("~")}
        granted = tuple(os.path.join(path, "") for path in settings.bash_read_paths)
        extra = [folder for folder in os.get_exec_path() if os.path.join(folder, "").startswith(granted)]
        path = [
            *([sandbox.BIN] if settings.bash_repository else []),
            *settings.bash_path,
            *extra,
            *SYSTEM_BIN,
        ]
        # The owner's identity is given as git's system config, so that one in the repository overrides it.
        return env | {"PATH": os.pathsep.join(path), "HOME": HOME, "GIT_CONFIG_SYSTEM": sandbox.GIT_CONFIG}


async def _communicate(shell: Process, command: bytes, output: Output) -> int:
    assert shell.stdin and shell.stdout
    with suppress(anyio.BrokenResourceError, OSError):  # the shell has exited, and its output says why
        await shell.stdin.send(command + b"\0")
    async for chunk in shell.stdout:
        output.add(chunk)
    return await shell.wait()


async def _kill_when_full(shell: Process, tmp: str) -> None:
    while True:
        await anyio.sleep(MEASURE_SECONDS)
        with suppress(OSError):
            if await run_abandonable(scratch.is_full, tmp):
                return shell.kill()


def _empty_if_full(tmp: str) -> bool:
    with suppress(OSError):  # the command has run, and its result matters more
        if scratch.is_full(tmp, idle=True):
            scratch.remove(tmp)
            os.mkdir(tmp, 0o700)
            return True
    return False


def _versions(root: str, paths: list[str]) -> dict[str, tuple[int, ...]]:
    """For each path, a value that changes when the file does."""
    versions: dict[str, tuple[int, ...]] = dict.fromkeys(paths, ())
    for path in paths:
        with suppress(OSError):
            status = os.stat(os.path.join(root, path))
            versions[path] = status.st_ino, status.st_size, status.st_ctime_ns
    return versions


def _encode_command(command: str) -> bytes:
    if not command.strip():
        raise ToolError("The command is empty.")
    if "\0" in command:
        raise ToolError("A command cannot hold a NUL character.")
    if len(data := command.encode(errors="replace")) > MAX_COMMAND_BYTES:
        raise ToolError(f"A command is at most {MAX_COMMAND_BYTES} bytes.")
    return data
