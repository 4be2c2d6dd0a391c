"""The place in a file that is most like a text which is not in it, and the difference in words. No I/O.

`difflib` can take minutes on a large file. So pieces of the text are looked up exactly, as anchors, and only
the surroundings of a fixed number of hits are compared.
"""

import re
import unicodedata
from collections.abc import Iterator
from itertools import islice, takewhile, zip_longest
from operator import eq

MAX_COMPARED_CHARS = 20_000
MAX_ANCHORS = 12  # of lines, and as many of words
MAX_HITS = 20  # of each anchor
MIN_SIMILARITY = 0.5
NEAR_CHARS = 300  # on each side: how much is compared with an anchor's surroundings, and how much is shown

_TOKEN = r"(?s) +|\t+|[\w\u0300-\u036f\u3099\u309a]{1,40}|."  # an accent may follow its letter
_NAMES = {" ": "space", "\t": "tab", "\n": "line end"}


def fold(text: str) -> str:
    """Without the differences that are hard to see."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def describe(data: bytes, old: str) -> str | None:
    """Where `data` comes nearest to `old`, for the model. None if nothing is like it."""
    old = old[:MAX_COMPARED_CHARS]
    score, at, index = max(_candidates(data, old), key=lambda found: found[0], default=(0, 0, 0))
    if score < MIN_SIMILARITY:
        return None
    before, after = _around(data, at, len(old.encode()) + NEAR_CHARS)
    first_line = data.count(b"\n", 0, at) + 1 - before.count("\n")
    if not after.startswith(old[index:]):
        split = len(before) + _common_length(old[index:], after)
        words = difference("old", old[index:], "the file", after)
    elif not before.endswith(old[:index]):
        split = len(before) - _common_length(old[:index][::-1], before[::-1])
        words = difference("old", old[:index], "the file", before, backwards=True)
    else:
        return None
    before, after = (before + after)[:split], (before + after)[split:]
    line = first_line + before.count("\n")
    shown = "\n".join(before[-NEAR_CHARS:].split("\n")[-3:]) + "\n".join(after[:NEAR_CHARS].split("\n")[:3])
    return f"The nearest match differs on line {line}: {words}. Copy from the file's text there:\n{shown}"


def difference(name: str, text: str, other_name: str, other: str, *, backwards: bool = False) -> str:
    """The first difference of two texts that start together, or the last of two that end together."""
    step = -1 if backwards else 1
    pairs = zip_longest(re.findall(_TOKEN, text[::step]), re.findall(_TOKEN, other[::step]), fillvalue="")
    mine, theirs = next((pair for pair in pairs if pair[0] != pair[1]), ("", ""))
    return f"{name} has {_spell(mine[::step])} where {other_name} has {_spell(theirs[::step])}"


def _spell(token: str) -> str:
    if not token:
        return "nothing"
    if name := _NAMES.get(token[0]):
        return f"a {name}" if len(token) == 1 else f"{len(token)} {name}s"
    unusual = [char for char in dict.fromkeys(token) if not " " <= char <= "~"]
    codes = ", ".join(f"U+{ord(char):04X} {unicodedata.name(char, '')}".strip() for char in unusual[:3])
    return f'"{token}" ({codes})' if codes else f'"{token}"'


def _candidates(data: bytes, old: str) -> Iterator[tuple[float, int, int]]:
    """For each hit of an anchor: how alike the surroundings are, its offset in `data`, its index in `old`."""
    for pattern in (r"\S(?:.*\S)?", r"\w+"):
        anchors = {match[0]: match.start() for match in re.finditer(pattern, old)}
        for anchor in sorted(anchors, key=len, reverse=True)[:MAX_ANCHORS]:
            index = anchors[anchor]
            left, right = old[max(index - NEAR_CHARS, 0) : index], old[index : index + NEAR_CHARS]
            wanted = _trigrams(left + right)
            for hit in islice(re.finditer(re.escape(anchor.encode()), data), MAX_HITS):
                before, after = _around(data, hit.start(), 4 * NEAR_CHARS)
                found = _trigrams(before[max(len(before) - len(left), 0) :] + after[: len(right)])
                yield 2 * len(wanted & found) / (len(wanted) + len(found)), hit.start(), index


def _around(data: bytes, at: int, size: int) -> tuple[str, str]:
    before, after = data[max(at - size, 0) : at], data[at : at + size]
    return before.decode(errors="backslashreplace"), after.decode(errors="backslashreplace")


def _trigrams(text: str) -> set[str]:
    padded = f" {fold(text)} "
    return {padded[index : index + 3] for index in range(len(padded) - 1)}


def _common_length(one: str, other: str) -> int:
    return sum(takewhile(bool, map(eq, one, other)))
