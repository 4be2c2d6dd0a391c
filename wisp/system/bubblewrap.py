"""Starting a sandbox, with caps on what it may use, and ending it with all that it holds. Linux only.

It needs no keeper. A sandbox has its own pids, and when its first process ends the kernel kills the others,
and waits for them. bubblewrap in turn waits for that first process, so once it has exited nothing is left
that could write. If the Runtime dies, `--die-with-parent` kills bubblewrap and the first process. But:

- That is arranged only during the start. So the program must do nothing until it has told the Runtime that
  it is running, and has had an answer.
- The parent that counts is a thread. So a sandbox is started from the event loop's, which ends last.
"""

import os
import re
import signal
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from subprocess import PIPE, STDOUT

import anyio
from anyio.abc import Process

from wisp.system import limits
from wisp.system.process import EXIT_TIMEOUT_SECONDS

# bubblewrap does not wait for the first process that it would supply. The program cannot be the first
# itself, since that one is deaf to signals from inside. This one only collects orphans, and says nothing.
_FIRST_PROCESS = ("bash", "--norc", "-c", 'exec 2>/dev/null; "$@" 2>&1; exit', "bash")
_START_SECONDS = 10


class Sandboxed:
    """A program in a sandbox. Its stderr goes to its stdout, as do bubblewrap's own complaints."""

    def __init__(self, bwrap: Process) -> None:
        self.stdin, self.stdout = bwrap.stdin, bwrap.stdout
        self.pid: int | None = None  # of the sandbox's first process, once there is one
        self._bwrap = bwrap

    async def wait(self) -> int:
        return await self._bwrap.wait()

    def kill(self) -> None:
        assert sys.platform == "linux"
        if self._bwrap.returncode is None:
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
    with ExitStack() as ours, ExitStack() as theirs:
        info, write_end = _pipe(ours, theirs)
        # With an end that can read too, bubblewrap never finds the pipe broken. It would die of that, if the
        # Runtime had been killed, and leave the first process waiting for it for ever.
        their_info = os.open(f"/proc/self/fd/{write_end}", os.O_RDWR)
        theirs.callback(os.close, their_info)
        their_hold, _ = _pipe(theirs, ours)
        options = ["--as-pid-1", "--info-fd", str(their_info), "--block-fd", str(their_hold)]
        with anyio.CancelScope(shield=True):
            started = await anyio.open_process(
                [bwrap[0], *options, *bwrap[1:], *_FIRST_PROCESS, *program],
                stdin=PIPE,
                stderr=STDOUT,
                env=env,
                cwd="/",
                start_new_session=True,
                pass_fds=[*descriptors, their_info, their_hold],
            )
        sandboxed = Sandboxed(started)
        try:
            theirs.close()
            with anyio.fail_after(_START_SECONDS):
                sandboxed.pid = await _first_pid(info)
            if sandboxed.pid:  # if not, bubblewrap has failed, and its output says why
                limits.cap_command(sandboxed.pid, caps)
            ours.close()  # which lets the first process go on
            yield sandboxed
        finally:
            sandboxed.kill()
            with anyio.move_on_after(EXIT_TIMEOUT_SECONDS, shield=True):
                await started.aclose()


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
