"""The ways things go wrong. A message here is built from fixed words, never from a conversation."""

from enum import Enum, StrEnum, auto
from typing import NamedTuple


class Reason(StrEnum):
    """Why a Run failed."""

    ATTESTATION_BLOCKED = "attestation_blocked"
    STREAM_STALLED = "stream_stalled"
    CONTEXT_OVERFLOW = "context_overflow"
    STEP_CEILING = "step_ceiling"
    BUDGET_EXCEEDED = "budget_exceeded"
    OUTPUT_SCHEMA_UNSATISFIED = "output_schema_unsatisfied"
    CONFIRMATION_TIMEOUT = "confirmation_timeout"
    SHUTDOWN = "shutdown"
    QUOTA_EXHAUSTED = "quota_exhausted"
    NOT_ENTITLED = "not_entitled"
    BILLING_UNAVAILABLE = "billing_unavailable"
    RATE_LIMIT = "rate_limit"
    SERVER_ERROR = "server_error"
    NETWORK = "network"
    INTERNAL = "internal"


# After these, trying the same turn again would end the same way.
FINAL_REASONS = frozenset(
    {Reason.CONTEXT_OVERFLOW, Reason.STEP_CEILING, Reason.BUDGET_EXCEEDED, Reason.OUTPUT_SCHEMA_UNSATISFIED}
)
_RETRYABLE_REASONS = {Reason.NETWORK, Reason.SERVER_ERROR, Reason.RATE_LIMIT, Reason.BILLING_UNAVAILABLE}

_SENTENCES = {
    Reason.ATTESTATION_BLOCKED: "The proxy has not proved what it runs, so nothing is sent to it",
    Reason.STREAM_STALLED: "The model was silent for longer than llmStallTimeoutMs",
    Reason.CONTEXT_OVERFLOW: "The turn is too large for the model's context window, even compacted",
    Reason.STEP_CEILING: "The Run used up its steps",
    Reason.BUDGET_EXCEEDED: "The Run reached one of its limits",
    Reason.OUTPUT_SCHEMA_UNSATISFIED: "The model gave no value that satisfies outputSchema",
    Reason.CONFIRMATION_TIMEOUT: "Nobody answered within confirmTimeoutMs; the same key asks again",
    Reason.SHUTDOWN: "The Runtime stopped before the Run ended; send it again with the same key",
    Reason.QUOTA_EXHAUSTED: "The account has no quota left; add credit or raise its limit",
    Reason.NOT_ENTITLED: "The model cannot be used",
    Reason.BILLING_UNAVAILABLE: "The proxy could not check the account; try again later",
    Reason.RATE_LIMIT: "The proxy is throttling requests; wait, then try again",
    Reason.SERVER_ERROR: "The proxy kept answering with an error",
    Reason.NETWORK: "The proxy could not be reached",
    Reason.INTERNAL: "The Run could not go on; the Runtime's log has the diagnostics",
}
_REFUSED = "The proxy refused the request"  # `internal`, when the proxy has said why


class WispError(Exception):
    """An error whose text is safe to show and to log."""


class Diagnostics(NamedTuple):
    """A provider's own words. They can quote the conversation, so they are for the owner and for no log."""

    status: int
    body: str


class RunFailure(WispError):
    """Ends a Run as `failed`. `detail` is Wisp's own words, or a status and an error code."""

    def __init__(self, reason: Reason, detail: str = "", diagnostics: Diagnostics | None = None) -> None:
        sentence = _REFUSED if reason is Reason.INTERNAL and diagnostics else _SENTENCES[reason]
        super().__init__(sentence + (f" ({detail})." if detail else "."))
        self.reason = reason
        self.detail = detail
        self.diagnostics = diagnostics
        self.final = False  # its turn must not be continued, although its reason would allow that

    def copy(self) -> "RunFailure":
        """One that is safe to keep. A traceback holds the request, with its conversation and its login."""
        kept = RunFailure(self.reason, self.detail, self.diagnostics)
        kept.final = self.final
        return kept


class Blame(Enum):
    """What a provider's error finds fault with, where it says so."""

    SETTINGS = auto()  # the model, the API or modelParams
    TOOLS = auto()  # a tool's schema
    CALL = auto()  # a tool call that the model has just written
    OUTPUT = auto()  # how many tokens the answer may have
    ATTACHMENTS = auto()  # images or files
    CONTENT = auto()  # what the conversation says


class ProxyError(RunFailure):
    """A model request failed. `status` is the HTTP status that the error stands for."""

    MAX_RETRY_AFTER = 60

    def __init__(
        self,
        reason: Reason,
        detail: str,
        diagnostics: Diagnostics | None = None,
        *,
        status: int = 0,
        retry_after: float = 0,
    ) -> None:
        super().__init__(reason, detail, diagnostics)
        self.status = status
        self.retry_after = retry_after
        self.blame: Blame | None = None
        self.tool: str | None = None  # the one that is blamed, if the error tells which
        self.workaround: str | None = None  # how the channel could render the request so that it is taken
        self.limit: int | None = None  # the most that the provider takes of what it blames, if it says
        self.repeated = False  # the same request has had such an error before

    @property
    def retryable(self) -> bool:
        """Whether the same request is worth sending again."""
        passing = self.reason in _RETRYABLE_REASONS and self.blame not in (Blame.OUTPUT, Blame.ATTACHMENTS)
        return passing and self.retry_after <= self.MAX_RETRY_AFTER

    @property
    def is_busy(self) -> bool:
        """Whether the provider is throttling or overloaded, which lasts longer than a broken connection."""
        return self.status in (429, 503, 529)

    @property
    def is_unexplained(self) -> bool:
        """Whether the request is refused for no clear cause. Errors about messages speak of schemas too."""
        refused = self.reason is Reason.INTERNAL and self.status in (400, 422)
        return refused and self.blame in (None, Blame.TOOLS)

    @property
    def may_be_content(self) -> bool:
        """Whether there is cause to think that the conversation is refused. Nothing less costs history."""
        return self.blame is Blame.CONTENT or (self.is_unexplained and self.repeated)


class Refusal(WispError):
    """A request to the API is refused. It is answered with this HTTP status and error code."""

    def __init__(self, status: int, code: str, message: str, *headers: tuple[str, str]) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = headers


def invalid(message: str) -> Refusal:
    return Refusal(400, "invalid_request", message)


def forbidden(message: str) -> Refusal:
    return Refusal(403, "forbidden", message)


def unauthorized(message: str) -> Refusal:
    return Refusal(401, "unauthorized", message, ("WWW-Authenticate", "Bearer"))


def not_found(what: str) -> Refusal:
    return Refusal(404, "not_found", f"There is no such {what}.")


class StorageError(WispError):
    """The home could not be read or written: the disk is full, read-only or failing."""


class NoRoomError(StorageError):
    """The Runtime cannot start until the home's disk has room: exit 75."""


class ConfigError(WispError):
    """The Runtime cannot start, and starting it again would not help: exit 78."""


class ToolError(Exception):
    """A tool call did not succeed. The text goes to the model alone, so it may quote the call."""


def first_cause(error: BaseException) -> BaseException:
    """The first real exception inside any exception groups that task groups have wrapped around it."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
