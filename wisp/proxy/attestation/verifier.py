"""One attestation, from a new nonce to a Finding, in NEAR AI's protocol.

The proxy is asked for a report, which holds a quote. The quote must contain the nonce and the TLS key of the
connection that delivered it, and must then verify (tdx.py) against Intel's collateral (collateral.py).
"""

import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import anyio

from wisp.config import Config
from wisp.failures import ConfigError, ProxyError, Reason
from wisp.http import der
from wisp.http.client import Client
from wisp.http.connection import TooLarge, TransportError
from wisp.proxy.attestation import collateral
from wisp.proxy.attestation.gate import Finding, Proof, QuoteScope, Rejection, TransportFailure
from wisp.proxy.attestation.tdx import Policy, Quote, VerificationError
from wisp.proxy.exchange import Route
from wisp.text import jsontext

TIMEOUT = 30
MAX_SKIPPED = 8  # connections to known backends that are dropped in the search for a new one
MAX_REPORT_BYTES = 8 * 2**20  # a model host adds its event log and GPU evidence, twice over
MODEL_LIST = "/model/list?limit=1000"  # the default page holds 100, and the whole list is a few dozen


class _KnownKey(Exception):
    """The connection shows a key that needs no attesting."""


class _ReportResponse(NamedTuple):
    key: bytes  # of the connection that delivered it: another connection may reach another backend
    status: int
    body: bytes | None  # None if it broke off


class _Report(NamedTuple):
    scope: QuoteScope
    quote: bytes
    signer: bytes


# Makes a request with the login's bearer, and deals with a 401.
WithLogin = Callable[[Callable[[Route], Awaitable[_ReportResponse]]], Awaitable[_ReportResponse]]


class Verifier:
    def __init__(self, config: Config, client: Client, with_login: WithLogin) -> None:
        self.quoted = False  # whether the proxy has shown a quote, valid or not
        self.measurements: dict[str, str] | None = None
        self._config = config
        self._client = client
        self._with_login = with_login
        root = _read_root(config.attestation_root_ca) if config.attestation_root_ca else None
        self._policy = Policy(config.attestation_measurements, config.attestation_tcb_statuses, root)

    async def verify(self, known: frozenset[bytes]) -> Finding:
        """Attest the endpoint, by preference a backend whose key is not `known`.

        Raises RunFailure if it does not answer at all, or if there is no login.
        """
        nonce = secrets.token_bytes(32)
        answer = await self._with_login(partial(self._fetch_report, nonce, known))
        if answer.status in (408, 429) or answer.status >= 500:
            return TransportFailure(answer.key, f"the attestation route answered HTTP {answer.status}")
        if answer.body is None:
            return TransportFailure(answer.key, "the attestation route's answer broke off")
        try:
            report = _parse_report(answer.status, answer.body)
            self.quoted = True
            quote = Quote.parse(report.quote)
            self.measurements = quote.measurements
            quote.check_binding(nonce, report.signer, answer.key)
            outage = await self._check_quote(quote)
        except VerificationError as error:
            return Rejection(str(error))
        return TransportFailure(answer.key, outage) if outage else Proof(answer.key, report.scope)

    async def _check_quote(self, quote: Quote) -> str | None:
        """Raises VerificationError, or says why the quote could not be judged."""
        service = self._config.attestation_collateral_url
        try:
            evidence = await collateral.fetch(self._client, service, quote.fmspc, quote.ca)
            await anyio.to_thread.run_sync(self._policy.verify, quote, evidence, int(time.time()))
        except collateral.CollateralUnavailable as outage:
            try:  # a quote that no collateral could make valid is rejected, not graced
                self._policy.check_claims(quote)
            except VerificationError as error:
                raise VerificationError(f"{error}; its signature is unchecked, since {outage}") from None
            return str(outage)
        return None

    async def _fetch_report(self, nonce: bytes, known: frozenset[bytes], route: Route) -> _ReportResponse:
        """A load balancer picks the backend, so reconnect a few times to reach one that is not `known`."""
        try:
            for _ in range(MAX_SKIPPED if known else 0):
                with suppress(_KnownKey):
                    return await self._fetch_once(nonce, known, route)
            return await self._fetch_once(nonce, frozenset(), route)
        except TransportError as error:
            raise ProxyError(Reason.NETWORK, str(error)) from None

    async def _fetch_once(self, nonce: bytes, known: frozenset[bytes], route: Route) -> _ReportResponse:
        def skip_known(certificate: bytes | None) -> None:
            if key_of(certificate) in known:
                raise _KnownKey

        url = route.url + _report_path(nonce)
        # On a new connection: an idle one may show a key that the endpoint has since replaced.
        request = self._client.request("GET", url, route.headers, check_peer=skip_known, at_most_once=True)
        response = body = None
        with anyio.move_on_after(TIMEOUT):
            async with request as response:
                try:
                    body = await response.read(MAX_REPORT_BYTES)
                except TooLarge:
                    body = b""  # rejected later, as an unreadable report
                except TransportError:
                    pass
        if response is None:
            raise ProxyError(Reason.NETWORK, f"no attestation came within {TIMEOUT} s")
        if response.status == 401:
            raise ProxyError(Reason.NOT_ENTITLED, "the attestation route answered HTTP 401", status=401)
        return _ReportResponse(key_of(response.peer_certificate), response.status, body)


def _report_path(nonce: bytes) -> str:
    return f"/attestation/report?nonce={nonce.hex()}&signing_algo=ecdsa&include_tls_fingerprint=true"


def _parse_report(status: int, body: bytes) -> _Report:
    """Raises VerificationError. The answer's own nonce and TLS key are unsigned, so they are ignored."""
    if status in (404, 405):
        raise VerificationError(f"the endpoint has no attestation route (HTTP {status})")
    if status != 200:
        raise VerificationError(f"the attestation route answered HTTP {status}, and no quote")
    try:
        answer = jsontext.loads(body)
        gateway = answer.get("gateway_attestation")
        fields = gateway or answer
        quote = bytes.fromhex(fields["intel_quote"].removeprefix("0x"))
        signer = bytes.fromhex(fields["signing_address"].removeprefix("0x"))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise VerificationError(
            "the endpoint has no attestation route that answers with a readable quote"
        ) from None
    return _Report(QuoteScope.GATEWAY if gateway else QuoteScope.MODEL, quote, signer)


def verifiable_models(body: bytes) -> frozenset[str]:
    """The models that a gateway says it serves from enclaves, without aliases. Raises ValueError."""
    try:
        return frozenset(
            model["modelId"]
            for model in jsontext.loads(body)["models"]
            if (model.get("metadata") or {}).get("verifiable") is True
        )
    except (LookupError, TypeError, AttributeError):
        raise ValueError("not a model list") from None


def key_of(certificate: bytes | None) -> bytes:
    try:
        return der.key_fingerprint(certificate or b"")
    except ValueError:
        raise TransportError("its certificate cannot be read", sent=False) from None


def _read_root(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            root = file.read(2**16)
        der.key_fingerprint(root)
    except OSError as error:
        raise ConfigError(f"attestationRootCa {path} cannot be read: {error.strerror}") from None
    except ValueError:
        advice = "convert it with `openssl x509 -outform der`"
        raise ConfigError(f"attestationRootCa {path} is not a DER certificate: {advice}") from None
    return root
