"""What a proxy's error means. Its text is read here and goes no further: it can quote the conversation."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from wisp import jsontext
from wisp.failures import Reason, RunFailure

MAX_RETRY_AFTER = 60
_PASSING = {Reason.NETWORK, Reason.SERVER_ERROR, Reason.RATE_LIMIT, Reason.BILLING_UNAVAILABLE}
_CODE = re.compile(r"[a-z]{1,24}(_[a-z]{1,24}){1,5}")
_OVERFLOW = re.compile(
    r"context[ _](length|window|size|limit)|max(imum)?[ _](prompt|model|input|sequence)[ _](len|tokens)"
    r"|(prompt|input|conversation|messages?)( is| was| are)? too (long|large)|too many (input )?tokens"
    r"|(input|prompt|message) (token count|tokens|length).{0,80}(exceed|longer than|too)"
    r"|exceed.{0,40}(token limit|maximum number of tokens)|reduce the length|max_new_tokens. must be <="
)
_UNKNOWN_MODEL = re.compile(
    r"model_not_found|(unknown|invalid|no such|unsupported|not a valid)[ _]model\b|no endpoints found for"
    r"|\bmodel\b.{0,200}(not found|does not exist|not exist)"
)


class ProxyError(RunFailure):
    """A model request failed. `text` is the proxy's own account, which only `doctor` may show."""

    def __init__(
        self, reason: Reason, detail: str, *, status: int = 0, wait: float = 0, text: str = ""
    ) -> None:
        super().__init__(reason, detail)
        self.status = status
        self.wait = wait
        self.text = text

    @property
    def passing(self) -> bool:
        """Whether the same request is worth sending again."""
        return self.reason in _PASSING and self.wait <= MAX_RETRY_AFTER


def from_response(status: int, headers: Mapping[str, str], body: bytes, request: bytes) -> ProxyError:
    document = None
    with suppress(ValueError):
        document = jsontext.loads(body)
    text = body.decode(errors="replace")
    return _classify(status, document, text, f"HTTP {status}", _retry_after(headers), request)


def from_stream(chunk: Mapping[str, Any], request: bytes) -> ProxyError:
    """An error object under a 200, which may name the status that it would have had."""
    named = _error_of(chunk).get("code")
    status = named if named in (402, 429) else 500
    return _classify(status, chunk, jsontext.dumps(chunk), "an error in the stream", 0, request)


def _classify(
    status: int, document: object, text: str, where: str, wait: float, request: bytes
) -> ProxyError:
    error = _error_of(document)
    codes = [code for code in (error.get("code"), error.get("type")) if isinstance(code, str)]
    # Only what looks like a code, and is not an echo of what was sent, is safe to repeat.
    shown = next(
        (f", {code}" for code in codes if _CODE.fullmatch(code) and code.encode() not in request), ""
    )
    reason = _reason(status, codes, text[:16384].lower())
    return ProxyError(reason, where + shown, status=status, wait=wait, text=text)


def _reason(status: int, codes: list[str], words: str) -> Reason:
    if "billing_unavailable" in codes:
        return Reason.BILLING_UNAVAILABLE
    if status == 402 or "insufficient_quota" in codes:
        return Reason.QUOTA_EXHAUSTED
    if status == 429:
        return Reason.RATE_LIMIT
    if status in (401, 403):
        return Reason.NOT_ENTITLED
    if status == 413 or _OVERFLOW.search(words):
        return Reason.CONTEXT_OVERFLOW
    if status >= 500 or status == 408:
        return Reason.SERVER_ERROR
    return Reason.NOT_ENTITLED if _UNKNOWN_MODEL.search(words) else Reason.INTERNAL


def _error_of(document: object) -> Mapping[str, Any]:
    if isinstance(document, list) and document:  # Gemini
        document = document[0]
    if not isinstance(document, Mapping):
        return {}
    error = document.get("error")
    return error if isinstance(error, Mapping) else document


def _retry_after(headers: Mapping[str, str]) -> float:
    if value := headers.get("retry-after"):
        from email.utils import parsedate_to_datetime  # slow to import, and rarely needed

        with suppress(ValueError):
            return max(0.0, float(value))
        with suppress(ValueError, OverflowError):
            return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return 0
