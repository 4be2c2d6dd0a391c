"""A backup's format: a tar archive of a home's files, followed by a line with the archive's SHA-256.

`tar` reads it, and ignores that line. Client commands import this, so it uses the standard library only.
"""

import hashlib
import os
import re
import tarfile
import time
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from wisp.failures import WispError

NAMES = re.compile(
    r"wisp\.db|[a-z][a-z0-9_-]{0,63}\.json|audit/[0-9]{6}\.jsonl|changes/rec_[0-9a-f]{1,64}/[0-9a-f]{64}"
)
PIECE_BYTES = 2**20
_CHECKSUM_BYTES = 65


class BadArchive(WispError):
    """It is not, or is no longer, what `pack` made."""


class Member(NamedTuple):
    """The first `size` bytes of an open file."""

    name: str
    file: BinaryIO
    size: int


def pack(members: Iterable[Member]) -> Iterator[bytes]:
    checksum = hashlib.sha256()
    for piece in _tar(members):
        checksum.update(piece)
        yield piece
    yield f"{checksum.hexdigest()}\n".encode()


def _tar(members: Iterable[Member]) -> Iterator[bytes]:
    """`tarfile` writes a member in one call, and here the reader sets the pace."""
    for member in members:
        header = tarfile.TarInfo(member.name)
        header.size = member.size
        header.mode = 0o600
        header.mtime = int(time.time())
        yield header.tobuf()
        yield from _pieces(member.file, member.size)
        yield bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _pieces(file: BinaryIO, size: int) -> Iterator[bytes]:
    while size > 0:
        if not (piece := file.read(min(size, PIECE_BYTES))):
            raise BadArchive("a file became shorter while it was read")
        size -= len(piece)
        yield piece


def verify(file: BinaryIO) -> None:
    size = file.seek(0, os.SEEK_END) - _CHECKSUM_BYTES
    checksum = hashlib.sha256()
    file.seek(0)
    for piece in _pieces(file, size):
        checksum.update(piece)
    if file.read() != f"{checksum.hexdigest()}\n".encode():
        raise BadArchive("the archive is cut short, altered, or not from `wisp backup`")


def unpack(file: BinaryIO) -> dict[str, Iterator[bytes]]:
    """Each member's bytes, by its name. The whole archive has been checked when this returns."""
    verify(file)
    file.seek(0)
    found: dict[str, Iterator[bytes]] = {}
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            for member in tar:
                is_file = member.type == tarfile.REGTYPE and not member.issparse()
                if not (is_file and NAMES.fullmatch(member.name)) or member.name in found:
                    raise BadArchive(f"the archive holds {member.name[:80]!r}, which is no file of a home")
                found[member.name] = _contents(file, member)
    except (tarfile.TarError, ValueError):
        raise BadArchive("the archive is not from `wisp backup`") from None
    if "wisp.db" not in found:
        raise BadArchive("the archive holds no wisp.db")
    return found


def _contents(file: BinaryIO, member: tarfile.TarInfo) -> Iterator[bytes]:
    file.seek(member.offset_data)
    yield from _pieces(file, member.size)
