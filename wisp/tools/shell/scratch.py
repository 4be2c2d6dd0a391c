"""The folder behind a Run's /tmp. Everything here blocks.

It lies in Wisp's home, where no other Run and no other user can look. A command may leave links in it, closed
folders, and trees deeper than Python can recurse. The system's `du`, `chmod` and `rm` cope with any depth and
follow no link, so they do the walking. Only `size` may be called while a command of the Run is running.
"""

import glob
import os
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from wisp import log
from wisp.system.paths import SYSTEM_BIN

MAX_BYTES = 2**30
_PREFIX = "shell-tmp-"


def create(home: str) -> str:
    return tempfile.mkdtemp(prefix=_PREFIX, dir=home)


def find_all(home: str) -> list[str]:
    found = glob.glob(os.path.join(glob.escape(home), _PREFIX + "*"))
    return [folder for folder in found if not os.path.islink(folder)]


def remove(folder: str) -> None:
    with suppress(OSError):  # most are empty, and then no program need be started
        return os.rmdir(folder)
    try:
        if _run("rm", "-rf", folder).returncode:
            _open_up(folder)
            _run("rm", "-rf", folder).check_returncode()
    except (OSError, subprocess.CalledProcessError):
        log.warning("sandbox.tmp_not_removed")  # the next start tries again


def size(folder: str, *, idle: bool = False) -> int:
    """In bytes. A closed folder hides its size. If no command is running it is opened, and counted too."""
    with suppress(OSError), os.scandir(folder) as entries:
        if not any(entries):
            return 0
    usage = _run("du", "-sk", folder)
    if usage.returncode and idle:
        _open_up(folder)
        return size(folder)
    return int(usage.stdout.partition(b"\t")[0] or 0) * 1024


def clear_way(folder: str, relative: Path) -> bool:
    """Leave nothing but real folders on the way to `relative`. True if nothing is there now.

    bubblewrap makes its mount points before it is confined, and may follow a link that a command has left.
    """
    path = Path(folder)
    for name in relative.parts:
        path.chmod(0o700)
        path /= name
        if path.is_symlink() or not path.is_dir():
            path.unlink(missing_ok=True)
            return True
    return False


def _open_up(folder: str) -> None:
    _run("chmod", "-R", "u+rwX", folder)


def _run(*argv: str) -> subprocess.CompletedProcess[bytes]:
    env, quiet = {"PATH": os.pathsep.join(SYSTEM_BIN)}, subprocess.DEVNULL
    return subprocess.run(argv, env=env, cwd="/", stdin=quiet, stdout=subprocess.PIPE, stderr=quiet)
