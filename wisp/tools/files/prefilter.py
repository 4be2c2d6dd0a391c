"""A quick test that rules out most text before a regular expression is tried on each of its lines.

Most patterns cannot match without some plain text: `\\w+Error\\(` needs `Error(`, and `cat|dog` needs one of
two words. Looking for that is many times quicker than matching.
"""

import re
from collections.abc import Callable, Iterator
from itertools import groupby
from re import _parser  # type: ignore[attr-defined]  # so that a pattern is read just as `re` reads it
from typing import Any

MAX_LITERALS = 16  # each costs a pass over the text

_Nodes = list[tuple[Any, Any]]  # a parsed pattern: operators, each with its argument


def prefilter(pattern: re.Pattern[str]) -> Callable[[str], bool]:
    """The test gives False only for text in no part of which `pattern` can match."""
    literals = _needed(_parser.parse(pattern.pattern))
    if not pattern.flags & re.IGNORECASE:
        return lambda text: any(map(text.__contains__, literals))
    # Beyond ASCII, `re` and `lower` disagree on which letters are the same.
    lowered = [literal.lower() if literal.isascii() else "" for literal in literals]
    return lambda text: not text.isascii() or any(map(text.lower().__contains__, lowered))


def _needed(nodes: _Nodes) -> list[str]:
    """Each match holds one of these. If nothing is known that is the empty string, which is in any text."""
    choices = (literals for literals in _choices(nodes) if len(literals) <= MAX_LITERALS)
    return max(choices, key=lambda literals: min(map(len, literals)), default=[""])


def _choices(nodes: _Nodes) -> Iterator[list[str]]:
    for operator, run in groupby(nodes, key=lambda node: node[0]):
        arguments = [argument for _, argument in run]
        if operator is _parser.LITERAL:
            yield ["".join(map(chr, arguments))]
        elif operator is _parser.BRANCH:
            for _, branches in arguments:
                yield [literal for branch in branches for literal in _needed(branch)]
        elif operator is _parser.SUBPATTERN:
            for _, added_flags, _, group in arguments:
                if not added_flags:
                    yield _needed(group)
