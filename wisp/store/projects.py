"""What is kept about each Project. There is little, and every Run needs it, so a copy stays in memory."""

import json

import anyio

from wisp.store.database import Change, Database
from wisp.text.jsontext import Json, dumps


class ProjectTable:
    """One JSON object for each Project that has any."""

    def __init__(self, database: Database, table: str) -> None:
        self._db = database
        self._table = table
        self.changing = anyio.Lock()  # for a caller that reads a document in order to change it
        self.by_root: dict[str, Json] = {}
        self.reload()

    def reload(self) -> None:
        """For a caller that has committed a change to the table."""
        rows = self._db.rows(f"SELECT project_root, document FROM {self._table}")
        self.by_root.clear()
        self.by_root.update((root, json.loads(document)) for root, document in rows)

    def change(self, root: str, document: Json) -> Change:
        return f"INSERT OR REPLACE INTO {self._table} VALUES (?, ?)", (root, dumps(document))

    async def put(self, root: str, document: Json) -> None:
        await self._db.write(self.change(root, document))
        self.by_root[root] = document

    async def delete(self, root: str) -> None:
        await self._db.write((f"DELETE FROM {self._table} WHERE project_root = ?", (root,)))
        self.by_root.pop(root, None)
