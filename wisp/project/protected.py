"""A Project's bounds as lists of absolute paths, for the shell's sandbox. Everything here blocks.

A Folder checks each path as it is used. A sandbox cannot, so it needs all the paths before a command starts.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from wisp.project import bounds
from wisp.project.folder import Folder
from wisp.system import install, nofollow

MAX_FOLDERS_SEARCHED_FOR_GIT = 2000


class _GitSearch:
    """Finds every `.git` of one Project. Each shell command waits, so only the first walk goes all the way.

    It keeps all that it has ever found. Without that, a command could create so many folders that the next
    walk stopped before it reached a repository, which would then be unprotected.
    """

    def __init__(self, root: str) -> None:
        self._root = root
        self._found: set[str] = set()
        self._lock = threading.Lock()
        self._begun = 0  # how many walks
        self._ended = 0  # which of those was the last to finish

    def entries(self) -> set[str]:
        """Callers that ask during a walk share the next one, so no answer is older than its question."""
        begun_before = self._begun
        with self._lock:
            if self._ended <= begun_before:
                self._begun += 1
                self._found.update(self._walk(MAX_FOLDERS_SEARCHED_FOR_GIT if self._ended else None))
                self._ended = self._begun
            return self._found.copy()

    def _walk(self, max_folders: int | None) -> Iterator[str]:
        folders = [""]
        for folder in islice(folders, max_folders):
            path = os.path.join(self._root, folder)
            with suppress(OSError), nofollow.open_folder(path) as fd, nofollow.open_listing(fd) as listing:
                for item in list(os.scandir(listing)):
                    if item.name.casefold() == ".git":
                        yield os.path.join(folder, item.name)
                    elif item.is_dir(follow_symlinks=False) and item.name != "node_modules":
                        folders.append(os.path.join(folder, item.name))


_GIT_SEARCHES: dict[str, _GitSearch] = {}


def unreadable(folder: Folder) -> list[str]:
    """What exists in the Project and may not be seen."""
    return [*filter(os.path.lexists, _within_root(folder.root, folder.hidden().paths))]


def read_only(folder: Folder, repository: str | None = None) -> list[str]:
    """What may be neither written nor created in the Project, or in its git folder outside it.

    The Project's own instructions and skills are not among them, since trust.py watches those. It does not
    watch `skillPaths`, which other Projects obey.
    """
    root = folder.root
    with folder.translate_errors("inspect", "the Project"):
        paths = bounds.skill_sources(folder.skill_paths) + install.code_places(root)
        for entry in filter(folder.exists, _GIT_SEARCHES.setdefault(root, _GitSearch(root)).entries()):
            paths += folder.git_control_paths(entry)
        if bounds.is_within_any(root, paths):  # the Project is itself a skill, say, or a folder of skills
            paths.append(root)
        hidden = folder.hidden()
        names = _within_root(root, paths)
        if repository:
            paths += bounds.git_control_paths(repository)
            names = _within_root(root, paths) + _within_root(repository, paths)
        return [name for name in names if name not in hidden or not os.path.lexists(name)]


def _within_root(root: str, paths: list[str]) -> list[str]:
    """The paths that lie in `root`. For a link, both the link and its target need protecting."""
    names = {*map(os.path.normpath, paths), *map(os.path.realpath, paths)}
    return sorted(name for name in names if bounds.is_within(name, root))
