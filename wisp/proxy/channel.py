"""The one door to the model: the login, the attestation gate, retries, and the Runtime's five states.

A request needs a Route, and gets one only from `_send`. So the gate is asked at every attempt.
"""

import random
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Protocol, TypeVar

import anyio

from wisp import jsontext, log, metrics
from wisp.config import Config
from wisp.failures import Reason, RunFailure, WispError
from wisp.http.client import Client
from wisp.jsontext import Json
from wisp.proxy import catalog, exchange
from wisp.proxy.attestation import mode
from wisp.proxy.catalog import Catalog, Model
from wisp.proxy.errors import ProxyError
from wisp.proxy.exchange import Route
from wisp.proxy.login import Login
from wisp.proxy.stream import Reply
from wisp.records import State

if TYPE_CHECKING:
    from wisp.proxy.local import LocalModel, Served

T = TypeVar("T")

FIRST_PROBE_SECONDS, LAST_PROBE_SECONDS = 0.25, 15.0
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
        self._local: LocalModel | None = None
        if config.local_model:
            from wisp.proxy import local

            self._local = local.LocalModel(config)
        self._served: Served | None = None
        self.catalog: Catalog | None = None
        self._fault: RunFailure | None = None
        self._refused_for: str | None = None
        self._probed = anyio.Event()
        self._probe_soon = anyio.Event()
        self._logged_state = State.BOOTING
        login.on_change = self._login_changed
        # The request for a quote is the one that cannot wait for the gate. It holds nothing but a nonce.
        self.attestor = mode.attestor_for(config, client, partial(self._with_login, "quote"))
        if self.attestor:
            self.attestor.on_attested = self._attested

    @property
    def state(self) -> State:
        if self._login.missing or not (self._config.proxy_url or self._local):
            return State.LOGIN_REQUIRED
        if self._blackout:
            return State.ATTESTATION_FAILED
        if self._fault:
            return State.PROXY_FAILED
        return State.READY if self._probed.is_set() else State.BOOTING

    @property
    def fault(self) -> RunFailure | None:
        """Why the state is neither `ready` nor `booting`."""
        if not (self._config.proxy_url or self._local):
            return RunFailure(Reason.NOT_ENTITLED, "no proxy is configured: set proxyUrl or localModel")
        if self._login.missing:
            return RunFailure(Reason.NOT_ENTITLED, "the proxy needs a login: run `wisp login`")
        return self._blackout or self._fault

    @property
    def _blackout(self) -> RunFailure | None:
        return self.attestor.blackout if self.attestor else None

    async def choose(self, preference: str | None) -> Model:
        """The model for a Run. Waits through `booting`, which a stored rejection may hide."""
        while self.state in (State.BOOTING, State.ATTESTATION_FAILED) and not self._probed.is_set():
            await self._probed.wait()
        self._require_login()
        if not (self.catalog or preference or self._config.model):
            await self._with_retries(self._fetch_catalog)
        return (self.catalog or Catalog(self._config, {})).choose(preference)

    async def complete(
        self, model: Model, messages: str, tools: str = "", listener: Listener | None = None
    ) -> Reply:
        """Ask the model. `messages` and `tools` are JSON objects joined by commas. Raises RunFailure."""
        fields: Json = {"model": model.id, "stream": True, "stream_options": {"include_usage": True}}
        fields |= self._config.model_params
        if not tools:  # providers refuse these without tools
            fields |= {"tool_choice": None, "parallel_tool_calls": None}
        head = jsontext.dumps({name: value for name, value in fields.items() if value is not None})[:-1]
        tail = f',"tools":[{tools}]' if tools else ""
        body = f'{head},"messages":[{messages}]{tail}}}'.encode()
        stall, say = self._config.llm_stall_timeout_ms / 1000, listener.say if listener else _ignore

        async def attempt(route: Route) -> Reply:
            self._require_login()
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
            reply = await self._with_retries(lambda: self._send("chat", attempt, model.id))
        except RunFailure as failure:
            if failure.reason in (Reason.NETWORK, Reason.SERVER_ERROR):
                self._probe_soon.set()
            raise
        if self._fault:
            self._probe_soon.set()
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
            self._settle(None if self._blackout else failure)
            self._probe_soon.set()

    async def attest(self) -> None:
        """Attest now, and let the state catch up with the verdict."""
        if self.attestor:
            await self.attestor.refresh()
            if self.attestor.gate.open and self.state is not State.READY:
                await self.probe()

    async def run(self) -> None:
        """Keep the state true, for as long as the Runtime lives."""
        async with anyio.create_task_group() as tasks:
            if self._local:
                tasks.start_soon(self._keep_serving, self._local)
            if self.attestor:
                tasks.start_soon(self.attestor.run)
            pause = FIRST_PROBE_SECONDS
            while True:
                await self.probe()
                self._probe_soon = anyio.Event()
                self._log_state()
                if self.state is State.READY:
                    pause = FIRST_PROBE_SECONDS
                    await self._probe_soon.wait()
                else:
                    with anyio.move_on_after(pause):
                        await self._probe_soon.wait()
                    pause = min(2 * pause, LAST_PROBE_SECONDS)

    async def _keep_serving(self, local: "LocalModel") -> None:
        pause = FIRST_PROBE_SECONDS
        while True:
            began, cause = time.monotonic(), "the embedded model's process ended"
            try:
                async with local.serve() as self._served:
                    self._probe_soon.set()
                    await self._served.wait()
            except WispError as error:
                cause = str(error).rstrip(".")
            self._served = None
            self._settle(RunFailure(Reason.NETWORK, cause))
            steady = time.monotonic() - began > 4 * LAST_PROBE_SECONDS
            pause = FIRST_PROBE_SECONDS if steady else min(2 * pause, LAST_PROBE_SECONDS)
            await anyio.sleep(pause)

    async def _fetch_catalog(self) -> None:
        windows = catalog.parse(await self._send("catalog", partial(exchange.fetch, self._client, "/models")))
        self.catalog = Catalog(self._config, windows, not self._served or self._served.supports_tools)
        self._settle(None)

    async def _with_retries(self, attempt: Callable[[], Awaitable[T]]) -> T:
        retries = 0
        while True:
            try:
                return await attempt()
            except ProxyError as error:
                log.warning("proxy.request_failed", reason=error.reason, detail=error.detail, retries=retries)
                if not error.passing or retries >= self._config.llm_max_retries:
                    raise
                backoff = min(
                    self._config.llm_retry_base_ms / 1000 * 2 ** min(retries, 30), MAX_BACKOFF_SECONDS
                )
                pause = max(error.wait, backoff * random.uniform(0.75, 1.25))
            await anyio.sleep(pause)
            retries += 1

    async def _send(
        self, purpose: str, attempt: Callable[[Route], Awaitable[T]], model: str | None = None
    ) -> T:
        if self.attestor:
            attempt = partial(self.attestor.guard, attempt, model)
        return await self._with_login(purpose, attempt)

    async def _with_login(
        self, purpose: str, attempt: Callable[[Route], Awaitable[T]], refreshed: bool = False
    ) -> T:
        """Make an attempt, and after a 401 one more, if there is a fresher token."""
        if self._served:
            return await attempt(Route(self._served.url, {"authorization": f"Bearer {self._served.key}"}))
        if not self._config.proxy_url:
            raise ProxyError(
                Reason.NETWORK, self._fault.detail if self._fault else "the embedded model is loading"
            )
        token = await self._login.token()
        if token is None and self._config.require_login:
            self._require_login()
        try:
            result = await attempt(
                Route(self._config.proxy_url, {"authorization": f"Bearer {token}"} if token else {})
            )
        except ProxyError as error:
            if error.status != 401:
                raise
            if not refreshed and await self._login.refused(token):
                return await self._with_login(purpose, attempt, refreshed=True)
            self._login.lost(token)
            self._refused_for = purpose
            self._probe_soon.set()
            raise
        if purpose == self._refused_for:  # some catalogs are public, and prove nothing about a login
            self._login.accepted()
        return result

    def _require_login(self) -> None:
        if self.state is State.LOGIN_REQUIRED and (fault := self.fault):
            raise fault

    def _login_changed(self) -> None:
        if not self._login.missing:  # what the proxy said to the last login no longer counts
            self._boot_again()
            if self.attestor and not self.attestor.gate.open:
                self.attestor.wake()
        self._log_state()

    def _attested(self, silence: RunFailure | None) -> None:
        if self._blackout:  # the proxy answers, so its verdict is all that is wrong with it
            self._settle(None)
        elif silence:
            if not self._fault:
                self._probe_soon.set()
            self._settle(silence)
        elif not (self.catalog or self._fault):
            self._boot_again()
        self._log_state()

    def _boot_again(self) -> None:
        self._fault = None
        self._probed.set()
        self._probed = anyio.Event()
        self._probe_soon.set()

    def _settle(self, fault: RunFailure | None) -> None:
        self._fault = fault
        self._probed.set()
        self._log_state()

    def _log_state(self) -> None:
        if self.state is not self._logged_state:
            self._logged_state = self.state
            log.info("runtime.state", state=self.state, detail=self.fault.detail if self.fault else None)


def _ignore(_: str) -> None:
    pass
