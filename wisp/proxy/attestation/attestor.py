"""Keeps the gate current, and sends requests through it.

`guard` is the only way to an attested proxy. It checks the key of the connection that will carry the
request, between the handshake and the first byte, so the peer cannot change after the check.

Attestations run one at a time, in the task of `run`. Whoever needs one waits for it, so many Runs share
one, and cancelling a Run does not cancel it. A fault in one shuts the gate until the next succeeds.
"""

import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import anyio

from wisp import log
from wisp.concurrency.tasks import backoff, contain, supervise
from wisp.config import Config
from wisp.failures import ProxyError, Reason, RunFailure, StorageError
from wisp.http.client import Client
from wisp.http.connection import Origin
from wisp.proxy import exchange
from wisp.proxy.attestation.gate import Finding, Gate, Proof, QuoteScope, Rejection
from wisp.proxy.attestation.ledger import Ledger, OriginRecord
from wisp.proxy.attestation.verifier import MODEL_LIST, Verifier, WithLogin, key_of, verifiable_models
from wisp.proxy.exchange import Route
from wisp.records.clock import now, rfc3339
from wisp.records.states import Verdict
from wisp.text.jsontext import Json

T = TypeVar("T")

OVERDUE_SECONDS = 60  # a scheduled attestation is this late only if the machine has slept
MAX_NEW_KEYS = 16  # that one request may meet


class _UnattestedKey(Exception):
    """The gate does not admit this connection, so nothing was sent on it."""

    def __init__(self, key: bytes) -> None:
        self.key = key


@dataclass
class _Attestation:
    wanted: anyio.Event = field(default_factory=anyio.Event)
    done: anyio.Event = field(default_factory=anyio.Event)
    scheduled: bool = False
    new_key: bool = False  # a request has met a key that the gate does not hold
    failure: RunFailure | None = None  # why it ended without a Finding


