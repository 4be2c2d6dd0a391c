"""The way to a Project: its folder, its settings, and as much of its instructions and skills as is trusted.

Nothing here looks at a Project's disk on the event loop. Neither may a caller: see `threads.in_thread`.
"""

import os
from collections.abc import Callable

import anyio

from wisp.concurrency.threads import shared_look
from wisp.config import Config
from wisp.failures import Refusal
from wisp.project.changes.records import Records
from wisp.project.folder import Folder
from wisp.project.hiding import Globs
from wisp.project.instructions import Project, read_project
from wisp.project.roots import root_for
from wisp.project.trust import Trust
from wisp.records.callers import OWNER, Caller
from wisp.records.hosts import Host
from wisp.records.rules import ProjectSettings
from wisp.store.store import Store

START_UP_SECONDS = 2  # how long the Runtime's start waits for a Project's disk


class Projects:
    """Gives the Folder and the Project for a root, confined as the config says."""

    def __init__(
        self, config: Config, store: Store, programs: Callable[[str], tuple[str, ...]] = lambda _: ()
    ) -> None:
        """`programs` gives, for a root, the paths that Connectors' commands may name."""
        self._programs = programs
        self.trust = Trust(store.baselines)
        self.records = Records(store, config.undo_max_bytes)
        self._store = store
        self._config = config
        self._settings = store.project_settings.by_root
        self._private = (config.wisp_home, config.file)
        self._skill_paths = tuple(config.skill_paths)

    def folder(self, root: str) -> Folder:
        own = self._settings.get(root, {})
        globs = Globs(tuple(own.get("hidden", ())), tuple(own.get("revealed", ())))
        return Folder(root, self._private, self._skill_paths, globs, self._programs(root))

    def settings(self, root: str) -> ProjectSettings:
        own = self._settings.get(root, {})
        return ProjectSettings(
            bash_network=own.get("bashNetwork", self._config.bash_network),
            bash_read_only=own.get("bashReadOnly", False),
            bash_read_paths=(*self._config.bash_read_paths, *own.get("bashReadPaths", ())),
            bash_path=tuple(own.get("bashPath", ())),
            bash_repository=own.get("bashRepository") or None,
            bash_hosts=tuple(map(Host.parse, own.get("bashHosts", ()))),
            bash_package_hosts=tuple(map(Host.parse, own.get("bashPackageHosts", ()))),
            bash_registry_env=tuple(own.get("bashRegistryEnv", {}).items()),
            bash_needs_sandbox="bash_run" in own.get("preset", {}).get("tools", ()),
            memory=own.get("memory", False),
        )

    async def find(self, caller: Caller, path: str) -> Project:
        """The Project that a request names. Raises Refusal."""
        is_a_path = os.path.isabs(path) and "\0" not in path
        may_be_root = path in caller.projects or (caller is OWNER and is_a_path)
        if may_be_root and (project := await self.read(path)).exists:  # most are, and take one look
            return _usable(project)
        return await self.require(await root_for(caller, path))

    async def require(self, root: str) -> Project:
        """As `read`, but it raises Refusal if no Run could work there."""
        return _usable(await self.read(root))

    async def require_folder(self, root: str) -> None:
        if not (await self.read(root)).exists:
            raise _missing()

    async def read(self, root: str) -> Project:
        while True:
            calls_ended = self.trust.calls_ended[root]
            project = await shared_look(root, read_project, self.folder(root))
            if root in self.trust.baselines:
                return await self.trust.restrict(project)
            if calls_ended == self.trust.calls_ended[root]:  # or it may have seen what a command then undid
                return project

    async def settle_trust(self) -> None:
        """After a crash, so that the owner's next edit is not taken for a command's.

        A Project that does not answer in time keeps its baseline, and is settled when it is next read.
        """
        with anyio.move_on_after(START_UP_SECONDS):
            async with anyio.create_task_group() as tasks:
                for root in self.trust.baselines:
                    tasks.start_soon(self.trust.settle, self.folder(root))

    async def settle_records(self) -> None:
        """After a crash, find what the calls that were open have changed, before the owner changes more."""
        async with anyio.create_task_group() as tasks:
            for root in self._store.changes.roots_with_watches():
                tasks.start_soon((await self.records.of(root)).settle, self.folder(root))


def _missing() -> Refusal:
    return Refusal(
        400,
        "project_missing",
        "The Session's projectRoot is no longer a folder: restore it, or say where it is now with"
        " `wisp projects move OLD NEW`.",
    )


def _usable(project: Project) -> Project:
    if not project.exists:
        raise _missing()
    if project.unreadable:
        message = f"No Run starts without the Project's instructions. {project.unreadable}"
        raise Refusal(400, "instructions_unreadable", message)
    return project
