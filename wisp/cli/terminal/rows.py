"""Makes one row of the screen from text that a model, a file or a command wrote."""

import os
import sys
import unicodedata
from enum import StrEnum

from wisp.text.review import spelled_out

_CUT = "..."


class Style(StrEnum):
    BOLD = "1"
    DIM = "2"
    RED = "31"
    GREEN = "32"
    YELLOW = "33"
    CYAN = "36"

    def on(self, row: str) -> str:
        return f"\x1b[{self}m{row}\x1b[m"


def paint(row: str, style: Style) -> str:
    """For stderr. `row` must be safe already."""
    has_colour = os.environ.get("TERM", "dumb") != "dumb" and not os.environ.get("NO_COLOR")
    return style.on(row) if has_colour and sys.stderr.isatty() else row


def fit(line: str, width: int) -> str:
    """The start of `line` in at most `width` columns. What a terminal would obey or hide is spelled out."""
    row = spelled_out(line[: 2 * width].expandtabs(4))
    if len(line) <= 2 * width and columns(row) <= width:
        return row
    room = width - len(_CUT)
    for index, char in enumerate(row):
        if (room := room - columns(char)) < 0:
            return row[:index] + _CUT
    return row + _CUT


def columns(row: str) -> int:
    """Never too few: an accent counts as one, so a pile of them is bounded too."""
    return len(row) + sum(unicodedata.east_asian_width(char) in "WF" for char in row if not char.isascii())


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
