"""Keeps the gate current, and sends requests through it.

`guard` is the only way to an attested proxy. The gate is asked about the very connection that would
carry the request, after its handshake and before its first byte, so no earlier answer can go stale.

Attestations run one at a time, in the task of `run`. Whoever needs one waits for it, so many Runs share
one, and a cancelled Run spoils it for nobody.
"""

import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import anyio

from wisp import log
from wisp.config import Config
from wisp.failures import Reason, RunFailure, StorageError
from wisp.http.client import Client
from wisp.jsontext import Json
from wisp.proxy import exchange
from wisp.proxy.attestation import report
from wisp.proxy.attestation.examiner import Examiner, WithLogin, key_of
from wisp.proxy.attestation.gate import Finding, Gate, Proof, Rejection, Scope
from wisp.proxy.attestation.ledger import Entry, Ledger
from wisp.proxy.errors import ProxyError
from wisp.proxy.exchange import Route
from wisp.records import Verdict, now, rfc3339

T = TypeVar("T")

FIRST_PAUSE, LAST_PAUSE = 0.25, 15.0  # seconds between attestations while the verdict is not `verified`
OVERDUE = 60  # seconds by which a round can be late only if the machine slept
MAX_NEW_KEYS = 16  # that one request may meet


class _Unvouched(Exception):
    """The gate does not admit this connection, so nothing was sent on it."""

    def __init__(self, key: bytes) -> None:
        self.key = key


@dataclass
class _Attestation:
    wanted: anyio.Event = field(default_factory=anyio.Event)
    done: anyio.Event = field(default_factory=anyio.Event)
    is_round: bool = False
    new_key: bool = False
    silence: RunFailure | None = None  # why the endpoint could not be asked


