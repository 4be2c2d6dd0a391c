"""The worker behind `fs_grep`. A job is a Request.

It answers with each result line as it finds it, or with why it cannot search. It also says how much time it
has earned by getting through the text, so that the Runtime can tell a large search from one that is stuck.
"""

from bisect import bisect
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from wisp.failures import ToolError
from wisp.project.errors import FolderError
from wisp.project.folder import Folder
from wisp.project.hiding import Globs
from wisp.system import limits, worker
from wisp.text.jsontext import fix_surrogates
from wisp.tools.files import globs, patterns
from wisp.tools.files.encodings import codec_named
from wisp.tools.files.prefilter import prefilter
from wisp.tools.files.text import TextFile, is_binary

MAX_MATCHES = 500
MAX_CONTEXT_LINES = 50
MAX_LINE_CHARS = 400
MAX_UNDECODED_CHARS = 200  # of the names in a note
MAX_MEMORY_BYTES = 2**30
LONG_LINE_CHARS = 2**20  # a longer line is searched in pieces
OVERLAP_CHARS = 2**12  # of those pieces, so a match up to this long is found wherever it lies
PROGRESS_CHARS = 2**22  # each earns a second

Block = tuple[str, dict[int, str]]  # some lines, and an excerpt for the index of each that matches


class Request(NamedTuple):
    root: str
    wisp_paths: list[str]
    globs: Sequence[Sequence[str]]  # those that hide, and those that reveal
    prefix: str
    pattern: str
    path: str
    glob: str
    context: int
    max_chars: int
    encoding: str | None = None  # of the files that have no mark


