"""Looking into a pipe without taking anything out."""

import os
import stat
import sys

if sys.platform != "win32":
    import fcntl
    import termios


def has_input(descriptor: int) -> bool:
    """Whether a file or a pipe has bytes to read at this moment. A pipe on Windows is never seen to."""
    status = os.fstat(descriptor)
    if stat.S_ISREG(status.st_mode):
        return os.lseek(descriptor, 0, os.SEEK_CUR) < status.st_size
    if sys.platform != "win32" and stat.S_ISFIFO(status.st_mode):
        return any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))  # a count of the bytes that wait
    return False
