"""Starting a sandbox, with caps on what it may use, and ending it with all that it holds. Linux only.

It needs no keeper. A sandbox has its own pids, and when its first process ends the kernel kills the others,
and waits for them. bubblewrap in turn waits for that first process, so once it has exited nothing is left
that could write. If the Runtime dies, `--die-with-parent` kills bubblewrap and the first process. But:

- That is arranged only during the start. So the program must do nothing until it has told the Runtime that
  it is running, and has had an answer.
- Killed in the middle of the start, bubblewrap can leave the first process waiting for it for ever. So until
  the program is running a guard stands by, which kills their process group if the Runtime goes.
- The parent that counts is a thread. So a sandbox is started from the event loop's, which ends last.
"""

import os
import re
import shutil
import signal
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import cache
from subprocess import PIPE, STDOUT

import anyio
from anyio.abc import Process

from wisp.system import limits
from wisp.system.paths import SYSTEM_BIN
from wisp.system.process import EXIT_TIMEOUT_SECONDS

# bubblewrap does not wait for the first process that it would supply. The program cannot be the first
# itself, since that one is deaf to signals from inside. This one only collects orphans, and says nothing.
_FIRST_PROCESS = ("bash", "--norc", "-c", 'exec 2>/dev/null; "$@" 2>&1; exit', "bash")
# The guard is a subshell, which keeps no pipe open whose end the Runtime waits for.
_GUARDED = '(read -ru {guard} || kill -KILL 0) >&- 2>&- {info}>&- & exec "$@" {guard}<&-'
_START_SECONDS = 10


class Sandboxed:
    """A program in a sandbox. Its stderr goes to its stdout, as do bubblewrap's own complaints."""

    def __init__(self, bwrap: Process, to_guard: int) -> None:
        self.stdin, self.stdout = bwrap.stdin, bwrap.stdout
        self.pid: int | None = None  # of the sandbox's first process, once there is one
        self._bwrap = bwrap
        self._to_guard = to_guard

    def dismiss_guard(self) -> None:
        """Call this once the program has said that it is running."""
        with suppress(BrokenPipeError):
            os.write(self._to_guard, b"\n")

    async def wait(self) -> int:
        return await self._bwrap.wait()

    def kill(self) -> None:
        if sys.platform == "linux" and self._bwrap.returncode is None:
            with suppress(ProcessLookupError):
                # While its pid is unknown the first process is held back, in bubblewrap's process group.
                os.kill(self.pid or -self._bwrap.pid, signal.SIGKILL)


@asynccontextmanager
async def spawn(
    bwrap: Sequence[str],
    program: Sequence[str],
    env: Mapping[str, str],
    descriptors: Sequence[int],
    caps: limits.Caps,
) -> AsyncIterator[Sandboxed]:
    """`bwrap` is a command line that ends in `--`. Raises OSError."""
    with ExitStack() as ours, ExitStack() as hold, ExitStack() as theirs:
        info, their_info = _pipe(ours, theirs)
        their_hold, _ = _pipe(theirs, hold)
        their_guard, to_guard = _pipe(theirs, ours)
        guarded = [_bash(), "--norc", "-pc", _GUARDED.format(guard=their_guard, info=their_info), "bash"]
        options = ["--as-pid-1", "--info-fd", str(their_info), "--block-fd", str(their_hold)]
        with anyio.CancelScope(shield=True):
            started = await anyio.open_process(
                [*guarded, bwrap[0], *options, *bwrap[1:], *_FIRST_PROCESS, *program],
                stdin=PIPE,
                stderr=STDOUT,
                env=env,
                cwd="/",
                start_new_session=True,
                pass_fds=[*descriptors, their_info, their_hold, their_guard],
            )
        sandboxed = Sandboxed(started, to_guard)
        try:
            theirs.close()
            with anyio.fail_after(_START_SECONDS):
                sandboxed.pid = await _first_pid(info)
            if sandboxed.pid:  # if not, bubblewrap has failed, and its output says why
                limits.cap_command(sandboxed.pid, caps)
            hold.close()  # which lets the first process go on
            yield sandboxed
        finally:
            sandboxed.kill()
            sandboxed.dismiss_guard()
            with anyio.move_on_after(EXIT_TIMEOUT_SECONDS, shield=True):
                await started.aclose()


@cache
def _bash() -> str:
    """It runs outside the sandbox, so it is never one from the command's own PATH."""
    return shutil.which("bash", path=os.pathsep.join(SYSTEM_BIN)) or "/bin/bash"


def _pipe(reader: ExitStack, writer: ExitStack) -> tuple[int, int]:
    """Each end is closed with its stack."""
    read_end, write_end = os.pipe()
    reader.callback(os.close, read_end)
    writer.callback(os.close, write_end)
    return read_end, write_end


async def _first_pid(info: int) -> int | None:
    said = b""
    while b"}" not in said:
        await anyio.wait_readable(info)
        if not (more := os.read(info, 4096)):
            return None
        said += more
    found = re.search(rb'"child-pid": *(\d+)', said)
    return int(found[1]) if found else None
