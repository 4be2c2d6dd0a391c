"""Asking a person a question, so that nothing typed earlier can pass for the answer."""

import os
import select
import sys
from collections.abc import Callable
from contextlib import suppress

if sys.platform == "win32":
    from wisp.system.windows import console
else:
    import termios

_POLL_SECONDS = 0.5


class Withdrawn(Exception):
    """The answer stopped being wanted while the person was being asked."""


class Terminal:
    """The person's terminal, opened by name, because stdin and stdout may be pipes."""

    def __init__(self, descriptor: int) -> None:
        self._fd = descriptor

    @classmethod
    def find(cls) -> "Terminal | None":
        for stream in (0, None, 2):  # stdin's, the controlling one, stderr's
            with suppress(OSError):
                if sys.platform == "win32":
                    return cls(console.open_screen())
                path = "/dev/tty" if stream is None else os.ttyname(stream)
                return cls(os.open(path, os.O_RDWR | os.O_NOCTTY))
        return None

    def size(self) -> tuple[int, int]:
        if sys.platform == "win32":
            return console.size()
        columns, rows = os.get_terminal_size(self._fd)
        return columns or 80, rows or 24

    def write(self, text: str) -> None:
        encoding = "utf-8" if sys.platform == "win32" else os.device_encoding(self._fd)
        with open(self._fd, "w", encoding=encoding, errors="replace", closefd=False) as screen:
            screen.write(text)

    def agrees(self, question: str) -> bool:
        with suppress(EOFError):
            return self.read_line(f"{question} [y/N] ", lambda: True).lower() in ("y", "yes")
        return False

    def read_line(self, question: str, still_wanted: Callable[[], bool]) -> str:
        """A line that was typed after the question appeared. Raises EOFError or Withdrawn."""
        self._discard_input()
        self.write(question)
        typed = b""
        try:
            while not typed.endswith((b"\n", b"\r")):
                if (more := self._read()) is not None:
                    if not more:
                        raise EOFError
                    typed += more
                elif not still_wanted():
                    raise Withdrawn
        except BaseException:
            self._discard_input()  # else half an answer would be left for the shell
            self.write("\n")
            raise
        return typed.decode(errors="replace").strip()

    def _read(self) -> bytes | None:
        """None if nothing is typed for a while."""
        if sys.platform == "win32":
            return console.read_line(_POLL_SECONDS)
        return os.read(self._fd, 4096) if select.select([self._fd], [], [], _POLL_SECONDS)[0] else None

    def _discard_input(self) -> None:
        if sys.platform == "win32":
            console.discard_input()
        else:
            with suppress(termios.error):  # a terminal that has hung up, which the next write reports
                termios.tcflush(self._fd, termios.TCIFLUSH)
