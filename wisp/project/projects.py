"""A cache in front of `read_project`, so that a Run need not wait for a thread to read unchanged files.

`Projects.read` is the only way in, and it answers as `read_project` would, less what is not trusted.
With each Project it keeps a snapshot of what that answer depended on: the status of every path that was or
could have been read, and where the links on the way to them led. Comparing the snapshot with the disk opens
no file, so it is done on the event loop. A Project whose changes might not show in a snapshot, or that would
take too long to compare, is not cached.

The snapshot does not cover the private paths outside the Project. If the owner makes a cached file private
by pointing a link such as `~/.notes` at it, the text that was already read stays in use until it changes.
"""

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from wisp.concurrency.threads import run_abandonable
from wisp.config import Config
from wisp.project.bounds import INSTRUCTION_FILES, SKILL_FILE, instruction_files, skill_folders
from wisp.project.folder import Folder
from wisp.project.instructions import Project, read_project
from wisp.project.trust import Trust
from wisp.records.rules import ProjectSettings
from wisp.store.store import Store
from wisp.system.disk import lexists

MAX_PROJECTS = 32
MAX_BYTES = 2**20
# These three limit the system calls that one comparison makes on the event loop.
MAX_PATHS = 128
MAX_LOOKUPS = 1024
MAX_LISTED = 256
# A file system's clock can be so coarse (2 s on FAT) that a second edit gets the same time as the first.
SETTLE_SECONDS = 3

_INSTRUCTION_NAMES = {name.casefold() for name in INSTRUCTION_FILES}


class _FileStatus(NamedTuple):
    device: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int  # no program can set this back, as it can the mtime; on Windows it is the creation time

    @property
    def changed_ns(self) -> int:
        return max(self.ctime_ns, self.mtime_ns)


@dataclass(slots=True)
class _Snapshot:
    root: str
    # The instruction files' names, which may have any letter case. None for a root that is too large to list
    # each time, and is among `statuses` instead.
    names: set[str] | None
    statuses: dict[str, _FileStatus | None]
    # Each folder or link on the way to a file, with its target if it is a link. A file keeps its status when
    # its folder is moved out of the Project and linked to, but it may then no longer be read.
    lookups: dict[str, str | None]
    listed: _FileStatus | None = None  # a settled status of the root, with which `names` held

    def is_current(self) -> bool:
        try:
            return (
                self._has_same_names()
                and all(_status(path) == status for path, status in self.statuses.items())
                and all(_link_target(path) == target for path, target in self.lookups.items())
            )
        except OSError:
            return False

    def _has_same_names(self) -> bool:
        if self.names is None or (root := _stat(self.root)) == self.listed:
            return True
        same = _instruction_names(self.root) == self.names
        self.listed = root if same and root.changed_ns <= _settled_ns() else None
        return same


class Projects:
    """Gives the Folder and the Project for a root, confined as the config says."""

    def __init__(self, config: Config, store: Store) -> None:
        self.trust = Trust(store.baselines)
        self._config = config
        self._settings = store.project_settings.by_root
        self._private = (config.wisp_home, config.file)
        self._skill_paths = tuple(config.skill_paths)
        self._cache: dict[str, tuple[_Snapshot, Project]] = {}  # least recently used first

    def folder(self, root: str) -> Folder:
        return Folder(root, self._private, self._skill_paths)

    def settings(self, root: str) -> ProjectSettings:
        own = self._settings.get(root, {})
        return ProjectSettings(
            bash_network=own.get("bashNetwork", self._config.bash_network),
            bash_read_only=own.get("bashReadOnly", False),
            bash_read_paths=(*self._config.bash_read_paths, *own.get("bashReadPaths", ())),
            bash_path=tuple(own.get("bashPath", ())),
            bash_repository=own.get("bashRepository") or None,
            memory=own.get("memory", False),
        )

    async def settle_trust(self) -> None:
        """After a crash, so that the owner's next edit is not taken for a command's."""
        for root in list(self.trust.baselines):
            await self.trust.settle(self.folder(root))

    async def read(self, root: str) -> Project:
        while True:
            calls_ended = self.trust.calls_ended[root]
            project = await self._read(root)
            if root in self.trust.baselines:
                return await self.trust.restrict(project)
            if calls_ended == self.trust.calls_ended[root]:  # or it may have seen what a command then undid
                return project

    async def _read(self, root: str) -> Project:
        snapshot, project = self._cache.pop(root, (None, None))
        if not (snapshot and project and snapshot.is_current()):
            snapshot, project = await run_abandonable(self._load, root)
        if snapshot and project.complete:  # a read that failed may succeed next time, with no change on disk
            self._cache[root] = snapshot, project
            if len(self._cache) > MAX_PROJECTS:
                del self._cache[next(iter(self._cache))]
        return project

    def _load(self, root: str) -> tuple[_Snapshot | None, Project]:
        folder = self.folder(root)
        snapshot = _take_snapshot(folder)  # before the read, so that an edit during the read outdates it
        return snapshot, read_project(folder)


def _take_snapshot(folder: Folder) -> _Snapshot | None:
    """Blocks. None if the Project must not be cached."""
    settled_ns = _settled_ns()
    skill_dirs = skill_folders(folder.root, folder.skill_paths)
    try:
        names = _instruction_names(folder.root)
        in_root = ["", *instruction_files(folder.root)] if names is None else names
        paths = [*(os.path.join(folder.root, name) for name in in_root), *skill_dirs]
        for skill_dir in filter(lexists, skill_dirs):
            paths += [os.path.join(skill_dir, name, SKILL_FILE) for name in os.listdir(skill_dir)]
        if len(paths) > MAX_PATHS:
            return None
        statuses = {path: _status(path) for path in paths}
        found = {path: status for path, status in statuses.items() if status}
        lookups = _lookups_for(found)
    except OSError:
        return None
    if lookups is None or sum(status.size for status in found.values()) > MAX_BYTES:
        return None
    if any(status.changed_ns > settled_ns for status in found.values()):
        return None
    return _Snapshot(folder.root, names, statuses, lookups)


def _settled_ns() -> float:
    return (time.time() - SETTLE_SECONDS) * 1e9


def _instruction_names(root: str) -> set[str] | None:
    with os.scandir(root) as entries:
        names = [entry.name for entry in islice(entries, MAX_LISTED + 1)]
    return (
        {name for name in names if name.casefold() in _INSTRUCTION_NAMES}
        if len(names) <= MAX_LISTED
        else None
    )


def _lookups_for(paths: Iterable[str]) -> dict[str, str | None] | None:
    """The folders and links that are passed in looking up `paths`. None if there are too many."""
    lookups: dict[str, str | None] = {}
    pending = [Path(path) if os.path.islink(path) else Path(path).parent for path in paths]
    while pending:
        if str(lookup := pending.pop()) not in lookups:
            if len(lookups) == MAX_LOOKUPS:
                return None
            target = lookups[str(lookup)] = _link_target(str(lookup))
            pending += [lookup.parent, lookup.parent / target] if target else [lookup.parent]
    return lookups


def _link_target(path: str) -> str | None:
    return os.readlink(path) if os.path.islink(path) else None


def _status(path: str) -> _FileStatus | None:
    """None if nothing is there. Raises OSError for a dangling link."""
    return _stat(path) if lexists(path) else None


def _stat(path: str) -> _FileStatus:
    found = os.stat(path)
    return _FileStatus(found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
