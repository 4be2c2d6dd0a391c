"""A server that is up: the calls on its connection, and whether its silence means that it has hung.

A server may do one thing at a time, so how long it may take to list its tools depends on its calls:

    a call is in flight               for as long as that lasts
    a call was given up (`suspect`)   until that call's timeout, and SUSPECT_TIMEOUT more
    otherwise                         LIST_TIMEOUT
"""

import math
from collections.abc import Awaitable, Callable

import anyio

from wisp.connectors.mcp import Connection, McpError, SessionLost, Undelivered
from wisp.jsontext import Json

LIST_TIMEOUT = 30.0
SUSPECT_TIMEOUT = 2.0


class Link:
    def __init__(self, connection: Connection, call_timeout: float) -> None:
        self.forgotten = False  # proved by a listing, which unlike a call has no other cause to be not found
        self._connection = connection
        self._call_timeout = call_timeout
        self._calls = 0
        self._given_up: list[float] = []  # the deadlines of calls left unanswered since the last listing
        self._watchdog = anyio.CancelScope()

    @property
    def suspect(self) -> bool:
        return bool(self._given_up)

    async def call(self, tool: Json, arguments: Json) -> Json:
        deadline = anyio.current_time() + self._call_timeout
        self._calls += 1
        self._wind_watchdog()
        with anyio.CancelScope(deadline=deadline):
            try:
                return await self._connection.call_tool(tool, arguments)
            except anyio.get_cancelled_exc_class():  # by the timeout, or with its Run
                self._given_up.append(deadline)
                raise
            finally:
                self._calls -= 1
                self._wind_watchdog()
        raise McpError(f"it timed out after {self._call_timeout:g} s (connectorTimeoutMs)")

    async def check(self, listing: Callable[[Connection], Awaitable[None]]) -> None:
        """Run `listing`, and raise McpError if the server needs a restart."""
        with anyio.CancelScope() as self._watchdog:
            self._wind_watchdog()
            try:
                await listing(self._connection)
            except McpError as error:
                self.forgotten = isinstance(error, SessionLost)
                # A restart cuts off the calls in flight, so they are spared it if there is any hope.
                if self.forgotten or isinstance(error, Undelivered) or not self._calls:
                    raise
            self._given_up.clear()
            return
        raise McpError("it stopped answering")

    def _wind_watchdog(self) -> None:
        now = anyio.current_time()
        if self._calls:
            self._watchdog.deadline = math.inf
        elif self.suspect:
            self._watchdog.deadline = max(now, *self._given_up) + SUSPECT_TIMEOUT
        else:
            self._watchdog.deadline = now + LIST_TIMEOUT
