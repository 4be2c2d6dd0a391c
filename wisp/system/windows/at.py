"""The functions of `os` that start from an open folder, for nofollow.py. Windows' own take no `dir_fd`.

Two checks keep links out. Before a name is opened, it is refused if it is a link. After it is opened, Windows
is asked where the handle is, and it is refused unless that is exactly where it was meant to be. The second
check catches a link that was put there after the first, and every other kind of alias. An open folder cannot
be renamed, so its path stays true for the steps that go by path.
"""

import errno
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress

from wisp.system.windows import account, files, names

assert sys.platform == "win32"

O_DIRECTORY = 1 << 30
O_NOFOLLOW = O_NONBLOCK = O_NOCTTY = 0  # no link is ever followed, and no folder holds a pipe or a terminal


def resolve(root: str, path: str) -> str:
    """The full path, with each name that exists in its true case. Raises OSError for a link or an alias."""
    full = names.join(root, path)
    reached = names.LITERAL + full[:3]
    with suppress(FileNotFoundError, NotADirectoryError):
        for name in filter(None, full[3:].split("\\")):
            _refuse_link(reached := os.path.join(reached, name))
    real = names.plain(os.path.realpath(names.LITERAL + full))
    if real.upper() != full.upper():  # such as a short name that has no tilde
        raise OSError(errno.EINVAL, "It is another name for a file or folder")
    return real


def open(name: str, flags: int, mode: int = 0o666, *, dir_fd: int | None = None) -> int:
    path = _path(name, dir_fd)
    with suppress(FileNotFoundError):
        _refuse_link(path)
    is_folder = bool(flags & O_DIRECTORY)
    descriptor = files.open_folder(path) if is_folder else files.open_file(path, flags, private=mode == 0o600)
    try:
        if files.final_path(descriptor) != path:
            raise OSError(errno.EINVAL, "It is another name for a file or folder")
        if is_folder and not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.ENOTDIR, "Not a directory")
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def lstat(name: str, *, dir_fd: int) -> os.stat_result:
    return os.lstat(_path(name, dir_fd))


def access(name: str, mode: int, *, dir_fd: int) -> bool:
    return os.access(_path(name, dir_fd), mode)


def mkdir(name: str, *, dir_fd: int) -> None:
    os.mkdir(_path(name, dir_fd))


def rmdir(name: str, *, dir_fd: int) -> None:
    os.rmdir(_path(name, dir_fd))


def unlink(name: str, *, dir_fd: int) -> None:
    os.unlink(_path(name, dir_fd))


def rename(source: str, target: str, *, src_dir_fd: int, dst_dir_fd: int) -> None:
    """The file takes on the ACL of the one that it replaces."""
    source, target = _path(source, src_dir_fd), _path(target, dst_dir_fd)
    with suppress(OSError):  # there is none to replace, or the file system has no ACLs
        account.copy_acl(target, source)
    files.move(source, target)


def scandir(folder: int) -> AbstractContextManager[Iterator[os.DirEntry[str]]]:
    return os.scandir(files.final_path(folder))


def is_link(item: os.DirEntry[str]) -> bool:
    return names.is_link(item.stat(follow_symlinks=False).st_reparse_tag)


def _path(name: str, folder: int | None) -> str:
    if folder is None:
        return names.LITERAL + name
    return files.final_path(folder) if name == "." else files.final_path(folder).rstrip("\\") + "\\" + name


def _refuse_link(path: str) -> None:
    if names.is_link(os.lstat(path).st_reparse_tag):
        raise OSError(errno.EINVAL, "On Windows, links and junctions are not followed")
