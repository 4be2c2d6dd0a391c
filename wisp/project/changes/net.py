"""What a turn's changes come to, path by path. No I/O."""

from collections.abc import Iterable
from typing import NamedTuple

from wisp.project.changes.repositories import repository_of
from wisp.records.changes import FileChange, Subject, Version


class NetChange(NamedTuple):
    """`spans` has more than one change if someone else changed the path between the turn's calls."""

    spans: list[FileChange]

    @property
    def path(self) -> str:
        return self.spans[0].path

    @property
    def before(self) -> Version:
        return self.spans[0].before

    @property
    def after(self) -> Version:
        return self.spans[-1].after

    @property
    def is_of_a_file(self) -> bool:
        """Or of a link. Folders are put back, and are not listed."""
        return any(span.before.has_bytes or span.after.has_bytes for span in self.spans)

    @property
    def undoable(self) -> bool:
        """Going back past someone else's change would lose it."""
        return len(self.spans) == 1 and None not in (self.before.digest, self.after.digest)

    @property
    def shown_as(self) -> str:
        """A repository's files are shown as one."""
        return repository_of(self.path) or self.path


class Listed(NamedTuple):
    path: str
    kind: str
    undoable: bool
    pinned: bool


def net_changes(changes: Iterable[FileChange]) -> list[NetChange]:
    """By path. `changes` are in the order in which they were made."""
    by_path: dict[str, list[FileChange]] = {}
    for change in changes:
        if change.subject not in (Subject.FILE, Subject.GIT_FILE):
            continue
        spans = by_path.setdefault(change.path, [])
        if spans and spans[-1].after.is_same_as(change.before):
            spans[-1] = spans[-1]._replace(after=change.after, pinned=spans[-1].pinned and change.pinned)
        else:
            spans.append(change)
    return [
        NetChange(spans)
        for _, spans in sorted(by_path.items())
        if len(spans) > 1 or not spans[0].before.is_same_as(spans[0].after)
    ]


def listing(changes: Iterable[FileChange]) -> list[Listed]:
    listed: dict[str, Listed] = {}
    for change in net_changes(changes):
        if not change.is_of_a_file:
            continue
        path, pinned = change.shown_as, all(span.pinned for span in change.spans)
        if repository_of(path) or not change.after.has_bytes:
            kind = "deleted"
        else:
            kind = "modified" if change.before.has_bytes else "created"
        so_far = listed.get(path, Listed(path, kind, True, True))
        listed[path] = Listed(path, kind, so_far.undoable and change.undoable, so_far.pinned and pinned)
    return list(listed.values())


def moved_branches(changes: Iterable[FileChange]) -> list[str]:
    return sorted({change.path for change in changes if change.subject == Subject.BRANCH})
