"""A unified diff, coloured for a terminal. What the terminal would obey or hide is spelled out."""

import os
from collections.abc import Iterable, Iterator

from wisp.text.review import spelled_out

_BOLD, _RESET = "\x1b[1m", "\x1b[m"
_COLOURS = {"+": "\x1b[32m", "-": "\x1b[31m", "@": "\x1b[36m"}


def print_diff(pieces: Iterable[bytes]) -> None:
    has_colour = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    in_hunk = False
    for line in _lines(pieces):
        # In a hunk, a line that starts with --- is a removed one, and no header.
        in_hunk = line.startswith("@@") or (in_hunk and not line.startswith("diff "))
        colour = _COLOURS.get(line[:1]) if in_hunk else _BOLD
        shown = spelled_out(line.removesuffix("\r"), keep="\t") + "^M" * line.endswith("\r")
        print(f"{colour}{shown}{_RESET}" if colour and has_colour else shown)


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
