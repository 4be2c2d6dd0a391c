"""What a person at a terminal sees while a command waits."""

import sys
import threading
import time


class Spinner:
    """A sign of life on stderr, if that is a terminal. It never shares a line with other output."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._began = time.monotonic()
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

    def _spin(self) -> None:
        line = ""
        while not self._stop.wait(0.15):
            spent = time.monotonic() - self._began
            line = f"{self._label}{'.' * (int(3 * spent) % 4):3} {spent:.0f}s"
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)
