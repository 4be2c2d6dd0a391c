"""The life of one Connector's server: started on first use, shared by Runs, restarted when it is lost.

Each Run begins by asking the server for its tools, which is a `Listing`. That one request picks up changes
to the list in every revision and transport, and finds a dead server before the model is offered its tools.
Runs that begin together share a Listing and its deadline, so a silent server delays only the first few.

    idle or down    a Listing starts it                                          `_start_on_demand`
    starting        up once it has listed its tools, and otherwise down          `_start_and_serve`
    up              each Listing checks it; if that fails, it is started again   `_serve`
"""

import math
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import cast

import anyio

from wisp import log
from wisp.concurrency.tasks import backoff, supervise
from wisp.concurrency.threads import run_abandonable
from wisp.connectors import masking, resources, results, stdio, streamable_http, translate
from wisp.connectors.auth import ConnectorLogin
from wisp.connectors.connector import Endpoint, Program
from wisp.connectors.mcp import Busy, ErrorReply, McpClient, McpError, SessionLost, Transport, Undelivered
from wisp.connectors.translate import RemoteTool
from wisp.failures import ToolError, first_cause
from wisp.http.client import Client
from wisp.records.calls import Result
from wisp.text.jsontext import Json

# How long a caller waits for a Listing, in seconds. The Listing goes on without it.
START_WAIT = 10.0  # a Run, for a server that is starting
BRIEF_WAIT = 1.0  # a Run, for a server that is up already, or is in backoff after a failed start
OPERATOR_WAIT = 20.0  # a request for the Connector's tools
FIRST_BACKOFF, MAX_BACKOFF = 15.0, 60.0

# How long a server may take to answer before it is stopped, in seconds.
START_TIMEOUT = 60.0
LIST_TIMEOUT = 30.0
SUSPECT_TIMEOUT = 2.0
MAX_CALL_TIMEOUTS = 10  # each report of progress starts a call's timeout again, up to this many in all

_MAY_HAVE_ACTED = "It may have acted, so check before trying it again."


class Listing:
    """One request for a server's tools, shared by all who ask before it is answered."""

    def __init__(self, server: "McpServer", wait: float) -> None:
        self.deadline = anyio.current_time() + wait
        self.done = anyio.Event()
        self._server = server

    async def tools(self, *, for_operator: bool = False) -> list[RemoteTool] | None:
        """The server's tools, or None if it is down. If it is up but slow to answer, its previous list."""
        earliest = anyio.current_time() + OPERATOR_WAIT if for_operator else 0
        # A loop, because the deadline moves when the server turns out to need a restart.
        while not self.done.is_set() and (end := max(self.deadline, earliest)) > anyio.current_time():
            with anyio.CancelScope(deadline=end):
                await self.done.wait()
        return self._server.current_tools()


class Watchdog:
    """Makes the calls to a server that is up, and decides when its silence means that it has hung.

    A server may do one thing at a time, so how long it may take to list its tools depends on its calls:

        a call is in flight                for as long as that lasts
        a call was abandoned (`suspect`)   until that call's timeout, and SUSPECT_TIMEOUT more
        otherwise                          LIST_TIMEOUT
    """

    def __init__(self, mcp: McpClient, call_timeout: float) -> None:
        # Only a listing sets this: a 404 for a call could also come from the tool itself, after it has acted.
        self.session_lost = False
        self._mcp = mcp
        self._call_timeout = call_timeout
        self._calls = 0
        self._abandoned: list[float] = []  # the deadlines of calls left unanswered since the last listing
        self._check_scope = anyio.CancelScope()

    @property
    def suspect(self) -> bool:
        return bool(self._abandoned)

    async def call(self, tool: Json, arguments: Json, meta: Json) -> Json:
        def extend() -> None:
            scope.deadline = min(anyio.current_time() + self._call_timeout, latest)

        longest = MAX_CALL_TIMEOUTS * self._call_timeout
        latest = anyio.current_time() + longest
        self._calls += 1
        self._update_deadline()
        with anyio.move_on_after(self._call_timeout) as scope:
            try:
                if handler := tool.get("handler"):
                    return cast(Json, await handler(self._mcp, arguments))
                return await self._mcp.call_tool(tool, arguments, meta, extend)
            except anyio.get_cancelled_exc_class():  # by the timeout, or with its Run
                self._abandoned.append(scope.deadline)
                raise
            finally:
                self._calls -= 1
                self._update_deadline()
        if scope.deadline == latest:
            raise McpError(f"it was still at work after {longest:g} s, the most that progress can gain")
        raise McpError(f"it timed out after {self._call_timeout:g} s (connectorTimeoutMs)")

    async def check(self, list_tools: Callable[[McpClient], Awaitable[None]]) -> None:
        """Run `list_tools`, and raise McpError if the server needs a restart."""
        with anyio.CancelScope() as self._check_scope:
            self._update_deadline()
            try:
                await list_tools(self._mcp)
            except Busy:
                pass  # keep offering the tools from the last listing
            except McpError as error:
                self.session_lost = isinstance(error, SessionLost)
                # A restart would cut off the calls in flight, so it is put off while they may still succeed.
                if self.session_lost or isinstance(error, Undelivered) or not self._calls:
                    raise
            self._abandoned.clear()
            return
        raise McpError("it stopped answering")

    def _update_deadline(self) -> None:
        now = anyio.current_time()
        if self._calls:
            self._check_scope.deadline = math.inf
        elif self.suspect:
            self._check_scope.deadline = max(now, *self._abandoned) + SUSPECT_TIMEOUT
        else:
            self._check_scope.deadline = now + LIST_TIMEOUT


