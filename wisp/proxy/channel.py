"""The one door to the model: the login, the attestation gate and retries.

A request needs a Route, and gets one only from `_send`. So the gate is asked at every attempt.
"""

import random
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Protocol, TypeVar

import anyio

from wisp import log, metrics
from wisp.config import Config
from wisp.failures import Reason, RunFailure, WispError
from wisp.http.client import Client
from wisp.proxy import catalog, exchange
from wisp.proxy.attestation import mode
from wisp.proxy.catalog import Catalog, Model
from wisp.proxy.errors import ProxyError
from wisp.proxy.exchange import Route
from wisp.proxy.login import Login
from wisp.proxy.monitor import FIRST_PAUSE, LAST_PAUSE, Monitor
from wisp.proxy.stream import Reply
from wisp.records import State

if TYPE_CHECKING:
    from wisp.proxy.local import LocalModel, Served

T = TypeVar("T")
Sender = Callable[[Route], Awaitable[T]]  # one attempt at one request

MAX_BACKOFF_SECONDS = 30


class Listener(Protocol):
    """Hears an answer as it is written."""

    def say(self, text: str) -> None: ...

    def take_back(self) -> None:
        """The attempt failed, and what it said does not count."""


class Channel:
    def __init__(self, config: Config, client: Client, login: Login) -> None:
        self._config = config
        self._client = client
        self._login = login
        self._refused_for: str | None = None  # the kind of request that last got a 401
        self._local: LocalModel | None = None
        self._served: Served | None = None
        if config.local_model:
            from wisp.proxy import local

            self._local = local.LocalModel(config)
        self.catalog: Catalog | None = None
        # The request for a quote is the one that cannot wait for the gate. It holds nothing but a nonce.
        self.attestor = mode.attestor_for(config, client, partial(self._with_login, "quote"))
        self.monitor = Monitor(config, login, self.attestor)

    async def run(self) -> None:
        """Keep the state true, for as long as the Runtime lives."""
        async with anyio.create_task_group() as tasks:
            if self._local:
                tasks.start_soon(self._keep_serving, self._local)
            if self.attestor:
                tasks.start_soon(self.attestor.run)
            await self.monitor.run(self.probe)

    async def choose(self, preference: str | None) -> Model:
        """The model for a Run. Raises RunFailure."""
        await self.monitor.booted()
        self.monitor.require_login()
        if not (self.catalog or preference or self._config.model):
            await self._with_retries(self._fetch_catalog)
        return (self.catalog or Catalog(self._config, {})).choose(preference)

    async def complete(
        self, model: Model, messages: str, tools: str = "", listener: Listener | None = None
    ) -> Reply:
        """Ask the model. `messages` and `tools` are JSON objects joined by commas. Raises RunFailure."""
        body = exchange.request_body(model.id, self._config.model_params, messages, tools)
        stall, say = self._config.llm_stall_timeout_ms / 1000, listener.say if listener else _ignore

        async def attempt(route: Route) -> Reply:
            self.monitor.require_login()
            began = time.monotonic()
            try:
                return await exchange.complete(self._client, route, body, stall, say)
            except BaseException:
                if listener:
                    listener.take_back()
                raise
            finally:
                metrics.MODEL_SECONDS.observe(time.monotonic() - began)

        try:
            reply = await self._with_retries(partial(self._send, "chat", attempt, model.id))
        except RunFailure as failure:
            if failure.reason in (Reason.NETWORK, Reason.SERVER_ERROR):
                self.monitor.probe_soon()
            raise
        if self.monitor.proxy_fault:
            self.monitor.probe_soon()
        metrics.TOKENS.add("input", amount=reply.input_tokens)
        metrics.TOKENS.add("output", amount=reply.output_tokens)
        return reply

    async def probe(self) -> None:
        """Fetch the catalog now, and let the result decide the state."""
        if not (self._config.proxy_url or self._served):
            return
        try:
            await self._fetch_catalog()
        except RunFailure as failure:
            self.monitor.found_down(failure)
            self.monitor.probe_soon()

    async def attest(self) -> None:
        """Attest now, and let the state catch up with the verdict."""
        if self.attestor:
            await self.attestor.refresh()
            if self.attestor.gate.open and self.monitor.state is not State.READY:
                await self.probe()

    async def _keep_serving(self, local: "LocalModel") -> None:
        pause = FIRST_PAUSE
        while True:
            began, cause = time.monotonic(), "the embedded model's process ended"
            try:
                async with local.serve() as self._served:
                    self.monitor.probe_soon()
                    await self._served.wait()
            except WispError as error:
                cause = str(error).rstrip(".")
            self._served = None
            self.monitor.found_down(RunFailure(Reason.NETWORK, cause))
            steady = time.monotonic() - began > 4 * LAST_PAUSE
            pause = FIRST_PAUSE if steady else min(2 * pause, LAST_PAUSE)
            await anyio.sleep(pause)

    async def _fetch_catalog(self) -> None:
        windows = catalog.parse(await self._send("catalog", partial(exchange.fetch, self._client, "/models")))
        self.catalog = Catalog(self._config, windows, not self._served or self._served.supports_tools)
        self.monitor.found_up()

    async def _with_retries(self, attempt: Callable[[], Awaitable[T]]) -> T:
        retries, backoff = 0, self._config.llm_retry_base_ms / 1000
        while True:
            try:
                return await attempt()
            except ProxyError as error:
                log.warning("proxy.request_failed", reason=error.reason, detail=error.detail, retries=retries)
                if not error.passing or retries >= self._config.llm_max_retries:
                    raise
                backoff = min(backoff, MAX_BACKOFF_SECONDS)
                pause = max(error.wait, backoff * random.uniform(0.75, 1.25))
            await anyio.sleep(pause)
            retries, backoff = retries + 1, 2 * backoff

    async def _send(self, purpose: str, attempt: Sender[T], model: str | None = None) -> T:
        if self.attestor:
            attempt = partial(self.attestor.guard, attempt, model)
        return await self._with_login(purpose, attempt)

    async def _with_login(self, purpose: str, attempt: Sender[T], refreshed: bool = False) -> T:
        """Make an attempt, and after a 401 one more, if there is a fresher token."""
        if self._served:
            return await attempt(_route(self._served.url, self._served.key))
        if not self._config.proxy_url:
            fault = self.monitor.proxy_fault
            raise ProxyError(Reason.NETWORK, fault.detail if fault else "the embedded model is loading")
        token = await self._login.token()
        if token is None and self._config.require_login:
            self.monitor.require_login()
        try:
            result = await attempt(_route(self._config.proxy_url, token))
        except ProxyError as error:
            if error.status != 401:
                raise
            if not refreshed and await self._login.refused(token):
                return await self._with_login(purpose, attempt, refreshed=True)
            self._login.lost(token)
            self._refused_for = purpose
            self.monitor.probe_soon()
            raise
        if purpose == self._refused_for:  # some catalogs are public, and prove nothing about a login
            self._login.accepted()
        return result


def _route(url: str, token: str | None) -> Route:
    return Route(url, {"authorization": f"Bearer {token}"} if token else {})


def _ignore(_: str) -> None:
    pass
