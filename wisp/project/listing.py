"""Reads the names in a Project's folders, for a Folder that has opened them. Everything here blocks."""

import heapq
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum, auto
from itertools import islice
from operator import attrgetter
from typing import NamedTuple
from unicodedata import normalize

from wisp.project import bounds
from wisp.system import nofollow

MAX_DEPTH = 64
BATCH_ENTRIES = 256

_by_name = attrgetter("name")


class Kind(Enum):
    FILE = auto()
    FOLDER = auto()
    LINK = auto()
    OTHER = auto()


class DirEntry(NamedTuple):
    path: str
    name: str
    kind: Kind


class Lister(NamedTuple):
    """Leaves out what is hidden. Each method takes an open folder, and its path in the Project."""

    hidden: bounds.HiddenPaths
    passed_over: set[str] | None  # collects the secrets

    def walk(self, top: int, start: str, enter: Callable[[DirEntry], bool]) -> Iterator[tuple[int, DirEntry]]:
        """Each entry, with the open folder that it is in."""

        def visit(parent: int, name: str, resolved: str, depth: int) -> Iterator[tuple[int, DirEntry]]:
            with nofollow.open_listing(parent, name) as folder:
                # One large sort would hold the GIL, and so the event loop, until it was done.
                batches = [sorted(batch, key=_by_name) for batch in self.batches(folder, resolved)]
                for entry in heapq.merge(*batches, key=_by_name):
                    yield folder, entry
                    if entry.kind is Kind.FOLDER and depth < MAX_DEPTH and enter(entry):
                        with suppress(OSError):  # this user may not list it, or it has just been removed
                            yield from visit(folder, entry.name, entry.path, depth + 1)

        return visit(top, ".", start, 1)

    def batches(self, folder: int, resolved: str) -> Iterator[list[DirEntry]]:
        prefix, root = bounds.with_slash(resolved), os.path.join(self.hidden.root, "")
        with nofollow.scan(folder) as items:
            while batch := [*islice(items, BATCH_ENTRIES)]:
                entries = (DirEntry(prefix + item.name, item.name, _kind(item)) for item in batch)
                public = (entry for entry in entries if not self.hidden.is_private(root + entry.path))
                yield [entry for entry in public if not self._is_secret(entry)]

    def _is_secret(self, entry: DirEntry) -> bool:
        found = self.hidden.is_secret_entry(entry.path, entry.kind is Kind.FOLDER)
        if found and self.passed_over is not None:
            self.passed_over.add(entry.path)
        return found


def as_stored(root: str, real: str) -> str:
    """Spell each missing name as the only one in its folder that differs just in Unicode's normal form.

    Keyboards and models compose accents, and some Mac programs store them apart from their letters.
    """
    found = root
    for name in os.path.relpath(real, root).split(os.sep):
        inside = bounds.is_within(found, root)
        if inside and not name.isascii() and not os.path.lexists(os.path.join(found, name)):
            with suppress(OSError), os.scandir(found) as items:
                wanted = normalize("NFC", name)
                same = [item.name for item in items if normalize("NFC", item.name) == wanted]
                name = same[0] if len(same) == 1 else name
        found = nofollow.resolve(root, os.path.join(found, name))
    return found


def _kind(item: os.DirEntry[str]) -> Kind:
    if nofollow.is_link(item):
        return Kind.LINK
    if item.is_dir(follow_symlinks=False):
        return Kind.FOLDER
    return Kind.FILE if item.is_file(follow_symlinks=False) else Kind.OTHER
