"""What a proxy's error means. Its text can quote the conversation, so it goes on only as diagnostics."""

import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from wisp.failures import Blame, Diagnostics, ProxyError, Reason
from wisp.proxy.wire.request import Workaround
from wisp.records.model import ToolSpec
from wisp.text import jsontext

MAX_BODY_BYTES = 2**16
_MAX_MESSAGE_CHARS = 4096

# The status that an error inside a stream stands for, by its type or code.
_STATUS_OF_CODE = {
    r"rate_limit\w*": 429,
    r"authentication_error|invalid_api_key": 401,
    r"billing_error": 402,
    r"permission_error": 403,
    r"not_found_error": 404,
    r"request_too_large": 413,
    r"invalid_\w+|\w*image\w*|\w+_policy\w*|content_filter|data_inspection_failed": 400,
}

# These stay strings, so that they are compiled at the first error and not at start-up.
_OVERFLOW = (
    r"(?i)context[ _](length|window|size|limit)|reduce the length|range of input length"
    r"|max(imum)?( allowed)?[ _](prompt|model|input|seq|sequence)[ _](len|tokens)"
    r"|(prompt|input|conversation|messages?)( is| was| are)?[ _]too[ _](long|large)|too many (input )?tokens"
    r"|(input|prompt|message) (token count|tokens|length).{0,80}?(exceed|longer than|too (long|large))"
    r"|exceed.{0,40}?(token limit|maximum number of tokens)|token limit exceeded|prompt exceeds max"
    r"|\]\.(content|text|output)\W+string too long"
    r"|max_new_tokens. must be <=|max_tokens must be at least 1, got -"
)
# Errors about rate limits, or an impossible `max_tokens`, use the same words. Compacting cures neither.
_NOT_OVERFLOW = (
    r"(?i)rate.limit|per (minute|hour|day)|please wait"
    r"|max_(completion_)?tokens\S* (cannot be greater|must be less) than"
)
_UNKNOWN_MODEL = (
    r"(?i)model_(not_found|decommissioned)|DeploymentNotFound|no endpoints found for|^model: \S+$"
    r"|(unknown|invalid|no such|unsupported|not a valid)[ _]model\b(?! (output|param))"
    r"|\bmodels?[ /]?\S{0,200} (is |was |does )?not (found|exist)"
)
_OVER_THE_RATE = r"(?i)request too large.{0,200}?tokens per"  # one request alone, so waiting cannot help
_NO_CREDIT = (
    r"(?i)insufficient_quota|^billing_(error|hard_limit_reached)$|credit balance is too low"
    r"|reached your specified.{0,20}? usage limits|used all available credits|^Key limit exceeded"
)
# Gemini and xAI say so with a 400.
_BAD_KEY = r"(?i)API key (not valid|expired)|(incorrect|pass a valid) API key"
_BAD_SCHEMA = r"(?i)schema|grammar|tools(\.|\[)\d|function_?declarations"
_TOOL_INDEX = r"(?i).*(?:tools|function_?declarations)(?:\.|\[)(\d{1,3})"  # Gemini's has both
_NO_TOOLS = r"(?i)not support tools|that support tool use|--enable-auto-tool-choice|requires --jinja"
_ADVICE = {
    _NO_TOOLS: "this model, or its server, takes no tools",
    r"(?i)(?<!POST /)v1/responses|responses API": "this model needs proxyApi set to responses",
    r"(?i)(unsupported|unknown|unrecognized) (parameter|request argument)(?!\W*\w+\[)": "check modelParams",
}
_WORKAROUNDS = {  # the first that matches
    r"(?i)missing.{0,20}?reasoning_content|reasoning_content.{0,80}?(missing|passed back|required)": (
        Workaround.EMPTY_REASONING
    ),
    r"(?i)missing.{0,20}?thought_signature": Workaround.DUMMY_SIGNATURES,
    r"""(?i)reasoning_(content|details)|messages.{0,60}?['".]reasoning\b|encrypted content is not supp""": (
        Workaround.NO_REASONING
    ),
    r"(?i)(thinking|thought).{0,40}?signature|signature.{0,40}?thinking|encrypted.content|'rs_\w+'"
    r"|thinking.{0,80}?cannot be modified|unknown parameter\W*input\[": Workaround.NO_OLD_REASONING,
    r"(?i)tool call id.{0,200}?length of 9": Workaround.SHORT_IDS,
    r"role 'user' after role 'tool'": Workaround.REPLY_AFTER_RESULTS,
    r"anthropic-version": Workaround.ANTHROPIC_HEADERS,
    r"stream_options": Workaround.NO_STREAM_OPTIONS,
    r"cache_control": Workaround.NO_CACHE_MARKS,
    r"eager_input_streaming": Workaround.NO_EAGER_INPUT,
}
_CODE_WORDS = (
    r"argument|authentication|available|billing|code|content|context|denied|error|exceed|exceeded|failed"
    r"|filter|format|found|insufficient|internal|invalid|length|limit|model|overloaded|param|parameter"
    r"|permission|policy|quota|rate|request|server|service|size|timeout|tokens|tool|unavailable|unknown"
    r"|unsupported|value"
)


def from_response(status: int, headers: Mapping[str, str], body: bytes, request: bytes) -> ProxyError:
    text = body.decode(errors="replace")
    error = ErrorBody(text, request).to_error(f"HTTP {status}", status, status)
    in_body = re.search(r'"retryDelay":\s*"([0-9.]{1,20})s"', text)  # Gemini's
    wait = _retry_after(headers.get("retry-after") or (in_body[1] if in_body else ""))
    if wait <= ProxyError.MAX_RETRY_AFTER or status == 429:  # a maintenance page only guesses, so retry
        error.retry_after = wait
    return error


