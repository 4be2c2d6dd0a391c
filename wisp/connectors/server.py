"""The life of one Connector's server: started on first use, shared by Runs, restarted when it is lost.

Each Run begins with an Inquiry, which asks the server for its tools. That one request follows changes to
the list in every revision and transport, and finds a dead server before the model is offered its tools.
Runs that begin together share an Inquiry and its deadline, so a silent server delays the first few only.
"""

import math
from contextlib import AbstractAsyncContextManager
from functools import partial

import anyio

from wisp import log
from wisp.connectors import offers, results, stdio, streamable_http
from wisp.connectors.connector import Endpoint, Program, RemoteTool
from wisp.connectors.mcp import Connection, McpError, Refused, SessionLost, Transport, Undelivered
from wisp.failures import ToolError
from wisp.http.client import Client
from wisp.jsontext import Json

# How long a caller waits for an Inquiry, in seconds. The Inquiry goes on without it.
START_WAIT = 10.0  # a Run, for a server that is starting
BRIEF_WAIT = 1.0  # a Run, for a server that is up already, or has just failed to start
PATIENT_WAIT = 20.0  # an operator
WARY_SECONDS = 60.0

# How long a server may take before it is stopped.
START_TIMEOUT = 60.0
LIST_TIMEOUT = 30.0
SUSPECT_TIMEOUT = 2.0  # to list its tools after a call timed out

_MAY_HAVE_ACTED = "It may have acted, so check before trying it again."


class Inquiry:
    def __init__(self, server: "Server", wait: float) -> None:
        self.deadline = anyio.current_time() + wait
        self.done = anyio.Event()
        self._server = server

    async def answer(self, *, patient: bool = False) -> list[RemoteTool] | None:
        """The server's tools, or None if it is down. One that is only busy is taken at its last word."""
        earliest = anyio.current_time() + PATIENT_WAIT if patient else 0
        while not self.done.is_set() and (end := max(self.deadline, earliest)) > anyio.current_time():
            with anyio.CancelScope(deadline=end):
                await self.done.wait()
        return self._server.offered()


