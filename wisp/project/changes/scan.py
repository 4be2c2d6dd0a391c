"""Compares a Project with what the record last saw, and keeps the bytes that are new. Everything blocks.

A file is read again only if its stamp has changed. The stamp covers the inode's change time, which no program
can put back. But a file system's clock moves in ticks, so a file that is edited again within the tick in
which it was read would keep its stamp. Such a file is stored with no stamp, and is read at the next scan.
"""

import hashlib
import os
import stat
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import groupby
from typing import NamedTuple

from anyio.from_thread import check_cancelled

from wisp.failures import StorageError
from wisp.project import survey
from wisp.project.bounds import with_slash
from wisp.project.changes import repositories, walk
from wisp.project.changes.walk import Walk
from wisp.project.folder import Folder
from wisp.project.ignored import Ignored
from wisp.project.listing import DirEntry, Kind
from wisp.records.changes import ABSENT, Entry, FileChange, Version, with_parents
from wisp.store.blobs import PIECE_BYTES, Blobs
from wisp.system import entries, nofollow

MAX_KEPT_BYTES = 64 * 2**20
MAX_FILES = 100_000
NO_STAMP = 0
TICK_NS = 20 * 10**6  # by which a file system's clock may lag
_COARSE_TICK_NS = 2 * 10**9  # where times are whole seconds, as on FAT


class Scan(NamedTuple):
    updates: dict[str, Entry | None]  # None for a path that is forgotten
    changes: list[FileChange]
    caches: set[str]
    unseen: set[str]
    sighting: survey.Sighting | None = None


