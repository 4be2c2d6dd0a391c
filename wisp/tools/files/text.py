"""A file's text as UTF-8, a piece at a time, whatever its size and encoding."""

import codecs
import os
from collections.abc import Iterator
from typing import BinaryIO

from wisp.text.decoding import encoding_of

CHUNK_BYTES = 2**18
HEAD_BYTES = 2**13  # only the start decides, since a crash can leave NULs in the middle of a log


def is_binary(data: bytes) -> bool:
    return encoding_of(data).codec == "utf-8" and b"\0" in data[:HEAD_BYTES]


class TextFile:
    """Ends where the file ended when it was opened, so that a log which keeps growing has an end."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.size = os.fstat(file.fileno()).st_size
        self.head = file.read(HEAD_BYTES)
        self.encoding = encoding_of(self.head)

    def chunks(self) -> Iterator[bytes]:
        """Blocks. From the start, without the mark. A chunk may end inside a character."""
        chunks = self._read_from(len(self.encoding.mark))
        if self.encoding.codec == "utf-8":
            return chunks
        return map(str.encode, codecs.iterdecode(chunks, self.encoding.codec, "replace"))

    def _read_from(self, position: int) -> Iterator[bytes]:
        self._file.seek(position)
        while chunk := self._file.read(max(min(CHUNK_BYTES, self.size - position), 0)):
            position += len(chunk)
            yield chunk
