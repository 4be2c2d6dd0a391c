"""Running one command of `bash_run`, and making its result."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from subprocess import PIPE, STDOUT

import anyio
from anyio.to_thread import run_sync

from wisp.concurrency.threads import UNLIMITED, clean_up, in_thread, run_abandonable
from wisp.config import Config
from wisp.failures import ToolError
from wisp.records.calls import Result
from wisp.records.rules import ProjectSettings
from wisp.records.taint import Taint, TaintKind
from wisp.system import bubblewrap, limits, process
from wisp.system.bubblewrap import Sandboxed
from wisp.system.paths import SYSTEM_BIN
from wisp.system.process import Child
from wisp.text.jsontext import Json, fix_surrogates
from wisp.tools.shell import network, sandbox, scratch, wording
from wisp.tools.shell.capture import Capture
from wisp.tools.shell.egress import Egress
from wisp.tools.shell.mounts import HOME
from wisp.tools.shell.relay import Relay
from wisp.tools.tool import Workspace

MAX_COMMAND_BYTES = 2**20
MEASURE_SECONDS = 1.0  # how often /tmp is measured while a command runs

# The command arrives on stdin, because every user of a machine can read a process's arguments. The shell
# asks for it with a NUL, by when it is sure to die with the Runtime. The command ends in a NUL too, so that
# half of one, from a Runtime that died while sending it, is never run.
_BASH = (
    "bash",
    "--norc",
    "-c",
    r'printf "\0" && IFS= read -rd "" BASH_EXECUTION_STRING && exec </dev/null && '
    'eval -- "$BASH_EXECUTION_STRING"',
)
_WITHHELD = (
    "The command ran, but its output is withheld: a hidden file was replaced from outside meanwhile, and so "
    "could be read. Check what the command did before you run it again."
)


class Runner:
    """Runs commands in the sandbox of `bwrap`, or as the owner if that is None."""

    def __init__(self, config: Config, bwrap: str | None) -> None:
        self._config = config
        self._bwrap = bwrap

    async def run(self, workspace: Workspace, arguments: Json) -> Result:
        command = _encode_command(arguments["command"])
        timeout_ms = int(arguments.get("timeoutMs") or self._config.bash_timeout_ms)
        if workspace.settings.bash_read_only and not self._bwrap:
            raise ToolError(
                "The command did not run. This Project's shell is read-only, which needs the sandbox, and "
                "bashSandbox is off. The owner must change one of the two."
            )
        if workspace.settings.bash_needs_sandbox and not self._bwrap:
            raise ToolError(
                wording.preset_needs_sandbox(workspace.project.folder.root, self._config.wisp_home)
            )
        try:
            if not (tmp := workspace.scratch):
                tmp = workspace.scratch = scratch.create(self._config.wisp_home)
                workspace.cleanup.push_async_callback(run_sync, scratch.remove, tmp)
            with closing(Capture(workspace.max_result_chars, tmp)) as output:
                problems, hints = await self._execute(workspace, command, timeout_ms, output)
                notes = fix_surrogates("".join(f"\n[{n}]" for n in ("; ".join(problems), *hints) if n))
                room = workspace.max_result_chars - len(f"Error: {notes}")  # or the toolbox would cut again
                text = output.sample
                if text and output.chars > room:
                    text = output.cut(room, await run_sync(output.save, HOME if self._bwrap else tmp))
                    workspace.scratch_bytes += output.saved_bytes
        except OSError as error:
            raise ToolError(fix_surrogates(f"The shell could not be started: {error}")) from None
        text = text + notes if text else notes.removeprefix("\n")
        if problems:
            raise ToolError(text)
        return Result(text or "[no output]")

    async def _execute(
        self, workspace: Workspace, command: bytes, timeout_ms: int, output: Capture
    ) -> tuple[list[str], list[str | None]]:
        """Returns what made the call fail, and hints for the model."""
        folder, tmp, home = workspace.project.folder, workspace.scratch, self._config.wisp_home
        root = folder.root
        assert tmp
        problems: list[str] = []
        status = None
        if workspace.settings.bash_network or not self._bwrap:  # first, so that what it fetches is marked
            workspace.taint.add(Taint(TaintKind.SHELL, "bash_run"))
        egress = Egress(workspace.settings, workspace.taint)
        relay = Relay(workspace.show_output)
        earlier = await _versions(root, await workspace.trust.settle(folder))
        recorded = workspace.record.command(read_only=workspace.settings.bash_read_only)
        async with (
            workspace.trust.shell_call(folder) as untrusted,
            recorded as workspace.sighting,
            self._start(workspace, egress, problems) as (shell, is_leaking),
        ):
            with anyio.move_on_after(timeout_ms / 1000) as deadline:
                async with anyio.create_task_group() as watchers:
                    watchers.start_soon(_kill_when_full, shell, tmp)
                    watchers.start_soon(relay.run, partial(run_abandonable, is_leaking))
                    if status := await _communicate(shell, command, output, relay):
                        problems.append(f"exit status {status if status > 0 else 128 - status}")
                    watchers.cancel_scope.cancel()
            if deadline.cancelled_caught:
                problems.append(f"timed out after {timeout_ms} ms")
        relay.add(output.add(b"", final=True))
        relay.finish()
        if await run_sync(_empty_if_full, workspace, tmp):
            problems.append(f"/tmp held more than {scratch.MAX_BYTES >> 20} MiB, and has been emptied")

        hints: list[str | None] = []
        if workspace.lost_scratch:
            workspace.lost_scratch = False
            hints.append("/tmp was emptied before this command, to make room while the Run was waiting.")
        versions = await _versions(root, untrusted)
        if changed := versions.items() - earlier.items():
            hints.append(wording.untrusted(sorted(path for path, _ in changed), root, home))
        if self._bwrap:
            text, settings = output.sample, workspace.settings
            hints.append(wording.git_config(text))
            told = folder, workspace.masked, command.decode(), text, bool(status)
            hints += await in_thread(root, wording.hidden_files, *told) if workspace.masked else []
            hints += [wording.no_connection(*failure, root, home) for failure in egress.failures.items()]
            if not (egress.failures or settings.bash_network):
                hints.append(wording.missing_network(text, command.decode(), settings, root, home))
            hints.append(wording.missing_program(text, status, root, home))
            if wording.NO_REPOSITORY in text:
                hints.append(await in_thread(root, wording.missing_repository, settings, root, home))
        return problems, hints

    @asynccontextmanager
    async def _start(
        self, workspace: Workspace, egress: Egress, problems: list[str]
    ) -> AsyncIterator[tuple[Child | Sandboxed, Callable[[], bool]]]:
        """Gives the shell, and a blocking check of whether it can now read something that is hidden."""
        root, env = workspace.project.folder.root, self._env(workspace.settings)
        caps = limits.Caps(self._config.bash_max_memory_bytes, self._config.bash_max_processes)
        if not self._bwrap:
            async with process.spawn(_BASH, env=env, cwd=root, stdin=PIPE, stderr=STDOUT) as child:
                limits.cap_command(child.pid, caps._replace(processes=None))
                yield child, lambda: False
            return
        box = await in_thread(root, sandbox.Sandbox, self._bwrap, self._config)
        mounts = box.mounts
        try:
            prefix = await in_thread(root, box.prepare, workspace)
            async with (
                bubblewrap.spawn(prefix, _BASH, env, mounts.descriptors, caps) as shell,
                network.serve(shell.pid, egress, problems),
            ):
                yield shell, mounts.is_leaking
        finally:
            try:
                await clean_up(partial(run_abandonable, box.close, limiter=UNLIMITED))
            finally:
                for path in mounts.lifted:
                    workspace.warn("guard_lifted", fix_surrogates(str(path).removeprefix(f"{root}/")))
        if mounts.has_leaked:
            raise ToolError(_WITHHELD)
        problems += mounts.reverted

    def _env(self, settings: ProjectSettings) -> dict[str, str]:
        env = {"LANG": "C.UTF-8", "TERM": "dumb", "PYTHONUNBUFFERED": "1"}
        env["PYTHONDONTWRITEBYTECODE"] = "1"  # or running a skill's script would change the skill
        if zone := self._config.timezone or os.environ.get("TZ"):
            env["TZ"] = zone
        if not self._bwrap:
            path = [*settings.bash_path, *os.get_exec_path()]
            return env | {"PATH": os.pathsep.join(path), "HOME": os.path.expanduser("~")}
        env |= network.environment(settings)
        granted = tuple(os.path.join(path, "") for path in settings.bash_read_paths)
        extra = [folder for folder in os.get_exec_path() if os.path.join(folder, "").startswith(granted)]
        path = [
            sandbox.BIN,
            *settings.bash_path,
            *extra,
            *SYSTEM_BIN,
        ]
        # The owner's identity is given as git's system config, so that one in the repository overrides it.
        return env | {"PATH": os.pathsep.join(path), "HOME": HOME, "GIT_CONFIG_SYSTEM": sandbox.GIT_CONFIG}


async def _communicate(shell: Child | Sandboxed, command: bytes, output: Capture, relay: Relay) -> int:
    assert shell.stdin and shell.stdout
    async for chunk in shell.stdout:  # what comes before the shell's NUL is a complaint about its start
        relay.add(output.add(chunk.removesuffix(b"\0")))
        if chunk.endswith(b"\0"):
            if isinstance(shell, Sandboxed):
                shell.dismiss_guard()
            with suppress(anyio.BrokenResourceError, OSError):  # it has been killed
                await shell.stdin.send(command + b"\0")
            break
    async for chunk in shell.stdout:
        relay.add(output.add(chunk))
    return await shell.wait()


async def _kill_when_full(shell: Child | Sandboxed, tmp: str) -> None:
    while True:
        await anyio.sleep(MEASURE_SECONDS)
        with suppress(OSError):
            if await run_abandonable(scratch.size, tmp) > scratch.MAX_BYTES:
                return shell.kill()


def _empty_if_full(workspace: Workspace, tmp: str) -> bool:
    with suppress(OSError):  # the command has run, and its result matters more
        workspace.scratch_bytes = scratch.size(tmp, idle=True)
        if workspace.scratch_bytes > scratch.MAX_BYTES:
            workspace.scratch_bytes = 0
            scratch.remove(tmp)
            os.mkdir(tmp, 0o700)
            return True
    return False


async def _versions(root: str, paths: list[str]) -> dict[str, tuple[int, ...]]:
    """For each path, a value that changes when the file does."""
    versions: dict[str, tuple[int, ...]] = dict.fromkeys(paths, ())

    def look() -> None:
        for path in paths:
            with suppress(OSError):
                status = os.stat(os.path.join(root, path))
                versions[path] = status.st_ino, status.st_size, status.st_ctime_ns

    if paths:
        await in_thread(root, look)
    return versions


def _encode_command(command: str) -> bytes:
    if not command.strip():
        raise ToolError("The command is empty.")
    if "\0" in command:
        raise ToolError("A command cannot hold a NUL character.")
    if len(data := command.encode(errors="replace")) > MAX_COMMAND_BYTES:
        raise ToolError(f"A command is at most {MAX_COMMAND_BYTES} bytes.")
    return data
