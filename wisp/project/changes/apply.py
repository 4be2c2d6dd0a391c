"""Carries out the plan of an undo or a redo. Everything here blocks.

First every file is written under a temporary name, and synced. That is all that needs room or can fail part
way, and if it does, nothing has changed. Then the paths are checked once more, and only then renamed over.
"""

import errno
import hashlib
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from wisp.project.changes.plan import Step
from wisp.project.changes.walk import status_of
from wisp.project.folder import Folder
from wisp.records.changes import with_parents
from wisp.store.blobs import PIECE_BYTES, Blobs
from wisp.system import disk, entries, nofollow


def apply(folder: Folder, blobs: Blobs, steps: Sequence[Step]) -> list[Step]:
    """Gives the steps whose paths have changed since the plan. If there are any, nothing was done."""
    by_path = {step.path: step for step in steps}
    with ExitStack() as in_the_end, ExitStack() as unless_done:
        for path in sorted(by_path.keys() | {step.path.rpartition("/")[0] for step in steps} - {""}):
            status = status_of(folder, path)
            if status and stat.S_ISDIR(status.st_mode) and ~status.st_mode & stat.S_IRWXU:
                _set_folder_mode(folder, path, status.st_mode | stat.S_IRWXU)
                closing = unless_done if path in by_path else in_the_end
                closing.callback(_set_folder_mode, folder, path, status.st_mode)
        staged = {}
        for step in steps:
            if step.wanted.has_bytes:
                staged[step.path] = temporary = _temporary_path(folder, step.path)
                unless_done.callback(_remove_if_there, folder, temporary)
                _stage(folder, blobs, step, temporary)
        if overtaken := [step for step in steps if _has_changed(folder, step)]:
            return overtaken

        for step in reversed(steps):
            changes_kind = step.present.is_folder != step.wanted.is_folder
            if step.present.mode and (changes_kind or not step.wanted.mode):
                _remove(folder, step)
        for step in steps:
            if step.wanted.is_folder:
                with _parent_of(folder, f"{step.path}/.", create=True):
                    pass
            elif step.wanted.has_bytes:
                with (
                    _parent_of(folder, staged[step.path]) as source,
                    _parent_of(folder, step.path, True) as target,
                ):
                    entries.rename(*source, *target)
        unless_done.pop_all()
        for step in reversed(steps):
            if step.wanted.is_folder:
                _set_folder_mode(folder, step.path, step.wanted.mode)
    return []


@contextmanager
def _parent_of(folder: Folder, path: str, create: bool = False) -> Iterator[tuple[int, str]]:
    """The open folder that holds `path`, and its name there."""
    parent, _, name = path.rpartition("/")
    with (
        nofollow.open_folder(folder.root) as root,
        nofollow.open_folder(parent, start=root, create=create) as opened,
    ):
        yield opened, name


def _temporary_path(folder: Folder, path: str) -> str:
    """In the deepest folder on the way that exists. A repeat after a crash finds its leftovers by name."""
    name = f".wisp-{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}.tmp"
    temporary = name
    for parent in with_parents(path)[:-1]:
        _remove_if_there(folder, temporary)
        if not ((status := status_of(folder, parent)) and stat.S_ISDIR(status.st_mode)):
            break
        temporary = f"{parent}/{name}"
    _remove_if_there(folder, temporary)
    return temporary


def _stage(folder: Folder, blobs: Blobs, step: Step, temporary: str) -> None:
    checksum = hashlib.sha256()
    with _parent_of(folder, temporary) as (parent, name), blobs.open(step.wanted.digest or "") as blob:
        if stat.S_ISLNK(step.wanted.mode):
            checksum.update(target := blob.read())
            entries.make_link(parent, name, target)
        else:
            with open(entries.make_file(parent, name), "wb") as file:
                while piece := blob.read(PIECE_BYTES):
                    checksum.update(piece)
                    file.write(piece)
                file.flush()
                replaced = step.path.rpartition("/")[2] if stat.S_ISREG(step.present.mode) else None
                entries.inherit(file.fileno(), parent, replaced)
                entries.set_mode(file.fileno(), step.wanted.mode)
                disk.sync(file.fileno())
    if checksum.hexdigest() != step.wanted.digest:
        raise OSError(errno.EIO, "A copy in the home is damaged")


def _has_changed(folder: Folder, step: Step) -> bool:
    if step.present.is_folder:
        return False
    now, then = status_of(folder, step.path), step.status
    return (now and disk.stamp(now)) != (then and disk.stamp(then))


def _remove(folder: Folder, step: Step) -> None:
    with _parent_of(folder, step.path) as (parent, name):
        try:
            entries.remove(parent, name, is_folder=step.present.is_folder)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:  # a folder that holds what the turn did not make stays
                raise


def _remove_if_there(folder: Folder, path: str) -> None:
    with suppress(OSError), _parent_of(folder, path) as (parent, name):
        entries.remove(parent, name)


def _set_folder_mode(folder: Folder, path: str, mode: int) -> None:
    with _parent_of(folder, path) as (parent, name):
        entries.set_folder_mode(parent, name, mode)


def sync_parents(folder: Folder, paths: Iterable[str]) -> None:
    parents = {parent for path in paths for parent in ["", *with_parents(path)[:-1]]}
    for path in sorted(parents):
        gone_or_closed = suppress(FileNotFoundError, NotADirectoryError, PermissionError)
        with gone_or_closed, nofollow.open_folder(os.path.join(folder.root, path)) as opened:
            entries.sync_folder(opened)
