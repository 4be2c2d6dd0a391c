"""TCP connections as anyio byte streams, straight on asyncio's selector.

anyio's own socket stream registers with the selector for every read and yields for every write, and a
time limit on either costs a cancel scope. In a profile that came to a quarter of a Run's CPU time.
"""

import asyncio
import socket

import anyio
from anyio.abc import ByteStream, SocketAttribute

from wisp import log

_READ_BYTES = 2**16
_READS_PER_CHECKPOINT = 8


class Socket(ByteStream):
    """Reads at most one chunk ahead of `receive`. With a `patience`, a wait can raise TimeoutError."""

    def __init__(self, raw: socket.socket) -> None:
        raw.setblocking(False)
        self._raw = raw
        self._loop = asyncio.get_running_loop()
        self._arrived: bytes | OSError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._watching = False
        self._reads = 0
        self._deadline = 0.0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def has_spoken(self) -> bool:
        """Whether the peer has sent something, or closed, since the last `receive`."""
        if self._arrived is None:
            self._read()
        return self._arrived is not None

    async def receive(self, max_bytes: int = _READ_BYTES, patience: float | None = None) -> bytes:
        self._reads += 1
        if not self._reads % _READS_PER_CHECKPOINT:  # a peer that never pauses could outrun a cancel
            await anyio.lowlevel.checkpoint_if_cancelled()
        if not self._watching:
            self._loop.add_reader(self._raw.fileno(), self._read)
            self._watching = True
        if self._arrived is None:
            await self._wait(patience)
        if isinstance(self._arrived, OSError):
            raise anyio.BrokenResourceError from self._arrived
        if not self._arrived:
            raise anyio.EndOfStream
        chunk, self._arrived = self._arrived[:max_bytes], self._arrived[max_bytes:] or None
        return chunk

    async def _wait(self, patience: float | None) -> None:
        self._waiter = self._loop.create_future()
        self._deadline = self._loop.time() + patience if patience else 0
        # One timer serves many waits: it is replaced only if it would be late.
        if patience and not (self._timer and self._timer.when() <= self._deadline):
            self._stop_timer()
            self._timer = self._loop.call_at(self._deadline, self._check_deadline)
        try:
            await self._waiter
        finally:
            self._waiter = None

    def _read(self) -> None:
        if self._arrived is not None:
            self._stop_watching()
            return
        try:
            self._arrived = self._raw.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError as error:
            self._arrived = error
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _check_deadline(self) -> None:
        self._timer = None
        if self._deadline and self._waiter and not self._waiter.done():
            if self._loop.time() < self._deadline:
                self._timer = self._loop.call_at(self._deadline, self._check_deadline)
            else:
                self._waiter.set_exception(TimeoutError())

    async def send(self, item: bytes, patience: float | None = None) -> None:
        rest = memoryview(item)
        while rest:
            try:
                rest = rest[self._raw.send(rest) :]
            except BlockingIOError:
                with anyio.fail_after(patience):
                    await anyio.wait_writable(self._raw)
            except OSError as error:
                raise anyio.BrokenResourceError from error

    async def send_eof(self) -> None:
        try:
            self._raw.shutdown(socket.SHUT_WR)
        except OSError as error:
            raise anyio.BrokenResourceError from error

    async def aclose(self) -> None:
        self._stop_watching()
        self._stop_timer()
        self._raw.close()

    def _stop_watching(self) -> None:
        if self._watching:
            self._loop.remove_reader(self._raw.fileno())
            self._watching = False

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()


async def connect(host: str, port: int) -> Socket:
    stream = await anyio.connect_tcp(host, port)  # for its name lookup and its race of IPv6 and IPv4
    try:
        return Socket(stream.extra(SocketAttribute.raw_socket).dup())
    finally:
        with anyio.CancelScope(shield=True):
            await stream.aclose()


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=4096)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit this
    listener.setblocking(False)
    return listener


async def accept(listener: socket.socket) -> Socket:
    while True:
        await anyio.wait_readable(listener)
        try:
            return Socket(listener.accept()[0])
        except (BlockingIOError, ConnectionAbortedError):
            continue
        except OSError as error:  # out of descriptors: the backlog holds callers meanwhile
            log.warning("http.accept_failed", errno=error.errno)
            await anyio.sleep(0.25)
