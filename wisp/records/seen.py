"""What a Session knows of a file's content, which decides whether `fs_write` may replace it. No I/O."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple


class Shown(NamedTuple):
    """A page that the model was shown: from `start` to `end` of a text of `size` bytes."""

    fingerprint: str
    view: str  # pages add up only if they are of the same bytes, decoded in the same way
    start: int
    end: int
    size: int


class Written(NamedTuple):
    fingerprint: str


class Edited(NamedTuple):
    """The model knows as much of the file after its own edit as it did before."""

    before: str
    after: str


Seen = Shown | Written | Edited


def fingerprint(path: str, data: bytes | None) -> str:
    """Stands for these bytes at this resolved path. None means that there is no such file."""
    digest = hashlib.sha256(path.encode(errors="surrogatepass"))
    if data is not None:
        digest.update(b"\0")
        digest.update(data)
    return digest.hexdigest()


def covers_all(pages: Iterable[Shown]) -> bool:
    reached: dict[str, int] = {}  # by view
    for page in sorted(pages, key=lambda page: page.start):
        if page.start <= (end := reached.get(page.view, 0)):
            reached[page.view] = max(end, page.end)
            if page.end == page.size:
                return True
    return False
