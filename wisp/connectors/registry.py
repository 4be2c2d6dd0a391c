"""The home's Connectors: the list, and the servers that are in use."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import anyio
from anyio.abc import TaskGroup, TaskStatus

from wisp.concurrency.threads import in_thread
from wisp.config import Config
from wisp.connectors.auth import ConnectorLogin
from wisp.connectors.connector import Connector, Program
from wisp.connectors.migration import migrated
from wisp.connectors.server import McpServer
from wisp.connectors.translate import RemoteTool
from wisp.failures import Refusal, StorageError, invalid, not_found
from wisp.http.client import Client
from wisp.records.model import ToolSpec
from wisp.records.moves import Move, is_under
from wisp.store.secrets import SecretFile
from wisp.system.paths import resolved
from wisp.text.jsontext import Json

_FILE = "connectors.json"


class Connectors:
    _tasks: TaskGroup

    def __init__(self, config: Config, client: Client) -> None:
        self._client = client
        self._call_timeout = config.connector_timeout_ms / 1000
        self._file = SecretFile(config.wisp_home, _FILE)
        self._changing = anyio.Lock()
        self._servers: dict[str, McpServer] = {}
        self._logins: dict[str, ConnectorLogin] = {}
        try:
            stored = self._file.read().get("connectors", [])
            current = [migrated(each) for each in stored]
            self._is_outdated = current != stored
            self.by_name = {connector.name: connector for connector in map(Connector.from_json, current)}
        except (Refusal, LookupError, TypeError, AttributeError):
            raise self._file.damaged() from None

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        """Own the servers' tasks. Cancelling this stops every server."""
        if self._is_outdated:
            with suppress(StorageError):  # it is replaced whole or not at all, and the next start retries
                await self._commit(self.by_name)
        async with anyio.create_task_group() as self._tasks:
            task_status.started()
            await anyio.sleep_forever()

    async def tools_for(self, project_root: str) -> tuple[list[RemoteTool], list[str]]:
        """The tools that a Run in this Project gets, and the names of its Connectors that are down."""
        names = sorted(name for name, each in self.by_name.items() if project_root in each.projects)
        # Every server is asked before any is waited for, so that they start concurrently.
        listings = [(name, self._server(name).request_listing()) for name in names]
        tools: list[RemoteTool] = []
        down: list[str] = []
        for name, listing in listings:
            if (offered := await listing.tools()) is None:
                down.append(name)
            else:
                tools += offered
        return tools, down

    def program_paths(self, project_root: str) -> tuple[str, ...]:
        """What the commands of this Project's Connectors may name, and what any other's may name in it."""
        return tuple(
            path
            for each in self.by_name.values()
            if isinstance(each.target, Program)
            for path in each.target.paths()
            if project_root in each.projects or is_under(path, project_root)
        )

    def is_enabled(self, name: str, project_root: str) -> bool:
        return name in self.by_name and project_root in self.by_name[name].projects

    async def tools(self, name: str) -> Sequence[ToolSpec]:
        server = self._server(name)
        if (offered := await server.request_listing().tools(for_operator=True)) is None:
            raise Refusal(502, "connector_unavailable", f"The Connector {name} is down: {server.error}.")
        return offered

    def views(self) -> list[Json]:
        return [self._view(name) for name in sorted(self.by_name)]

    def view(self, name: str) -> Json:
        server = self._servers.get(name)
        return self._view(name) | {"stderr": server.stderr.text() if server else ""}

    def login(self, name: str) -> ConnectorLogin:
        async def save(document: Json | None) -> None:
            async with self._changing:
                if self._logins.get(name) is not login:
                    raise StorageError("the Connector was changed or removed meanwhile")
                await self._commit(self.by_name | {name: replace(self.by_name[name], login=document)})

        if (url := (connector := self._find(name)).url) is None:
            raise invalid("Only a Connector with a url has a login.")
        if name not in self._logins:
            self._logins[name] = ConnectorLogin(name, url, connector.login, save, self._client, self._tasks)
            self._tasks.start_soon(self._logins[name].run)
        login = self._logins[name]
        return login

    async def add(self, body: Json) -> Json:
        connector = Connector.from_json(body | await _resolved(body, known=[]))
        async with self._changing:
            if connector.name in self.by_name:
                raise invalid("name is in use by another Connector")
            await self._commit(self.by_name | {connector.name: connector})
            return self._view(connector.name)

    async def update(self, name: str, body: Json) -> Json:
        body = body | await _resolved(body, known=self._find(name).projects)  # a disk may hang: hold no lock
        async with self._changing:
            old = self._find(name)
            fields = old.to_json()
            changes_transport = ("url" if "command" in fields else "command") in body
            if changes_transport:
                fields = {"projects": old.projects}
            fields |= body | {"name": name}
            new = Connector.from_json(fields)
            if "headers" not in body and new.origin != old.origin:  # credentials must not follow the URL
                fields.pop("headers", None)
                new = Connector.from_json(fields)
            new = replace(new, login=old.login if new.url == old.url else None)  # a token is for one URL
            await self._commit(self.by_name | {name: new})
            return self._view(name)

    async def remove(self, name: str) -> None:
        async with self._changing:
            gone = self._find(name)
            await self._commit({key: each for key, each in self.by_name.items() if each is not gone})

    async def move(self, move: Move) -> None:
        async with self._changing:
            if (moved := {name: each.after(move) for name, each in self.by_name.items()}) != self.by_name:
                try:
                    await self._commit(moved)
                except StorageError as error:
                    advice = f"All but the Connectors have moved, because {error}. Repeat the move to end it."
                    raise Refusal(507, "storage_failed", advice) from None

    async def _commit(self, connectors: dict[str, Connector]) -> None:
        """Store the list, then use it, and stop each server whose Connector is gone or has a new target."""
        with anyio.CancelScope(shield=True):
            await self._file.write({"connectors": [each.to_json() for each in connectors.values()]})
            self.by_name = connectors
            # Unlisted before any await, so that a server at a new URL cannot be given the old login.
            urls = {name: each.url for name, each in connectors.items()}
            ended = [
                self._logins.pop(name) for name, each in [*self._logins.items()] if each.url != urls.get(name)
            ]
            for name, server in list(self._servers.items()):
                if name not in connectors or connectors[name].target != server.target:
                    await server.stop()  # before it is unlisted, or a Run could start a second one beside it
                    del self._servers[name]
            for login in ended:
                login.close()

    def _find(self, name: str) -> Connector:
        if name not in self.by_name:
            raise not_found("Connector")
        return self.by_name[name]

    def _view(self, name: str) -> Json:
        view, server = self._find(name).view(), self._servers.get(name)
        view["loginRequired"] = name in self._logins and self._logins[name].required
        return view | {"status": server.status if server else "idle", "error": server and server.error}

    def _server(self, name: str) -> McpServer:
        connector = self._find(name)
        if name not in self._servers:
            login = self.login(name) if connector.url else None
            self._servers[name] = McpServer(name, connector.target, self._client, self._call_timeout, login)
            self._tasks.start_soon(self._servers[name].run)
        return self._servers[name]


async def _resolved(body: Json, known: list[str]) -> Json:
    """The body's `projects` as real paths. A `known` root may stay even if its folder has gone."""

    def resolve(index: int, root: str) -> str:
        if root in known:
            return root
        if not (os.path.isabs(root) and os.path.isdir(root)):
            raise invalid(f"projects[{index}] must be an absolute path to an existing folder")
        return resolved(root)

    if "projects" not in body:
        return {}
    roots = [await in_thread(root, resolve, index, root) for index, root in enumerate(body["projects"])]
    return {"projects": list(dict.fromkeys(roots))}
