"""The way to each Project's record."""

from wisp.project.changes.record import Record
from wisp.project.folder import Folder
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
