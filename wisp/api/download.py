"""Streams an open file as a response."""

import hashlib
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import BinaryIO

import anyio

from wisp.concurrency.threads import CLEANUP_SECONDS, UNLIMITED, in_thread, run_abandonable
from wisp.http.server import Response, Stream

PIECE_BYTES = 2**19


def file_response(file: BinaryIO, size: int, sha256: str, root: str) -> Response:
    """The next `size` bytes of `file`, which is read in the threads of the folder `root`, and then closed.

    `sha256`, in hex, is the ETag. Bytes that do not have that hash never arrive whole: the response breaks
    off, as it does if the file cannot be read.
    """
    digest = hashlib.sha256()

    def read(count: int) -> bytes:
        digest.update(piece := file.read(count))
        return piece

    async def pieces() -> AsyncIterator[bytes]:
        left = size
        with suppress(OSError):
            while left and (piece := await in_thread(root, read, min(left, PIECE_BYTES))):
                left -= len(piece)
                if left or digest.hexdigest() == sha256:
                    yield piece

    headers = (("ETag", f'"{sha256}"'), ("X-Content-Type-Options", "nosniff"), ("Cache-Control", "no-store"))
    stream = Stream(pieces(), length=size, close=lambda: close_file(file))
    return Response(200, stream, "application/octet-stream", headers)


async def close_file(file: BinaryIO) -> None:
    """After a cancel too. Even closing can wait for a disk."""
    with anyio.move_on_after(CLEANUP_SECONDS, shield=True), suppress(OSError):
        await run_abandonable(file.close, limiter=UNLIMITED)
