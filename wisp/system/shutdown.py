"""How a process is told to stop: by a signal, by Ctrl-C, by a timeout, or by its parent closing stdin.

Client commands use this file too, so anyio is imported only by the functions that need it.
"""

import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress

if sys.platform == "win32":
    from wisp.system.windows import signals as windows

    _HANG_UP = (signal.SIGBREAK,)  # Ctrl-Break, or a console that closes
else:
    # `nohup` starts a process with SIGHUP ignored, so that it outlives its terminal.
    _HANG_UP = () if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else (signal.SIGHUP,)
_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, *_HANG_UP


def request_stop(pid: int) -> None:
    """Ask another process to stop cleanly, if it is still running."""
    with suppress(ProcessLookupError):
        if sys.platform == "win32":
            windows.request_stop(pid)
        else:
            os.kill(pid, signal.SIGTERM)


def exit_on_stop_signals(code: int = 0) -> None:
    """Make the stop signals exit with `code`, until `stop_signals` takes them over."""
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: sys.exit(code))
    if sys.platform == "win32":
        windows.accept_stop_requests()


@contextmanager
def stop_signals() -> Iterator[AsyncIterator[object]]:
    """Each stop signal. After the block they are ignored, so a late one cannot spoil a clean exit."""
    if sys.platform == "win32":
        open_signal_receiver = windows.open_signal_receiver
    else:
        from anyio import open_signal_receiver

    try:
        with open_signal_receiver(*_STOP_SIGNALS) as signals:
            yield _without_late_hang_ups(signals)
    finally:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)


async def _without_late_hang_ups(signals: AsyncIterator[int]) -> AsyncIterator[int]:
    """A second signal ends the drain. But a closing terminal can send two hang-ups, so those do not count."""
    yield await anext(signals)
    async for number in signals:
        if number not in _HANG_UP:
            yield number


async def stdin_closed() -> None:
    """Wait for the end of stdin. If that is a file or is missing, no parent holds it, so return at once."""
    if sys.platform == "win32":
        await windows.stdin_closed()
        return
    import anyio

    with suppress(OSError):
        while True:
            await anyio.wait_readable(0)
            if not os.read(0, 4096):
                return


def on_ctrl_c(handler: Callable[[], None] | None) -> None:
    """Call `handler` in the main thread at each Ctrl-C. None brings back KeyboardInterrupt."""
    # A shell starts a script's background jobs with SIGINT ignored, so that Ctrl-C does not reach them.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, (lambda *_: handler()) if handler else signal.default_int_handler)


def on_terminate(handler: Callable[[], None] | None) -> None:
    """Call `handler` in the main thread at SIGTERM. None lets the signal end the process again."""
    signal.signal(signal.SIGTERM, (lambda *_: handler()) if handler else signal.SIG_DFL)


def set_alarm(seconds: float, handler: Callable[[], None]) -> None:
    """Call `handler` in the main thread after `seconds`, even during a blocking call. 0 means never.

    There is one alarm, so this replaces any earlier one.
    """
    if sys.platform == "win32":
        windows.set_alarm(seconds, handler)
        return
    signal.signal(signal.SIGALRM, lambda *_: handler())
    signal.setitimer(signal.ITIMER_REAL, seconds)


def interruptible(connection: socket.socket) -> socket.socket:
    """`connection`, such that the handlers above run while it waits to receive."""
    if sys.platform == "win32" and type(connection) is socket.socket:  # over TLS they wait for the next data
        return windows.InterruptibleSocket(fileno=connection.detach())
    return connection
