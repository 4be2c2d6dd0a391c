"""Child processes that end with their whole tree, and never outlive the Runtime."""

import os
import signal
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from subprocess import DEVNULL, PIPE

import anyio
from anyio.abc import Process

from wisp import PACKAGE_DIR

# Reads a process group's id, then waits for its stdin to close. The kernel closes it however the
# Runtime ends, SIGKILL included.
_WATCHER = "trap '' HUP INT TERM; read group || exit; read _; kill -s KILL -- \"-$group\""


@asynccontextmanager
async def spawn(
    argv: Sequence[str],
    *,
    env: Mapping[str, str],
    cwd: str = "/",
    stdin: int = DEVNULL,
    stderr: int = PIPE,
) -> AsyncIterator[Process]:
    """Run `argv` in a process group of its own, which is killed when the block ends. Stdout is a pipe."""
    watcher = await anyio.open_process(
        ["/bin/sh", "-c", _WATCHER], stdout=DEVNULL, stderr=DEVNULL, env={}, cwd="/", start_new_session=True
    )
    assert watcher.stdin
    child = None
    try:
        with anyio.CancelScope(shield=True):
            child = await anyio.open_process(
                argv, stdin=stdin, stderr=stderr, env=env, cwd=cwd, start_new_session=True
            )
            await watcher.stdin.send(b"%d\n" % child.pid)
        assert child
        yield child
    finally:
        with anyio.CancelScope(shield=True):
            if child:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)
                await child.aclose()
            with suppress(ProcessLookupError):
                watcher.kill()
            await watcher.aclose()


def python(module: str) -> list[str]:
    """The command that runs one of Wisp's modules, from this very copy and never from the current folder."""
    flags = ["-I", "-S"] if sys.flags.no_site else ["-P"]
    start = (
        "import runpy, sys; home, module = sys.argv[1:3]; del sys.argv[1:3]; "
        "home in sys.path or sys.path.insert(0, home); "
        "runpy.run_module(module, run_name='__main__', alter_sys=True)"
    )
    return [sys.executable, *flags, "-c", start, os.path.dirname(PACKAGE_DIR), module]
