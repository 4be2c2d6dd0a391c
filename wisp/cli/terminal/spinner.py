"""Shows that a command is waiting."""

import sys
import threading
import time

from wisp.cli.terminal.output import screen_width, strip_controls
from wisp.cli.terminal.rows import Style, columns, fit, paint


class Spinner:
    """Shows progress on stderr, if that is a terminal. Call `hide` before printing anything else."""

    def __init__(self, label: str) -> None:
        self.begin(label)
        self._drawn = 0  # columns
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    def __enter__(self) -> "Spinner":
        self.show()
        return self

    def __exit__(self, *_: object) -> None:
        self.hide()

    def begin(self, label: str) -> None:
        """Wait for something else, and count the time anew."""
        self.detail = ""  # any text, to follow the time
        self._label = label
        self._started_at = time.monotonic()

    def show(self) -> None:
        if sys.stderr.isatty() and not self._thread:
            self._stop.clear()
            self._thread = threading.Thread(target=self._spin, daemon=True)
            self._thread.start()

    def hide(self) -> None:
        if self._thread:
            self._stop.set()
            self._thread.join()
            self._thread = None

    def note(self, text: str) -> None:
        """Write a line over the spinner's. Unlike `hide`, this is safe from another thread."""
        sys.stderr.write(f"{self._wipe()}{strip_controls(text)}\n")

    def _wipe(self) -> str:
        drawn, self._drawn = min(self._drawn, screen_width() - 1), 0
        return f"\r{' ' * drawn}\r" if drawn else ""

    def _spin(self) -> None:
        while not self._stop.wait(0.15):
            elapsed = time.monotonic() - self._started_at
            line = f"{self._label}{'.' * (int(3 * elapsed) % 4):3} {elapsed:.0f}s  {self.detail}"
            line = fit(line.rstrip(), screen_width() - 1)  # one that wrapped could not be drawn over
            print(f"{self._wipe()}{paint(line, Style.DIM)}", end="", file=sys.stderr, flush=True)
            self._drawn = columns(line)
        print(self._wipe(), end="", file=sys.stderr, flush=True)
