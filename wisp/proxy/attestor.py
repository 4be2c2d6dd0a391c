"""Keeps the gate current, and sends requests through it.

`request` is the only way to an attested proxy. The gate is asked about the very connection that would
carry the request, after its handshake and before its first byte, so no earlier answer can go stale.

Attestations run one at a time, in the task of `run`. Whoever needs one waits for it, so many Runs share
one, and a cancelled Run spoils it for nobody.
"""

import math
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field

import anyio

from wisp import log
from wisp.config import Config
from wisp.failures import Reason, RunFailure, StorageError
from wisp.http.client import Client, Response, TransportError
from wisp.jsontext import Json
from wisp.proxy import report
from wisp.proxy.examiner import Examiner, key_of
from wisp.proxy.gate import Finding, Gate, Proof, Rejection, Scope, Verdict
from wisp.proxy.ledger import Entry, Ledger
from wisp.proxy.login import Login

FIRST_PAUSE, LAST_PAUSE = 0.25, 15.0  # seconds between attestations while the verdict is not `verified`
OVERDUE = 60  # seconds by which a round can be late only if the machine slept
MAX_NEW_KEYS = 16  # that one request may meet


class _Unvouched(Exception):
    """The gate does not admit this connection, so nothing was sent on it."""


@dataclass
class _Attestation:
    wanted: anyio.Event = field(default_factory=anyio.Event)
    done: anyio.Event = field(default_factory=anyio.Event)
    is_round: bool = False
    new_key: bool = False
    unasked: TransportError | RunFailure | None = None  # why the endpoint could not be asked


class Attestor:
    def __init__(self, config: Config, proxy_url: str, client: Client, login: Login, ledger: Ledger) -> None:
        self.gate = Gate.at_boot(config.re_attest_transient_grace, ledger.entry.rejection)
        self._config = config
        self._proxy_url = proxy_url
        self._client = client
        self._ledger = ledger
        self._examiner = Examiner(config, proxy_url, client, login)
        self._interval = config.re_attest_interval_ms / 1000
        self._next = _Attestation()
        self._current: _Attestation | None = None
        self._last_round = (-math.inf, -math.inf)
        self._checked_at: float | None = None
        self._unsaved: str | None = None
        self._verifiable: frozenset[str] | None = None
        self._listing = anyio.Lock()

    # The way through the gate.

    @asynccontextmanager
    async def request(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes = b"", model: str | None = None
    ) -> AsyncIterator[Response]:
        """As `Client.request`, but raises RunFailure rather than send to an unproved key or `model`."""
        async with AsyncExitStack() as stack:
            for _ in range(MAX_NEW_KEYS):
                await self._opened()
                scope = self.gate.scope
                if model is not None and scope is Scope.GATEWAY:
                    await self._check_model(model, headers)
                    # Else the gateway may serve the name with another model.
                    headers = {**headers, "x-no-aliasing": "true"}
                shown = b""

                def check_peer(certificate: bytes | None, scope: Scope | None = scope) -> None:
                    nonlocal shown
                    shown = key_of(certificate)
                    if not self.gate.admits(shown) or self.gate.scope is not scope:
                        raise _Unvouched

                try:
                    sending = self._client.request(method, url, headers, body, check_peer=check_peer)
                    response = await stack.enter_async_context(sending)
                    break
                except _Unvouched:
                    if self.gate.open and shown not in self.gate.keys:
                        await self._attested(new_key=True)
                except TransportError as error:
                    self._move(self.gate.after_silence(f"the proxy did not answer: {error}"))
                    self.wake()
                    raise
            else:
                raise RunFailure(Reason.ATTESTATION_BLOCKED, "every connection shows another TLS key")
            yield response

    async def _opened(self) -> None:
        """Return with the gate open, or raise."""
        while not self.gate.failed:
            if self.gate.open and self._since_round() < self._interval + OVERDUE:
                return
            await self._attested()
        raise RunFailure(Reason.ATTESTATION_BLOCKED, self.gate.reason or "")

    async def _attested(self, *, new_key: bool = False) -> None:
        """Join the attestation that is under way, or ask for one."""
        attestation = self._current or self._next
        attestation.new_key |= new_key
        attestation.wanted.set()
        await attestation.done.wait()
        if attestation.unasked and not self.gate.failed:
            raise attestation.unasked.with_traceback(None)

    async def _check_model(self, model: str, headers: Mapping[str, str]) -> None:
        """A gateway also forwards to providers outside any enclave; its list says for which models."""
        async with self._listing:
            verifiable = self._verifiable
            if verifiable is None:
                verifiable = self._verifiable = await self._list_models(headers.get("authorization"))
        if model not in verifiable:
            raise RunFailure(Reason.ATTESTATION_BLOCKED, "the gateway does not mark this model verifiable")

    async def _list_models(self, authorization: str | None) -> frozenset[str]:
        headers = {"authorization": authorization} if authorization else {}
        async with self.request("GET", report.model_list_url(self._proxy_url), headers) as response:
            body = await response.read(report.MAX_BYTES)
        with suppress(ValueError):
            if response.status == 200:
                return report.verifiable_models(body)
        raise RunFailure(
            Reason.ATTESTATION_BLOCKED, f"the gateway's model list cannot be read, HTTP {response.status}"
        )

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
        except TransportError as error:
            attestation.unasked = error
            self._move(self.gate.after_silence(f"the proxy did not answer: {error}"))
        except RunFailure as failure:
            attestation.unasked = failure
            self._move(self.gate.after_silence(failure.detail))
        else:
            await self._accept(finding, is_round)
        if is_round:
            self._last_round = (time.monotonic(), time.time())

    async def _accept(self, finding: Finding, is_round: bool) -> None:
        if isinstance(finding, Rejection):  # shut at once, but show the verdict only when it is on disk
            self.gate = self.gate.after_silence("a verdict is being recorded")
        quoted = self._ledger.entry.quoted or self._examiner.quoted
        try:
            await self._ledger.keep(Entry(quoted, self.gate.after(finding, is_round=is_round).rejection))
            self._unsaved = None
        except StorageError as error:  # the next attestation tries again
            log.error("attestation.unsaved", cause=None, detail=str(error))
            self._unsaved = str(error)
        if isinstance(finding, Proof):
            self._verifiable = None
        self._checked_at = time.time()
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
        at = self._checked_at
        return {
            "mode": "enforce",
            "verdict": self.gate.verdict,
            "scope": self.gate.scope,
            "reason": self.gate.reason,
            "checkedAt": at and time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(at)),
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
