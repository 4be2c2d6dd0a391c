"""Starting other processes.

The Runtime's children come from `spawn`: each ends with its whole tree, and never outlives the Runtime.
keeper.py explains how, and on Windows a job does it. Only a sandbox comes from bubblewrap.py instead. The
rest of this file is for starting Wisp itself.
"""

import errno
import marshal
import os
import shlex
import signal
import socket
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

import anyio
from anyio.abc import Process

from wisp import PACKAGE_DIR

# For `anyio.run`.
LOOP_OPTIONS: dict[str, Any] = {}

if sys.platform == "win32":
    from asyncio import SelectorEventLoop

    from wisp.system.windows import process as windows
    from wisp.system.windows.selector import Selector

    LOOP_OPTIONS["loop_factory"] = lambda: SelectorEventLoop(Selector())
    Child = windows.Child
else:

    class Child:
        """A child, reached through its keeper, which shares its pipes and exit code and forwards signals."""

        def __init__(self, pid: int, keeper: Process, control: socket.socket) -> None:
            self.pid = pid
            self.stdin, self.stdout, self.stderr = keeper.stdin, keeper.stdout, keeper.stderr
            self._keeper = keeper
            self._control = control

        @property
        def returncode(self) -> int | None:
            return self._keeper.returncode

        async def wait(self) -> int:
            return await self._keeper.wait()

        def terminate(self) -> None:
            self._send(signal.SIGTERM)

        def kill(self) -> None:
            self._send(signal.SIGKILL)

        def _send(self, number: int) -> None:
            with suppress(OSError):  # it has ended already
                self._control.send(bytes([number]))


_KEEPER = [sys.executable, "-I", "-S", os.path.join(PACKAGE_DIR, "system", "keeper.py")]
_NETNS = [sys.executable, "-I", "-S", os.path.join(PACKAGE_DIR, "system", "netns.py")]
# A process that is stuck in the kernel, as on a dead network share, survives SIGKILL, so waits are bounded.
EXIT_TIMEOUT_SECONDS = 5

_PYTHON_VARIABLES = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONUTF8", "LANG", "LC_ALL", "LC_CTYPE", "HOME")

_SHIM = """\
#!/bin/sh
# Written by `wisp install`. It needs no environment, and imports nothing from the current folder.
unset PYTHONPATH
if [ -z "${{WISP_HOME+set}}" ]; then
    export WISP_HOME={home}{config}
fi
exec {python} "$@"
"""


@asynccontextmanager
async def spawn(
    argv: Sequence[str],
    *,
    env: Mapping[str, str],
    cwd: str = "/",
    stdin: int = DEVNULL,
    stderr: int = PIPE,
) -> AsyncIterator[Child]:
    """Run `argv`. It and all it started are killed when it exits or the block ends. Stdout is a pipe.

    Raises OSError if the program cannot be started.
    """
    if sys.platform == "win32":
        async with windows.spawn(argv, env, cwd, stdin, stderr) as child:
            yield child
        return
    encode = os.fsencode
    request = [*map(encode, argv)], {encode(name): encode(value) for name, value in env.items()}, encode(cwd)
    control, keeper_end = socket.socketpair()
    with control:
        control.setblocking(False)
        with keeper_end, anyio.CancelScope(shield=True):
            keeper = await anyio.open_process(
                [*_KEEPER, str(keeper_end.fileno())],
                stdin=stdin,
                stderr=stderr,
                env=_script_env(),
                cwd="/",
                start_new_session=True,
                pass_fds=[keeper_end.fileno()],
            )
        try:
            pid, start_errno = await _request_start(control, marshal.dumps(request))
            if start_errno:
                raise OSError(start_errno, os.strerror(start_errno), argv[0])
            yield Child(pid, keeper, control)
        finally:
            control.close()
            with anyio.move_on_after(EXIT_TIMEOUT_SECONDS, shield=True):
                await keeper.aclose()


async def _request_start(control: socket.socket, request: bytes) -> tuple[int, int]:
    """Returns the child's pid, and the errno that kept its program from starting, or 0."""
    while request:
        await anyio.wait_writable(control)
        request = request[control.send(request) :]
    await anyio.wait_readable(control)
    pid, start_errno = map(int, control.recv(64).split() or (0, errno.ECHILD))
    return pid, start_errno


async def listen_inside(pid: int, ports: Sequence[int]) -> list[socket.socket]:
    """A listener for each port, in the network of the sandbox that `pid` is in. Raises OSError."""
    if sys.platform == "win32":
        raise OSError("there is no sandbox on Windows")
    ours, theirs = socket.socketpair()
    with ours, theirs:
        argv = [*_NETNS, *map(str, (pid, *ports))]
        done = await anyio.run_process(argv, stdin=theirs.fileno(), env=_script_env(), cwd="/", check=False)
        if done.returncode:
            raise OSError(done.stderr.decode(errors="replace").strip()[-200:])
        descriptors = socket.recv_fds(ours, 1, len(ports))[1]
    listeners = [socket.socket(fileno=descriptor) for descriptor in descriptors]
    for listener in listeners:
        listener.set_inheritable(False)
        listener.setblocking(False)
    return listeners


def _script_env() -> dict[str, str]:
    """Some builds of Python cannot start without this one variable."""
    return {name: os.environ[name] for name in os.environ.keys() & {"LD_LIBRARY_PATH"}}


def python(module: str) -> list[str]:
    """The command that runs one of Wisp's modules, from this very copy and never from the current folder.

    It is never stored, since modules move between releases.
    """
    start = (
        "import sys; home, module = sys.argv[1:3]; del sys.argv[1:3]; "
        "home in sys.path or sys.path.insert(0, home); "
        "from wisp.system import install; install.leave_checkout(); "
        "import runpy; runpy.run_module(module, run_name='__main__', alter_sys=True)"
    )
    return [*_interpreter(), "-c", start, os.path.dirname(PACKAGE_DIR), module]


def wisp_command() -> list[str]:
    """`python -m wisp` for this very copy. It names no module inside the package, so a shim may store it."""
    start = (
        "import runpy, sys; home = sys.argv.pop(1); home in sys.path or sys.path.insert(0, home); "
        "runpy.run_module('wisp', run_name='__main__', alter_sys=True)"
    )
    return [*_interpreter(), "-c", start, os.path.dirname(PACKAGE_DIR)]


def _interpreter() -> list[str]:
    return [sys.executable, "-I", "-S"] if sys.flags.no_site else [sys.executable, "-P"]


def python_environment() -> dict[str, str]:
    """All that such a module needs of this process's variables, so that it inherits no secret."""
    return {name: os.environ[name] for name in _PYTHON_VARIABLES if name in os.environ}


def start_detached(argv: Sequence[str], env: Mapping[str, str], pipe_stdin: bool = False) -> Popen[bytes]:
    """Start a process that outlives this one and its terminal. Its stderr is a pipe."""
    stdin = PIPE if pipe_stdin else DEVNULL
    if sys.platform == "win32":
        return windows.start_detached(argv, env, stdin)
    return Popen(argv, stdin=stdin, stdout=DEVNULL, stderr=PIPE, cwd="/", env=env, start_new_session=True)


def shim_script(home: str, config_file: str | None) -> str:
    """A script that runs this copy of Wisp on `home`, unless its caller sets WISP_HOME."""
    program, *arguments = wisp_command()
    return _SHIM.format(
        home=shlex.quote(home),
        config=f'\n    set -- --config {shlex.quote(config_file)} "$@"' if config_file else "",
        python=shlex.join([program, "-E", *arguments]),
    )
