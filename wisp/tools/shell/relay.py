"""Passes what a command prints on to the Run's watchers, at a bounded rate however fast it prints."""

from collections.abc import Awaitable, Callable

import anyio

INTERVAL_SECONDS = 0.1
MAX_PIECE_CHARS = 2**14


class Relay:
    """Of more than MAX_PIECE_CHARS in one interval it keeps the end, which tells where the command stands."""

    def __init__(self, show: Callable[[str, int], None]) -> None:
        self._show = show
        self._text = ""
        self._skipped = 0  # characters before `_text`
        self._held: tuple[str, int] | None = None  # the piece before that, while it waits for the check

    def add(self, text: str) -> None:
        self._skipped += max(0, len(self._text) + len(text) - MAX_PIECE_CHARS)
        self._text = (self._text + text)[-MAX_PIECE_CHARS:]

    async def run(self, is_leaking: Callable[[], Awaitable[bool]]) -> None:
        """Until it is cancelled, or the sandbox has stopped hiding a secret."""
        while True:
            await anyio.sleep(INTERVAL_SECONDS)
            if not self._text:
                continue
            self._held, self._text, self._skipped = (self._text, self._skipped), "", 0
            if await is_leaking():  # this vouches only for what was printed before it began
                return
            self._show(*self._held)
            self._held = None

    def finish(self) -> None:
        """The command has ended, and its output may be seen."""
        if self._held:
            self._show(*self._held)
        if self._text:
            self._show(self._text, self._skipped)
