"""A login with a user in it, from the link that they open to the redirect that ends it.

It outlasts the request that starts it, so it works in a task of its own. A fault there is logged, and fails
that one login.
"""

import random
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import SplitResult, urlsplit

import anyio
from anyio.abc import TaskGroup

from wisp import log
from wisp.concurrency.tasks import contain
from wisp.failures import Refusal, WispError, invalid
from wisp.http import tcp
from wisp.http.acceptor import Acceptor
from wisp.http.connection import Origin
from wisp.http.server import Request, Response
from wisp.oauth.client import AuthorizationRequest, Issuer, OAuthError
from wisp.oauth.credential import Credential
from wisp.oauth.fetch import IssuerUnavailable, is_secure
from wisp.text.jsontext import Json

PENDING_SECONDS = 15 * 60
DYNAMIC_PORTS = range(49152, 65536)  # RFC 6335: never assigned to a service

_OnTokens = Callable[[Issuer, Credential], Awaitable[None]]
_PAGE_HEADERS = (("Cache-Control", "no-store"), ("X-Content-Type-Options", "nosniff"))


@dataclass
class _PendingLogin:
    # None once it has ended, so that the PKCE verifier and the client's secret leave memory.
    attempt: tuple[Issuer, AuthorizationRequest, _OnTokens] | None
    path: str  # of the redirect
    failure: str | None = None
    redeeming: anyio.Lock = field(default_factory=anyio.Lock)
    ended: anyio.Event = field(default_factory=anyio.Event)
    port_free: anyio.Event = field(default_factory=anyio.Event)

    def end(self, failure: str | None = None) -> None:
        self.attempt, self.failure = None, failure
        self.ended.set()


class SignIn:
    """At most one login is pending. Its redirect comes to a listener on loopback, or is pasted (`manual`).

    Messages tell the user to run `command`, and call the redirect's address `redirect_label`.
    """

    def __init__(self, tasks: TaskGroup, command: str, redirect_label: str) -> None:
        self._tasks = tasks
        self._command = command
        self._redirect_label = redirect_label
        self._beginning = anyio.Lock()
        self._latest: _PendingLogin | None = None

    def status(self) -> Json:
        """`lastError` tells that the latest attempt failed, even if an older login is still in use."""
        latest = self._latest
        failure = {"lastError": latest.failure} if latest and latest.failure else {}
        return {"pending": latest is not None and not latest.ended.is_set(), **failure}

    def cancel(self) -> None:
        """End the pending login, if there is one, and clear `lastError`."""
        if self._latest:
            self._latest.end()

    async def begin(self, issuer: Issuer, redirect_uri: str, manual: bool, on_tokens: _OnTokens) -> str:
        """The URL to open. A client with no id is registered first, once the redirect's port is known."""
        redirect, listener = urlsplit(redirect_uri), None
        with ExitStack() as on_failure:
            if redirect.port == 0:
                listener = None if manual else on_failure.enter_context(self._listen(redirect))
                redirect_uri = _with_real_port(redirect, listener)
            try:
                if issuer.settings.client_id is None:
                    issuer = await issuer.register(redirect_uri)
                request = await issuer.begin(redirect_uri)
            except IssuerUnavailable as error:
                raise Refusal(502, "issuer_unreachable", f"The login cannot start: {error}.") from None
            async with self._beginning:
                self.cancel()
                if self._latest:
                    await self._latest.port_free.wait()
                if not (manual or listener):
                    listener = self._listen(redirect)
                self._latest = _PendingLogin((issuer, request, on_tokens), redirect.path or "/")
                self._tasks.start_soon(self._run, self._latest, listener)
                on_failure.pop_all()
        return request.url

    async def complete(self, redirect_url: str) -> None:
        """A redirect that is not this login's, or an issuer that is down, leaves the login pending."""
        if (pending := self._latest) is None:
            raise self._none_pending()
        async with pending.redeeming:  # a code works once, and a browser may ask twice
            if pending.attempt is None:
                raise self._none_pending()
            issuer, request, on_tokens = pending.attempt
            try:
                credential = await issuer.redeem(request, request.read_redirect(redirect_url))
            except IssuerUnavailable as error:
                raise Refusal(502, "issuer_unreachable", f"The login is not finished: {error}.") from None
            except OAuthError as error:
                log.warning("login.refused", cause=str(error))
                failure = f"The login failed, since {error}."
                pending.end(failure)
                raise Refusal(400, "login_refused", failure) from None
            if pending.ended.is_set():  # a logout or another login came meanwhile
                raise self._none_pending()
            await on_tokens(issuer, credential)
            pending.end()

    def _none_pending(self) -> Refusal:
        return invalid(f"No login is waiting for a redirectUrl: run `{self._command}` again.")

    def _listen(self, redirect: SplitResult) -> socket.socket:
        at = Origin.of(redirect.geturl())
        if redirect.port == 0:  # which Origin reads as the scheme's default
            at = at._replace(port=0)
        try:
            return tcp.listen(at.host, at.port)
        except OSError as error:
            cause = tcp.why_not_listening(error)
            raise invalid(
                f"The redirect cannot be received at {at.authority} ({cause}): "
                f"use `{self._command} --manual`, or change {self._redirect_label}."
            ) from None

    async def _run(self, pending: _PendingLogin, listener: socket.socket | None) -> None:
        await contain("login.sign_in", partial(self._wait_for_redirect, pending, listener))
        if not pending.ended.is_set():  # only a crash leaves it so
            pending.end("The login could not go on; the Runtime's log has the diagnostics.")
        if listener:
            listener.close()
        pending.port_free.set()

    async def _wait_for_redirect(self, pending: _PendingLogin, listener: socket.socket | None) -> None:
        server = Acceptor(partial(self._answer_browser, pending.path))
        async with anyio.create_task_group() as tasks:
            if listener:
                tasks.start_soon(server.serve, listener)
            with anyio.move_on_after(PENDING_SECONDS):
                await pending.ended.wait()
            if not pending.ended.is_set():
                pending.end(f"The login was not finished within {PENDING_SECONDS // 60} minutes.")
            server.close()

    async def _answer_browser(self, path: str, request: Request) -> Response:
        if request.method != "GET" or request.path != path:
            return _page(404, "There is nothing here.")
        try:
            await self.complete(f"?{request.query}")
        except WispError as error:
            return _page(error.status if isinstance(error, Refusal) else 500, str(error))
        return _page(200, "Wisp is logged in. You can close this page.")


def is_redirect_uri(uri: str) -> bool:
    """Whether Wisp can listen at `uri`: it is http on loopback."""
    return is_secure(uri) and urlsplit(uri).scheme == "http"


def _with_real_port(redirect: SplitResult, listener: socket.socket | None) -> str:
    # A manual login listens nowhere, and its browser may be elsewhere: any unassigned port will do.
    port = listener.getsockname()[1] if listener else random.choice(DYNAMIC_PORTS)
    host = redirect.netloc.rpartition(":")[0]
    return redirect._replace(netloc=f"{host}:{port}").geturl()


def _page(status: int, sentence: str) -> Response:
    return Response(status, f"{sentence}\n".encode(), "text/plain; charset=utf-8", _PAGE_HEADERS)
