"""Puts back, after a command, what no mount could protect. Everything here blocks.

Each `reverted` collects the messages for the model.
"""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from wisp import log
from wisp.system import nofollow


def restore_link(reverted: list[str], link: Path, target: str) -> None:
    with suppress(OSError):
        if os.readlink(link) == target:
            return
    reverted.append(f"{link} is protected, and has been put back")
    try:
        with suppress(FileNotFoundError):
            _move_aside(link)
        link.symlink_to(target)
    except OSError as error:
        log.error("sandbox.symlink_not_restored", error)


def move_created_aside(reverted: list[str], missing: list[Path]) -> None:
    """Move aside what is now at `missing[0]`. The rest of `missing` are its parents that did not exist.

    If one of those is now a symlink or cannot be entered, that parent is moved instead.
    """
    with suppress(OSError):
        try:
            missing[0].lstat()
        except (FileNotFoundError, NotADirectoryError):
            return
    for path in missing:
        with suppress(OSError):
            reverted.append(f"{missing[0]} is protected, and has been moved to {_move_aside(path)}")
            return
    log.error("sandbox.new_path_not_moved")


def move_new_aside(reverted: list[str], find: Callable[[], list[str]], known: set[str], reason: str) -> None:
    for path in sorted({*find()} - known):
        try:
            reverted.append(f"{path} has been moved to {_move_aside(Path(path))}, because {reason}")
        except OSError as error:
            log.error("sandbox.new_path_not_moved", error)


def _move_aside(path: Path) -> Path:
    """Rename rather than delete, since the owner may have made it. Follows no link out of the Project."""
    aside = path.with_name(f"{path.name}.refused-{os.urandom(4).hex()}")
    with nofollow.open_folder(str(path.parent)) as folder:
        os.rename(path.name, aside.name, src_dir_fd=folder, dst_dir_fd=folder)
    return aside


def restore_mode(descriptor: int, mode: int) -> None:
    """Undo a `chmod 0`, which would keep the next call from finding what it must protect in this folder."""
    with suppress(OSError):
        if lost := mode & stat.S_IRWXU & ~(now := os.fstat(descriptor).st_mode):
            os.chmod(f"/proc/self/fd/{descriptor}", now | lost)
