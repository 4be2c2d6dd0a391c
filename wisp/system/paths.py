"""Where the system keeps its programs, and the links on the way to a path. Standard library only."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

if sys.platform == "win32":
    from wisp.system.windows import names
    from wisp.system.windows.command import BATCH_FILES, PROGRAMS

SYSTEM_FOLDERS: tuple[str, ...] = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
# What the Runtime runs unconfined is taken only from these folders, which no Project may contain.
SYSTEM_BIN: tuple[str, ...] = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
if os.path.exists("/etc/NIXOS"):
    SYSTEM_FOLDERS += ("/nix/store", "/run/current-system/sw")
    SYSTEM_BIN += ("/run/current-system/sw/bin",)
# Why no setting can give this system a shell, if that is so.
NO_SHELL = (
    "Windows has no sandbox that Wisp can use. A Connector can run commands."
    if sys.platform == "win32"
    else None
)
_MAX_LINKS = 40


def resolved(path: Path | str) -> str:
    """As `os.path.realpath`, but on Windows too it gives one spelling, so paths can be compared. Blocks."""
    if sys.platform == "win32":
        return names.plain(os.path.realpath(path))
    return os.path.realpath(path)


def real_path(path: Path | str) -> Path:
    return Path(resolved(path))


def is_in(path: Path, folders: Iterable[Path | str]) -> bool:
    return any(map(path.is_relative_to, folders))


def is_link(path: str) -> bool:
    """As `os.path.islink`, but a junction counts too. Blocks."""
    if sys.platform == "win32":
        with suppress(OSError):
            return names.is_link(os.lstat(path).st_reparse_tag)
    return os.path.islink(path)


def find_program(command: str, search_path: str) -> str | None:
    """As `shutil.which`, which on Windows would look in the current folder first. Blocks."""
    if sys.platform == "win32":
        endings = (*PROGRAMS, *BATCH_FILES)
        files = [command] if command.lower().endswith(endings) else [command + ending for ending in endings]
        folders = [""] if os.path.dirname(command) else filter(None, search_path.split(os.pathsep))
        return next(
            filter(os.path.isfile, (os.path.join(each, file) for each in folders for file in files)), None
        )
    return shutil.which(command, path=search_path)


def split_command(line: str) -> list[str]:
    """As `shlex.split`, but where paths hold backslashes they escape nothing."""
    words = shlex.shlex(line, posix=True)
    words.whitespace_split, words.commenters, words.escape = True, "", words.escape.replace(os.sep, "")
    return [*words]


def links_to(path: Path) -> list[Path]:
    """The symlinks that are followed in looking up an absolute path. Blocks."""
    links: list[Path] = []
    current, remaining = "/", list(path.parts)
    while remaining and len(links) < _MAX_LINKS:
        step = os.path.normpath(os.path.join(current, remaining.pop(0)))
        if os.path.islink(step):
            links.append(Path(step))
            remaining[:0] = Path(step).readlink().parts
        else:
            current = step
    return links


def has_link_in(path: Path, folders: Iterable[Path | str]) -> bool:
    """Whether someone who can write `folders` has a say in where `path` leads. Blocks."""
    return any(is_in(link.parent, folders) for link in links_to(path))
