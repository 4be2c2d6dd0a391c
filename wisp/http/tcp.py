"""Listening on a TCP port."""

import socket

import anyio

from wisp import log

# What a stream raises once its connection is gone.
ERRORS = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.EndOfStream)

BACKLOG = 4096


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    everywhere = host == "::" and socket.has_dualstack_ipv6()  # which then takes IPv4 too
    listener = socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=everywhere)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit this
    listener.setblocking(False)
    return listener


def why_not_listening(error: OSError) -> str:
    """Less the address that Python adds. `os.strerror` would not know Windows' numbers."""
    return (error.strerror or "").partition(" (while")[0].lower()


async def accept(listener: socket.socket) -> socket.socket:
    while True:
        await anyio.wait_readable(listener)
        try:
            return listener.accept()[0]
        except (BlockingIOError, ConnectionAbortedError):
            continue
        except OSError as error:  # out of descriptors: the backlog holds callers meanwhile
            log.warning("http.accept_failed", errno=error.errno)
            await anyio.sleep(0.25)
