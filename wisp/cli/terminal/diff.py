"""A unified diff, coloured for a terminal. What the terminal would obey or hide is spelled out."""

import os
from collections.abc import Iterable, Iterator

from wisp.cli.terminal.rows import Style
from wisp.text.review import spelled_out

_STYLES = {"+": Style.GREEN, "-": Style.RED, "@": Style.CYAN}


def print_diff(pieces: Iterable[bytes]) -> None:
    has_colour = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    in_hunk = False
    for line in _lines(pieces):
        # In a hunk, a line that starts with --- is a removed one, and no header.
        in_hunk = line.startswith("@@") or (in_hunk and not line.startswith("diff "))
        style = _STYLES.get(line[:1]) if in_hunk else Style.BOLD
        shown = spelled_out(line.removesuffix("\r"), keep="\t")
        if line.endswith("\r"):
            shown += "^M"
        print(style.on(shown) if style and has_colour else shown)


def _lines(pieces: Iterable[bytes]) -> Iterator[str]:
    line = bytearray()
    for piece in pieces:
        *ends, rest = piece.split(b"\n")
        for end in ends:
            yield (line + end).decode(errors="backslashreplace")
            line.clear()
        line += rest
    if line:
        yield line.decode(errors="backslashreplace")
