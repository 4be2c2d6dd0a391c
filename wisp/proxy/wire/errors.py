"""Reads a proxy's error. Its text can quote the conversation, so it goes on only as diagnostics."""

import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from wisp.failures import Diagnostics, ProxyError, Reason
from wisp.proxy.wire.error_kinds import KINDS, REASON_OF_STATUS, STATUS_OF_CODE, Kind
from wisp.records.model import ToolSpec
from wisp.text import jsontext

MAX_BODY_BYTES = 2**16
_MAX_MESSAGE_CHARS = 4096

_TOOL_INDEX = r"(?i).*(?:tools|function_?declarations)(?:\.|\[)(\d{1,3})"  # Gemini's has both
_INNER_CODE = r'"(?:error_code|limit_source|quotaId)":\s*"([\w-]{1,100})"'  # Anthropic, OpenRouter, Gemini
_WAIT = r'(?i)(?:"retryDelay":\s*"|(?:try again|retry) (?:in|after) )((?:[0-9.]{1,20} ?(?:ms|[smh])){1,3})'
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_CODE_WORDS = (
    r"argument|authentication|available|billing|code|content|context|denied|error|exceed|exceeded|failed"
    r"|filter|format|found|insufficient|internal|invalid|length|limit|model|overloaded|param|parameter"
    r"|permission|policy|quota|rate|request|server|service|size|timeout|tokens|tool|unavailable|unknown"
    r"|unsupported|value"
)


def from_response(status: int, headers: Mapping[str, str], body: bytes, request: bytes) -> ProxyError:
    said = ErrorBody(body.decode(errors="replace"), request)
    wait = _number(headers.get("retry-after-ms", "")) / 1000 or _retry_after(headers.get("retry-after", ""))
    return said.to_error(f"HTTP {status}", status, status, wait)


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
        self._inner_codes = re.findall(_INNER_CODE, self._text)
        self._stated_status = str(error.get("status_code") or error.get("status"))

    def implied_status(self) -> int:
        numbers = [
            code for code in (*self.codes, self._stated_status) if re.fullmatch("[45][0-9][0-9]", code)
        ]
        named = [s for code in self.codes for name, s in STATUS_OF_CODE.items() if re.fullmatch(name, code)]
        return [*map(int, numbers), *named, 500][0]

    def to_error(self, where: str, http_status: int, status: int, wait: float = 0) -> ProxyError:
        """Its detail may be logged and shown: it has the error's code, and advice in Wisp's own words."""
        kind = next((kind for kind in KINDS if status in kind.statuses and self._is_of(kind)), Kind(""))
        status = kind.status or status
        reason = kind.reason or REASON_OF_STATUS.get(status, Reason.INTERNAL)
        code = next((f", {code}" for code in self.codes if self._is_safe(code)), "")
        advice = f": {kind.advice}" if kind.advice else ""
        error = ProxyError(reason, where + code + advice, Diagnostics(http_status, self._text), status=status)
        error.blame, error.workaround, error.final = kind.blame, kind.workaround, kind.final
        if kind.limit and (limit := re.search(kind.limit, self._message)):
            error.limit = int(limit[1])
        wait = wait or self._stated_wait()
        if wait <= ProxyError.MAX_RETRY_AFTER or status == 429:  # a maintenance page only guesses, so retry
            error.retry_after = wait
        return error

    def _is_of(self, kind: Kind) -> bool:
        if kind.workaround:  # these name fields of the request, which `_matches` would take for a quotation
            return bool(re.search(f"(?i){kind.says}", self._message))
        return self._matches(f"(?i){kind.says}") and not (kind.unless and self._matches(f"(?i){kind.unless}"))

    def _stated_wait(self) -> float:
        """In seconds, from words such as "try again in 1m26.4s"."""
        found = re.search(_WAIT, self._text)
        amounts = re.findall(r"([0-9.]+) ?(ms|[smh])", found[1].lower() if found else "")
        return sum(_number(amount) * _SECONDS[unit] for amount, unit in amounts)

    def _is_safe(self, code: str) -> bool:
        """A proxy could put the conversation's words in a code. A safe one has no rare word of them."""
        if not re.fullmatch(r"[A-Za-z_]{1,48}", code):
            return False
        words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", code)]
        rare = [word for word in words if len(word) > 3 and not re.fullmatch(_CODE_WORDS, word)]
        request = self._request.lower()
        return not any(text.encode() in request for text in (code.lower(), *rare))

    def _matches(self, pattern: str) -> bool:
        if any(re.search(pattern, code) for code in (*self.codes, *self._inner_codes)):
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


def _number(text: str) -> float:
    try:
        return max(0.0, float(text))
    except ValueError:
        return 0


def _retry_after(value: str) -> float:
    if value:
        from email.utils import mktime_tz, parsedate_tz  # slow to import, and rarely needed

        with suppress(ValueError, OverflowError):
            if date := parsedate_tz(value):
                return max(0.0, mktime_tz(date) - time.time())
    return _number(value)
