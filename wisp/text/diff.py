"""The hunks of a unified diff, which `git apply` takes byte for byte. Only LF ends a line.

This is a patience diff: lines that occur once on each side are matched first, and the gaps between them are
then compared in the same way. `difflib` alone can take hours, so it gets only small gaps. All the work comes
out of a budget that grows with the input, and a gap that is left over is shown as removed and added whole.
"""

import io
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import takewhile
from operator import eq
from typing import NamedTuple

CONTEXT_LINES = 3
MAX_COMPARED_LINES = 1_000_000  # from the first difference to the last; a list of more takes too much memory
_PASSES = 8
_SPARE_WORK = 100_000
_SMALL_GAP = 10_000  # its old lines times its new ones
_BLOCK_BYTES = 2**12


class _Gap(NamedTuple):
    """Old lines, and the new ones that stand in their place. The ends are exclusive."""

    old_start: int
    old_end: int
    new_start: int
    new_end: int


def hunks(old: bytes, new: bytes) -> bytes:
    """Without a file header, and empty if the two are the same."""
    if old == new:
        return b""
    start, tail = _shared_ends(old, new)
    skipped = old.count(b"\n", 0, start)
    old, new = old[start : len(old) - tail], new[start : len(new) - tail]
    if not (old and new) or _count_lines(old) + _count_lines(new) > MAX_COMPARED_LINES:
        return _coarse_hunk(old, new, skipped)
    old_lines, new_lines = io.BytesIO(old).readlines(), io.BytesIO(new).readlines()
    groups = _group(_differences(old_lines, new_lines))
    return b"".join(_hunk(old_lines, new_lines, gaps, skipped) for gaps in groups)


# Leaving out what both sides start and end with.


def _shared_ends(old: bytes, new: bytes, context: int = CONTEXT_LINES) -> tuple[int, int]:
    """How many bytes at the start and at the end are the same whole lines, less `context` lines of each."""
    start = old.rfind(b"\n", 0, _shared_bytes(old, new)) + 1
    end = len(old) - _shared_bytes(old[start:][::-1], new[start:][::-1])
    if not (_starts_line(old, end) and _starts_line(new, end + len(new) - len(old))):
        end = old.find(b"\n", end) + 1 or len(old)
    for _ in range(context):
        start = old.rfind(b"\n", 0, max(start - 1, 0)) + 1
        end = old.find(b"\n", end) + 1 or len(old)
    return start, len(old) - end


def _starts_line(data: bytes, at: int) -> bool:
    return at == 0 or data[at - 1 : at] == b"\n"


def _shared_bytes(one: bytes, other: bytes) -> int:
    at = 0
    while (block := one[at : at + _BLOCK_BYTES]) and block == other[at : at + _BLOCK_BYTES]:
        at += len(block)
    return at + sum(takewhile(bool, map(eq, block, other[at : at + _BLOCK_BYTES])))


# Comparing lines.


def _differences(old: list[bytes], new: list[bytes]) -> Iterator[_Gap]:
    """In order."""
    budget = _SPARE_WORK + _PASSES * (len(old) + len(new))
    pending = [_Gap(0, len(old), 0, len(new))]
    while pending:
        gap = _narrow(old, new, pending.pop())
        removed, added = old[gap.old_start : gap.old_end], new[gap.new_start : gap.new_end]
        matches = []
        if removed and added and budget > 0:
            budget -= len(removed) + len(added)
            matches = _unique_matches(removed, added)
            if not matches and 1 < len(removed) * len(added) <= _SMALL_GAP:
                budget -= len(removed) * len(added)
                blocks = SequenceMatcher(None, removed, added, autojunk=False).get_matching_blocks()
                matches = [(block.a + n, block.b + n) for block in blocks for n in range(block.size)]
        if matches:
            pending += reversed([*_between(gap, matches)])
        elif removed or added:
            yield gap


def _narrow(old: list[bytes], new: list[bytes], gap: _Gap) -> _Gap:
    old_start, old_end, new_start, new_end = gap
    while old_start < old_end and new_start < new_end and old[old_start] == new[new_start]:
        old_start, new_start = old_start + 1, new_start + 1
    while old_start < old_end and new_start < new_end and old[old_end - 1] == new[new_end - 1]:
        old_end, new_end = old_end - 1, new_end - 1
    return _Gap(old_start, old_end, new_start, new_end)


