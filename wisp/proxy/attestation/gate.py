"""The attestation gate: which TLS keys may carry a conversation. A state machine, with no I/O or clock.

A proxy in an enclave proves what it runs with a quote: a statement, signed by the hardware, that names its
software and the key of its TLS certificate. The gate holds the keys that have been proved so, and a request
is sent only while the gate is open, on a connection that shows one of them. attestor.py asks for quotes
and gives the gate each result, a Finding:

                            Proof      Rejection   TransportFailure         no answer at all
    rejected                verified   rejected    rejected                 rejected
    any other Verdict       verified   rejected    graced or unreachable    pending

The gate is open when the Verdict is `verified` or `graced`. Only a Proof adds a key, and only a Proof ends
a rejection, so an attacker gains nothing by causing an outage.

A TransportFailure means that the quote could not be judged, perhaps because Intel's service is down. So that
a short outage does not stop every Run, a connection whose key was proved earlier is `graced`, for up to
`grace` scheduled attestations in a row. One that an operator requests counts as scheduled. The quick retries
in between do not, or they would use up the grace within seconds.

A load balancer has a key for each backend. A Proof adds its key to the others, except that a scheduled one
replaces them all, so each backend must prove itself again when it is next met. Keys are never stored: after
a restart the gate is shut until a new Proof.
"""

from dataclasses import dataclass, replace
from enum import StrEnum

from wisp.records.states import Verdict


class QuoteScope(StrEnum):
    """What a quote covers: the machine that runs the model, or one that passes requests on."""

    MODEL = "model"
    GATEWAY = "gateway"


@dataclass(frozen=True, slots=True)
class Proof:
    """A fresh quote passed every check, and vouches for `key`."""

    key: bytes
    scope: QuoteScope


@dataclass(frozen=True, slots=True)
class Rejection:
    """A Cryptographic Verdict: what the endpoint showed does not verify."""

    reason: str


@dataclass(frozen=True, slots=True)
class TransportFailure:
    """The endpoint answered with `key`, but the quote or its collateral could not be fetched."""

    key: bytes
    reason: str


Finding = Proof | Rejection | TransportFailure


@dataclass(frozen=True, slots=True)
class Gate:
    grace: int
    verdict: Verdict = Verdict.PENDING
    reason: str | None = None
    scope: QuoteScope | None = None
    keys: frozenset[bytes] = frozenset()
    failures: int = 0  # scheduled attestations in a row that ended in a Transport Failure

    @classmethod
    def at_boot(cls, grace: int, rejection: str | None) -> "Gate":
        return cls(grace) if rejection is None else cls(grace, Verdict.REJECTED, rejection)

    @property
    def open(self) -> bool:
        return self.verdict in (Verdict.VERIFIED, Verdict.GRACED)

    @property
    def failed(self) -> bool:
        return self.verdict in (Verdict.UNREACHABLE, Verdict.REJECTED)

    @property
    def rejection(self) -> str | None:
        """Why the proxy stands rejected, if it does. Nothing else of the gate survives a restart."""
        return self.reason if self.verdict is Verdict.REJECTED else None

    def admits(self, key: bytes) -> bool:
        return self.open and key in self.keys

    def after(self, finding: Finding, *, scheduled: bool) -> "Gate":
        match finding:
            case Proof(key, scope):
                adds_key = self.verdict is Verdict.VERIFIED and self.scope is scope and not scheduled
                keys = self.keys | {key} if adds_key else frozenset({key})
                return Gate(self.grace, Verdict.VERIFIED, None, scope, keys)
            case Rejection(reason):
                return Gate(self.grace, Verdict.REJECTED, reason)
            case TransportFailure(key, reason):
                counted = replace(self, failures=self.failures + scheduled)
                if self.verdict is Verdict.REJECTED:
                    return counted
                # `max`, so that with a grace of 0 not even a quick retry is graced.
                keys = self.keys if max(counted.failures, 1) <= self.grace else frozenset()
                verdict = Verdict.GRACED if key in keys else Verdict.UNREACHABLE
                return replace(counted, verdict=verdict, reason=reason, keys=keys)

    def suspended(self, reason: str) -> "Gate":
        """Shut the gate until the next Finding, as when the proxy gives no answer. This uses no grace."""
        if self.verdict is Verdict.REJECTED:
            return self
        return replace(self, verdict=Verdict.PENDING, reason=reason)