class Attestor:
    def __init__(self, config: Config, client: Client, ledger: Ledger, with_login: WithLogin) -> None:
        self.gate = Gate.at_boot(config.re_attest_transient_grace, ledger.entry.rejection)
        # Called after each attestation, with the cause if the endpoint could not be asked.
        self.on_attested: Callable[[RunFailure | None], None] = lambda _: None
        self._config = config
        self._client = client
        self._ledger = ledger
        self._examiner = Examiner(config, client, with_login)
        self._interval = config.re_attest_interval_ms / 1000
        self._next = _Attestation()
        self._current: _Attestation | None = None
        self._last_round = (-math.inf, -math.inf)  # by the monotonic clock, and by the wall clock
        self._checked_at: int | None = None
        self._unsaved: str | None = None
        self._verifiable: frozenset[str] | None = None

    # The way through the gate.

    @property
    def blackout(self) -> RunFailure | None:
        return _blocked(self.gate.reason or "") if self.gate.failed else None

    async def guard(self, attempt: Callable[[Route], Awaitable[T]], model: str | None, route: Route) -> T:
        """Make `attempt` on a connection that the gate admits, or raise RunFailure with nothing sent."""
        for _ in range(MAX_NEW_KEYS):
            await self._opened()
            scope, headers = self.gate.scope, route.headers
            if model is not None and scope is Scope.GATEWAY:
                await self._check_model(model, route)
                headers = headers | {"x-no-aliasing": "true"}  # or the name could stand for another model
            try:
                return await attempt(Route(route.url, headers, partial(self._check_peer, scope)))
            except _Unvouched as met:
                if self.gate.open and not self.gate.admits(met.key):
                    await self._attested(new_key=True)
            except ProxyError as error:
                # What answers next may not be what was attested.
                if error.reason is Reason.NETWORK and self.gate.open:
                    self._move(self.gate.after_silence(error.detail))
                    self.wake()
                raise
        raise _blocked("every connection shows another TLS key")

    def _check_peer(self, scope: Scope | None, certificate: bytes | None) -> None:
        key = key_of(certificate)
        if not self.gate.admits(key) or self.gate.scope is not scope:
            raise _Unvouched(key)

    async def _opened(self) -> None:
        """Return with the gate open, or raise. After a restart or a sleep, attest first."""
        while self.gate.verdict is Verdict.PENDING or self._since_round() > self._interval + OVERDUE:
            await self._attested()
        if blackout := self.blackout:
            raise blackout

    async def _attested(self, *, new_key: bool = False) -> None:
        """Join the attestation that is under way, or ask for one."""
        attestation = self._current or self._next
        attestation.new_key |= new_key
        attestation.wanted.set()
        await attestation.done.wait()
        if (silence := attestation.silence) and not self.gate.failed:
            # Without its status, since a 401 has been dealt with.
            raise ProxyError(silence.reason, silence.detail)

    async def _check_model(self, model: str, route: Route) -> None:
        """Some of a gateway's models run in no enclave, and its list tells them apart."""
        if self._verifiable is None:
            try:
                body = await self.guard(partial(exchange.fetch, self._client, report.MODEL_LIST), None, route)
                self._verifiable = report.verifiable_models(body)
            except (ProxyError, ValueError) as error:
                if isinstance(error, ProxyError) and not _is_final(error.status):
                    raise
                raise _blocked("the gateway's model list cannot be read") from None
        if model not in self._verifiable:
            raise _blocked("the gateway does not mark this model verifiable")

    # Attesting.

    def wake(self) -> None:
        """Attest soon. Only a round uses grace, and this is none."""
        self._next.wanted.set()

    async def refresh(self) -> None:
        """A round that starts after this call."""
        attestation = self._next
        attestation.is_round = True
        attestation.wanted.set()
        await attestation.done.wait()

    async def run(self) -> None:
        pause = FIRST_PAUSE
        while True:
            self._current, self._next = self._next, _Attestation()
            try:
                await self._attest(self._current)
            finally:
                self._current.done.set()
                self._current = None
            wait = self._interval - self._since_round()
            if self.gate.verdict is Verdict.VERIFIED:
                pause = FIRST_PAUSE
            else:
                wait, pause = min(wait, pause), min(2 * pause, LAST_PAUSE)
            with anyio.move_on_after(wait):
                await self._next.wanted.wait()

    async def _attest(self, attestation: _Attestation) -> None:
        is_round = attestation.is_round or self._since_round() >= self._interval
        seeking = attestation.new_key and not is_round
        if attestation.new_key:
            await self._client.aclose()  # each idle connection with a retired key would cost an attestation
        try:
            finding = await self._examiner.examine(self.gate.keys if seeking else frozenset())
        except RunFailure as failure:
            attestation.silence = failure
        except Exception as error:  # a fault here shuts the gate, and leaves the rest of the Runtime up
            log.error("attestation.crashed", error)
            attestation.silence = RunFailure(Reason.INTERNAL, "the attestation could not be carried out")
        else:
            await self._accept(finding, is_round)
        if attestation.silence:
            self._move(self.gate.after_silence(attestation.silence.detail))
            self._next.is_round |= is_round  # still owed, or silences could keep grace from running out
        if is_round:
            self._last_round = (time.monotonic(), time.time())
        self.on_attested(attestation.silence)

    async def _accept(self, finding: Finding, is_round: bool) -> None:
        # Shut at once, but show the verdict only when it is on disk.
        if isinstance(finding, Rejection) and self.gate.open:
            self.gate = self.gate.after_silence("a verdict is being recorded")
        quoted = self._ledger.entry.quoted or self._examiner.quoted
        try:
            await self._ledger.keep(Entry(quoted, self.gate.after(finding, is_round=is_round).rejection))
            self._unsaved = None
        except StorageError as error:  # the next attestation tries again
            log.error("attestation.unsaved", detail=str(error))
            self._unsaved = str(error)
        if isinstance(finding, Proof):
            self._verifiable = None
        self._checked_at = now()
        self._move(self.gate.after(finding, is_round=is_round))

    def _move(self, gate: Gate) -> None:
        if (gate.verdict, gate.reason) != (self.gate.verdict, self.gate.reason):
            write = log.info if gate.verdict is Verdict.VERIFIED else log.warning
            write("attestation.verdict", verdict=gate.verdict.value, reason=gate.reason)
        self.gate = gate

    def _since_round(self) -> float:
        # The monotonic clock stands still while the machine sleeps, and the other can be set back.
        return max(time.monotonic() - self._last_round[0], time.time() - self._last_round[1])

    # Reporting.

    def status(self) -> Json:
        return {
            "mode": "enforce",
            "verdict": self.gate.verdict,
            "scope": self.gate.scope,
            "reason": self.gate.reason,
            "checkedAt": rfc3339(self._checked_at) if self._checked_at else None,
            "transportFailures": self.gate.failures,
            "measurements": self._examiner.measurements,
            "warnings": self._warnings(),
            "customRoot": self._config.attestation_root_ca is not None,
        }

    def _warnings(self) -> list[str]:
        warnings = []
        if any("mrConfigId" not in pins for pins in self._config.attestation_measurements):
            warnings.append(
                "A set in attestationMeasurements leaves mrConfigId unpinned, so it accepts any application:"
                " mrTd is only the firmware."
            )
        if self._config.attestation_root_ca:
            warnings.append("Quotes are checked against attestationRootCa, not Intel's root.")
        if self._unsaved:
            warnings.append(f"The verdict is not on disk yet, since {self._unsaved}.")
        return warnings


def _blocked(detail: str) -> RunFailure:
    return RunFailure(Reason.ATTESTATION_BLOCKED, detail)


def _is_final(status: int) -> bool:
    """Whether an answer came that neither a retry nor a login would change."""
    return 0 < status < 500 and status not in (401, 408, 429)
