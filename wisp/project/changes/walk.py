"""Takes the status of a Project's files, without reading any. Everything here blocks."""

import os
import stat
from collections.abc import Iterable
from typing import NamedTuple

from anyio.from_thread import check_cancelled

from wisp.project import hiding, survey
from wisp.project.folder import Folder
from wisp.project.listing import MAX_DEPTH
from wisp.system import entries, nofollow, user

LEFT_OUT = frozenset({"node_modules", ".venv", "__pycache__"})
CACHE_TAG = "CACHEDIR.TAG"


class TooLarge(Exception):
    """The Project has too many files to be compared at each command, or is the user's whole home folder."""


class Walk(NamedTuple):
    statuses: dict[str, os.stat_result]  # of files, links and folders
    unseen: set[str]  # paths of which nothing is known, nor of what is in them
    caches: set[str]  # the folders among those that are tagged as caches, closed, or homes of Wisp's
    sighting: survey.Sighting  # for the sandbox, which then need not walk the Project again
    new_homes: set[str]  # the folders that look like homes of Wisp's, and were walked all the same


def whole(folder: Folder, max_files: int, caches: set[str] | None) -> Walk:
    """With `caches`, exactly those are left out, so that a command cannot hide its work.

    It could otherwise do so by adding a tag, or the files by which a home of Wisp's is known.
    """
    if folder.root in user.home_folders():
        raise TooLarge
    skipped: list[str] = []
    walk = Walk({}, set(), set(), survey.Sighting(set(), skipped), set())
    if hiding.is_wisp_home(folder.root):
        walk.new_homes.add("")
    hidden, root = folder.hidden(homes=False), os.path.join(folder.root, "")
    files = 0

    def visit(parent: int, name: str, path: str, depth: int, in_git: bool) -> None:
        nonlocal files
        check_cancelled()
        prefix, folders = f"{path}/" if path else "", []
        with nofollow.open_listing(parent, name) as listing:
            with nofollow.scan(listing) as found:
                items = list(found)
            is_cache = any(item.name == CACHE_TAG for item in items) if caches is None else path in caches
            if is_cache and path:
                walk.caches.add(path)
                walk.unseen.add(path)
                skipped.append(path)
                return
            for item in items:
                inside = prefix + item.name
                is_folder = item.is_dir(follow_symlinks=False)
                is_secret = hidden.secrets.has(inside, is_folder)
                if is_folder and hiding.is_wisp_home(root + inside):
                    walk.sighting.paths.add(inside)
                    if caches is None or inside in caches:
                        walk.caches.add(inside)
                        is_secret = True
                    else:
                        walk.new_homes.add(inside)
                if is_secret or survey.is_git_entry(inside):
                    walk.sighting.paths.add(inside)
                if is_secret or item.name in LEFT_OUT or hidden.is_private(root + inside):
                    walk.unseen.add(inside)
                    continue
                try:
                    status = item.stat(follow_symlinks=False)
                except FileNotFoundError:
                    continue
                if stat.S_ISDIR(status.st_mode) and not nofollow.is_link(item):
                    folders.append(item.name)
                elif not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
                    continue
                walk.statuses[inside] = status
            if not in_git and (files := files + len(items) - len(folders)) > max_files:
                raise TooLarge
            for each in folders:
                try:
                    if depth == MAX_DEPTH:
                        raise PermissionError
                    visit(listing, each, prefix + each, depth + 1, in_git or each == ".git")
                except (PermissionError, FileNotFoundError, NotADirectoryError):  # closed, or just removed
                    walk.unseen.add(prefix + each)
                    walk.caches.add(prefix + each)  # or a command that opens it would seem to have filled it
                    skipped.append(prefix + each)

    with nofollow.open_folder(folder.root) as top:
        visit(top, ".", "", 1, False)
    return walk


def some(folder: Folder, paths: Iterable[str]) -> Walk:
    found = {path: status for path in paths if (status := status_of(folder, path))}
    return Walk(found, set(), set(), survey.Sighting(set(), []), set())


def status_of(folder: Folder, path: str) -> os.stat_result | None:
    """None if nothing is there, or if the way there leads through a link."""
    parent, _, name = path.rpartition("/")
    try:
        with nofollow.open_folder(os.path.join(folder.root, parent)) as opened:
            return entries.status(opened, name)
    except (FileNotFoundError, NotADirectoryError):
        return None
