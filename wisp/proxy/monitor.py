"""What is known of the proxy: the Runtime's state, and the catalog of models.

Both come from probes, which fetch the catalog. The state is not stored but worked out when it is asked for,
from the login, the attestation gate and the last probe, so it cannot fall behind them.
"""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, NamedTuple

import anyio

from wisp import log
from wisp.concurrency.tasks import backoff, contain
from wisp.config import Config
from wisp.failures import Reason, RunFailure
from wisp.proxy.login import Login
from wisp.proxy.providers import listed_as, quirks_at
from wisp.proxy.wire.api import Api
from wisp.records.model import Limits, Model
from wisp.records.states import State
from wisp.text.jsontext import Json

if TYPE_CHECKING:
    from wisp.proxy.attestation.attestor import Attestor

GUESSED_WINDOW = 131072


class Catalog(NamedTuple):
    config: Config
    limits: dict[str, Limits]  # by model
    supports_tools: bool
    api: Api
    is_ollama: bool
    learnt_windows: dict[str, int | None]  # by model, what Ollama last said

    @property
    def default(self) -> str | None:
        return self.config.model or (next(iter(self.limits)) if len(self.limits) == 1 else None)

    @property
    def models(self) -> list[Model]:
        return [self.choose(name) for name in sorted(self.limits)]

    def choose(self, preference: str | None, params: Json | None = None) -> Model:
        """A model that the catalog does not list is still asked for, since some catalogs are incomplete."""
        name = preference or self.default
        if not name:
            advice = "set `model` to one of `wisp models` with `wisp use --model`, or send modelPreference"
            raise RunFailure(Reason.NOT_ENTITLED, f"the proxy offers {len(self.limits)} models: {advice}")
        stated = self.limits.get(self.listed(name), Limits())
        known = self.config.context_window_tokens or stated.window
        if learnt := self.learnt_windows.get(self.listed(name)):
            known = min(known or learnt, learnt)  # no setting of Wisp's makes Ollama read more
        window = known or GUESSED_WINDOW
        quirks = quirks_at(self.config.proxy_url)
        output_limit = self.api.output_limit(
            params or self.config.model_params, window, stated.output, quirks
        )
        return Model(name, window, not known, self.supports_tools, output_limit, self.is_ollama)

    def listed(self, name: str) -> str:
        return listed_as(name, self.limits) or name


class Monitor:
    def __init__(self, config: Config, login: Login, attestor: "Attestor | None") -> None:
        self.catalog: Catalog | None = None  # the last one that was fetched
        self.proxy_error: RunFailure | None = None  # what the last probe found
        self._has_proxy = bool(config.proxy_url or config.local_model)
        self._login = login
        self._attestor = attestor
        self._probed = anyio.Event()
        self._probe_wanted = anyio.Event()
        self._logged_state = State.BOOTING
        login.watchers.add(self)
        if attestor:
            attestor.on_attested = self._attested

    @property
    def state(self) -> State:
        if self._login.missing or not self._has_proxy:
            return State.LOGIN_REQUIRED
        if self._blackout:
            return State.ATTESTATION_FAILED
        if self.proxy_error:
            return State.PROXY_FAILED
        return State.READY if self._probed.is_set() else State.BOOTING

    @property
    def error(self) -> RunFailure | None:
        """Why the state is neither `ready` nor `booting`."""
        return self._login_error() or self._blackout or self.proxy_error

    @property
    def _blackout(self) -> RunFailure | None:
        return self._attestor.blackout if self._attestor else None

    def _login_error(self) -> RunFailure | None:
        if not self._has_proxy:
            return RunFailure(Reason.NOT_ENTITLED, "no proxy is configured: set proxyUrl or localModel")
        if self._login.missing:
            return RunFailure(Reason.NOT_ENTITLED, "the proxy needs a login: run `wisp login`")
        return None

    def require_login(self) -> None:
        if error := self._login_error():
            raise error

    async def wait_until_booted(self) -> None:
        """Wait for the first probe. Until then, a stored rejection shows as `attestation_failed`."""
        while not self._probed.is_set() and self.state in (State.BOOTING, State.ATTESTATION_FAILED):
            await self._probed.wait()

    async def run(self, probe: Callable[[], Awaitable[None]]) -> None:
        """Probe when asked to, and at growing intervals while the state is not `ready`."""
        failures = 0
        while True:
            if not await contain("probe", probe):  # or Runs would wait through `booting` for ever
                self.report_down(RunFailure(Reason.INTERNAL))
            self._probe_wanted = anyio.Event()
            self._log_state()
            failures = 0 if self.state is State.READY else failures + 1
            with anyio.move_on_after(backoff(failures) if failures else None):
                await self._probe_wanted.wait()

    def probe_soon(self) -> None:
        self._probe_wanted.set()

    def report_up(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self._finish_probe(None)

    def report_down(self, error: RunFailure) -> None:
        self._finish_probe(None if self._blackout else error)  # behind a shut gate, the proxy was never asked

    def login_changed(self) -> None:
        if not self._login.missing:  # the last probe used another login, so its result no longer counts
            self._boot_again()
            if self._attestor and not self._attestor.gate.open:
                self._attestor.wake()
        self._log_state()

    def _attested(self, network_error: RunFailure | None) -> None:
        if self._blackout:  # the proxy answers, so its verdict is all that is wrong with it
            self._finish_probe(None)
        elif network_error:
            if not self.proxy_error:
                self.probe_soon()
            self._finish_probe(network_error)
        elif not (self.catalog or self.proxy_error):
            self._boot_again()
        self._log_state()

    def _boot_again(self) -> None:
        self.proxy_error = None
        self._probed.set()
        self._probed = anyio.Event()
        self.probe_soon()

    def _finish_probe(self, error: RunFailure | None) -> None:
        self.proxy_error = error and error.copy()
        self._probed.set()
        self._log_state()

    def _log_state(self) -> None:
        if self.state is not self._logged_state:
            self._logged_state = self.state
            log.info("runtime.state", state=self.state, detail=self.error.detail if self.error else None)
