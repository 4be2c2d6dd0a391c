"""Works out what an undo or a redo must do, and what stands in its way. It only reads, and it blocks.

A path is restored only if it is exactly as expected. One that is as wanted already is passed over, which is
what lets an undo that a crash cut short be finished by repeating it.
"""

import hashlib
import os
import stat
from collections.abc import Sequence
from typing import NamedTuple

from wisp.project.changes.net import NetChange
from wisp.project.changes.walk import status_of
from wisp.project.folder import Folder
from wisp.records.changes import ABSENT, Version, with_parents
from wisp.store.blobs import Blobs, digest_of
from wisp.system import entries, nofollow


class Step(NamedTuple):
    change: NetChange
    present: Version
    wanted: Version
    status: os.stat_result | None  # when `present` was read

    @property
    def path(self) -> str:
        return self.change.path


class Plan(NamedTuple):
    steps: list[Step]  # parents first
    conflicts: list[NetChange]


def make_plan(folder: Folder, blobs: Blobs, changes: Sequence[NetChange], *, redo: bool) -> Plan:
    # Or a turn could make itself final, by leaving a folder looking like a home of Wisp's.
    plan, hidden = Plan([], []), folder.hidden(homes=False)
    for change in changes:
        expected, wanted = (change.before, change.after) if redo else (change.after, change.before)
        try:
            status = status_of(folder, change.path)
            present = _read(folder, change.path, status, sizes=(expected.size, wanted.size))
        except OSError:
            plan.conflicts.append(change)
            continue
        # Between two spans the path held someone else's bytes, which the turn may have moved elsewhere.
        if present.is_same_as(wanted) and len(change.spans) == 1:
            continue
        if not change.is_of_a_file:
            if _is_folder_as_expected(present, expected, wanted):
                plan.steps.append(Step(change, present, wanted, status))
            continue
        # The present bytes must be kept too, or this would destroy them.
        is_kept = change.undoable and all(
            blobs.has(each.digest) for each in (expected, wanted) if each.digest
        )
        swaps_with_a_folder = expected.is_folder or wanted.is_folder
        is_half_swapped = swaps_with_a_folder and (present == ABSENT or present.is_folder)
        is_hidden = os.path.join(folder.root, change.path) in hidden
        if is_kept and (present == expected or is_half_swapped) and not is_hidden:
            plan.steps.append(Step(change, present, wanted, status))
        else:
            plan.conflicts.append(change)
    steps = {step.path: step for step in plan.steps}
    blocked = {step.path for step in plan.steps if step.wanted.mode and not _has_place(folder, step, steps)}
    conflicts = [steps[path].change for path in blocked if steps[path].change.is_of_a_file]
    return Plan([step for step in plan.steps if step.path not in blocked], plan.conflicts + conflicts)


def _is_folder_as_expected(present: Version, expected: Version, wanted: Version) -> bool:
    """A folder is never a conflict. One that someone else has changed since is left as it is."""
    if not present.is_folder:
        return present == expected
    return (
        not (expected.is_folder and wanted.is_folder)
        or present.mode | stat.S_IRWXU == expected.mode | stat.S_IRWXU
    )


def _has_place(folder: Folder, step: Step, steps: dict[str, Step]) -> bool:
    for parent in with_parents(step.path)[:-1]:
        if parent in steps:
            if steps[parent].wanted.has_bytes:
                return False
        elif (status := status_of(folder, parent)) and not stat.S_ISDIR(status.st_mode):
            return False
    return not (step.present.is_folder and step.wanted.has_bytes) or _will_be_empty(folder, step.path, steps)


def _will_be_empty(folder: Folder, path: str, steps: dict[str, Step]) -> bool:
    with (
        nofollow.open_folder(os.path.join(folder.root, path)) as opened,
        nofollow.open_listing(opened) as listing,
        nofollow.scan(listing) as items,
    ):
        inside = [steps.get(f"{path}/{item.name}") for item in items]
    return all(
        step
        and step.wanted == ABSENT
        and (not step.present.is_folder or _will_be_empty(folder, step.path, steps))
        for step in inside
    )


def _read(folder: Folder, path: str, status: os.stat_result | None, sizes: Sequence[int]) -> Version:
    """A file of none of these `sizes` is not read."""
    if status is None:
        return ABSENT
    if stat.S_ISDIR(status.st_mode):
        return Version(status.st_mode)
    parent, _, name = path.rpartition("/")
    digest = None
    with nofollow.open_folder(os.path.join(folder.root, parent)) as opened:
        if stat.S_ISLNK(status.st_mode):
            digest = hashlib.sha256(entries.read_link(opened, name)).hexdigest()
        elif stat.S_ISREG(status.st_mode) and status.st_size in sizes:
            with nofollow.open_file(opened, name) as file:
                digest = digest_of(file)
    return Version(entries.file_mode(status), status.st_size, digest)
