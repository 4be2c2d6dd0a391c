"""A folder's move from one path to another."""

import os
from typing import NamedTuple


class Move(NamedTuple):
    """Neither folder is inside the other."""

    old: str
    new: str

    def apply(self, path: str) -> str:
        """Where `path` is afterwards."""
        return self.new + path.removeprefix(self.old) if is_under(path, self.old) else path

    def swap(self, path: str) -> str:
        """As `apply`, but the two folders change places."""
        return self.apply(path) if is_under(path, self.old) else Move(self.new, self.old).apply(path)

    def touches(self, path: str) -> bool:
        return is_under(path, self.old) or is_under(path, self.new)


def is_under(path: str, folder: str) -> bool:
    """A folder is under itself."""
    return path == folder or path.startswith(os.path.join(folder, ""))
