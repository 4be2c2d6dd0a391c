"""The marks on Projects' files. Every file tool looks at them, so a copy stays in memory."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from wisp.records.taint import Mark
from wisp.store.database import Change, Database

_REMOVE = "DELETE FROM marks WHERE project_root = ? AND path = ? AND pending = ?"


class MarkTable:
    def __init__(self, database: Database) -> None:
        self._db = database
        self.additions = Counter[str]()  # by Project, so that a mark which came and went can be noticed
        self.reload()

    def reload(self) -> None:
        self._by_root: dict[str, dict[tuple[str, str], Mark]] = {}
        for root, path, pending, new_names in self._db.rows("SELECT * FROM marks"):
            mark = Mark(os.fsdecode(path), os.fsdecode(new_names), pending)
            self._by_root.setdefault(root, {})[mark.path, pending] = mark

    def of(self, root: str) -> list[Mark]:
        """With those that were made in a Project around this one, or inside it."""
        return [
            seen for other, marks in self._by_root.items() for seen in _seen_from(root, other, marks.values())
        ]

    async def update(
        self, root: str, add: Sequence[Mark] = (), remove: Sequence[Mark] = (), along: Sequence[Change] = ()
    ) -> None:
        known = self._by_root.get(root, {})
        add = [mark for mark in add if (mark.path, mark.pending) not in known]
        if not (add or remove or along):
            return
        await self._db.write(
            *((_REMOVE, (root, os.fsencode(mark.path), mark.pending)) for mark in remove),
            *(_add(root, mark) for mark in add),
            *along,
        )
        marks = self._by_root.setdefault(root, {})
        for mark in remove:
            marks.pop((mark.path, mark.pending), None)
        for mark in add:
            marks.setdefault((mark.path, mark.pending), mark)
        self.additions[root] += len(add)

    async def clear(self, root: str, paths: Iterable[str]) -> None:
        """`paths` are as `of` gives them. A mark on a folder around the Project is not its own to clear."""
        wanted = set(paths)
        for other, marks in list(self._by_root.items()):
            named = [
                mark for mark in marks.values() if _relative(root, os.path.join(other, mark.path)) in wanted
            ]
            if named:
                await self.update(other, remove=named)

    def copy_from_around(self, old: str, new: str) -> list[Change]:
        """For a folder that moves: the marks that it has from Projects around it, which stay behind."""
        around = [other for other in self._by_root if _relative(other, old)]
        return [
            _add(new, mark)
            for other in around
            for mark in _seen_from(old, other, self._by_root[other].values())
        ]

    def before_turn(self, turn_id: str) -> dict[str, tuple[Mark, bool]]:
        """For each file that the turn changed and left marked: its mark, and whether it had one before."""
        rows = self._db.rows("SELECT path, new_names, was_marked FROM turn_marks WHERE turn_id = ?", turn_id)
        return {
            os.fsdecode(path): (Mark(os.fsdecode(path), os.fsdecode(new_names)), bool(was_marked))
            for path, new_names, was_marked in rows
        }


def note_for_undo(turn_id: str, mark: Mark, was_marked: bool) -> Change:
    values = turn_id, os.fsencode(mark.path), os.fsencode(mark.new_names), was_marked
    return "INSERT OR IGNORE INTO turn_marks VALUES (?, ?, ?, ?)", values


def _add(root: str, mark: Mark) -> Change:
    values = root, os.fsencode(mark.path), mark.pending, os.fsencode(mark.new_names)
    return "INSERT OR IGNORE INTO marks VALUES (?, ?, ?, ?)", values


def _seen_from(root: str, other: str, marks: Iterable[Mark]) -> Iterator[Mark]:
    if other == root:
        yield from marks
    elif _relative(root, other) is not None or _relative(other, root) is not None:
        for mark in marks:
            place = os.path.join(other, mark.path)
            if (path := _relative(root, place)) is not None:
                yield mark._replace(path=path)
            elif _relative(place, root) is not None:
                yield Mark("")


def _relative(folder: str, path: str) -> str | None:
    """The way from `folder` down to `path`, if there is one."""
    folder, path = (each.replace(os.sep, "/").rstrip("/") + "/" for each in (folder, path))
    return path[len(folder) : -1] if path.startswith(folder) else None
