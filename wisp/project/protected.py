"""A Project's bounds as lists of absolute paths, for the shell's sandbox. Everything here blocks.

A Folder checks each path as it is used. A sandbox cannot, so it needs all the paths before a command starts.
"""

import os
from contextlib import suppress
from itertools import islice

from wisp.project import bounds
from wisp.project.folder import Folder
from wisp.system import install, nofollow

MAX_FOLDERS_SEARCHED_FOR_GIT = 2000

# The `.git` entries ever found in each Project. Without this, a command could create so many folders that
# the next search stopped before it reached a repository, which would then be unprotected.
_GIT_ENTRIES: dict[str, set[str]] = {}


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
        for entry in filter(folder.exists, _git_entries(root)):
            paths += folder.git_control_paths(entry)
        if bounds.is_within_any(root, paths):  # the Project is itself a skill, say, or a folder of skills
            paths.append(root)
        hidden = folder.hidden()
        names = _within_root(root, paths)
        if repository:
            paths += bounds.git_control_paths(repository)
            names = _within_root(root, paths) + _within_root(repository, paths)
        return [name for name in names if name not in hidden or not os.path.lexists(name)]


def _git_entries(root: str) -> set[str]:
    """Every `.git`. Each shell command waits for this, so only the first search goes all the way down."""
    folders, found = [""], set()
    for folder in islice(folders, MAX_FOLDERS_SEARCHED_FOR_GIT if root in _GIT_ENTRIES else None):
        path = os.path.join(root, folder)
        with suppress(OSError), nofollow.open_folder(path) as fd, nofollow.open_listing(fd) as listing:
            for item in list(os.scandir(listing)):
                if item.name.casefold() == ".git":
                    found.add(os.path.join(folder, item.name))
                elif item.is_dir(follow_symlinks=False) and item.name != "node_modules":
                    folders.append(os.path.join(folder, item.name))
    known = _GIT_ENTRIES.setdefault(root, set())
    known |= found
    return known.copy()  # another thread may add to it


def _within_root(root: str, paths: list[str]) -> list[str]:
    """The paths that lie in `root`. For a link, both the link and its target need protecting."""
    names = {*map(os.path.normpath, paths), *map(os.path.realpath, paths)}
    return sorted(name for name in names if bounds.is_within(name, root))
