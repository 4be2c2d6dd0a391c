"""File operations that follow no link, so that the path which was checked is the path which is used.

Every step starts from an open folder. If another process swaps a part of the path for a link meanwhile,
the step fails. Everything here blocks, and reports failure with an OSError.

`at` is where those steps come from: `os` itself, or its stand-in on Windows.
"""

import errno
import os
import shutil
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import BinaryIO

from wisp.system import attributes, disk

if sys.platform == "win32":
    from wisp.system.windows import at as at

    resolve, is_link = at.resolve, at.is_link
else:
    at, is_link = os, os.DirEntry.is_symlink

    def resolve(root: str, path: str) -> str:
        """The full path that `path` leads to from the folder `root`. It need not exist."""
        return os.path.realpath(os.path.join(root, path))


_LIST_FLAGS = os.O_RDONLY | at.O_DIRECTORY | at.O_NOFOLLOW
# With O_PATH, Linux can pass through a folder that this user may not list.
O_PATH: int = getattr(os, "O_PATH", 0)
_TRAVERSE_FLAGS = _LIST_FLAGS | O_PATH
# These mean that a folder can never be synced, as on some network shares, and not that a disk has failed.
_NO_SYNC = (errno.EACCES, errno.EPERM, errno.EINVAL, errno.ENOTSUP)


@contextmanager
def open_folder(path: str, *, start: int | None = None, create: bool = False) -> Iterator[int]:
    """Open a resolved path, from `/` or from the open folder `start`, for use as a `dir_fd`."""
    drive, path = os.path.splitdrive(path)
    folder = at.open(drive + os.sep, _TRAVERSE_FLAGS) if start is None else os.dup(start)
    try:
        for name in filter(None, path.replace(os.sep, "/").split("/")):
            if create:
                with suppress(FileExistsError):
                    at.mkdir(name, dir_fd=folder)
            parent, folder = folder, at.open(name, _TRAVERSE_FLAGS, dir_fd=folder)
            os.close(parent)
        yield folder
    finally:
        os.close(folder)


@contextmanager
def open_listing(folder: int, name: str = ".") -> Iterator[int]:
    """Open a folder for `scan` or `disk.sync`."""
    listing = at.open(name, _LIST_FLAGS, dir_fd=folder)
    try:
        yield listing
    finally:
        os.close(listing)


def scan(listing: int) -> AbstractContextManager[Iterator[os.DirEntry[str]]]:
    return at.scandir(listing)


@contextmanager
def open_file(folder: int, name: str) -> Iterator[BinaryIO]:
    # The type is checked before the open, because merely opening a device can act on it, and again after,
    # because the file may have been replaced in between.
    _require_regular(at.lstat(name, dir_fd=folder))
    descriptor = at.open(name, os.O_RDONLY | at.O_NOFOLLOW | at.O_NONBLOCK | at.O_NOCTTY, dir_fd=folder)
    try:
        _require_regular(os.fstat(descriptor))
        with open(descriptor, "rb", closefd=False) as file:
            yield file
    finally:
        os.close(descriptor)


def read(folder: int, name: str, limit: int) -> bytes:
    with open_file(folder, name) as file:
        size = os.fstat(file.fileno()).st_size
        check_size(size, limit)
        return file.read(size)


