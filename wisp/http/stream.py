"""A TCP connection as an anyio byte stream, straight on asyncio's selector.

anyio's own stream registers with the selector for every read, and yields to the event loop for every write.
This one stays registered between reads, and writes at once.
"""

import asyncio
import socket

import anyio
from anyio.abc import ByteStream, SocketAttribute

_READ_BYTES = 2**16
_READS_PER_CHECKPOINT = 8


class TcpStream(ByteStream):
    """Reads at most one chunk ahead of `receive`. `send` waits for its peer up to `send_timeout`."""

    def __init__(self, raw: socket.socket, send_timeout: float | None = None) -> None:
        raw.setblocking(False)
        self._raw = raw
        self._send_timeout = send_timeout
        self._loop = asyncio.get_running_loop()
        self._arrived: bytes | OSError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._watching = False
        self._reads = 0

    @property
    def is_readable(self) -> bool:
        """Whether the peer has sent something, or closed, since the last `receive`."""
        if self._arrived is None:
            self._read()
        return self._arrived is not None

    async def receive(self, max_bytes: int = _READ_BYTES) -> bytes:
        self._reads += 1
        if not self._reads % _READS_PER_CHECKPOINT:  # else a peer that never pauses would delay a cancel
            await anyio.lowlevel.checkpoint_if_cancelled()
        if not self._watching:
            self._loop.add_reader(self._raw.fileno(), self._read)
            self._watching = True
        if self._arrived is None:
            self._waiter = self._loop.create_future()
            await self._waiter
        if isinstance(self._arrived, OSError):
            raise anyio.BrokenResourceError from self._arrived
        if not self._arrived:
            raise anyio.EndOfStream
        chunk, self._arrived = self._arrived[:max_bytes], self._arrived[max_bytes:] or None
        return chunk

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

    async def send(self, item: bytes) -> None:
        rest = memoryview(item)
        while rest:
            try:
                rest = rest[self._raw.send(rest) :]
            except BlockingIOError:
                with anyio.fail_after(self._send_timeout):
                    await anyio.wait_writable(self._raw)
            except OSError as error:
                raise anyio.BrokenResourceError from error

    async def send_eof(self) -> None:
        self._raw.shutdown(socket.SHUT_WR)

    async def aclose(self) -> None:
        self._stop_watching()
        self._raw.close()

    def _stop_watching(self) -> None:
        if self._watching:
            self._loop.remove_reader(self._raw.fileno())
            self._watching = False


async def connect(host: str, port: int) -> TcpStream:
    stream = await anyio.connect_tcp(host, port)  # for its name lookup and its race of IPv6 and IPv4
    try:
        return TcpStream(stream.extra(SocketAttribute.raw_socket).dup())
    finally:
        with anyio.CancelScope(shield=True):
            await stream.aclose()
