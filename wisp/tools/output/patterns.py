"""JSON Schema's patterns are ECMAScript's. This rewrites one so that Python's `re` reads it alike."""

import re
import sys
import unicodedata
from functools import cache, lru_cache
from itertools import groupby

_TOKEN = re.compile(r"\\[pPu]\{[^}]*\}|\\k<\w+>|\\.|\[\^\]|\(\?<(?=\w)|.", re.DOTALL)
_OUTSIDE_CLASSES = {"$": r"\Z", r"\s": r"(?u:\s)", r"\S": r"(?u:\S)", "[^]": r"(?s:.)", "(?<": "(?P<"}
_LONG_NAMES = {
    "Letter": "L",
    "Lowercase_Letter": "Ll",
    "Uppercase_Letter": "Lu",
    "Mark": "M",
    "Number": "N",
    "Decimal_Number": "Nd",
    "Punctuation": "P",
    "Symbol": "S",
    "Separator": "Z",
}


@lru_cache(maxsize=1024)
def compile_pattern(pattern: str) -> re.Pattern[str]:
    """`$` is the very end, and `\\d` and `\\w` are ASCII. Raises re.error, which names `pattern`."""
    pieces, in_class = [], False
    try:
        for token in _TOKEN.findall(pattern):
            pieces.append(_in_python(token, in_class))
            in_class = token not in ("]", "[^]") if in_class else token == "["
        return re.compile("".join(pieces), re.ASCII)
    except re.error as error:
        raise re.error(error.msg, pattern) from None


def _in_python(token: str, in_class: bool) -> str:
    if token.startswith((r"\p{", r"\P{")):
        ranges = _ranges(token[3:-1], negated=token[1] == "P")
        return ranges if in_class else f"[{ranges}]"
    if token.startswith(r"\u{"):
        return rf"\U{token[3:-1]:0>8}"
    if token.startswith(r"\k<"):
        return f"(?P={token[3:-1]})"
    return token if in_class else _OUTSIDE_CLASSES.get(token, token)


def _ranges(name: str, negated: bool) -> str:
    """The characters of a general category, as the inside of a class. Python knows no other property."""
    category = re.sub("^(gc|General_Category)=", "", name)
    category = _LONG_NAMES.get(category, category)
    if not any(category in (each, each[0]) for each, _, _ in _runs()):
        raise re.error(f"{name} is not a general category, such as L or Nd")
    chosen = [(first, last) for each, first, last in _runs() if each.startswith(category) != negated]
    return "".join(rf"\U{first:08x}-\U{last:08x}" for first, last in chosen)


@cache
def _runs() -> list[tuple[str, int, int]]:
    """All of Unicode, as runs of one category, each with its first and last code point."""
    runs, first = [], 0
    for category, run in groupby(map(unicodedata.category, map(chr, range(sys.maxunicode + 1)))):
        length = sum(1 for _ in run)
        runs.append((category, first, first + length - 1))
        first += length
    return runs