def from_stream(text: str, request: bytes) -> ProxyError:
    """An error inside an answer with status 200."""
    body = ErrorBody(jsontext.fix_surrogates(text), request)
    return body.to_error("an error in the stream", 200, body.implied_status())


def blamed_tool(error: ProxyError, tools: Sequence[ToolSpec]) -> str | None:
    """The tool that an error names, or points to by its place in the request."""
    text = error.diagnostics.body if error.diagnostics else ""
    words = set(re.findall(r"[\w-]+", text))
    if named := next((tool.name for tool in tools if tool.name in words), None):
        return named
    place = re.match(_TOOL_INDEX, text, re.DOTALL)
    return tools[int(place[1])].name if place and int(place[1]) < len(tools) else None


class ErrorBody:
    """What the proxy says went wrong with `request`."""

    def __init__(self, text: str, request: bytes) -> None:
        self._request = request
        error = _error_in(text)
        self.codes = [
            str(code)[:100] for key in ("code", "type") if isinstance(code := error.get(key), str | int)
        ]
        # The other fields hold what was sent or generated. OpenRouter keeps its provider's error in `raw`.
        message, more = error.get("message") or error.get("error"), error.get("metadata")
        message = message if isinstance(message, str) else text
        if isinstance(more, dict) and more.get("raw"):
            message += f"\n{more['raw']}"
        self._message = message[:_MAX_MESSAGE_CHARS]
        self._text = text[:MAX_BODY_BYTES]
        self._stated_status = str(error.get("status_code") or error.get("status"))

    def implied_status(self) -> int:
        numbers = [
            code for code in (*self.codes, self._stated_status) if re.fullmatch("[45][0-9][0-9]", code)
        ]
        named = [s for code in self.codes for name, s in _STATUS_OF_CODE.items() if re.fullmatch(name, code)]
        return [*map(int, numbers), *named, 500][0]

    def to_error(self, where: str, http_status: int, status: int) -> ProxyError:
        """Its detail may be logged and shown: it has the error's code, and advice in Wisp's own words."""
        if status == 400 and self._matches(_BAD_KEY):
            status = 401
        reason = self._reason(status)
        code = next((f", {code}" for code in self.codes if self._is_safe(code)), "")
        advice = next((f": {advice}" for words, advice in _ADVICE.items() if self._matches(words)), "")
        error = ProxyError(reason, where + code + advice, Diagnostics(http_status, self._text), status=status)
        if "tool_use_failed" in self.codes:  # Groq's
            error.blame = Blame.CALL
        elif reason is Reason.INTERNAL:
            # These name fields of the request, which `_matches` would take for a quotation.
            asked = (each for words, each in _WORKAROUNDS.items() if re.search(words, self._message))
            error.workaround = next(asked, None)
            error.blame = Blame.SETTINGS if advice else Blame.TOOLS if self._matches(_BAD_SCHEMA) else None
        return error

    def _reason(self, status: int) -> Reason:
        if "billing_unavailable" in self.codes:
            return Reason.BILLING_UNAVAILABLE
        if status == 402 or self._matches(_NO_CREDIT):
            return Reason.QUOTA_EXHAUSTED
        if status == 429:
            return Reason.CONTEXT_OVERFLOW if self._matches(_OVER_THE_RATE) else Reason.RATE_LIMIT
        if status in (401, 403) or "model_not_found" in self.codes:
            return Reason.NOT_ENTITLED
        if status == 413 or (self._matches(_OVERFLOW) and not self._matches(_NOT_OVERFLOW)):
            return Reason.CONTEXT_OVERFLOW
        if status >= 500 or status == 408:
            return Reason.SERVER_ERROR
        return Reason.NOT_ENTITLED if self._matches(_UNKNOWN_MODEL) else Reason.INTERNAL

    def _is_safe(self, code: str) -> bool:
        """A proxy could put the conversation's words in a code. A safe one has no rare word of them."""
        if not re.fullmatch(r"[A-Za-z_]{1,48}", code):
            return False
        words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", code)]
        rare = [word for word in words if len(word) > 3 and not re.fullmatch(_CODE_WORDS, word)]
        request = self._request.lower()
        return not any(text.encode() in request for text in (code.lower(), *rare))

    def _matches(self, pattern: str) -> bool:
        if any(re.search(pattern, code) for code in self.codes):
            return True
        return not all(map(self._is_quoted, islice(re.finditer(pattern, self._message), 8)))

    def _is_quoted(self, found: re.Match[str]) -> bool:
        """Whether the match, with the words around it, is only the error quoting the conversation."""
        if self._message[:24].encode() in self._request:
            return False  # it is the other way round: the conversation quotes an error like this one
        before = re.split(r"""["'\\\n]|: """, self._message[: found.start()][-24:])[-1]
        after = re.split(r"""["'\\\n]|\.\.\.""", self._message[found.end() :][:24])[0]
        return (before + found[0] + after).encode() in self._request


def _error_in(text: str) -> Mapping[str, Any]:
    try:
        document = jsontext.loads(text)
    except ValueError:
        return {}
    if isinstance(document, list) and document:  # Gemini
        document = document[0]
    if not isinstance(document, dict):
        return {}
    error = document.get("error")
    return error if isinstance(error, dict) else document


def _retry_after(value: str) -> float:
    if value:
        from email.utils import mktime_tz, parsedate_tz  # slow to import, and rarely needed

        with suppress(ValueError):
            return max(0.0, float(value))
        with suppress(ValueError, OverflowError):
            if date := parsedate_tz(value):
                return max(0.0, mktime_tz(date) - time.time())
    return 0