class Scanner(NamedTuple):
    folder: Folder
    known: Mapping[str, Entry]
    blobs: Blobs
    room: int  # in bytes, for copies of the Project's files

    def scan(self, paths: Sequence[str] | None, caches: set[str] | None) -> Scan:
        """All of the Project, or `paths` and their parents. `caches` is None if no command is open."""
        began = time.time_ns()
        if paths is None:
            # A command may pass the limit, and what it has changed is still recorded.
            found = walk.whole(self.folder, MAX_FILES if caches is None else 2 * MAX_FILES, caches)
            self._leave_out_other_names(found, after_a_command=caches is not None)
            gone = self.known.keys() - found.statuses.keys()
        else:
            looked_at = {each for path in paths for each in with_parents(path)}
            found = walk.some(self.folder, looked_at)
            gone = {path for path in looked_at if path in self.known and path not in found.statuses}
        if caches is not None:  # what cannot be seen has not been deleted
            gone = {path for path in gone if found.unseen.isdisjoint(with_parents(path))}

        updates: dict[str, Entry | None] = dict.fromkeys(gone)
        for path, status in found.statuses.items():
            entry, stamp = self.known.get(path), _stamp(status)
            if entry is None or entry.stamp != stamp:
                if stat.S_ISDIR(status.st_mode):
                    version = Version(status.st_mode)
                else:
                    version = Version(entries.file_mode(status), status.st_size, None)
                updates[path] = Entry(version, stamp)
        if not updates:
            return Scan({}, [], found.caches, found.unseen, found.sighting)
        touched = sorted(updates)
        self._keep_copies(updates, found, began)

        changes = [
            FileChange(path, _version(self.known.get(path)), _version(updates[path])) for path in touched
        ]
        changes = [change for change in changes if not change.before.is_same_as(change.after)]
        changes = repositories.sort_out(changes, self.known, updates, self.blobs)
        return Scan(updates, changes, found.caches, found.unseen, found.sighting)

    def _leave_out_other_names(self, found: Walk, *, after_a_command: bool) -> None:
        """Those of secrets. A known file that a command has linked to such a name is still compared."""
        if shared := survey.shared_inodes(self.folder.root, found.sighting.paths, symlinks=True):
            for path, status in [*found.statuses.items()]:
                if (status.st_dev, status.st_ino) in shared and not (after_a_command and path in self.known):
                    del found.statuses[path]

    def _keep_copies(self, updates: dict[str, Entry | None], found: Walk, began: int) -> None:
        """Give each file that there is room for its digest, and take it from those that must give way."""
        files = {
            path: entry
            for path, entry in {**self.known, **updates}.items()
            if entry and entry.version.has_bytes and entry.version.size <= MAX_KEPT_BYTES
        }
        for path in self._without_room(files):
            entry = files.pop(path)
            if entry.version.digest:
                stamp = _stamp(found.statuses[path]) if path in found.statuses else entry.stamp
                updates[path] = Entry(entry.version._replace(digest=None), stamp)
        homes = tuple(filter(self._has_no_copies, map(with_slash, found.new_homes)))
        wanted = [
            path
            for path, entry in files.items()
            if entry.version.digest is None and path in found.statuses and not path.startswith(homes)
        ]
        try:
            updates |= dict(self._copy(sorted(wanted), found, began))
            self.blobs.sync()
        except OSError as error:
            raise StorageError(f"the home cannot keep a copy of the files: {error.strerror}") from None

    def _has_no_copies(self, prefix: str) -> bool:
        """Then it may be a real home, which the owner has just restored, and its secrets must not be kept."""
        return not any(entry.version.digest for path, entry in self.known.items() if path.startswith(prefix))

    def _without_room(self, files: Mapping[str, Entry]) -> list[str]:
        """Those that git ignores give way first, and then the large ones."""
        excess = sum(entry.version.size for entry in files.values()) - self.room
        if excess <= 0:
            return []
        wanted, giving_way = self._not_ignored(), []
        for path in sorted(files, key=lambda path: (path in wanted, -files[path].version.size, path)):
            if excess > 0:
                giving_way.append(path)
                excess -= files[path].version.size
        return giving_way

    def _not_ignored(self) -> set[str]:
        ignored = Ignored(self.folder, "", [])

        def enter(entry: DirEntry) -> bool:
            return entry.name not in walk.LEFT_OUT and not ignored.skips(entry, named=False)

        found = (entry for entry in self.folder.walk("", enter) if entry.kind is not Kind.FOLDER)
        return {entry.path for entry in found if not ignored.skips(entry, named=False)}

    def _copy(self, paths: Sequence[str], found: Walk, began: int) -> Iterator[tuple[str, Entry | None]]:
        """Raises OSError for the home's faults. A file that cannot be read is passed over."""
        for parent, siblings in groupby(paths, lambda path: path.rpartition("/")[0]):
            with ExitStack() as stack:
                try:
                    opened = stack.enter_context(nofollow.open_folder(os.path.join(self.folder.root, parent)))
                except OSError:
                    continue
                for path in siblings:
                    check_cancelled()
                    status = found.statuses[path]
                    if version := self._copy_one(opened, path, status):
                        yield path, Entry(version, NO_STAMP if _is_racy(status, began) else _stamp(status))

    def _copy_one(self, parent: int, path: str, status: os.stat_result) -> Version | None:
        name = path.rpartition("/")[2]
        if status.st_size > PIECE_BYTES:
            with ExitStack() as stack:
                try:
                    file = stack.enter_context(nofollow.open_file(parent, name))
                except OSError:
                    return None
                digest, size = self.blobs.add_file(file)
            return Version(entries.file_mode(status), size, digest)
        try:
            data = entries.read_small(parent, name, status)
        except OSError:
            return None
        digest = hashlib.sha256(data).hexdigest()
        if digest != _version(self.known.get(path)).digest:
            self.blobs.add(data, digest)
        return Version(entries.file_mode(status), len(data), digest)


def _version(entry: Entry | None) -> Version:
    return entry.version if entry else ABSENT


def _stamp(status: os.stat_result) -> int:
    if stat.S_ISDIR(status.st_mode):
        return status.st_mode
    return hash((status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino))


def _is_racy(status: os.stat_result, read_from: int) -> bool:
    changed = max(status.st_ctime_ns, status.st_mtime_ns)  # on Windows the first is when it was created
    return changed > read_from - (TICK_NS if changed % 10**9 else _COARSE_TICK_NS)
