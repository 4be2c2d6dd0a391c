"""A file's text as UTF-8, a piece at a time, whatever its size and encoding."""

import codecs
import os
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

from wisp.text.decoding import Encoding
from wisp.tools.files.encodings import encoding_for

CHUNK_BYTES = 2**18
HEAD_BYTES = 2**13  # only the start decides, since a crash can leave NULs in the middle of a log


def is_binary(data: bytes, encoding: Encoding | None = None) -> bool:
    codec = (encoding or encoding_for(data, None)).codec
    return not codec.startswith(("utf-16", "utf-32")) and b"\0" in data[:HEAD_BYTES]


class TextFile:
    """Ends where the file ended when it was opened, so that a log which keeps growing has an end."""

    def __init__(self, file: BinaryIO, encoding_name: str | None = None) -> None:
        self._file = file
        self.size = file.seek(0, os.SEEK_END)
        file.seek(0)
        self.head = file.read(HEAD_BYTES)
        self.encoding = encoding_for(self.head, encoding_name)
        self.has_escapes = False  # in the chunks so far

    def whole_if_small(self) -> str | None:
        """Blocks. None unless it is UTF-8 throughout, and no longer than a chunk."""
        if self.size > CHUNK_BYTES or self.encoding.codec != "utf-8":
            return None
        data = self.head
        if self.size > len(data):
            self._file.seek(len(data))
            data += self._file.read(self.size - len(data))
        try:
            return data.removeprefix(self.encoding.mark).decode()
        except UnicodeDecodeError:
            return None

    def chunks(self) -> Iterator[bytes]:
        """Blocks. From the start, without the mark. A byte that does not decode is given as an escape."""
        return (text.encode() for text in self.decoded())

    def decoded(self) -> Iterator[str]:
        """As `chunks`."""
        decoder = codecs.getincrementaldecoder(self.encoding.codec)()
        for chunk in chain(self._read_from(len(self.encoding.mark)), [b""]):
            state = decoder.getstate()
            try:
                text = decoder.decode(chunk, final=not chunk)
            except UnicodeDecodeError:
                self.has_escapes, decoder.errors = True, "backslashreplace"
                decoder.setstate(state)
                text = decoder.decode(chunk, final=not chunk)
            if text:
                # Some codecs can give half a surrogate pair, but not UTF-8.
                is_utf8 = self.encoding.codec == "utf-8"
                yield text if is_utf8 else text.encode(errors="backslashreplace").decode()

    def _read_from(self, position: int) -> Iterator[bytes]:
        self._file.seek(position)
        while chunk := self._file.read(max(min(CHUNK_BYTES, self.size - position), 0)):
            position += len(chunk)
            yield chunk
