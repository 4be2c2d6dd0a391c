"""What the Runtime and its proxy are fit to do."""

from enum import StrEnum


class State(StrEnum):
    BOOTING = "booting"
    READY = "ready"
    LOGIN_REQUIRED = "login_required"
    PROXY_FAILED = "proxy_failed"
    ATTESTATION_FAILED = "attestation_failed"


class Verdict(StrEnum):
    PENDING = "pending"
    VERIFIED = "verified"
    GRACED = "graced"
    UNREACHABLE = "unreachable"
    REJECTED = "rejected"
