"""Projects as this Runtime's config confines them, read off the event loop."""

import os

import anyio

from wisp.config import Config
from wisp.failures import Refusal, invalid
from wisp.project import Project, is_bare, read_project
from wisp.project.folder import Folder


class Projects:
    def __init__(self, config: Config) -> None:
        self._private = (config.wisp_home, config.file)
        self._skill_paths = tuple(config.skill_paths)

    def folder(self, root: str) -> Folder:
        return Folder(root, self._private, self._skill_paths)

    async def read(self, root: str) -> Project:
        if is_bare(folder := self.folder(root)):
            return Project(folder)
        return await anyio.to_thread.run_sync(read_project, folder, abandon_on_cancel=True)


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