def _unique_matches(old: list[bytes], new: list[bytes]) -> list[tuple[int, int]]:
    """The indexes of lines that occur once on each side: as many as are in the same order on both."""
    old_counts, new_counts = Counter(old), Counter(new)
    in_old = {line: index for index, line in enumerate(old) if old_counts[line] == 1 == new_counts[line]}
    ends: list[int] = []  # for each length, the lowest old index at which a rising sequence that long ends
    previous: dict[int, int] = {}
    in_new: dict[int, int] = {}
    for new_index, line in enumerate(new):
        if (index := in_old.get(line)) is not None:
            length = bisect_left(ends, index)
            previous[index], in_new[index] = ends[length - 1] if length else -1, new_index
            ends[length : length + 1] = [index]
    matches, index = [], ends[-1] if ends else -1
    while index >= 0:
        matches.append((index, in_new[index]))
        index = previous[index]
    return matches[::-1]


def _between(gap: _Gap, matches: list[tuple[int, int]]) -> Iterator[_Gap]:
    """What is left of `gap`. The indexes in `matches` count from its start."""
    old_at, new_at = gap.old_start, gap.new_start
    for old_offset, new_offset in matches:
        old_match, new_match = gap.old_start + old_offset, gap.new_start + new_offset
        if old_match > old_at or new_match > new_at:
            yield _Gap(old_at, old_match, new_at, new_match)
        old_at, new_at = old_match + 1, new_match + 1
    yield _Gap(old_at, gap.old_end, new_at, gap.new_end)


# Writing hunks.


def _group(gaps: Iterator[_Gap]) -> list[list[_Gap]]:
    """Gaps share a hunk if their context would meet."""
    groups: list[list[_Gap]] = []
    for gap in gaps:
        if not groups or gap.old_start - groups[-1][-1].old_end > 2 * CONTEXT_LINES:
            groups.append([])
        groups[-1].append(gap)
    return groups


def _hunk(old: list[bytes], new: list[bytes], gaps: list[_Gap], skipped: int) -> bytes:
    first, last = gaps[0], gaps[-1]
    before, after = min(CONTEXT_LINES, first.old_start), min(CONTEXT_LINES, len(old) - last.old_end)
    old_range = _range(skipped + first.old_start - before, before + last.old_end - first.old_start + after)
    new_range = _range(skipped + first.new_start - before, before + last.new_end - first.new_start + after)
    parts, at = [b"@@ -%s +%s @@\n" % (old_range, new_range)], first.old_start - before
    for gap in gaps:
        parts.append(_signed(b" ", b"".join(old[at : gap.old_start])))
        parts.append(_signed(b"-", b"".join(old[gap.old_start : gap.old_end])))
        parts.append(_signed(b"+", b"".join(new[gap.new_start : gap.new_end])))
        at = gap.old_end
    parts.append(_signed(b" ", b"".join(old[at : at + after])))
    return b"".join(parts)


def _coarse_hunk(old: bytes, new: bytes, skipped: int) -> bytes:
    """All from the first difference to the last, as removed and added."""
    start, tail = _shared_ends(old, new, context=0)
    parts = [
        b"@@ -%s +%s @@\n" % (_range(skipped, _count_lines(old)), _range(skipped, _count_lines(new))),
        _signed(b" ", old[:start]),
        _signed(b"-", old[start : len(old) - tail]),
        _signed(b"+", new[start : len(new) - tail]),
        _signed(b" ", old[len(old) - tail :]),
    ]
    return b"".join(parts)


def _range(lines_before: int, count: int) -> bytes:
    if count == 1:
        return b"%d" % (lines_before + 1)
    return b"%d,%d" % (lines_before + 1 if count else lines_before, count)


def _signed(sign: bytes, lines: bytes) -> bytes:
    if not lines:
        return b""
    end = b"\n" if lines.endswith(b"\n") else b"\n\\ No newline at end of file\n"
    return sign + lines.removesuffix(b"\n").replace(b"\n", b"\n" + sign) + end


def _count_lines(data: bytes) -> int:
    return data.count(b"\n") + (data[-1:] not in (b"", b"\n"))
