"""The glob patterns of `fs_glob` and `fs_grep`, and which entries of a walk they select."""

import fnmatch
import re
from collections.abc import Iterable

from wisp.failures import ToolError
from wisp.project.bounds import with_slash
from wisp.project.folder import Folder
from wisp.project.ignored import Ignored
from wisp.project.listing import DirEntry, Kind
from wisp.text import wildcards
from wisp.text.wildcards import Segments

MAX_ALTERNATIVES = 64

# Searches skip these folders unless they are named, because they are large and hold generated files.
SKIPPED = (".git", ".venv", "__pycache__", "node_modules")

_EVERYTHING: set[Segments] = {("**", "*"), ("*",), ()}  # what `**/*` leaves after any name
_BRACES = re.compile(r"\{([^{},]*+,[^{}]*+)\}")
_WILDCARD = re.compile(r"[*?\[{]")


class Selection:
    """Steers a walk from the resolved folder `start`. Ask `wants` about each entry, then `enters`. Blocks."""

    def __init__(self, folder: Folder, start: str, patterns: Iterable[Segments]) -> None:
        patterns = [*patterns]
        self._suffixes_in = {start: wildcards.start(patterns)}
        self.ignored = Ignored(folder, start, patterns)

    def wants(self, entry: DirEntry) -> bool:
        before = self._suffixes_in.get(entry.path.rpartition("/")[0], set())
        if before | {()} == _EVERYTHING and entry.name not in SKIPPED:  # the usual case, made quick
            suffixes = _EVERYTHING
        else:
            suffixes = wildcards.advance(before, entry.name, _fits)
        leads_on = entry.kind is Kind.FOLDER and any(suffixes)
        if not (leads_on or () in suffixes):
            return False
        if self.ignored.skips(entry, named=any(suffix[:1] == (entry.name,) for suffix in before)):
            return False
        if leads_on:
            self._suffixes_in[entry.path] = suffixes
        return () in suffixes

    def enters(self, entry: DirEntry) -> bool:
        return entry.path in self._suffixes_in


def split(pattern: str, roots: Iterable[str]) -> tuple[str, str]:
    """The folders before the first wildcard, where a walk can start, and the rest of the pattern."""
    # The name of a Project's or a skill's own folder may hold wildcard characters.
    literal = max((len(root) for root in roots if pattern.startswith(with_slash(root))), default=0)
    wildcard = _WILDCARD.search(pattern, literal)
    index = pattern.rfind("/", 0, wildcard.start() if wildcard else len(pattern.rstrip("/"))) + 1
    return pattern[:index], pattern[index:]


def parse(pattern: str) -> list[Segments]:
    return [*map(_segments, _expand_braces(pattern))]


def select_files(folder: Folder, path: str, glob: str) -> Selection:
    """For `fs_grep`. A glob with no slash is for names at any depth."""
    start = folder.resolve(path)
    # Models write a glob from the searched folder, or from the Project.
    inner = glob.removeprefix(with_slash(folder.root)).removeprefix("./")
    patterns = []
    for text in _expand_braces(inner or "*"):
        patterns.append(_segments(text if "/" in text or inner != glob else "**/" + text))
        if start and text.startswith(start + "/"):
            patterns.append(_segments(text.removeprefix(start)))
    return Selection(folder, start, patterns)


def _expand_braces(pattern: str) -> list[str]:
    pending, done = [pattern], []
    while pending:
        if braces := _BRACES.search(text := pending.pop()):
            pending += [text[: braces.start()] + one + text[braces.end() :] for one in braces[1].split(",")]
        else:
            done.append(text)
        if len(pending) + len(done) > MAX_ALTERNATIVES:
            raise ToolError(
                f"The braces of a pattern may give at most {MAX_ALTERNATIVES} alternatives. Use *."
            )
    return done


def _segments(pattern: str) -> Segments:
    segments = wildcards.segments_of(pattern)
    if ".." in segments:
        raise ToolError("A pattern cannot use .. after a wildcard, or end with it. Name the folder.")
    return (*segments, "*") if segments[-1:] == ("**",) else segments


def _fits(name: str, segment: str) -> bool:
    return segment == name or (name not in SKIPPED and fnmatch.fnmatchcase(name, segment))
