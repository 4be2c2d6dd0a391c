"""What a turn did to a Project's files. Paths are relative to the Project, with `/` between their names."""

import stat
from enum import StrEnum
from itertools import accumulate
from typing import NamedTuple


class Version(NamedTuple):
    """What is at one path: a file, a link, a folder or nothing. A link's bytes are its target."""

    mode: int = 0  # as `stat` gives it, with the type
    size: int = 0
    digest: str | None = ""  # the SHA-256 of its bytes, or None if they were not kept

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def has_bytes(self) -> bool:
        return stat.S_ISREG(self.mode) or stat.S_ISLNK(self.mode)

    def is_same_as(self, other: "Version") -> bool:
        """Two that were not kept are never known to be the same."""
        return self == other and self.digest is not None


ABSENT = Version()


class Entry(NamedTuple):
    """A path as the record last saw it."""

    version: Version
    stamp: int  # changes whenever the file does, so that an unchanged one need not be read again


class Subject(StrEnum):
    FILE = "file"  # or a link or a folder, outside `.git`
    GIT_FILE = "git_file"  # in a `.git`; these are recorded only once the turn has destroyed that repository
    # The rest have no versions.
    LOST_REPOSITORY = "lost_repository"
    NEW_REPOSITORY = "new_repository"
    BRANCH = "branch"  # that has moved; its name stands in place of a path


class FileChange(NamedTuple):
    path: str
    before: Version = ABSENT
    after: Version = ABSENT
    subject: str = Subject.FILE
    pinned: bool = True  # False if someone other than the turn may have made it


class Watch(NamedTuple):
    """A tool call that may be changing files."""

    id: str
    turn_id: str
    path: str | None  # the one that a file tool writes, or None for a command


def with_parents(path: str) -> list[str]:
    """`a`, `a/b` and `a/b/c` for `a/b/c`."""
    return list(accumulate(path.split("/"), lambda parent, name: f"{parent}/{name}"))
