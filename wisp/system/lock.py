"""Which Runtime holds a home, and where it listens.

A Runtime keeps an exclusive `flock` on owner.lock for as long as it lives, and writes its kind and pid into
that file. Anyone can test for an owner by taking a shared lock for an instant. Once the Runtime listens, it
writes its address and token to runtime.lock, which despite its name is an ordinary file. Both files outlast
a crash, so their contents are believed only while the lock is held.

Client commands import this file, so it uses the standard library only.
"""

import errno
import json
import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from wisp.failures import ConfigError
from wisp.system.disk import make_private_folder, private_opener, write_private

if sys.platform == "win32":
    from wisp.system.windows import files
else:
    import fcntl

OWNER_LOCK = "owner.lock"
RUNTIME_LOCK = "runtime.lock"
FOLDER_LOCK = ".wisp.lock"
_OWNER_BYTES = 64  # a fixed size, so that owner.lock can be overwritten in place even on a full disk


@contextmanager
def hold(home: str, kind: str) -> Iterator[None]:
    """Be the home's one Runtime. The kernel frees the lock however this process ends."""
    try:
        make_private_folder(home)
        lock = private_opener(os.path.join(home, OWNER_LOCK), os.O_RDWR | os.O_CREAT)
    except FileExistsError:
        raise ConfigError(f"the home {home} is not a folder") from None
    except OSError as error:
        raise ConfigError(f"the home {home} cannot be used: {error.strerror}") from None
    try:
        while True:
            # Erase a crashed owner's pid and address before taking the lock. Otherwise a client could see
            # the lock held, and take them for this Runtime's.
            if try_lock(lock, shared=True):
                _write_owner(lock, "")
                _remove_address(home)
                _unlock(lock)
            if try_lock(lock):
                break
            # If there is no owner, it was only someone's brief shared lock, so try again.
            if other := owner(home):
                raise ConfigError(
                    f"{home} is already served by another Runtime (kind {other['kind']}, pid {other['pid']}):"
                    " stop that one, or choose another WISP_HOME"
                )
        _write_owner(lock, json.dumps({"kind": kind, "pid": os.getpid()}))
        try:
            yield
        finally:
            with suppress(OSError):  # if the home has moved, another Runtime may be at this path
                if os.path.samestat(os.fstat(lock), os.stat(os.path.join(home, OWNER_LOCK))):
                    _remove_address(home)
    finally:
        os.close(lock)


def _write_owner(lock: int, text: str) -> None:
    os.lseek(lock, 0, os.SEEK_SET)
    os.write(lock, text.ljust(_OWNER_BYTES).encode())


def announce(home: str, address: dict[str, Any]) -> None:
    """Write runtime.lock, through which clients find this Runtime.

    That syncs the home's folder, and with it any file that a killed Runtime had just put there.
    """
    write_private(os.path.join(home, RUNTIME_LOCK), json.dumps(address) + "\n")


def _remove_address(home: str) -> None:
    with suppress(OSError):
        os.unlink(os.path.join(home, RUNTIME_LOCK))


def try_lock(descriptor: int, *, shared: bool = False) -> bool:
    """Lock an open file until it is closed. False if another process holds a conflicting lock."""
    try:
        if sys.platform == "win32":
            files.lock(descriptor, shared)
        else:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _unlock(descriptor: int) -> None:
    if sys.platform == "win32":
        files.unlock(descriptor)
    else:
        fcntl.flock(descriptor, fcntl.LOCK_UN)


@contextmanager
def locked(folder: str, patience: float = math.inf) -> Iterator[None]:
    """Keep others from rewriting a file in `folder`. A lock on the file would be replaced with it."""
    descriptor, deadline = _open_for_locking(folder), time.monotonic() + patience
    try:
        while not try_lock(descriptor):
            if time.monotonic() > deadline:
                raise OSError(errno.EBUSY, "another command is changing it")
            time.sleep(0.01)
        yield
    finally:
        os.close(descriptor)


def _open_for_locking(folder: str) -> int:
    """A descriptor that stands for `folder` in `try_lock`."""
    if sys.platform == "win32":  # where only a file can be locked
        return private_opener(os.path.join(folder, FOLDER_LOCK), os.O_RDWR | os.O_CREAT)
    return os.open(folder, os.O_RDONLY)


def owner(home: str) -> dict[str, Any] | None:
    """The `kind` and `pid` of the Runtime that holds the home, if one does."""
    with (
        suppress(FileNotFoundError, NotADirectoryError),
        open(os.path.join(home, OWNER_LOCK), "rb", 0) as lock,
    ):
        for _ in range(300):  # a new owner writes its pid just after it has taken the lock
            if try_lock(lock.fileno(), shared=True):
                return None
            with suppress(ValueError):
                lock.seek(0)
                holder: dict[str, Any] = json.loads(lock.read(_OWNER_BYTES))
                return holder
            time.sleep(0.01)
        return {"kind": "unknown", "pid": None}
    return None


def address(home: str) -> dict[str, Any] | None:
    """What `runtime.lock` says, trusted only while its writer holds the home."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError):
        with open(os.path.join(home, RUNTIME_LOCK), "rb") as file:
            found: dict[str, Any] = json.load(file)
        if (holder := owner(home)) and holder["pid"] == found["pid"]:
            return found
    return None
