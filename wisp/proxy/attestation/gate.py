"""The attestation gate: which TLS keys may carry a conversation. No I/O and no clock.

Every attestation ends in one of three Findings, and only `Proof` ever adds a key:

                   Proof      Rejection   TransportFailure                     (silence)
    pending        verified   rejected    graced, if it may be; unreachable    pending
    verified       verified   rejected    graced, if it may be; unreachable    pending
    graced         verified   rejected    graced, if it may be; unreachable    pending
    unreachable    verified   rejected    graced, if it may be; unreachable    pending
    rejected       verified   rejected    rejected                             rejected

A failure may be graced when the connection showed a key that was proved, and grace is left.

Time passes in rounds, which are the scheduled and the requested attestations. A round that succeeds
forgets every key but its own, so each backend of a load balancer proves itself again when it is next
met. Keys are never stored: whatever is lost in a restart, the gate comes back shut.
"""

from dataclasses import dataclass, replace
from enum import StrEnum

from wisp.records import Verdict


class Scope(StrEnum):
    """What a quote covers: the machine that runs the model, or one that passes requests on."""

    MODEL = "model"
    GATEWAY = "gateway"


@dataclass(frozen=True, slots=True)
class Proof:
    """A fresh quote passed every check, and vouches for `key`."""

    key: bytes
    scope: Scope


@dataclass(frozen=True, slots=True)
class Rejection:
    """A Cryptographic Verdict: what the endpoint showed does not verify."""

    reason: str


@dataclass(frozen=True, slots=True)
class TransportFailure:
    """The endpoint answered with `key`, but the evidence to judge it by could not be had."""

    key: bytes
    reason: str


Finding = Proof | Rejection | TransportFailure


@dataclass(frozen=True, slots=True)
class Gate:
    grace: int
    verdict: Verdict = Verdict.PENDING
    reason: str | None = None
    scope: Scope | None = None
    keys: frozenset[bytes] = frozenset()
    failures: int = 0  # rounds in a row that ended in a Transport Failure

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
        """All that outlives the process."""
        return self.reason if self.verdict is Verdict.REJECTED else None

    def admits(self, key: bytes) -> bool:
        return self.open and key in self.keys

    def after(self, finding: Finding, *, is_round: bool) -> "Gate":
        match finding:
            case Proof(key, scope):
                joins = self.verdict is Verdict.VERIFIED and self.scope is scope and not is_round
                keys = self.keys | {key} if joins else frozenset({key})
                return Gate(self.grace, Verdict.VERIFIED, None, scope, keys)
            case Rejection(reason):
                return Gate(self.grace, Verdict.REJECTED, reason)
            case TransportFailure(key, reason):
                counted = replace(self, failures=self.failures + is_round)
                if self.verdict is Verdict.REJECTED:
                    return counted
                keys = self.keys if max(counted.failures, 1) <= self.grace else frozenset()
                verdict = Verdict.GRACED if key in keys else Verdict.UNREACHABLE
                return replace(counted, verdict=verdict, reason=reason, keys=keys)

    def after_silence(self, reason: str) -> "Gate":
        """The endpoint could not be asked. That uses no grace, but it must be asked before it is used."""
        if self.verdict is Verdict.REJECTED:
            return self
        return replace(self, verdict=Verdict.PENDING, reason=reason)
