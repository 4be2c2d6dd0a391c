"""What is shown of a command's output: its first lines as they come, and its last once it ends. No I/O."""

import re
from collections import deque

from wisp.cli.terminal.rows import counted

FIRST_LINES = 10
LAST_LINES = 10
_MAX_LINE_CHARS = 2**12
_COLOUR_OR_ERASE = re.compile(r"\x1b\[[0-9;]*[mK]")  # any other sequence is spelled out on the screen


class Printout:
    def __init__(self) -> None:
        self.latest = ""  # the last line that is not blank, even if it has not ended
        self._open_line = ""
        self._first = FIRST_LINES  # how many more lines are shown at once
        self._last: deque[str] = deque(maxlen=LAST_LINES)
        self._left_out = 0
        self._is_count_exact = True

    def add(self, text: str, after_gap: bool = False) -> list[str]:
        """Returns the lines to show now."""
        if after_gap:
            self._left_out += len(self._last)
            self._first, self._open_line, self._is_count_exact = 0, "", False
            self._last.clear()
        *ended, rest = (self._open_line + text).split("\n")
        self._open_line = rest[rest.rfind("\r", 0, -1) + 1 :][:_MAX_LINE_CHARS]
        lines = [_as_it_was_left(line) for line in ended]
        self.latest = next(filter(None, [_as_it_was_left(rest), *reversed(lines)]), self.latest).strip()
        now, later = lines[: self._first], lines[self._first :]
        self._first -= len(now)
        self._left_out += max(0, len(self._last) + len(later) - LAST_LINES)
        self._last += later
        return now

    def end(self) -> tuple[str, list[str]]:
        """What to say of the lines that were left out, if any were, and the lines after them."""
        lines = [*(self.add("\n") if self._open_line else ()), *self._last]
        if not self._is_count_exact:
            return "many more lines", lines
        return counted(self._left_out, "more line") if self._left_out else "", lines


def _as_it_was_left(line: str) -> str:
    """A progress bar draws itself anew after each carriage return."""
    return _COLOUR_OR_ERASE.sub("", line).rstrip().rpartition("\r")[2]
