"""Child processes. Each is in a job of its own, which does the keeper's work.

The selector loop cannot wait for a pipe or a process, so each of those has a thread.
"""

import asyncio
import errno
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager
from ctypes import create_unicode_buffer
from typing import IO

import anyio
from anyio.abc import ByteReceiveStream, ByteSendStream

from wisp.system.windows import api, command, jobs

assert sys.platform == "win32"

_CREATE_SUSPENDED = 0x4
_ASSIGN_AND_RESUME = 0x100 | 0x1 | 0x800  # PROCESS_SET_QUOTA, PROCESS_TERMINATE and PROCESS_SUSPEND_RESUME
_EXIT_TIMEOUT_SECONDS = 5
# Programs fail in odd ways without these: with no SYSTEMROOT, for one, they cannot open a socket.
_SYSTEM_VARIABLES = (
    *("SYSTEMROOT", "SYSTEMDRIVE", "WINDIR", "COMSPEC", "PATHEXT", "PROCESSOR_ARCHITECTURE", "TEMP", "TMP"),
    *("USERNAME", "USERPROFILE", "HOMEDRIVE", "HOMEPATH", "APPDATA", "LOCALAPPDATA"),
    *("PROGRAMDATA", "PROGRAMFILES", "PROGRAMFILES(X86)"),
)


@asynccontextmanager
async def spawn(
    argv: Sequence[str], env: Mapping[str, str], cwd: str, stdin: int, stderr: int
) -> AsyncIterator["Child"]:
    job = jobs.kill_on_close()
    try:
        with anyio.CancelScope(shield=True):
            child = Child(await anyio.to_thread.run_sync(_start, job, argv, env, cwd, stdin, stderr), job)
        async with aclosing(child):
            yield child
    finally:
        api.CloseHandle(job)


def _start(
    job: int, argv: Sequence[str], env: Mapping[str, str], cwd: str, stdin: int, stderr: int
) -> subprocess.Popen[bytes]:
    variables = {name: os.environ[name] for name in _SYSTEM_VARIABLES if name in os.environ}
    # Or a batch file that calls `node` would first look in its current folder, where an agent may write.
    variables["NODEFAULTCURRENTDIRECTORYINEXEPATH"] = "1"
    system_folder = create_unicode_buffer(api.MAX_PATH_CHARS)
    api.GetSystemDirectory(system_folder, len(system_folder))
    try:
        # It starts suspended, so that it can start nothing before it is in the job.
        child = subprocess.Popen(
            command.line(argv, os.path.join(system_folder.value, "cmd.exe")),
            bufsize=0,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=stderr,
            cwd=cwd,
            env=variables | {name.upper(): value for name, value in env.items()},
            creationflags=_CREATE_SUSPENDED | subprocess.CREATE_NO_WINDOW,
        )
    except ValueError:  # NUL in an argument
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), argv[0]) from None
    try:
        handle = api.OpenProcess(_ASSIGN_AND_RESUME, False, child.pid)
        try:
            api.AssignProcessToJobObject(job, handle)
            api.NtResumeProcess(handle)
        finally:
            api.CloseHandle(handle)
    except OSError:
        with child:
            child.kill()
        raise
    return child


def start_detached(argv: Sequence[str], env: Mapping[str, str], stdin: int) -> subprocess.Popen[bytes]:
    # A virtual environment's python.exe starts the real one as its child, and that pid is the one to know.
    if argv[0] == sys.executable and (real := getattr(sys, "_base_executable", argv[0])) != argv[0]:
        argv, env = [real, *argv[1:]], {**env, "__PYVENV_LAUNCHER__": sys.executable}
    return subprocess.Popen(
        argv,
        stdin=stdin,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        cwd="/",
        env=env,
        creationflags=subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP,
    )


class _Pipe(ByteReceiveStream, ByteSendStream):
    """One end of a pipe. Its thread does all the work in order, since a close would wait for a read."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._thread = ThreadPoolExecutor(1, "pipe")
        self._reading: asyncio.Future[bytes] | None = None  # it outlasts a cancel, so that no data is lost
        self._closed = False

    async def receive(self, max_bytes: int = 65536) -> bytes:
        if self._closed:
            raise anyio.ClosedResourceError
        self._reading = self._reading or asyncio.wrap_future(self._thread.submit(self._file.read, max_bytes))
        data = await asyncio.shield(self._reading)
        self._reading = None
        if not data:
            raise anyio.EndOfStream
        return data

    async def send(self, item: bytes) -> None:
        if self._closed:
            raise anyio.ClosedResourceError
        rest = memoryview(item)
        try:
            while rest:
                rest = rest[await asyncio.wrap_future(self._thread.submit(self._file.write, rest)) :]
        except OSError as error:
            raise anyio.BrokenResourceError from error

    async def aclose(self) -> None:
        if not self._closed:
            self._closed = True
            self._thread.submit(self._file.close)
            self._thread.shutdown(wait=False)


class Child:
    def __init__(self, child: subprocess.Popen[bytes], job: int) -> None:
        self.pid = child.pid
        self._child = child
        self._job: int | None = job
        self._pipes = [_Pipe(file) if file else None for file in (child.stdin, child.stdout, child.stderr)]
        self.stdin, self.stdout, self.stderr = self._pipes
        thread = ThreadPoolExecutor(1, "wait")
        self._exit = asyncio.wrap_future(thread.submit(child.wait))
        self._exit.add_done_callback(lambda _: self.kill())  # what it has left behind
        thread.shutdown(wait=False)

    async def wait(self) -> int:
        return await asyncio.shield(self._exit)

    async def aclose(self) -> None:
        self.kill()
        self._job = None  # `spawn` is about to close it
        for pipe in filter(None, self._pipes):
            await pipe.aclose()
        with anyio.move_on_after(_EXIT_TIMEOUT_SECONDS, shield=True):
            await self.wait()

    def kill(self) -> None:
        if self._job:
            api.TerminateJobObject(self._job, 1)

    def terminate(self) -> None:
        self.kill()  # Windows has no gentler way for a process without a window

    @property
    def returncode(self) -> int | None:
        return self._child.returncode
