"""Server-sent events, without I/O."""

import re
from codecs import BOM_UTF8
from typing import NamedTuple

MAX_EVENT_BYTES = 32 * 2**20
KEEP_ALIVE = b": keep-alive\n\n"
_USUAL_EVENT = re.compile(r"^(?:event: (.+)\n)?data: (.*)\n\n", re.MULTILINE)


class EventTooLarge(ValueError):
    pass


class Event(NamedTuple):
    data: str
    name: str = "message"
    id: str | None = None


def encode(name: str, data: str, id: int | None = None) -> bytes:
    """One event. `data` is compact JSON, which is a single line."""
    if not data.isascii():  # these end no line, but clients that use `str.splitlines` think that they do
        data = data.replace("\x85", r"\u0085").replace("\u2028", r"\u2028").replace("\u2029", r"\u2029")
    head = "" if id is None else f"id: {id}\n"
    return f"{head}event: {name}\ndata: {data}\n\n".encode()


class Parser:
    """Bytes in, events out; where the input is split makes no difference.

    `last_id` and `retry_ms` are what a client needs in order to reconnect.
    """

    def __init__(self, limit: int = MAX_EVENT_BYTES) -> None:
        self.last_id: str | None = None
        self.retry_ms: int | None = None
        self._limit = limit
        self._partial = bytearray()
        self._after_cr = False
        self._data: list[bytes] = []
        self._size = 0
        self._name = ""
        self._id: str | None = None

    def feed(self, chunk: bytes) -> list[Event]:
        """The events that `chunk` completes. Raises EventTooLarge."""
        start, end = chunk.find(b"\n\n") + 2, chunk.rfind(b"\n\n") + 2  # whole events lie between these
        if start == end or b"\r" in chunk or len(chunk) > self._limit:
            return self._feed_lines(chunk)
        events = self._feed_lines(chunk[:start])
        events += self._usual_events(chunk[start:end]) or self._feed_lines(chunk[start:end])
        return events + self._feed_lines(chunk[end:])

    def _usual_events(self, whole_events: bytes) -> list[Event]:
        """Read many events in one step, if each is as models write them. Otherwise there are none."""
        parts = _USUAL_EVENT.split(whole_events.decode("utf-8", "replace"))
        unmatched, names, texts = parts[::3], parts[1::3], parts[2::3]
        if any(unmatched):
            return []
        return [Event(text, name or "message", self._id) for name, text in zip(names, texts, strict=True)]

    def _feed_lines(self, chunk: bytes) -> list[Event]:
        if not chunk:
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        lines = chunk.splitlines()
        rest = lines.pop() if lines and not chunk.endswith((b"\r", b"\n")) else b""
        if lines and self._partial:
            lines[0], self._partial = bytes(self._partial + lines[0]), bytearray()
        self._partial += rest
        events: list[Event] = []
        for line in lines:
            if line:
                self._take(line)
            else:
                if self._data:
                    text = b"\n".join(self._data).decode("utf-8", "replace")
                    events.append(Event(text, self._name or "message", self._id))
                self._data, self._name, self._size, self.last_id = [], "", 0, self._id
            if self._size > self._limit:
                break
        if self._size + len(self._partial) > self._limit:
            raise EventTooLarge("an event is too large")
        return events

    def _take(self, line: bytes) -> None:
        field, _, value = line.removeprefix(BOM_UTF8).partition(b":")
        value = value.removeprefix(b" ")
        if field == b"data":
            self._data.append(value)
            self._size += len(line)
        elif field == b"event":
            self._name = value.decode("utf-8", "replace")
        elif field == b"id" and b"\0" not in value:
            self._id = value.decode("utf-8", "replace")
        elif field == b"retry" and value.isdigit():
            self.retry_ms = int(value[:10])
