"""Shows that a command is waiting."""

import sys
import threading
import time

from wisp.cli.terminal.output import strip_controls


class Spinner:
    """Shows progress on stderr, if that is a terminal. Call `hide` before printing anything else."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._started_at = time.monotonic()
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    def __enter__(self) -> "Spinner":
        self.show()
        return self

    def __exit__(self, *_: object) -> None:
        self.hide()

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
        """Write a longer line over the spinner's. Unlike `hide`, this is safe from another thread."""
        sys.stderr.write(("\r" if self._thread else "") + f"{strip_controls(text)}\n")

    def _spin(self) -> None:
        line = ""
        while not self._stop.wait(0.15):
            elapsed = time.monotonic() - self._started_at
            line = f"{self._label}{'.' * (int(3 * elapsed) % 4):3} {elapsed:.0f}s"
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)
