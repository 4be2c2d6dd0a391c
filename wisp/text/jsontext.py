"""JSON from outside, made safe to store and to send on."""

import json
import math
import re
from typing import Any

Json = dict[str, Any]

MAX_DEPTH = 64
MAX_VALUES = 200_000  # millions would hold the event loop for seconds
# A JSON string, whose closing quote may be missing. Possessive quantifiers keep the match linear in time.
STRING = r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?'
# Counts values without parsing them: outside strings, a comma or an opening bracket comes before each.
_TOO_MANY_VALUES = re.compile(rf'(?:(?:[^",\[{{]++|{STRING})*+[,\[{{]){{{MAX_VALUES + 1}}}+')
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


def _finite(literal: str) -> float:
    if not math.isfinite(number := float(literal)):
        raise ValueError
    return number


_decoder = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)
_decode = _decoder.decode
dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


def fix_surrogates(text: str) -> str:
    """Join surrogate pairs and replace lone halves, which UTF-8 cannot hold."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def fix_json_surrogates(value: Any) -> Any:
    """`fix_surrogates` every string in a JSON value."""
    return _decode(fix_surrogates(dumps(value))) if value else value


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def loads(data: bytes | str, *, keep_surrogates: bool = False) -> Any:
    """Parse UTF-8 JSON. A ValueError names the fault and quotes nothing from the input.

    `keep_surrogates` is for a caller that joins fragments and calls `fix_surrogates` on the whole.
    """
    try:
        text = fix_surrogates(data) if isinstance(data, str) else data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8") from None
    brackets = text.count("[") + text.count("{")
    if brackets + text.count(",") > MAX_VALUES and _TOO_MANY_VALUES.match(text):
        raise ValueError(f"it has more than {MAX_VALUES} values, or nests deeper than {MAX_DEPTH} levels")
    try:
        value = _decode(text)
    except json.JSONDecodeError:
        raise
    except ValueError:  # from `_finite`, or from `int`, which limits the number of digits
        raise ValueError("a number is out of range") from None
    except RecursionError:
        raise ValueError(f"it nests deeper than {MAX_DEPTH} levels") from None
    if brackets > MAX_DEPTH:
        _check_depth(value)
    if not keep_surrogates and _SURROGATE_ESCAPE.search(text):
        return fix_json_surrogates(value)
    return value


def loads_event(text: str) -> Any:
    """As `loads` with `keep_surrogates`, for decoded text. It is quicker for the many events of a stream."""
    if len(text) < MAX_VALUES and text.count("{") + text.count("[") <= MAX_DEPTH:
        try:
            value, end = _decoder.raw_decode(text)
            if end == len(text):
                return value
        except ValueError:
            pass  # `loads` names the fault
    return loads(text, keep_surrogates=True)


def _check_depth(value: object) -> None:
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    if level:
        raise ValueError(f"it nests deeper than {MAX_DEPTH} levels")
