"""What a command prints: its two ends for the model, and the whole of it for a file."""

import codecs
import os
import shutil
import zlib
from contextlib import suppress
from tempfile import SpooledTemporaryFile

from wisp.text.sanitize import cut_mark

MAX_SAVED_BYTES = 32 * 2**20


class Capture:
    """Its memory does not grow with the stream. `folder` is the Run's scratch folder."""

    def __init__(self, limit: int, folder: str) -> None:
        self._limit = limit
        self._folder = folder
        self._decode = codecs.getincrementaldecoder("utf-8")("backslashreplace").decode
        self._bytes = 0
        self._checksum = 0
        self._whole = SpooledTemporaryFile(2**20, dir=folder)  # noqa: SIM115
        self.chars = 0
        self.sample = ""  # all of the output, or at least what the model will see of it

    @property
    def saved_bytes(self) -> int:
        return min(self._bytes, MAX_SAVED_BYTES)

    def close(self) -> None:
        with suppress(OSError):
            self._whole.close()

    def add(self, data: bytes, final: bool = False) -> str:
        """Returns the text that `data` adds."""
        if self._bytes < MAX_SAVED_BYTES and not self._whole.closed:
            self._checksum = zlib.crc32(data, self._checksum)
            try:
                self._whole.write(data[: MAX_SAVED_BYTES - self._bytes])
            except OSError:  # a full disk costs only the file
                self.close()
        self._bytes += len(data)
        text = self._decode(data, final)
        self.sample += text
        self.chars += len(text)
        if len(self.sample) > 2 * self._limit:
            self.sample = "".join(self._ends(self._limit))
        return text

    def save(self, seen_as: str) -> str:
        """Blocks. Put the output in the folder, which commands know as `seen_as`, and say where it is."""
        name = f"output-{self._checksum:08x}.txt"  # the same each time, so that a repeated call is noticed
        path = os.path.join(self._folder, name)
        try:
            self._whole.seek(0)
            with suppress(FileNotFoundError):
                os.unlink(path)
            with open(path, "xb") as file:  # "x" never writes through a link
                shutil.copyfileobj(self._whole, file)
        except (OSError, ValueError):
            return "The output could not be saved: print less."
        part = (
            "The whole output is"
            if self._bytes <= MAX_SAVED_BYTES
            else f"Its first {MAX_SAVED_BYTES >> 20} MiB are"
        )
        return f"{part} in {os.path.join(seen_as, name)}: use grep or sed on it."

    def cut(self, room: int, advice: str) -> str:
        """The two ends, which take at most `room` characters together with the mark and `advice`."""
        advice = f"[{advice}]\n"
        head, tail = self._ends(room - len(cut_mark(self.chars)) - len(advice))
        return head + cut_mark(self.chars - len(head) - len(tail)) + advice + tail

    def _ends(self, room: int) -> tuple[str, str]:
        half = max(0, room // 2)
        return self.sample[:half], self.sample[len(self.sample) - half :]
