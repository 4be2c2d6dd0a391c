"""The ways things go wrong. A message here is built from fixed words, never from a conversation."""

from enum import StrEnum


class Reason(StrEnum):
    """Why a Run failed."""

    ATTESTATION_BLOCKED = "attestation_blocked"
    STREAM_STALLED = "stream_stalled"
    CONTEXT_OVERFLOW = "context_overflow"
    STEP_CEILING = "step_ceiling"
    SHUTDOWN = "shutdown"
    QUOTA_EXHAUSTED = "quota_exhausted"
    NOT_ENTITLED = "not_entitled"
    BILLING_UNAVAILABLE = "billing_unavailable"
    RATE_LIMIT = "rate_limit"
    SERVER_ERROR = "server_error"
    NETWORK = "network"
    INTERNAL = "internal"


# After these, trying the same turn again would end the same way.
FINAL_REASONS = frozenset({Reason.CONTEXT_OVERFLOW, Reason.STEP_CEILING})

_SENTENCES = {
    Reason.ATTESTATION_BLOCKED: "The proxy has not proved what it runs, so nothing is sent to it",
    Reason.STREAM_STALLED: "The model was silent for longer than llmStallTimeoutMs",
    Reason.CONTEXT_OVERFLOW: "The turn is too large for the model's context window, even compacted",
    Reason.STEP_CEILING: "The Run used up its steps",
    Reason.SHUTDOWN: "The Runtime stopped before the Run ended; send it again with the same key",
    Reason.QUOTA_EXHAUSTED: "The account has no quota left",
    Reason.NOT_ENTITLED: "The model cannot be used",
    Reason.BILLING_UNAVAILABLE: "The proxy could not check the account; try again later",
    Reason.RATE_LIMIT: "The proxy is throttling requests; wait, then try again",
    Reason.SERVER_ERROR: "The proxy kept answering with an error",
    Reason.NETWORK: "The proxy could not be reached",
    Reason.INTERNAL: "The Run could not go on; the Runtime's log has the diagnostics",
}


class WispError(Exception):
    """An error whose text is safe to show and to log."""


class RunFailure(WispError):
    """Ends a Run as `failed`. `detail` is Wisp's own words, or a status and an error code."""

    def __init__(self, reason: Reason, detail: str = "") -> None:
        super().__init__(_SENTENCES[reason] + (f" ({detail})." if detail else "."))
        self.reason = reason
        self.detail = detail


class Refusal(WispError):
    """A request that is answered with a no, and the status and code to say it with."""

    def __init__(self, status: int, code: str, message: str, *headers: tuple[str, str]) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = headers


def invalid(message: str) -> Refusal:
    return Refusal(400, "invalid_request", message)


def not_found(what: str) -> Refusal:
    return Refusal(404, "not_found", f"There is no such {what}.")


class StorageError(WispError):
    """The home could not be written: the disk is full, read-only or failing."""


class ConfigError(WispError):
    """The Runtime cannot start, and starting it again would not help: exit 78."""


class ToolError(Exception):
    """A tool call did not succeed. The text goes to the model alone, so it may quote the call."""


def first_cause(error: BaseException) -> BaseException:
    """What went wrong first, out of the groups that tasks have wrapped it in."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
