"""What a turn's tools hold while they change files, so that the changes are recorded and marked."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple

from wisp.concurrency.threads import in_thread
from wisp.project.changes.record import Findings, Record, refusing_the_call
from wisp.project.changes.records import Records
from wisp.project.folder import Folder
from wisp.project.survey import Sighting
from wisp.project.taint import SessionTaint


class TurnRecord(NamedTuple):
    """Each method raises ToolError if its call must not run."""

    records: Records
    taint: SessionTaint
    folder: Folder
    turn_id: str
    warn: Callable[[str, str], None]

    @asynccontextmanager
    async def command(self, *, read_only: bool) -> AsyncIterator[Sighting | None]:
        await self.taint.add_from_any_file()
        if read_only:
            async with self.taint.reading_anything():
                yield None
            return
        record, findings = await self._record(), Findings()
        try:
            async with (
                self.taint.writing("", findings),
                self.taint.reading_anything(),
                record.command(self.folder, self.turn_id, findings) as sighting,
            ):
                yield sighting
        finally:
            if not findings.is_whole:
                self.warn("changes_incomplete", self.folder.root)

    @asynccontextmanager
    async def write(self, path: str) -> AsyncIterator[None]:
        resolved = await in_thread(self.folder.root, self.folder.resolve, path)
        record, findings = await self._record(), Findings()
        async with (
            self.taint.writing(resolved, findings),
            record.write(self.folder, self.turn_id, resolved, findings),
        ):
            yield

    async def _record(self) -> Record:
        with refusing_the_call():
            return await self.records.of(self.folder.root)
