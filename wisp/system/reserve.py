"""Holding back some room on a disk. Everything here blocks."""

import math
import os
import shutil
from contextlib import suppress

from wisp.system import disk

MIN_RESERVE_BYTES, MAX_RESERVE_BYTES = 2 * 2**20, 64 * 2**20


class Reserve:
    """A file that only takes up room, so that there is some to give back when the disk is full."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.enough_for: float = -1  # `grow` need not be called again until more bytes than this are needed

    def grow(self, needed: int) -> None:
        """Hold back twice `needed`, within the limits, but never more than it leaves free."""
        wanted = min(max(2 * needed, MIN_RESERVE_BYTES), MAX_RESERVE_BYTES)
        with suppress(OSError), open(self.path, "ab", 0, opener=disk.private_opener) as file:
            held = file.tell()
            size = min(wanted, (held + shutil.disk_usage(self.path).free) // 2)
            if size > held and hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), held, size - held)
            elif size > held:  # macOS
                file.write(bytes(size - held))
            held = max(held, size)
            self.enough_for = math.inf if held >= MAX_RESERVE_BYTES else held if held >= wanted else -1

    def release(self) -> None:
        self.enough_for = -1
        with suppress(OSError):
            os.truncate(self.path, 0)