class Server:
    def __init__(self, name: str, target: Program | Endpoint, client: Client, call_timeout: float) -> None:
        self.target = target
        self.error: str | None = None
        self.stderr = stdio.Tail(target.env if isinstance(target, Program) else {})
        self._name = name
        self._client = client
        self._call_timeout = call_timeout
        self._connection: Connection | None = None
        self._listed: list[Json] = []
        self._tools: list[RemoteTool] = []
        self._inquiry: Inquiry | None = None
        self._asked = anyio.Event()
        self._wary_until = -math.inf
        self._suspect = False
        self._calls = 0
        self._watchdog = anyio.CancelScope()
        self._life = anyio.CancelScope()
        self._stopped = anyio.Event()

    @property
    def status(self) -> str:
        return "running" if self._connection else "down" if self.error else "idle"

    def offered(self) -> list[RemoteTool] | None:
        if self._connection:
            return self._tools
        self.error = self.error or "it has not answered yet"
        return None

    def ask(self) -> Inquiry:
        inquiry = self._inquiry
        if inquiry is None:
            brief = self._connection or anyio.current_time() < self._wary_until
            inquiry = self._inquiry = Inquiry(self, BRIEF_WAIT if brief else START_WAIT)
            self._asked.set()
        if self._stopped.is_set():
            self._settle()
        return inquiry

    async def stop(self) -> None:
        self._life.cancel()
        await self._stopped.wait()

    async def run(self) -> None:
        log.run_id.set(None)  # the task was started by a Run, and outlives it
        try:
            with self._life:
                while True:
                    await self._asked.wait()
                    await self._live_once()
        finally:
            self.error = "it was changed, removed or stopped"
            self._stopped.set()
            self._settle()

    async def _live_once(self) -> None:
        began, started = anyio.current_time(), False
        try:
            async with self._open() as transport:
                connection = Connection(transport)
                with anyio.move_on_after(START_TIMEOUT) as limit:
                    await connection.negotiate()
                    await self._list(connection)
                if limit.cancelled_caught:
                    raise McpError(f"it did not answer within {START_TIMEOUT:g} s of starting")
                started = True
                await self._serve(connection)
        except Exception as error:
            self._note(error)
        if not started:
            # Runs that come seldom would rather wait than go without, but not for a server that hangs.
            now = anyio.current_time()
            self._wary_until = math.inf if now - began > START_WAIT else now + WARY_SECONDS
            self._settle()

    def _open(self) -> AbstractAsyncContextManager[Transport]:
        if isinstance(self.target, Program):
            return stdio.connect(self.target, self.stderr)
        return streamable_http.connect(self.target, self._client)

    async def _serve(self, connection: Connection) -> None:
        self._connection, self.error, self._wary_until = connection, None, -math.inf
        log.info("connector.up", connector=self._name, revision=connection.revision)
        try:
            while True:
                self._settle()
                await self._asked.wait()
                await self._list_again(connection)
        finally:
            self._connection = None
            if self._inquiry:  # it now waits for a start
                self._inquiry.deadline = anyio.current_time() + START_WAIT

    async def _list(self, connection: Connection) -> None:
        listed = await connection.list_tools()
        if listed != self._listed:
            described = await anyio.to_thread.run_sync(offers.describe, self._name, listed)
            self._listed = listed
            self._tools = [
                RemoteTool(o.alias, o.description, o.parameters, o.read_only, partial(self._call, o.source))
                for o in described
            ]

    async def _list_again(self, connection: Connection) -> None:
        with anyio.CancelScope() as self._watchdog:
            self._wind_watchdog()
            try:
                return await self._list(connection)
            except McpError as error:
                if isinstance(error, Undelivered) or not self._calls:
                    raise
                return None  # a restart would cut off the calls
        raise McpError("it stopped answering")

    def _wind_watchdog(self) -> None:
        """A server may do one thing at a time, so its silence counts only while it has no call to work on."""
        allowed = math.inf if self._calls else SUSPECT_TIMEOUT if self._suspect else LIST_TIMEOUT
        self._watchdog.deadline = anyio.current_time() + allowed

    def _settle(self) -> None:
        if self._inquiry:
            self._inquiry.done.set()
            self._inquiry, self._asked, self._suspect = None, anyio.Event(), False

    def _note(self, error: BaseException) -> None:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, McpError):
            self.error = str(error)
            log.warning("connector.down", connector=self._name, cause=self.error)
        else:
            self.error = "Wisp failed while talking to it; the Runtime's log has the diagnostics"
            log.error("connector.fault", error, connector=self._name)

    async def _call(self, tool: Json, arguments: Json) -> str:
        try:
            result = await self._deliver(tool, arguments)
        except Undelivered as error:
            raise ToolError(f"The call was not made. The Connector {self._name} is down: {error}.") from None
        except Refused as error:
            raise ToolError(results.refusal(error, _MAY_HAVE_ACTED)) from None
        except McpError as error:
            raise ToolError(
                f"The Connector {self._name} gave no result: {error}. {_MAY_HAVE_ACTED}"
            ) from None
        return await anyio.to_thread.run_sync(results.text_of, result, abandon_on_cancel=True)

    async def _deliver(self, tool: Json, arguments: Json) -> Json:
        """Make the call. It goes out a second time only if the first certainly did not reach the tool."""
        disowned = None
        if (connection := self._connection) and not self._suspect:
            try:
                return await self._send(connection, tool, arguments)
            except Undelivered as error:
                disowned = connection if isinstance(error, SessionLost) else None
        with anyio.move_on_after(max(self._call_timeout, START_WAIT)):
            await self.ask().done.wait()
        if not self._connection or self._suspect:
            raise Undelivered(self.error or "it is not answering")
        if self._connection is disowned:  # the session is alive, so the refusal meant something else
            raise McpError("it turned the call away, in a session that it still knows")
        return await self._send(self._connection, tool, arguments)

    async def _send(self, connection: Connection, tool: Json, arguments: Json) -> Json:
        self._calls += 1
        self._wind_watchdog()
        try:
            with anyio.move_on_after(self._call_timeout):
                return await connection.call_tool(tool, arguments)
            self._suspect = True
            self.ask()
            raise McpError(f"it timed out after {self._call_timeout:g} s (connectorTimeoutMs)")
        finally:
            self._calls -= 1
            self._wind_watchdog()
