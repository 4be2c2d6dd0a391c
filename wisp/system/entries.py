"""Looking at and changing one name in an open folder, be it a file, a link or a folder.

As in `nofollow.py`, no link is followed, and everything blocks. Windows has neither the modes nor the links.
"""

import errno
import os
import stat
import sys
from contextlib import suppress

from wisp.system import attributes, disk
from wisp.system.nofollow import at, open_file, open_listing

_MAX_SMALL = 2**24


def status(folder: int, name: str) -> os.stat_result:
    return at.lstat(name, dir_fd=folder)


def file_mode(seen: os.stat_result) -> int:
    """On Windows, Python marks a file as executable by its suffix alone, which is no mode of the file's."""
    return seen.st_mode & ~0o111 if sys.platform == "win32" else seen.st_mode


def read_link(folder: int, name: str) -> bytes:
    if sys.platform == "win32":
        raise OSError(errno.EINVAL, "On Windows, links are not read")
    return os.fsencode(os.readlink(name, dir_fd=folder))


def read_small(folder: int, name: str, seen: os.stat_result) -> bytes:
    """The target of what was `seen` to be a link, or the bytes of what was seen to be a small file."""
    if stat.S_ISLNK(seen.st_mode):
        return read_link(folder, name)
    descriptor = at.open(name, os.O_RDONLY | at.O_NOFOLLOW | at.O_NONBLOCK | at.O_NOCTTY, dir_fd=folder)
    try:
        data = os.read(descriptor, seen.st_size + 1)
        while len(data) != seen.st_size and len(data) < _MAX_SMALL and (more := os.read(descriptor, 2**16)):
            data += more  # it has changed since
        return data
    finally:
        os.close(descriptor)


def make_link(folder: int, name: str, target: bytes) -> None:
    os.symlink(target, name, dir_fd=folder)


def make_file(folder: int, name: str) -> int:
    return at.open(
        name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if sys.platform == "win32" else 0o600, dir_fd=folder
    )


def set_mode(descriptor: int, mode: int) -> None:
    if sys.platform != "win32":
        os.fchmod(descriptor, stat.S_IMODE(mode))


def set_folder_mode(parent: int, name: str, mode: int) -> None:
    """It may be one that cannot be opened until this is done."""
    if sys.platform != "win32":
        os.chmod(name, stat.S_IMODE(mode), dir_fd=parent, follow_symlinks=False)


def remove(folder: int, name: str, *, is_folder: bool = False) -> None:
    (at.rmdir if is_folder else at.unlink)(name, dir_fd=folder)


def rename(folder: int, name: str, new_folder: int, new_name: str) -> None:
    at.rename(name, new_name, src_dir_fd=folder, dst_dir_fd=new_folder)


def inherit(descriptor: int, folder: int, replaced: str | None) -> None:
    """Give a new file the owner and attributes of the one that it replaces, or else its folder's owner."""
    if sys.platform != "win32":
        old = status(folder, replaced or ".")
        with suppress(OSError):  # only root may give a file to another user
            os.fchown(descriptor, -1, old.st_gid)
            os.fchown(descriptor, old.st_uid, -1)
        if replaced:
            with open_file(folder, replaced) as file:
                attributes.copy(file.fileno(), descriptor)


def sync_folder(folder: int) -> None:
    if sys.platform != "win32":
        with open_listing(folder) as listing:
            disk.sync(listing)
