"""Who has sent a request."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple


class Scope(StrEnum):
    RUN = "run"
    FILES = "files"
    CONFIRM = "confirm"
    MONITOR = "monitor"


class Caller(NamedTuple):
    """Whose token a request came with: the owner's, or a Service Token."""

    id: str  # "NAME/RANDOM", so that a new token of the same name inherits nothing; the owner's is empty
    scopes: frozenset[str] = frozenset()
    projects: Sequence[str] = ()
    trusted: bool = False  # the owner vouches for what it sends

    @property
    def name(self) -> str:
        return name_of(self.id)


def name_of(caller_id: str) -> str:
    return caller_id.partition("/")[0] or "owner"


OWNER = Caller("", trusted=True)


ANONYMOUS = Caller("anonymous")  # on the routes that need no token
