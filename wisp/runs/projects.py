"""Projects as this Runtime's config confines them, read off the event loop and again once they change."""

import os

import anyio

from wisp.config import Config
from wisp.failures import Refusal, invalid
from wisp.project import Project, read_project
from wisp.project.folder import Folder
from wisp.project.stamp import Stamp, take_stamp

MAX_KEPT = 32


class Projects:
    def __init__(self, config: Config) -> None:
        self._private = (config.wisp_home, config.file)
        self._skill_paths = tuple(config.skill_paths)
        self._kept: dict[str, tuple[Stamp, Project]] = {}  # the one used longest ago comes first

    def folder(self, root: str) -> Folder:
        return Folder(root, self._private, self._skill_paths)

    async def read(self, root: str) -> Project:
        stamp, project = self._kept.pop(root, (None, None))
        if not (stamp and project and stamp.holds()):
            stamp, project = await anyio.to_thread.run_sync(self._load, root, abandon_on_cancel=True)
        if stamp and project.whole:  # what could not be read may be readable next time
            self._kept[root] = stamp, project
            if len(self._kept) > MAX_KEPT:
                del self._kept[next(iter(self._kept))]
        return project

    def _load(self, root: str) -> tuple[Stamp | None, Project]:
        folder = self.folder(root)
        stamp = take_stamp(folder)  # first, so that an edit during the read breaks it
        return stamp, read_project(folder)


def resolve_root(path: str, must_exist: bool = True) -> str:
    """A `projectRoot` as it is stored."""
    if "\0" in path or not os.path.isabs(path):
        raise invalid("projectRoot must be an absolute path.")
    root = os.path.realpath(path)
    if not root.isprintable() and root != path:
        raise invalid("projectRoot leads to a folder whose name is not printable UTF-8.")
    if must_exist and not os.path.isdir(root):
        raise invalid("projectRoot must be a folder that exists.")
    return root


def require_root(root: str) -> None:
    if not os.path.isdir(root):
        raise Refusal(400, "project_missing", "The Session's projectRoot is no longer a folder: restore it.")
