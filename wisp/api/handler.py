"""What a handler is given, and how it answers with a list."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from anyio.abc import TaskGroup

from wisp.api.access import Access
from wisp.api.updates import Updates
from wisp.config import Config
from wisp.connectors.registry import Connectors
from wisp.http.router import Operation
from wisp.http.server import Response, json_response
from wisp.project.projects import Projects
from wisp.proxy.channel import Channel
from wisp.proxy.channels import Channels
from wisp.proxy.login import Login
from wisp.proxy.switch import Switcher
from wisp.records.callers import Caller
from wisp.runs.executor import Executor
from wisp.runs.sessions import Sessions
from wisp.runs.start import Starter
from wisp.runs.stop import Stopper
from wisp.runs.waits import Waits
from wisp.store.database import Page
from wisp.store.store import Store
from wisp.text.jsontext import Json
from wisp.tools.registry import ToolRegistry


class Parts(NamedTuple):
    """The parts of the Runtime that handlers work with."""

    config: Config  # as at the start: the model's settings of today are in `channel.config`
    kind: str
    document: Json
    store: Store
    sessions: Sessions
    starter: Starter
    executor: Executor
    waits: Waits
    stopper: Stopper
    channels: Channels
    switcher: Switcher
    connectors: Connectors
    projects: Projects
    tools: ToolRegistry
    updates: Updates
    access: Access
    tasks: TaskGroup  # for what goes on after its request is answered

    @property
    def channel(self) -> Channel:
        """To look at. A handler that sends through it takes a lease from `channels`."""
        return self.channels.current

    @property
    def login(self) -> Login:
        return self.channel.login


class Call(NamedTuple):
    """One request to the API, as its handler sees it."""

    caller: Caller
    operation: Operation
    path: dict[str, str]
    query: Json
    headers: dict[str, str]
    unchecked_body: Any
    remote: bool  # it came through the remote listener
    piece: Callable[[int], Awaitable[bytes]]  # for a body that is not JSON: see `Request`

    def body(self) -> Json:
        return self.operation.check_body(self.unchecked_body)

    def page(self, descending: bool = True) -> Page:
        cursor = int(self.query["cursor"]) if "cursor" in self.query else None
        return Page(self.query["limit"], cursor, descending)


def listing(plural: str, rows: Sequence[object], cursor: object, **more: object) -> Response:
    return json_response({plural: rows, "nextCursor": None if cursor is None else str(cursor), **more})


def listing_by(key: str, call: Call, plural: str, rows: Sequence[Json], **more: object) -> Response:
    """A page of rows that are held in memory. The cursor is the last row's `key`."""
    rest = sorted((row for row in rows if row[key] > call.query.get("cursor", "")), key=lambda row: row[key])
    page = rest[: call.query["limit"]]
    return listing(plural, page, page[-1][key] if len(rest) > len(page) else None, **more)
