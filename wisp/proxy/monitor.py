"""Which of its five states the Runtime is in, and when the proxy is to be probed again."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import anyio

from wisp import log
from wisp.config import Config
from wisp.failures import Reason, RunFailure
from wisp.proxy.login import Login
from wisp.records import State

if TYPE_CHECKING:
    from wisp.proxy.attestation.attestor import Attestor

FIRST_PAUSE, LAST_PAUSE = 0.25, 15.0  # seconds between probes while the state is not `ready`


class Monitor:
    def __init__(self, config: Config, login: Login, attestor: "Attestor | None") -> None:
        self.proxy_fault: RunFailure | None = None  # what the last probe found
        self._has_proxy = bool(config.proxy_url or config.local_model)
        self._login = login
        self._attestor = attestor
        self._has_answered = False
        self._probed = anyio.Event()
        self._probe_wanted = anyio.Event()
        self._logged_state = State.BOOTING
        login.on_change = self._login_changed
        if attestor:
            attestor.on_attested = self._attested

    @property
    def state(self) -> State:
        if self._login.missing or not self._has_proxy:
            return State.LOGIN_REQUIRED
        if self._blackout:
            return State.ATTESTATION_FAILED
        if self.proxy_fault:
            return State.PROXY_FAILED
        return State.READY if self._probed.is_set() else State.BOOTING

    @property
    def fault(self) -> RunFailure | None:
        """Why the state is neither `ready` nor `booting`."""
        return self._login_fault() or self._blackout or self.proxy_fault

    @property
    def _blackout(self) -> RunFailure | None:
        return self._attestor.blackout if self._attestor else None

    def _login_fault(self) -> RunFailure | None:
        if not self._has_proxy:
            return RunFailure(Reason.NOT_ENTITLED, "no proxy is configured: set proxyUrl or localModel")
        if self._login.missing:
            return RunFailure(Reason.NOT_ENTITLED, "the proxy needs a login: run `wisp login`")
        return None

    def require_login(self) -> None:
        if fault := self._login_fault():
            raise fault

    async def booted(self) -> None:
        """Wait through `booting`, which a stored rejection may hide."""
        while not self._probed.is_set() and self.state in (State.BOOTING, State.ATTESTATION_FAILED):
            await self._probed.wait()

    async def run(self, probe: Callable[[], Awaitable[None]]) -> None:
        """Probe when asked to, and at growing intervals while the state is not `ready`."""
        pause = FIRST_PAUSE
        while True:
            await probe()
            self._probe_wanted = anyio.Event()
            self._log_state()
            if self.state is State.READY:
                pause = FIRST_PAUSE
                await self._probe_wanted.wait()
            else:
                with anyio.move_on_after(pause):
                    await self._probe_wanted.wait()
                pause = min(2 * pause, LAST_PAUSE)

    def probe_soon(self) -> None:
        self._probe_wanted.set()

    def found_up(self) -> None:
        self._has_answered = True
        self._settle(None)

    def found_down(self, fault: RunFailure) -> None:
        self._settle(None if self._blackout else fault)  # behind a shut gate, the proxy was never asked

    def _login_changed(self) -> None:
        if not self._login.missing:  # what the proxy said to the last login no longer counts
            self._boot_again()
            if self._attestor and not self._attestor.gate.open:
                self._attestor.wake()
        self._log_state()

    def _attested(self, silence: RunFailure | None) -> None:
        if self._blackout:  # the proxy answers, so its verdict is all that is wrong with it
            self._settle(None)
        elif silence:
            if not self.proxy_fault:
                self.probe_soon()
            self._settle(silence)
        elif not (self._has_answered or self.proxy_fault):
            self._boot_again()
        self._log_state()

    def _boot_again(self) -> None:
        self.proxy_fault = None
        self._probed.set()
        self._probed = anyio.Event()
        self.probe_soon()

    def _settle(self, fault: RunFailure | None) -> None:
        self.proxy_fault = fault
        self._probed.set()
        self._log_state()

    def _log_state(self) -> None:
        if self.state is not self._logged_state:
            self._logged_state = self.state
            log.info("runtime.state", state=self.state, detail=self.fault.detail if self.fault else None)
