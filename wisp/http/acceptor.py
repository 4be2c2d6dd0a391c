"""Accepts a listener's connections, as many as there is room for, and serves each in a task of its own.

A connection is a stranger's until the handler has seen a valid token on it, and then a caller's. Each kind
has its own cap, so strangers cannot use up the callers' room. A new connection always starts as a stranger's,
so at that cap it takes the place of the oldest. At the callers' cap it waits in the listener's backlog.
"""

import socket
from collections import OrderedDict

import anyio

from wisp import log
from wisp.http import tcp
from wisp.http.server import Handler, Handshake, ServerConnection
from wisp.system import limits

MAX_STRANGERS = tcp.BACKLOG  # so that a burst of callers who have yet to send is not taken for a flood


class Acceptor:
    """A handler may raise Refusal. Any other exception is logged and answered with a 500.

    The process's `listeners` share three quarters of its descriptors equally. The rest are for its own work.
    """

    def __init__(self, handler: Handler, handshake: Handshake | None = None, listeners: int = 1) -> None:
        self._handler = handler
        self._handshake = handshake
        self._accepting = anyio.CancelScope()
        descriptors = limits.descriptor_limit() // listeners
        # Of this listener's share of the descriptors, callers may have half, and strangers a quarter.
        self._max_callers, self._max_strangers = descriptors // 2, min(descriptors // 4, MAX_STRANGERS)
        self._callers: set[ServerConnection] = set()
        self._strangers: OrderedDict[ServerConnection, None] = OrderedDict()  # the oldest is first
        self._caller_left: anyio.Event | None = None

    async def serve(self, listener: socket.socket) -> None:
        """Serve until `close`, then return once the requests in hand are answered."""
        async with anyio.create_task_group() as tasks:
            with listener, self._accepting:
                while True:
                    await self._make_room_for_caller()
                    accepted = await tcp.accept(listener)
                    if len(self._strangers) >= self._max_strangers:
                        self._strangers.popitem(last=False)[0].abort()
                    connection = ServerConnection(accepted, self._handler, self._handshake, self._promote)
                    self._strangers[connection] = None
                    if self._accepting.cancel_called:
                        connection.close_when_idle()
                    tasks.start_soon(self._serve_connection, connection)

    def close(self) -> None:
        self._accepting.cancel()
        for connection in (*self._callers, *self._strangers):
            connection.close_when_idle()

    async def _serve_connection(self, connection: ServerConnection) -> None:
        try:
            await connection.serve()
        except Exception as error:
            log.error("http.connection_failed", error)
        finally:
            self._strangers.pop(connection, None)
            self._callers.discard(connection)
            if self._caller_left and len(self._callers) < self._max_callers:
                self._caller_left.set()

    def _promote(self, connection: ServerConnection) -> None:
        self._strangers.pop(connection, None)
        self._callers.add(connection)

    async def _make_room_for_caller(self) -> None:
        while len(self._callers) >= self._max_callers:
            for connection in self._callers:  # none may keep its place between requests while others wait
                connection.close_when_idle()
            self._caller_left = anyio.Event()
            await self._caller_left.wait()