class AtomicWrite:
    """One write of a whole file, which another thread can cancel.

    The data goes to a temporary file in the deepest folder of the path that exists, and is synced. The
    commit then creates the missing folders and renames the file into place.

    A thread cannot be interrupted, so `cancel` races with the writing thread for a lock instead. The writer
    adds a name to a folder only while it holds that lock, and only if the write has not been cancelled. So
    once `cancel` has returned, the commit has either happened or never will. The slow steps, writing and
    syncing, run outside the lock, so `cancel` does not wait for them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cancelled = False
        self._temp_file: tuple[int, str] | None = None  # its open folder and its name, while it exists
        self.sync_error: OSError | None = None  # the file is in place, but a power cut may take it back

    def run(
        self, start: int, path: str, data: bytes | BinaryIO, last_check: Callable[[], object] = lambda: None
    ) -> None:
        """Put `data` at `path` under the open folder `start`. An existing file keeps its attributes.

        `last_check` is called just before the commit, and forbids it by raising.
        """
        parent, name = os.path.split(path)
        with ExitStack() as stack:
            existing, missing = stack.enter_context(_open_deepest(start, parent))
            old = None
            if not missing and is_replaceable(existing, name) and sys.platform != "win32":
                # On Windows, `at.rename` copies the old file's ACL.
                old = stack.enter_context(open_file(existing, name)).fileno()
            temp_name = f".wisp-{os.urandom(8).hex()}.tmp"
            stack.callback(self.remove_temp_file)
            with self._unless_cancelled():
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                descriptor = at.open(temp_name, flags, 0o666 if old is None else 0o600, dir_fd=existing)
                self._temp_file = existing, temp_name
            _write_and_sync(descriptor, data, old)
            last_check()
            with self._unless_cancelled(), _removing_on_error(existing, missing):
                folder = stack.enter_context(open_folder(missing, start=existing, create=True))
                at.rename(temp_name, name, src_dir_fd=existing, dst_dir_fd=folder)
                self._temp_file = None
            # The file has been replaced by now, so an error here must not be reported as a failed write.
            created = missing.count("/") + 1 if missing else 0
            for up in range(created + 1):  # each new folder's name is in its parent
                try:
                    with open_listing(folder, "." + "/.." * up) as listing:
                        disk.sync(listing)
                except OSError as error:
                    if error.errno not in _NO_SYNC and sys.platform != "win32":
                        self.sync_error = error

    def cancel(self) -> None:
        """Forbid the commit. If it is already under way, wait until it is over."""
        with self._lock:
            self._cancelled = True

    def remove_temp_file(self) -> None:
        """`run` does this itself as it ends. After `cancel`, call it so as not to wait for a slow sync."""
        with self._lock:  # `run` calls this before it closes the folder, so the descriptor is still open
            if self._temp_file:
                (folder, name), self._temp_file = self._temp_file, None
                with suppress(OSError):
                    at.unlink(name, dir_fd=folder)

    @contextmanager
    def _unless_cancelled(self) -> Iterator[None]:
        with self._lock:
            if self._cancelled:
                raise OSError(errno.ECANCELED, "The write was cancelled")
            yield


@contextmanager
def _open_deepest(start: int, path: str) -> Iterator[tuple[int, str]]:
    """Open as much of `path` as exists. Gives that folder, and the rest of the path."""
    folder, names = os.dup(start), [*filter(None, path.split("/"))]
    try:
        with suppress(FileNotFoundError):
            while names:
                parent, folder = folder, at.open(names[0], _TRAVERSE_FLAGS, dir_fd=folder)
                os.close(parent)
                del names[0]
        yield folder, "/".join(names)
    finally:
        os.close(folder)


@contextmanager
def _removing_on_error(start: int, new_folders: str) -> Iterator[None]:
    """Take back the folders of a commit that fails. One that someone has put a file in stays."""
    try:
        yield
    except OSError:
        while new_folders:
            new_folders, name = os.path.split(new_folders)
            with suppress(OSError), open_folder(new_folders, start=start) as parent:
                at.rmdir(name, dir_fd=parent)
        raise


def is_replaceable(folder: int, name: str) -> bool:
    """False if there is no such file. A read-only one is refused here, since a rename would replace it."""
    try:
        status = _require_regular(at.lstat(name, dir_fd=folder))
    except FileNotFoundError:
        return False
    if not (status.st_mode & 0o222 and at.access(name, os.W_OK, dir_fd=folder)):
        raise OSError(errno.EACCES, "It is read-only")
    return True


def read_for_writing(start: int, path: str, limit: int) -> bytes | None:
    """The file that a write would replace, if there is one. Raises if that write would be refused."""
    parent, name = os.path.split(path)
    with _open_deepest(start, parent) as (folder, missing):
        data = read(folder, name, limit) if not missing and is_replaceable(folder, name) else None
        if sys.platform != "win32" and not os.access(".", os.W_OK, dir_fd=folder):
            raise OSError(errno.EACCES, "Its folder is read-only")
        return data


def _write_and_sync(descriptor: int, data: bytes | BinaryIO, old: int | None) -> None:
    """Fill a new file, make it like the open `old` one that it will replace, and close it."""
    with open(descriptor, "wb") as file:
        if isinstance(data, bytes):
            file.write(data)
        else:
            shutil.copyfileobj(data, file)
        file.flush()
        if sys.platform != "win32" and old is not None:
            status = os.fstat(old)
            with suppress(OSError):  # only root may give a file to another user
                os.fchown(descriptor, -1, status.st_gid)
                os.fchown(descriptor, status.st_uid, -1)
            attributes.copy(old, descriptor)
            os.fchmod(descriptor, stat.S_IMODE(status.st_mode))
        disk.sync(descriptor)


def check_size(size: int, limit: int) -> None:
    if size > limit:
        amount = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
        raise OSError(errno.EFBIG, f"The limit for this file is {amount}")


def _require_regular(status: os.stat_result) -> os.stat_result:
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, "It is a folder")
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "It is not a regular file")
    return status
