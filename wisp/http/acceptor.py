"""Accepts a listener's connections, and serves each in a task of its own. It never stops accepting.

A connection is a stranger's until the handler has seen a valid token on it and claimed a place for that
caller. Strangers and callers have separate caps, so strangers cannot use up the callers' room. A new
connection always starts as a stranger's, and at that cap it takes the place of the oldest.

At the callers' cap, a claim takes the place of an idle connection, or else fails. The connection is then
still a stranger's, and the handler can refuse its request or answer it all the same.
"""

import socket
from collections import OrderedDict
from collections.abc import Iterable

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
        # In each of these, the connection whose last request is the oldest comes first.
        self._strangers: OrderedDict[ServerConnection, None] = OrderedDict()
        self._callers: dict[ServerConnection, str] = {}
        self._by_caller: dict[str, dict[ServerConnection, None]] = {}

    async def serve(self, listener: socket.socket) -> None:
        """Serve until `close`, then return once the requests in hand are answered."""
        async with anyio.create_task_group() as tasks:
            with listener, self._accepting:
                while True:
                    accepted = await tcp.accept(listener)
                    connection = ServerConnection(accepted, self._handler, self._handshake, self._claim_place)
                    self._add_stranger(connection)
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
            self._forget(connection)

    def _add_stranger(self, connection: ServerConnection) -> None:
        while len(self._strangers) >= self._max_strangers:
            if not (oldest := next((each for each in self._strangers if not each.is_acting), None)):
                break
            self._forget(oldest)
            oldest.abort()
        self._strangers[connection] = None

    def _claim_place(self, connection: ServerConnection, caller: str, cap: int | None) -> bool:
        """A caller with a `cap` also leaves as many places free as it holds, however few there are."""
        had_place = self._callers.get(connection) == caller
        self._forget(connection)
        if not (had_place or self._make_room(caller, cap)):
            self._add_stranger(connection)
            return False
        self._callers[connection] = caller
        self._by_caller.setdefault(caller, {})[connection] = None
        return True

    def _make_room(self, caller: str, cap: int | None) -> bool:
        own = self._by_caller.get(caller, {})
        if cap is not None and len(own) >= cap:
            return self._close_an_idle_one(own)
        must_stay_free = 0 if cap is None else len(own)
        while self._max_callers - len(self._callers) <= must_stay_free:
            if not (self._close_an_idle_one(own) or self._close_an_idle_one(self._callers)):
                return False
        return True

    def _close_an_idle_one(self, connections: Iterable[ServerConnection]) -> bool:
        if idle := next((each for each in connections if each.is_idle), None):
            self._forget(idle)
            idle.close_when_idle()
        return idle is not None

    def _forget(self, connection: ServerConnection) -> None:
        self._strangers.pop(connection, None)
        if (caller := self._callers.pop(connection, None)) is not None:
            del self._by_caller[caller][connection]
            if not self._by_caller[caller]:
                del self._by_caller[caller]
