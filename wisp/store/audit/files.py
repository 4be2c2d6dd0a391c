"""The audit's files: lines of JSON, each holding the SHA-256 of the line before. Everything here blocks."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import BinaryIO, NamedTuple

from wisp.system import disk
from wisp.text.jsontext import Json

ROWS_PER_FILE = 100_000
GENESIS = "0" * 64
_TAIL_BYTES = 2**18  # more than any line
_NAME = re.compile(r"[0-9]{6}\.jsonl")
_FIELDS = {"seq", "at", "sessionId", "runId", "tool", "ok", "durationMs", "decision", "args", "prevHash"}


class Line(NamedTuple):
    seq: int
    data: bytes  # without its newline


class BadRow(NamedTuple):
    seq: int
    problem: str  # changed, removed or added


def digest(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()


def parse(line: bytes) -> Json:
    """A row, or nothing if the line is not one."""
    with suppress(ValueError, RecursionError):
        row = json.loads(line)
        if isinstance(row, dict) and row.keys() >= _FIELDS and isinstance(row["seq"], int):
            return row
    return {}


class AuditFiles:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._synced: str | None = None  # the file whose name is known to survive a power cut

    def path(self, seq: int) -> str:
        return os.path.join(self._folder, f"{(seq - 1) // ROWS_PER_FILE + 1:06}.jsonl")

    def is_ready(self, seq: int) -> bool:
        """Whether `open` would simply succeed. This one opens nothing, so it needs no thread."""
        return (path := self.path(seq)) == self._synced and os.access(path, os.W_OK)

    def open(self, seq: int) -> BinaryIO:
        """The file that takes row `seq`, for appending."""
        path = self.path(seq)
        if path != self._synced or not os.path.exists(path):
            disk.make_private_folder(self._folder)
            os.close(disk.private_opener(path, os.O_WRONLY | os.O_CREAT))
            disk.sync_folder(self._folder)
            self._synced = path
        return open(path, "a+b")

    def append(self, lines: Sequence[Line]) -> None:
        """Add those of `lines` that an interrupted attempt has not added already."""
        for _, group in groupby(lines, lambda line: self.path(line.seq)):
            self._append_to_one_file(list(group))

    def _append_to_one_file(self, lines: Sequence[Line]) -> None:
        wanted = [line.data for line in lines]
        with self.open(lines[0].seq) as file:
            last = _mend_end(file)
            already_there = wanted.index(last) + 1 if last in wanted else 0
            file.writelines(data + b"\n" for data in wanted[already_there:])
            file.flush()
            disk.sync(file.fileno())

    def newest_seq(self) -> int:
        for path in reversed(self._paths()):
            with open(path, "rb") as file:
                last, _ = _tail(file)
            if row := parse(last):
                return int(row["seq"])
        return 0

    def sizes(self) -> dict[str, int]:
        return {path: os.path.getsize(path) for path in self._paths()}

    def lines(self) -> Iterator[bytes]:
        """Every line, oldest first, without a torn last one."""
        for path in self._paths():
            with open(path, "rb") as file:
                for line in file:
                    if line.endswith(b"\n") or parse(line):
                        yield line.removesuffix(b"\n")

    def lines_after(self, after: int) -> Iterator[Line]:
        """Each line beyond row `after`, with its number. Where rows were removed, the numbers skip."""
        seq = 0
        for line in self.lines():
            seq = max(seq + 1, parse(line).get("seq", 0))
            if seq > after:
                yield Line(seq, line)

    def first_bad_row(self, copies: Iterable[bytes]) -> BadRow | None:
        """The first row that breaks the chain or is unlike the database's copy, and what became of it."""
        lines = self.lines()
        previous = GENESIS
        seq = 0
        for seq, copy in enumerate(copies, 1):
            line = next(lines, None)
            row = parse(line or b"")
            if line is None or row.get("seq", 0) > seq:
                return BadRow(seq, "removed")
            if line != copy or not row:
                return BadRow(seq, "changed")
            if row.get("prevHash") != previous:  # the copies were rebuilt from files that were already edited
                return BadRow(max(seq - 1, 1), "changed")
            previous = digest(line)
        return None if next(lines, None) is None else BadRow(seq + 1, "added")

    def _paths(self) -> list[str]:
        names = sorted(os.listdir(self._folder)) if os.path.isdir(self._folder) else []
        return [os.path.join(self._folder, name) for name in names if _NAME.fullmatch(name)]


def _mend_end(file: BinaryIO) -> bytes:
    """Make the file end with a whole line, and return that line."""
    last, unended = _tail(file)
    if parse(unended):
        file.write(b"\n")
        return unended
    if unended:  # torn by a crash or a full disk
        file.truncate(file.tell() - len(unended))
    return last


def _tail(file: BinaryIO) -> tuple[bytes, bytes]:
    """The last whole line, and whatever follows it."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
    whole, _, unended = file.read().rpartition(b"\n")
    _, _, last = whole.rpartition(b"\n")
    return last, unended