class Search:
    def __init__(self, request: Request) -> None:
        pattern = patterns.compile_pattern(request.pattern)
        self._find, self._may_match = pattern.search, prefilter(pattern)
        self._codec = codec_named(request.encoding)
        self._request = request
        self._matches = self._written = self._unreported = 0
        self._searched = self._unreadable = 0  # files
        self._undecoded: list[str] = []

    def run(self) -> Iterator[str]:
        request = self._request
        own, secrets = Globs(*map(tuple, request.globs)), set[str]()
        folder = Folder(request.root, tuple(request.wisp_paths), globs=own, passed_over=secrets).for_batch()
        selection = globs.select_files(folder, request.path, request.glob)
        for path, file in folder.open_files(request.path, selection.wants, selection.enters):
            if not file or is_binary((text := TextFile(file, request.encoding)).head, text.encoding):
                self._unreadable += 1
                continue
            self._searched += 1
            results = () if self._is_ruled_out(text) else self._result_lines(request.prefix + path, text)
            for line, is_match in results:
                self._matches += is_match
                self._written += len(line) + 1
                if self._matches > MAX_MATCHES or self._written > request.max_chars:
                    yield "[Stopped here, and there is more. Narrow the pattern, path or glob.]"
                    yield from selection.ignored.notes()
                    return
                yield line
            if text.has_escapes:
                self._undecoded.append(request.prefix + path)
        yield from self._notes()
        yield from (f"[{note}]" for note in folder.hidden_notes(secrets))
        yield from selection.ignored.notes()

    def _notes(self) -> Iterator[str]:
        """Whatever may have kept a match from being found."""
        request = self._request
        if request.glob and not (self._searched or self._unreadable):
            yield "No file fits glob. Write it like *.py or src/**/*.{js,ts}."
        elif not self._matches:
            yield "No matches."
            yield from (f"[{doubt}]" for doubt in patterns.doubts(request.pattern))
        if self._undecoded:
            yield (
                f"[Not {self._codec.upper()}, so a match may be missed in: {_some(self._undecoded)}. "
                "Search those with their encoding, such as cp1252 or shift_jis.]"
            )
        if self._codec != "utf-8" and self._searched > 1:
            yield f"[Files without a byte-order mark were read as {self._codec}, those in UTF-8 too.]"
        if self._unreadable:
            yield f"[Files not searched, being binary or unreadable: {self._unreadable}]"

    def _is_ruled_out(self, text: TextFile) -> bool:
        """A shortcut for what most files are: small, in UTF-8, and of no interest."""
        whole = text.whole_if_small()
        if whole is None or self._may_match(whole):
            return False
        self._count_progress(len(whole))
        return True

    def _result_lines(self, name: str, text: TextFile) -> Iterator[tuple[str, bool]]:
        """As grep writes them: a match with colons, its context with dashes, and -- for a gap."""
        context = min(self._request.context, MAX_CONTEXT_LINES)
        before: deque[str] = deque(maxlen=context)
        first, last_shown, show_until = 1, -1, 0  # line numbers
        for block, hits in self._blocks(text):
            if not hits and first > show_until:
                if context:
                    before.extend(map(_excerpt, _lines(block)[-context:]))
            else:
                for number, line in enumerate(_lines(block), first):
                    if (hit := hits.get(number - first)) is not None:
                        if context and self._matches and number - len(before) != last_shown + 1:
                            yield "--", False
                        for earlier in range(number - len(before), number):
                            yield f"{name}-{earlier}-{before.popleft()}", False
                        yield f"{name}:{number}:{hit}", True
                        last_shown, show_until = number, number + context
                    elif number <= show_until:
                        yield f"{name}-{number}-{_excerpt(line)}", False
                        last_shown = number
                    elif context:
                        before.append(_excerpt(line))
            first += block.count("\n") + 1

    def _blocks(self, text: TextFile) -> Iterator[Block]:
        chunks, rest = self._decode(text), ""
        for chunk in chunks:
            if len(rest := rest + chunk) > LONG_LINE_CHARS and "\n" not in rest:
                block, rest = self._search_long_line(rest, chunks)
                yield block
            whole_lines, line_end, rest = rest.rpartition("\n")
            if line_end:
                yield self._search_lines(whole_lines)
        if rest:
            yield self._search_lines(rest)

    def _decode(self, text: TextFile) -> Iterator[str]:
        for chunk in text.decoded():
            self._count_progress(len(chunk))
            yield chunk

    def _count_progress(self, chars: int) -> None:
        seconds, self._unreported = divmod(self._unreported + chars, PROGRESS_CHARS)
        if seconds:
            worker.answer({"seconds": seconds})

    def _search_lines(self, text: str) -> Block:
        matches = enumerate(map(self._find, _lines(text))) if self._may_match(text) else ()
        return text, {index: _excerpt(match.string, match.start()) for index, match in matches if match}

    def _search_long_line(self, piece: str, chunks: Iterator[str]) -> tuple[Block, str]:
        """Takes the rest of the line from `chunks`. Also gives the text that came after its end."""
        beginning, start = piece[: MAX_LINE_CHARS + 1], 0
        hits: dict[int, str] = {}
        while True:
            more, line_end, rest = next(chunks, "\n").partition("\n")
            piece = (piece + more).rstrip("\r") if line_end else piece + more
            match = None if hits else self._find(piece, start)
            # A match near the cut is left for the next piece, since `$` would take the cut for the end.
            if match and (line_end or match.start() < len(piece) - OVERLAP_CHARS):
                hits[0] = _excerpt(piece, match.start())
            if line_end:
                return (beginning, hits), rest
            # The search starts inside the next piece, where `^` does not match.
            piece, start = piece[-OVERLAP_CHARS - MAX_LINE_CHARS :], MAX_LINE_CHARS


def _lines(text: str) -> list[str]:
    lines = text.split("\n")
    return [line.rstrip("\r") for line in lines] if "\r" in text else lines


def _some(names: list[str]) -> str:
    count = max(bisect([*accumulate(len(name) + 2 for name in names)], MAX_UNDECODED_CHARS), 1)
    return ", ".join(names[:count]) + (f" and {len(names) - count} more" if count < len(names) else "")


def _excerpt(line: str, column: int = 0) -> str:
    start = max(min(column - MAX_LINE_CHARS // 4, len(line) - MAX_LINE_CHARS), 0)
    end = start + MAX_LINE_CHARS
    return ("..." if start else "") + line[start:end] + ("..." if end < len(line) else "")


def _work(job: list[Any]) -> None:
    try:
        for line in Search(Request(*job)).run():
            worker.answer({"line": fix_surrogates(line)})
    except ToolError as error:
        is_missing = isinstance(error, FolderError) and error.missing
        worker.answer({"error": fix_surrogates(str(error)), "missing": is_missing})


if __name__ == "__main__":
    limits.lower_priority()
    worker.serve(_work, MAX_MEMORY_BYTES)
