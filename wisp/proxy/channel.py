"""The one door to the model. `_send` is its list of steps: the login, the gate, the exchange, retries.

Nothing can be sent to the proxy without a Route, and each starts in `_send`. So no request, and no retry of
one, can skip a step. Requests and replies are typed here, and `wire/` turns them into a provider's format.
"""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from math import inf
from typing import Protocol, TypeVar

import anyio

from wisp import log, metrics
from wisp.concurrency.tasks import backoff
from wisp.config import Config
from wisp.failures import Blame, ProxyError, Reason, RunFailure
from wisp.http.client import Client
from wisp.proxy import exchange
from wisp.proxy.attestation import mode
from wisp.proxy.attestation.ledger import Ledger
from wisp.proxy.exchange import Route, TextListener
from wisp.proxy.login import Login
from wisp.proxy.monitor import Catalog, Monitor
from wisp.proxy.providers import PROVIDERS, listed_as, quirks_at
from wisp.proxy.wire import api as wire
from wisp.proxy.wire import catalog, errors, ollama
from wisp.proxy.wire.parser import AnswerParser
from wisp.proxy.wire.request import Rendered, Workaround
from wisp.records.model import Finish, Limits, Model, ModelRequest, Price, Reply, Usage
from wisp.records.states import State
from wisp.text.jsontext import Json

T = TypeVar("T")

MAX_BACKOFF_SECONDS = 30
MAX_CATALOG_PAGES = 10
KEY_TRIAL_SECONDS = 10
MODEL_LOAD_SECONDS = 300  # as long as Ollama itself waits


class Listener(TextListener, Protocol):
    """Follows each attempt at a request."""

    def on_attempt(self) -> None:
        """One is about to be sent. Raises RunFailure to stop it."""

    def on_usage(self, request: ModelRequest, stated: Usage, unstated_chars: int) -> None:
        """The attempt has ended, in any way, and the model may have worked on it."""


@dataclass(frozen=True, repr=False)
class Endpoint:
    url: str
    key: str | None = None  # sent in place of the login
    supports_tools: bool = True


class _Purpose(Enum):
    COMPLETION = auto()
    CATALOG = auto()
    QUOTE = auto()


