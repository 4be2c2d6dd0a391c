"""The bytes that one Project's record keeps: a folder in the home, with a file for each SHA-256.

A blob is referred to only after `sync`. One that a crash has left half written is referred to by nothing, so
it is replaced when those bytes come again, or else removed by `keep_only`. Everything here blocks.
"""

import hashlib
import os
from collections.abc import Set
from contextlib import suppress
from io import BufferedReader, BytesIO
from typing import BinaryIO, cast

from wisp.system import disk

FOLDER = "changes"
PIECE_BYTES = 2**20


def digest_of(file: BinaryIO) -> str:
    return hashlib.file_digest(cast(BufferedReader, file), "sha256").hexdigest()


class Blobs:
    def __init__(self, home_dir: str, record_id: str) -> None:
        self.folder = os.path.join(home_dir, FOLDER, record_id)
        self._unsynced: list[str] = []

    def path(self, digest: str) -> str:
        return f"{self.folder}{os.sep}{digest}"

    def has(self, digest: str) -> bool:
        return os.path.exists(self.path(digest))

    def open(self, digest: str) -> BinaryIO:
        return open(self.path(digest), "rb")

    def read(self, digest: str) -> bytes:
        with self.open(digest) as file:
            return file.read()

    def add(self, data: bytes, digest: str) -> None:
        self._make_folder()
        try:
            disk.create_private(self.path(digest), data)
        except FileExistsError:
            if not self._is_whole(digest):
                self.add_file(BytesIO(data))
        self._unsynced.append(self.path(digest))

    def add_file(self, file: BinaryIO) -> tuple[str, int]:
        """For bytes that are too many to hold in memory. Gives their digest and their size."""
        self._make_folder()
        checksum, temporary = hashlib.sha256(), self.path(f"new-{os.urandom(8).hex()}")
        try:
            with open(temporary, "xb", opener=disk.private_opener) as blob:
                while piece := file.read(PIECE_BYTES):
                    blob.write(piece)
                    checksum.update(piece)
                size = blob.tell()
            if not self._is_whole(digest := checksum.hexdigest()):  # a whole one may be relied on already
                os.replace(temporary, self.path(digest))
        finally:
            with suppress(FileNotFoundError):
                os.unlink(temporary)
        self._unsynced.append(self.path(digest))
        return digest, size

    def _make_folder(self) -> None:
        if not self._unsynced and not os.path.isdir(self.folder):
            disk.make_folder(os.path.dirname(self.folder), 0o700)
            disk.make_folder(self.folder, 0o700)

    def _is_whole(self, digest: str) -> bool:
        with suppress(FileNotFoundError), self.open(digest) as blob:
            return digest_of(blob) == digest
        return False

    def sync(self) -> None:
        if self._unsynced:
            disk.sync_new_files(self.folder, self._unsynced)
            self._unsynced = []

    def keep_only(self, digests: Set[str]) -> None:
        with suppress(FileNotFoundError):
            for name in os.listdir(self.folder):
                if name not in digests:
                    os.unlink(self.path(name))
