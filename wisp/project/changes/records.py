"""The way to each Project's record."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

from wisp.concurrency.threads import in_thread
from wisp.project.changes.record import Record, refusing_the_call
from wisp.project.folder import Folder
from wisp.project.survey import Sighting
from wisp.store.store import Store


class Records:
    def __init__(self, store: Store, max_bytes: int) -> None:
        self._store = store
        self._max_bytes = max_bytes
        self._by_id: dict[str, Record] = {}
        self._has_tidied = False

    async def of(self, root: str) -> Record:
        """A Project has none until it is first asked for. Raises StorageError."""
        while not (record_id := self._store.changes.record_of(root)):
            await self._store.changes.add_record(root)
        return self._with_id(record_id)

    def _with_id(self, record_id: str) -> Record:
        if record_id not in self._by_id:
            self._by_id[record_id] = Record(self._store, record_id, self._max_bytes)
        return self._by_id[record_id]

    async def tidy(self, root: str) -> None:
        if record_id := self._store.changes.record_of(root):
            await self._with_id(record_id).tidy()

    async def erase_hidden(self, folder: Folder) -> None:
        if record_id := self._store.changes.record_of(folder.root):
            await self._with_id(record_id).erase_hidden(folder)

    async def sweep(self) -> None:
        """Tidy those that need it, and free the memory of those that are idle."""
        # A crash may have left blobs behind in any of them.
        for record_id in await self._store.changes.untidy_records(all_of_them=not self._has_tidied):
            await self._with_id(record_id).tidy()
        self._has_tidied = True
        for record in self._by_id.values():
            if not record.was_used:
                record.unload()
            record.was_used = False


class TurnRecord(NamedTuple):
    """What a turn's tools see of the record. Each method raises ToolError if its call must not run."""

    records: Records
    folder: Folder
    turn_id: str
    warn: Callable[[str, str], None]

    @asynccontextmanager
    async def command(self) -> AsyncIterator[Sighting | None]:
        incomplete = partial(self.warn, "changes_incomplete", self.folder.root)
        async with (await self._record()).command(self.folder, self.turn_id, incomplete) as sighting:
            yield sighting

    @asynccontextmanager
    async def write(self, path: str) -> AsyncIterator[None]:
        resolved = await in_thread(self.folder.root, self.folder.resolve, path)
        async with (await self._record()).write(self.folder, self.turn_id, resolved):
            yield

    async def _record(self) -> Record:
        with refusing_the_call():
            return await self.records.of(self.folder.root)
