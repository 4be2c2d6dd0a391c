"""Files and folders that only their owner can read, and how to write durably.

Every function here blocks.
"""

import errno
import os
import select
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress

from wisp.failures import ConfigError

if sys.platform == "win32":
    from wisp.system.windows import account, files
else:
    import fcntl

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MAX_SINGLE_SYNCS = 16  # past this, one sync of the whole file system is quicker

# Whether a database may be unlinked while it is open. Elsewhere SQLite needs the name to the end.
SQLITE_CAN_LOSE_ITS_NAME = sys.platform == "linux"


def make_folder(path: str, mode: int = 0o777) -> None:
    """As `os.makedirs`, but the folders survive a power cut.

    That includes the deepest one that exists, since whoever made it may have been killed before the sync.
    """
    if not os.path.isdir(path):
        parent, name = os.path.split(os.path.abspath(path))
        if name:  # or it is a drive that does not exist
            make_folder(parent)
        os.makedirs(path, mode, exist_ok=True)
    try:
        sync_folder(os.path.join(path, os.pardir))
    except OSError as error:
        # The parent may be another user's, or on a read-only file system that has no sync.
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EINVAL, errno.EROFS):
            raise


def make_private_folder(path: str) -> None:
    make_folder(path, 0o700)
    # The sticky bit marks a shared folder such as /tmp. Run as root, the chmod would lock everyone else out.
    if os.stat(path).st_mode & stat.S_ISVTX or (sys.platform == "win32" and not account.owns(path)):
        raise ConfigError(f"{path} is shared with other users: name a folder inside it")
    if sys.platform == "win32":
        account.make_private(path, folder=True)
    else:
        os.chmod(path, 0o700)


def make_private(file: str) -> None:
    if sys.platform == "win32":
        account.make_private(file)
    else:
        os.chmod(file, 0o600)


def is_readable_by_others(file: str) -> bool:
    if sys.platform == "win32":
        return account.admits_others(file)
    return bool(os.stat(file).st_mode & 0o044)


def sync(descriptor: int) -> None:
    """Make what has been written to an open file survive a power cut."""
    if sys.platform != "win32" and (full_sync := getattr(fcntl, "F_FULLFSYNC", None)):
        try:
            fcntl.fcntl(descriptor, full_sync)  # on macOS, `fsync` leaves the data in the drive's cache
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):  # as on a network share
                raise
    os.fsync(descriptor)


def sync_folder(path: str) -> None:
    """Make a file's creation, removal or renaming in this folder survive a power cut."""
    if sys.platform == "win32":  # it has no such call: NTFS logs names, and `files.move` waits for the disk
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)


def private_opener(path: str, flags: int) -> int:
    """For `open(..., opener=)`: a file that is created gets mode 0600."""
    if sys.platform == "win32":
        return files.open_file(path, flags, private=True)
    return os.open(path, flags, 0o600)


def create_private(path: str, data: bytes) -> None:
    """Write a new file, and do not sync it. This takes half the time that `open` does."""
    descriptor = private_opener(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    finally:
        os.close(descriptor)


def write_private(path: str, text: str, replace: bool = True, mode: int = 0o600) -> None:
    """Write a file atomically and durably. Without `replace`, an existing one raises FileExistsError."""
    temporary = f"{path}.new" if replace else f"{path}.{os.getpid()}"
    try:
        with open(temporary, "w", encoding="utf-8", errors="surrogateescape", opener=private_opener) as file:
            if sys.platform != "win32":
                os.fchmod(file.fileno(), mode)
            file.write(text)
            file.flush()
            sync(file.fileno())
        if sys.platform == "win32":
            files.move(temporary, path, replace)
        else:
            (os.replace if replace else os.link)(temporary, path)
    finally:
        with suppress(OSError):
            os.unlink(temporary)
    sync_folder(os.path.dirname(path))


def wait_writable(descriptor: int) -> None:
    """Wait for room in a non-blocking pipe, which Windows does not have."""
    select.select([], [descriptor], [])


def sync_new_files(folder: str, paths: Sequence[str]) -> None:
    """Make files that have been written into `folder` survive a power cut, with their names."""
    if sys.platform == "linux" and len(paths) > _MAX_SINGLE_SYNCS:
        import ctypes

        descriptor = os.open(folder, os.O_RDONLY)
        try:
            if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        finally:
            os.close(descriptor)
        return
    for path in paths:
        with open(path, "r+b") as file:
            sync(file.fileno())
    sync_folder(folder)


def stamp(status: os.stat_result) -> tuple[int, ...]:
    """What any save of a file changes."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
