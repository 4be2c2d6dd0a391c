"""Matching a path with a glob, one name at a time. `*` stays within a name, and `**` is any number of them.

The state of a match is the set of the pattern's suffixes that are still to be matched. Nothing is tried
twice, so no pattern can take exponential time. An empty suffix means that the whole pattern has matched.
"""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

Segments = tuple[str, ...]


def segments_of(text: str) -> Segments:
    return tuple(segment for segment in text.split("/") if segment not in ("", "."))


def matches(glob: str, path: str) -> bool:
    suffixes = start([segments_of(glob)])
    for name in segments_of(path):
        suffixes = advance(suffixes, name)
    return () in suffixes


def start(patterns: Iterable[Segments]) -> set[Segments]:
    """The patterns, and what follows each leading `**`, since that also matches no name at all."""
    suffixes: set[Segments] = set()
    for suffix in patterns:
        while suffix not in suffixes:
            suffixes.add(suffix)
            if suffix[:1] == ("**",):
                suffix = suffix[1:]
    return suffixes


def advance(
    suffixes: set[Segments], name: str, fits: Callable[[str, str], bool] = fnmatchcase
) -> set[Segments]:
    """The suffixes that are left after `name`. `fits` says whether a name matches a segment."""
    fitting = [suffix for suffix in suffixes if suffix and fits(name, suffix[0])]
    return start(suffix if suffix[0] == "**" else suffix[1:] for suffix in fitting)
