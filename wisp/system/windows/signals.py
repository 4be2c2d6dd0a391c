"""What Windows has in place of signals between processes, for shutdown.py.

A process that can be stopped waits on an event that is named after its pid, and that only its own account
can set. When the event is set, the process acts as if it had been sent SIGTERM.
"""

import _thread
import _winapi
import ctypes
import msvcrt
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from wisp.system.windows import account, api, console

assert sys.platform == "win32"

_EVENT = "Global\\wisp-stop-{}"  # global, so that it can be set from another of the account's sessions
_EVENT_MODIFY_STATE = 0x2
_POLL_SECONDS = 0.1

_alarms: list[threading.Timer] = []


def request_stop(pid: int) -> None:
    with suppress(FileNotFoundError):
        event = api.OpenEvent(_EVENT_MODIFY_STATE, False, _EVENT.format(pid))
        api.SetEvent(event)
        api.CloseHandle(event)


def accept_stop_requests() -> None:
    event = api.CreateEvent(ctypes.byref(account.private()), False, False, _EVENT.format(os.getpid()))
    # If the event exists already, another account may have made it, and could use it to stop this process.
    if ctypes.get_last_error() == _winapi.ERROR_ALREADY_EXISTS:
        raise api.error(_winapi.ERROR_ALREADY_EXISTS)

    def wait() -> None:
        while True:
            _winapi.WaitForSingleObject(event, _winapi.INFINITE)
            _thread.interrupt_main(signal.SIGTERM)

    threading.Thread(target=wait, name="stop", daemon=True).start()


@contextmanager
def open_signal_receiver(*numbers: int) -> Iterator[AsyncIterator[int]]:
    """As anyio's. Python writes the number of each signal to a socket."""
    import anyio

    async def received() -> AsyncIterator[int]:
        while True:
            await anyio.wait_readable(reader)
            yield reader.recv(1)[0]

    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            for number in numbers:
                signal.signal(number, lambda *_: None)
            yield received()
        finally:
            signal.set_wakeup_fd(-1)


async def stdin_closed() -> None:
    """It polls: while a thread waits in a read of stdin, loading a DLL that looks at stdin hangs."""
    import anyio

    if console.is_console(0):
        await anyio.sleep_forever()
    with suppress(OSError):  # the pipe has been closed, or it is no pipe
        while True:
            if waiting := _winapi.PeekNamedPipe(msvcrt.get_osfhandle(0))[0]:
                os.read(0, int(waiting))
            await anyio.sleep(_POLL_SECONDS)


def set_alarm(seconds: float, handler: Callable[[], None]) -> None:
    """There is no SIGALRM, and nothing else in a client command uses SIGABRT."""
    while _alarms:
        _alarms.pop().cancel()
    signal.signal(signal.SIGABRT, lambda *_: handler())
    if seconds:
        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), _thread.interrupt_main, [signal.SIGABRT])
        timer.daemon = True
        _alarms.append(timer)
        timer.start()


class InterruptibleSocket(socket.socket):
    """No signal ends a blocking call here. So this waits in short turns, and handlers run between them."""

    def recv_into(self, *arguments: Any, **options: Any) -> int:
        began, timeout = time.monotonic(), self.gettimeout()
        while not select.select([self], [], [], _POLL_SECONDS)[0]:
            if timeout is not None and time.monotonic() - began > timeout:
                raise TimeoutError("timed out")
        return super().recv_into(*arguments, **options)