class McpServer:
    def __init__(
        self,
        name: str,
        target: Program | Endpoint,
        client: Client,
        call_timeout: float,
        login: ConnectorLogin | None,
    ) -> None:
        self.target: Program | Endpoint | None = target  # None once it is stopped
        self.error: str | None = None
        self.stderr = stdio.StderrTail(target.env if isinstance(target, Program) else {})
        self._credentials = masking.credentials_of(target)
        self._name = name
        self._client = client
        self._login = login  # of an Endpoint
        self._call_timeout = call_timeout
        self._watchdog: Watchdog | None = None  # while it is up
        self._resource_tools: list[Json] = []
        self._listed: tuple[list[Json], str] = [], ""  # the tools and instructions behind `_tools`
        self._tools: list[RemoteTool] = []
        self._listing: Listing | None = None
        self._listing_wanted = anyio.Event()
        self._failed_starts = 0  # in a row
        self._backoff_until = -math.inf
        self._scope = anyio.CancelScope()
        self._stopped = anyio.Event()

    @property
    def status(self) -> str:
        return "running" if self._watchdog else "down" if self.error else "idle"

    def current_tools(self) -> list[RemoteTool] | None:
        if self._watchdog:
            return self._tools
        self.error = self.error or "it has not answered yet"
        return None

    def request_listing(self) -> Listing:
        listing = self._listing
        if listing is None:
            brief = self._watchdog or anyio.current_time() < self._backoff_until
            listing = self._listing = Listing(self, BRIEF_WAIT if brief else START_WAIT)
            self._listing_wanted.set()
        if self._stopped.is_set():
            self._finish_listing()
        return listing

    async def stop(self) -> None:
        self._scope.cancel()
        await self._stopped.wait()

    async def run(self) -> None:
        log.run_id.set(None)  # the task was started by a Run, and outlives it
        try:
            with self._scope:
                await supervise("connector", self._start_on_demand)
        finally:
            # A Run or a cache may still hold one of the Tools, and through it this object.
            self.target, self.stderr = None, stdio.StderrTail({})
            self.error = "it was changed, removed or stopped"
            self._stopped.set()
            self._finish_listing()

    async def _start_on_demand(self) -> None:
        while True:
            await self._listing_wanted.wait()
            await self._start_and_serve()

    async def _start_and_serve(self) -> None:
        began, started = anyio.current_time(), False
        try:
            async with self._open() as transport:
                mcp = McpClient(transport)
                with anyio.move_on_after(START_TIMEOUT) as limit:
                    await mcp.negotiate()
                    self._resource_tools = await resources.tools(mcp)
                    await self._list(mcp)
                if limit.cancelled_caught:
                    raise McpError(f"it did not answer within {START_TIMEOUT:g} s of starting")
                started = True
                await self._serve(mcp)
        except Exception as error:
            self._record_error(error)
        if not started:
            # A missing login causes no backoff, so that the first Run after logging in waits for the start.
            if not (self._login and self._login.required):
                self._back_off(hung=anyio.current_time() - began > START_WAIT)
            self._finish_listing()

    def _back_off(self, *, hung: bool) -> None:
        """For a while, Runs wait only briefly for the next start. After a hang, that lasts until it is up."""
        self._failed_starts += 1
        delay = math.inf if hung else backoff(self._failed_starts, FIRST_BACKOFF, MAX_BACKOFF)
        self._backoff_until = anyio.current_time() + delay

    def _open(self) -> AbstractAsyncContextManager[Transport]:
        assert self.target
        if isinstance(self.target, Program):
            return stdio.connect(self.target, self.stderr)
        assert self._login
        return streamable_http.connect(self.target, self._client, self._login)

    async def _serve(self, mcp: McpClient) -> None:
        watchdog = Watchdog(mcp, self._call_timeout)
        self._watchdog, self.error = watchdog, None
        self._failed_starts, self._backoff_until = 0, -math.inf
        log.info("connector.up", connector=self._name, revision=mcp.revision)
        try:
            while True:
                self._finish_listing()
                await self._listing_wanted.wait()
                await watchdog.check(self._list)
        finally:
            self._watchdog = None
            if self._listing:  # its callers are now waiting for a restart, which takes longer
                self._listing.deadline = anyio.current_time() + START_WAIT

    async def _list(self, mcp: McpClient) -> None:
        listed = await mcp.list_tools() + self._resource_tools  # of two with one name, the first is kept
        if (listed, mcp.instructions) != self._listed:
            self._tools = await anyio.to_thread.run_sync(
                translate.describe, self._name, listed, mcp.instructions, self._call
            )
            self._listed = listed, mcp.instructions

    def _finish_listing(self) -> None:
        if self._listing:
            self._listing.done.set()
            self._listing, self._listing_wanted = None, anyio.Event()

    def _record_error(self, error: BaseException) -> None:
        if isinstance(error := first_cause(error), McpError):
            self.error = str(error)
            log.warning("connector.down", connector=self._name, cause=self.error)
        else:
            self.error = "Wisp failed while talking to it; the Runtime's log has the diagnostics"
            log.error("connector.crashed", error, connector=self._name)

    async def _call(self, tool: Json, arguments: Json, meta: Json) -> Result:
        caution = "Nothing was changed." if "handler" in tool else _MAY_HAVE_ACTED
        try:
            result = await self._deliver(tool, arguments, meta)
        except Undelivered as error:
            raise ToolError(f"The call was not made. The Connector {self._name} is down: {error}.") from None
        except ErrorReply as error:
            raise ToolError(masking.mask(results.error_text(error, caution), self._credentials)) from None
        except McpError as error:
            failure = f"The Connector {self._name} gave no result: {error}."
            raise ToolError(f"{failure} {caution}") from None
        return await run_abandonable(results.tool_result, result, self._credentials)

    async def _deliver(self, tool: Json, arguments: Json, meta: Json) -> Json:
        """Make the call. It goes out a second time only if the first certainly did not reach the tool."""
        lost_by = None  # the watchdog under which the call met a lost session
        if (watchdog := self._watchdog) and not watchdog.suspect:
            try:
                return await self._send(watchdog, tool, arguments, meta)
            except SessionLost:
                lost_by = watchdog
            except Undelivered:
                pass
        # Long enough for the watchdog to give up on a suspect server, and for its restart.
        with anyio.move_on_after(self._call_timeout + SUSPECT_TIMEOUT + START_WAIT):
            await self.request_listing().done.wait()
        # If the listing found the session alive, the 404 may have been the tool's own.
        if lost_by and not lost_by.session_lost:
            raise McpError("it turned the call away, in a session that it may still know")
        if not self._watchdog or self._watchdog.suspect:
            raise Undelivered(self.error or "it is not answering")
        return await self._send(self._watchdog, tool, arguments, meta)

    async def _send(self, watchdog: Watchdog, tool: Json, arguments: Json, meta: Json) -> Json:
        try:
            return await watchdog.call(tool, arguments, meta)
        finally:
            if watchdog.suspect and watchdog is self._watchdog:
                self.request_listing()  # so that a hung server is restarted before it is next needed