class Channel:
    def __init__(self, config: Config, client: Client, login: Login, ledger: Ledger) -> None:
        self.config = config
        self._client = client
        self.login = login
        self._api = wire.load(config.proxy_api)
        self._quirks = quirks_at(config.proxy_url)
        self._workarounds: dict[str, frozenset[str]] = {}  # by model, those that it has turned out to need
        self._learnt_windows: dict[str, int | None] = {}
        self._extra_headers = {name.lower(): value for name, value in config.proxy_headers.items()}
        self._endpoint = Endpoint(config.proxy_url) if config.proxy_url else None
        self._last_unauthorized: _Purpose | None = None
        self.attestor = mode.attestor_for(config, client, ledger, partial(self._send, _Purpose.QUOTE))
        self.monitor = Monitor(config, login, self.attestor)

    async def choose(self, preference: str | None, params: Json | None = None) -> Model:
        """The model for a Run, whose modelParams may set its limit on output. Raises RunFailure."""
        await self.monitor.wait_until_booted()
        if not self.login.admit_trial():
            self.monitor.require_login()
        if not (self.monitor.catalog or preference or self.config.model):
            self.monitor.report_up(await self._send(_Purpose.CATALOG, self._fetch_catalog, retry=True))
        known = self.monitor.catalog or self._catalog({})
        if known.is_ollama:  # asked for each Run, since it may have been started again with another window
            name = known.choose(preference, params).id
            ask = partial(self._ask_ollama, name)
            window = await self._send(_Purpose.CATALOG, ask, model=name, retry=True)
            self._learnt_windows[known.listed(name)] = window
        return known.choose(preference, params)

    def price_of(self, model: str) -> Price | None:
        prices = self.config.model_prices
        other_spellings = (name for name in prices if listed_as(name, [model]))
        named = model if model in prices else next(other_spellings, None)
        if named is None:
            return None
        price = prices[named]
        return Price(price["input"], price.get("cachedInput", price["input"]), price["output"])

    def is_unpriced(self, preference: str | None) -> bool:
        """False too while it is not known which model a Run would get."""
        name = preference or (self.monitor.catalog or self._catalog({})).default
        return bool(name and not self.price_of(name))

    async def complete(self, request: ModelRequest, listener: Listener | None = None) -> Reply:
        """Ask the model. Raises RunFailure."""
        try:
            reply = await self._complete(request, listener)
        except RunFailure as failure:
            if failure.reason in (Reason.NETWORK, Reason.SERVER_ERROR):
                self.monitor.probe_soon()
            raise
        if self.monitor.proxy_error:  # it is evidently back
            self.monitor.probe_soon()
        return reply

    async def _complete(self, request: ModelRequest, listener: Listener | None) -> Reply:
        """Send the request, and again in another form for as long as the errors ask for a new one."""
        workarounds = self._workarounds.get(request.model, frozenset())
        while True:
            attempt = partial(
                self._stream, request, self._api.render(request, workarounds, self._quirks), listener
            )
            try:
                reply = await self._send(_Purpose.COMPLETION, attempt, model=request.model, retry=True)
            except ProxyError as error:
                if error.blame is Blame.CALL:
                    return Reply("", (), None, Finish.BAD_CALL, request.model, Usage())
                if (
                    error.blame is Blame.OUTPUT
                    and error.limit
                    and error.limit < (request.output_limit or inf)
                ):
                    request = request._replace(output_limit=error.limit)
                elif error.workaround and error.workaround not in workarounds:
                    workarounds |= {error.workaround}
                else:
                    error.tool = errors.blamed_tool(error, request.tools)
                    raise
            else:
                if workarounds:  # stale reasoning is one Session's trouble, and says nothing of the model
                    self._workarounds[request.model] = workarounds - {Workaround.NO_OLD_REASONING}
                return reply

    async def _send(
        self,
        purpose: _Purpose,
        attempt: Callable[[Route], Awaitable[T]],
        *,
        model: str | None = None,
        retry: bool = False,
        candidate: str | None = None,  # a key to try in place of the login, of which it proves nothing
    ) -> T:
        retries, refreshed, token = 0, False, None
        while True:
            try:
                # 1. The login.
                endpoint = self._require_endpoint()
                token = candidate or endpoint.key or await self._token()
                route = Route(endpoint.url, self._api.headers(token) | self._extra_headers)

                # 2. The gate. A request for a quote is what opens it, and carries nothing but a nonce.
                gate = None if purpose is _Purpose.QUOTE else self.attestor

                # 3. The exchange, which watches for a stall and gives each failure its reason.
                result = await (gate.guard(attempt, model, route) if gate else attempt(route))
            except ProxyError as error:
                if token and (said := error.diagnostics):  # some proxies quote the key that they refuse
                    error.diagnostics = said._replace(body=said.body.replace(token, "***"))

                # 4. After a 401, one more try if there is a fresher token.
                if error.status == 401 and self.config.proxy_url and not candidate:
                    if not refreshed and await self.login.refused(token):
                        refreshed = True
                        continue
                    self._lose_login(token, purpose)

                # 5. Retries.
                if not retry:
                    raise
                log.warning("proxy.request_failed", reason=error.reason, detail=error.detail, retries=retries)
                if not error.retryable or retries >= self.config.llm_max_retries:
                    raise
                retries, refreshed = retries + 1, False
                await anyio.sleep(self._pause(error, retries))
            else:
                # Some catalogs need no login, so their success does not clear another request's 401.
                if purpose in (self._last_unauthorized, _Purpose.COMPLETION) and not candidate:
                    self.login.accepted()
                return result

    def _pause(self, error: ProxyError, failures: int) -> float:
        first = self.config.llm_retry_base_ms / 1000
        if error.is_busy and not error.retry_after:  # by default 2, 10 and 50 s, as rates are by the minute
            return backoff(failures, 4 * first, ProxyError.MAX_RETRY_AFTER, 0.1, factor=5)
        return max(error.retry_after, backoff(failures, first, MAX_BACKOFF_SECONDS, 0.25))

    def _require_endpoint(self) -> Endpoint:
        if self._endpoint is None:
            cause = self.monitor.proxy_error
            raise ProxyError(Reason.NETWORK, cause.detail if cause else "the embedded model is loading")
        return self._endpoint

    async def _token(self) -> str | None:
        token = await self.login.token()
        if token is None and self.config.require_login:
            self.monitor.require_login()
        return token

    def _lose_login(self, token: str | None, purpose: _Purpose) -> None:
        self.login.lost(token)
        self._last_unauthorized = purpose
        self.monitor.probe_soon()

    # What `_send` can be given as an attempt.

    async def _stream(
        self, request: ModelRequest, rendered: Rendered, listener: Listener | None, route: Route
    ) -> Reply:
        if not self.login.admit_trial():
            self.monitor.require_login()  # a logout may have come while this waited at the gate
        url, body, parser = route.url + self._api.PATH, rendered.body, self._api.parser(request, rendered)
        stall_seconds, began = self.config.llm_stall_timeout_ms / 1000, time.monotonic()
        if listener:
            listener.on_attempt()
        was_turned_away = False
        try:
            return await exchange.complete(self._client, url, route, body, parser, stall_seconds, listener)
        except BaseException as error:
            was_turned_away = isinstance(error, ProxyError) and not _may_have_worked(error, parser)
            if listener and isinstance(error, Exception):  # a cancel may keep the text
                listener.on_reset()
            raise
        finally:
            if listener and not was_turned_away:
                listener.on_usage(request, *parser.usage_so_far())
            metrics.MODEL_SECONDS.observe(time.monotonic() - began)

    async def _fetch_catalog(self, route: Route, key: str | None = None) -> Catalog:
        try:
            return await self._fetch_pages(route)
        except ProxyError as error:
            if error.workaround != Workaround.ANTHROPIC_HEADERS:
                raise
        headers = route.headers | wire.load("messages").headers(key or await self.login.token())
        return await self._fetch_pages(route._replace(headers=headers))

    async def _fetch_pages(self, route: Route) -> Catalog:
        page = catalog.Page({}, catalog.PATH)
        models: dict[str, Limits] = {}
        for _ in range(MAX_CATALOG_PAGES):
            if page.next_path:
                page = catalog.parse(await exchange.fetch(self._client, page.next_path, route))
                models |= page.models
        return self._catalog(models, page.is_ollama)

    async def _ask_ollama(self, model: str, route: Route) -> int | None:
        """The model's window. It is loaded even if it is listed, as another client may have set that one."""
        root, body = route._replace(url=route.url.removesuffix("/v1")), ollama.load_request(model)
        try:
            await exchange.fetch(self._client, ollama.LOAD_PATH, root, body, MODEL_LOAD_SECONDS)
            return ollama.window(await exchange.fetch(self._client, ollama.LOADED_PATH, root), model)
        except ProxyError as error:
            if not error.status:
                raise
            return None  # a gateway may pass only /v1, and the completion will report any other trouble

    def _catalog(self, models: dict[str, Limits], is_ollama: bool = False) -> Catalog:
        is_ollama |= self.config.proxy_url == PROVIDERS["ollama"].url
        supports_tools = self._endpoint is None or self._endpoint.supports_tools
        return Catalog(self.config, models, supports_tools, self._api, is_ollama, self._learnt_windows)

    # Keeping the state true.

    def attach(self, endpoint: Endpoint) -> None:
        """Send to a server that the Runtime has started itself, in place of `proxyUrl`."""
        self._endpoint = endpoint
        self.monitor.probe_soon()

    def detach(self, cause: str) -> None:
        self._endpoint = None
        self.monitor.report_down(RunFailure(Reason.NETWORK, cause))

    async def probe(self) -> None:
        """Fetch the catalog now, and let the result decide the state."""
        if self._endpoint is None:
            return
        try:
            self.monitor.report_up(await self._send(_Purpose.CATALOG, self._fetch_catalog))
        except RunFailure as failure:
            self.monitor.report_down(failure)
            self.monitor.probe_soon()

    async def refuses(self, key: str) -> bool:
        """Whether the proxy says the key is wrong. One that is down or behind a shut gate does not."""
        if self.attestor and not self.attestor.gate.open:
            return False
        try:
            with anyio.move_on_after(KEY_TRIAL_SECONDS):
                await self._send(_Purpose.CATALOG, partial(self._fetch_catalog, key=key), candidate=key)
        except RunFailure as failure:
            return isinstance(failure, ProxyError) and failure.status == 401
        return False

    async def attest(self) -> None:
        """Attest now. If that opens the gate, probe, so that the state is right when this returns."""
        if self.attestor:
            await self.attestor.refresh()
            if self.attestor.gate.open and self.monitor.state is not State.READY:
                await self.probe()


def _may_have_worked(error: ProxyError, parser: AnswerParser) -> bool:
    """Providers charge nothing for a request that they refuse, or that never arrives."""
    is_silent_work = error.reason is Reason.STREAM_STALLED or error.blame is Blame.CALL
    return is_silent_work or parser.usage_so_far() != (Usage(), 0)
