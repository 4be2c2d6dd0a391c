"""Finds a Project's repositories and secrets, wherever they lie. Everything here blocks.

Each shell command waits for this, and the record has usually just walked the Project for it. So only the
first search goes all the way, and a later one looks only where the record did not.
"""

import os
import stat
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from wisp.project.bounds import HiddenPaths
from wisp.system import nofollow

MAX_FOLDERS_SEARCHED_AGAIN = 2000
MAX_FOLDERS_GLANCED_AT = 10_000


class Sighting(NamedTuple):
    """What another walk has just seen."""

    paths: set[str]  # of `.git` entries and secrets
    skipped: Sequence[str]  # the folders that it did not enter
    max_folders: int = MAX_FOLDERS_SEARCHED_AGAIN  # how much of those to search


class Survey(NamedTuple):
    git_entries: list[str]
    secrets: list[str]  # with their other hard links


class _Search:
    """It keeps all that it has found. Or a command could move a place out of the next search's reach."""

    def __init__(self) -> None:
        self._found: set[str] = set()
        self._lock = threading.Lock()
        self._begun = 0  # how many walks
        self._ended = 0  # which of those was the last to finish

    def paths(self, hidden: HiddenPaths, sighting: Sighting | None) -> set[str]:
        """Callers that ask during a walk share the next one, so no answer is older than its question."""
        begun_before = self._begun
        with self._lock:
            if self._ended <= begun_before:
                self._begun += 1
                if self._ended and sighting:
                    found = _walk(hidden, sighting.skipped, sighting.max_folders, packages=False)
                else:
                    found = _walk(hidden, [""], None, packages=not self._ended)
                self._found.update(path for path, _, is_notable in found if is_notable)
                self._ended = self._begun
            self._found.update(sighting.paths if sighting else ())
            return self._found.copy()


_SEARCHES: dict[tuple[str, object], _Search] = {}


def take(hidden: HiddenPaths, sighting: Sighting | None = None) -> Survey:
    search = _SEARCHES.setdefault((hidden.root, hidden.globs), _Search())
    return _sort_out(hidden, search.paths(hidden, sighting))


def glance(hidden: HiddenPaths) -> Survey:
    """For a list that protects nothing, and must not take long even in a home folder."""
    found = _walk(hidden, [""], MAX_FOLDERS_GLANCED_AT, packages=False)
    return _sort_out(hidden, [path for path, _, is_notable in found if is_notable])


def _sort_out(hidden: HiddenPaths, known: Iterable[str]) -> Survey:
    paths = sorted(path for path in known if os.path.lexists(os.path.join(hidden.root, path)))
    secrets = [path for path in paths if hidden.secrets.covering(path) == path]
    secrets = [path for path in secrets if not hidden.is_private(os.path.join(hidden.root, path))]
    if shared := shared_inodes(hidden.root, secrets):
        numbers = {inode for _, inode in shared}
        for path, item, _ in _walk(hidden, [""], None, packages=True):
            with suppress(OSError):
                if item.inode() in numbers and (item.stat().st_dev, item.inode()) in shared:
                    secrets.append(path)
    git_entries = [path for path in paths if is_git_entry(path) and "node_modules" not in path.split("/")]
    return Survey(git_entries, sorted({*secrets}))


def is_git_entry(path: str) -> bool:
    return path[-5:].casefold() in ("/.git", ".git")


def shared_inodes(root: str, secrets: Iterable[str], *, symlinks: bool = False) -> set[tuple[int, int]]:
    """The device and number of each of these files that has another hard link, or is a symlink's target."""
    shared = set()
    for path in secrets:
        with suppress(OSError):
            status = os.stat(full := os.path.join(root, path))
            if stat.S_ISREG(status.st_mode) and (status.st_nlink > 1 or (symlinks and os.path.islink(full))):
                shared.add((status.st_dev, status.st_ino))
    return shared


def _walk(
    hidden: HiddenPaths, starts: Sequence[str], max_folders: int | None, *, packages: bool
) -> Iterator[tuple[str, os.DirEntry[str], bool]]:
    """Each entry, and whether it is a `.git` or a secret."""
    folders = [*starts]
    for folder in islice(folders, max_folders):
        prefix, full = f"{folder}/" if folder else "", os.path.join(hidden.root, folder)
        with (
            suppress(OSError),
            nofollow.open_folder(full) as opened,
            nofollow.open_listing(opened) as listing,
            nofollow.scan(listing) as items,
        ):
            for item in items:
                path = prefix + item.name
                is_folder = item.is_dir(follow_symlinks=False) and not nofollow.is_link(item)
                is_notable = is_git_entry(path) or hidden.secrets.has(path, is_folder)
                yield path, item, is_notable
                is_wanted = is_folder and not is_notable and (packages or item.name != "node_modules")
                if is_wanted and not hidden.is_private(os.path.join(hidden.root, path)):
                    folders.append(path)
