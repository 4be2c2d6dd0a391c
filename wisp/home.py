"""Where the home and the config are, and who holds the home. Standard library only, for the CLI's sake."""

import fcntl
import json
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from wisp.failures import ConfigError

DEFAULT = "~/.wisp"
CONFIG_FILE = "runtime.json"
OWNER_LOCK = "owner.lock"
RUNTIME_LOCK = "runtime.lock"
LOG_FILE = "wisp.log"
_NAME_BYTES = 64  # owner.lock is overwritten in place, which works on a full disk too


class Location(NamedTuple):
    home: str
    config_file: str


def locate(home_flag: str | None, config_flag: str | None) -> Location:
    named = home_flag or os.environ.get("WISP_HOME")
    home = absolute(named or DEFAULT)
    config_file = absolute(config_flag or os.path.join(home, CONFIG_FILE))
    if not named and isinstance(moved := read_config(config_file).get("wispHome"), str) and moved:
        home = absolute(moved, os.path.dirname(config_file))
    return Location(home, config_file)


def absolute(path: str, base: str = "") -> str:
    try:
        expanded = os.path.expanduser(path)
        if b"\0" in os.fsencode(expanded):
            raise ValueError
    except ValueError:
        raise ConfigError(f"the path {path!r} holds a bad character") from None
    if expanded.startswith(("~", "$")):  # taken as it stands, it would quietly make a folder named `$HOME`
        raise ConfigError(f"the path {path!r} holds a variable or an unknown ~user: spell it out")
    try:
        return os.path.abspath(os.path.join(base, expanded))
    except FileNotFoundError:
        raise ConfigError(f"the path {path!r} starts at the current folder, which no longer exists") from None


def read_config(path: str) -> dict[str, Any]:
    """The config file's object, unchecked; empty if there is no file."""
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_uid != os.geteuid():
                raise ConfigError(f"{path} is owned by another user")
            values = json.load(file, object_pairs_hook=_unique)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}") from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        if error.doc.startswith(("/", "#", "}", "]"), error.pos):
            cause += " (JSON has no comments or trailing commas)"
        raise ConfigError(f"{path} is not valid JSON at {place}: {cause}") from None
    except (ValueError, RecursionError):
        raise ConfigError(f"{path} is not valid JSON in UTF-8") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{path} is not a JSON object")
    return values


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ConfigError(f"the config sets {key[:64]!r} twice")
        values[key] = value
    return values


def make_private_folder(path: str) -> None:
    os.makedirs(path, 0o700, exist_ok=True)
    if os.stat(path).st_mode & stat.S_ISVTX:  # root could lock everyone else out of /tmp
        raise ConfigError(f"{path} is shared with other users: name a folder inside it")
    os.chmod(path, 0o700)


def sync_folder(path: str) -> None:
    """Make a file's creation, removal or renaming in this folder survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def private_opener(path: str, flags: int) -> int:
    """For `open(..., opener=)`: a file that is created gets mode 0600."""
    return os.open(path, flags, 0o600)


def write_private(path: str, text: str, replace: bool = True, mode: int = 0o600) -> None:
    """Write a file whole and durably. Without `replace`, one that exists raises FileExistsError."""
    draft = f"{path}.new" if replace else f"{path}.{os.getpid()}"
    try:
        with open(draft, "w", encoding="utf-8", errors="surrogateescape", opener=private_opener) as file:
            os.fchmod(file.fileno(), mode)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        (os.replace if replace else os.link)(draft, path)
    finally:
        with suppress(OSError):
            os.unlink(draft)
    sync_folder(os.path.dirname(path))


@contextmanager
def hold(home: str, kind: str) -> Iterator[None]:
    """Be the home's one Runtime. The kernel frees the lock however this process ends."""
    try:
        make_private_folder(home)
        lock = os.open(os.path.join(home, OWNER_LOCK), os.O_RDWR | os.O_CREAT, 0o600)
    except FileExistsError:
        raise ConfigError(f"the home {home} is not a folder") from None
    except OSError as error:
        raise ConfigError(f"the home {home} cannot be used: {error.strerror}") from None
    try:
        while True:
            # What the last owner left goes first, so that it is never read as the next one's word.
            if _try_lock(lock, fcntl.LOCK_SH):
                os.pwrite(lock, b" " * _NAME_BYTES, 0)
                _withdraw(home)
                fcntl.flock(lock, fcntl.LOCK_UN)
            if _try_lock(lock, fcntl.LOCK_EX):
                break
            if rival := owner(home):  # who has the lock shared, for an instant, is no rival
                raise ConfigError(
                    f"{home} is already served by another Runtime (kind {rival['kind']}, pid {rival['pid']}):"
                    " stop that one, or choose another WISP_HOME"
                )
        os.pwrite(lock, json.dumps({"kind": kind, "pid": os.getpid()}).ljust(_NAME_BYTES).encode(), 0)
        try:
            yield
        finally:
            _withdraw(home)
    finally:
        os.close(lock)


def announce(home: str, address: dict[str, Any]) -> None:
    write_private(os.path.join(home, RUNTIME_LOCK), json.dumps(address) + "\n")


def _withdraw(home: str) -> None:
    with suppress(OSError):
        os.unlink(os.path.join(home, RUNTIME_LOCK))


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def owner(home: str) -> dict[str, Any] | None:
    """The `kind` and `pid` of the Runtime that holds the home, if one does."""
    with (
        suppress(FileNotFoundError, NotADirectoryError),
        open(os.path.join(home, OWNER_LOCK), "rb", 0) as lock,
    ):
        for _ in range(300):  # a winner names itself a moment after it wins
            if _try_lock(lock.fileno(), fcntl.LOCK_SH):
                return None
            with suppress(ValueError):
                holder: dict[str, Any] = json.loads(os.pread(lock.fileno(), _NAME_BYTES, 0))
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