class Attestor:
    def __init__(self, config: Config, client: Client, ledger: Ledger, with_login: WithLogin) -> None:
        assert config.proxy_url
        self._origin = Origin.of(config.proxy_url)
        self.gate = Gate.at_boot(config.re_attest_transient_grace, ledger.record(self._origin).rejection)
        # Called after each attestation, with the cause if it ended without a Finding.
        self.on_attested: Callable[[RunFailure | None], None] = lambda _: None
        self._config = config
        self._client = client
        self._ledger = ledger
        self._verifier = Verifier(config, client, with_login)
        self._interval = config.re_attest_interval_ms / 1000
        self._next = _Attestation()
        self._current: _Attestation | None = None
        self._last_scheduled = (-math.inf, -math.inf)  # by the monotonic clock, and by the wall clock
        self._checked_at: int | None = None
        self._save_error: str | None = None  # why the last verdict could not be written
        self._verifiable_models: frozenset[str] | None = None  # a gateway's models that run in an enclave

    # Sending requests.

    @property
    def blackout(self) -> RunFailure | None:
        """The failure that every model request gets now, if attestation has failed."""
        return _blocked(self.gate.reason or "") if self.gate.failed else None

    async def guard(self, attempt: Callable[[Route], Awaitable[T]], model: str | None, route: Route) -> T:
        """Make `attempt` on a connection that the gate admits, or raise RunFailure with nothing sent."""
        for _ in range(MAX_NEW_KEYS):
            await self._wait_until_open()
            scope, headers = self.gate.scope, route.headers
            if model is not None and scope is QuoteScope.GATEWAY:
                await self._check_model(model, route)
                headers = headers | {"x-no-aliasing": "true"}  # or the name could stand for another model
            try:
                return await attempt(Route(route.url, headers, partial(self._check_peer, scope)))
            except _UnattestedKey as unattested:
                if self.gate.open and not self.gate.admits(unattested.key):
                    await self._join_attestation(new_key=True)
            except ProxyError as error:
                # The proxy may be restarting with other software, so attest it again before the next use.
                if error.reason is Reason.NETWORK and self.gate.open:
                    self._set_gate(self.gate.suspended(error.detail))
                    self.wake()
                raise
        raise _blocked("every connection shows another TLS key")

    def _check_peer(self, scope: QuoteScope | None, certificate: bytes | None) -> None:
        key = key_of(certificate)
        if not self.gate.admits(key) or self.gate.scope is not scope:
            raise _UnattestedKey(key)

    async def _wait_until_open(self) -> None:
        """Return with the gate open, or raise. After a restart or a sleep, attest first."""
        reason = self._ledger.record(self._origin).rejection
        if reason and self.gate.open and not self._save_error:
            # Another channel to this origin has met a bad quote, and a rejection holds for them all.
            self._set_gate(self.gate.after(Rejection(reason), scheduled=False))
            self.wake()
        overdue_after = self._interval + OVERDUE_SECONDS
        while self.gate.verdict is Verdict.PENDING or self._since_scheduled() > overdue_after:
            await self._join_attestation()
        if blackout := self.blackout:
            raise blackout

    async def _join_attestation(self, *, new_key: bool = False) -> None:
        """Join the attestation that is under way, or ask for one."""
        attestation = self._current or self._next
        attestation.new_key |= new_key
        attestation.wanted.set()
        await attestation.done.wait()
        if (failure := attestation.failure) and not self.gate.failed:
            # With no HTTP status, or the channel would refresh the login again for the same 401.
            raise ProxyError(failure.reason, failure.detail)

    async def _check_model(self, model: str, route: Route) -> None:
        """Some of a gateway's models run in no enclave, and its list tells them apart."""
        if self._verifiable_models is None:
            try:
                body = await self.guard(partial(exchange.fetch, self._client, MODEL_LIST), None, route)
                self._verifiable_models = verifiable_models(body)
            except (ProxyError, ValueError) as error:
                if isinstance(error, ProxyError) and not _is_final(error.status):
                    raise
                raise _blocked("the gateway's model list cannot be read") from None
        if model not in self._verifiable_models:
            raise _blocked("the gateway does not mark this model verifiable")

    # Attesting.

    def wake(self) -> None:
        """Attest soon. This does not count as scheduled, so it cannot use up the grace."""
        self._next.wanted.set()

    async def refresh(self) -> None:
        """Wait for an attestation that starts after this call. It counts as a scheduled one."""
        attestation = self._next
        attestation.scheduled = True
        attestation.wanted.set()
        await attestation.done.wait()

    async def run(self) -> None:
        await supervise("attestor", self._attest_forever)

    async def _attest_forever(self) -> None:
        """Attest at each interval, when asked to, and with a backoff while the verdict is not `verified`."""
        failures = 0
        while True:
            self._current, self._next = self._next, _Attestation()
            try:
                await self._attest(self._current)
            finally:
                self._current.done.set()
                self._current = None
            failures = 0 if self.gate.verdict is Verdict.VERIFIED else failures + 1
            wait = self._interval - self._since_scheduled()
            with anyio.move_on_after(min(wait, backoff(failures)) if failures else wait):
                await self._next.wanted.wait()

    async def _attest(self, attestation: _Attestation) -> None:
        attestation.scheduled |= self._since_scheduled() >= self._interval
        if not await contain("attestation", partial(self._verify, attestation)):
            attestation.failure = RunFailure(Reason.INTERNAL, "the attestation could not be carried out")
        if attestation.failure:
            self._set_gate(self.gate.suspended(attestation.failure.detail))
            # The next one counts in its place. Otherwise a proxy could keep its grace for ever by
            # dropping each scheduled attestation and answering only the quick retries.
            self._next.scheduled |= attestation.scheduled
        if attestation.scheduled:
            self._last_scheduled = (time.monotonic(), time.time())
        self.on_attested(attestation.failure)

    async def _verify(self, attestation: _Attestation) -> None:
        skipped = self.gate.keys if attestation.new_key and not attestation.scheduled else frozenset()
        if attestation.new_key:
            await self._client.aclose()  # each idle connection with a retired key would cost an attestation
        try:
            finding = await self._verifier.verify(skipped)
        except RunFailure as failure:
            # A copy, since it is kept, and the original's traceback holds the login's token.
            attestation.failure = RunFailure(failure.reason, failure.detail)
        else:
            await self._record(finding, attestation.scheduled)

    async def _record(self, finding: Finding, scheduled: bool) -> None:
        # A rejection shuts the gate at once, but is reported only after the write, so that a restart
        # cannot lose a verdict that someone has seen.
        if isinstance(finding, Rejection) and self.gate.open:
            self.gate = self.gate.suspended("a verdict is being recorded")
        quoted = self._ledger.record(self._origin).quoted or self._verifier.quoted
        try:
            await self._ledger.save(
                self._origin, OriginRecord(quoted, self.gate.after(finding, scheduled=scheduled).rejection)
            )
            self._save_error = None
        except StorageError as error:  # the next attestation tries again
            log.error("attestation.unsaved", detail=str(error))
            self._save_error = str(error)
        finally:  # no fault in the write may lose a rejection
            if isinstance(finding, Proof):
                self._verifiable_models = None
            self._checked_at = now()
            self._set_gate(self.gate.after(finding, scheduled=scheduled))

    def _set_gate(self, gate: Gate) -> None:
        if (gate.verdict, gate.reason) != (self.gate.verdict, self.gate.reason):
            write = log.info if gate.verdict is Verdict.VERIFIED else log.warning
            write("attestation.verdict", verdict=gate.verdict.value, reason=gate.reason)
        self.gate = gate

    def _since_scheduled(self) -> float:
        # Both clocks: the monotonic one stands still while the machine sleeps, the other can be set back.
        return max(time.monotonic() - self._last_scheduled[0], time.time() - self._last_scheduled[1])

    # Reporting.

    def status(self) -> Json:
        return {
            "mode": "enforce",
            "verdict": self.gate.verdict,
            "scope": self.gate.scope,
            "reason": self.gate.reason,
            "checkedAt": rfc3339(self._checked_at) if self._checked_at else None,
            "transportFailures": self.gate.failures,
            "measurements": self._verifier.measurements,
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
        if self._save_error:
            warnings.append(f"The verdict is not on disk yet, since {self._save_error}.")
        return warnings


def _blocked(detail: str) -> RunFailure:
    return RunFailure(Reason.ATTESTATION_BLOCKED, detail)


def _is_final(status: int) -> bool:
    """Whether an answer came that neither a retry nor a login would change."""
    return 0 < status < 500 and status not in (401, 408, 429)
