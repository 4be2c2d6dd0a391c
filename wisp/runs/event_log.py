"""A Run's events: one bounded log. Readers are cursors into it, so a slow one holds nothing back."""

from collections import deque
from collections.abc import AsyncIterator
from typing import NamedTuple
from weakref import WeakValueDictionary

import anyio

from wisp.http import sse
from wisp.records.runs import Run
from wisp.runs import events
from wisp.runs.events import Event
from wisp.store.calls import CallTable
from wisp.text import jsontext

MAX_LOG_BYTES = 4 * 2**20
KEEP_ALIVE_SECONDS = 15
# The final event's id when a crash has lost the count: above any that was given out.
ID_AFTER_CRASH = 2_000_000_000
_BATCH_BYTES = 2**16


class EventLog:
    def __init__(self, first_id: int = 1) -> None:
        self.size = 0
        self.next_id = first_id
        self._events: deque[bytes] = deque()
        self._closed = False
        self._changed: anyio.Event | None = None

    def publish(self, *published: Event) -> None:
        if self._closed:  # a commit that the disk refused may succeed after the Run has ended
            return
        for event in published:
            while self.size > MAX_LOG_BYTES:
                self.size -= len(self._events.popleft())
            self._append(event)

    def close(self, run: Run) -> None:
        self._closed = True
        self._append(events.ended(run))

    def _append(self, event: Event) -> None:
        self._events.append(encoded := sse.encode(event.name, event.data, self.next_id))
        self.size += len(encoded)
        self.next_id += 1
        if self._changed:
            self._changed.set()
            self._changed = None

    async def follow(self, after: int) -> AsyncIterator[bytes]:
        """The stream from the event after id `after` to the final one."""
        while after + 1 < self.next_id or not self._closed:
            if after + 1 < self.next_id:
                batch, after = self._read(after)
                yield batch
                continue
            self._changed = self._changed or anyio.Event()
            with anyio.move_on_after(KEEP_ALIVE_SECONDS) as timeout:
                await self._changed.wait()
            if timeout.cancelled_caught:
                yield sse.KEEP_ALIVE

    def _read(self, after: int) -> tuple[bytes, int]:
        """Some events and the id of the last. A large one comes alone, so that its readers share one copy."""
        first = self.next_id - len(self._events)
        if after + 1 < first:
            return sse.encode("gap", jsontext.dumps({"nextId": first})), first - 1
        batch: list[bytes] = []
        size = 0
        for index in range(after + 1 - first, len(self._events)):
            size += len(event := self._events[index])
            if batch and size > _BATCH_BYTES:
                break
            batch.append(event)
        return b"".join(batch), after + len(batch)


class _Recent(NamedTuple):
    session_id: str
    log: EventLog
    size: int  # when it was added


class RecentLogs:
    """The logs of the Runs that ended or parked last, for a reader who comes a little late."""

    MAX_RUNS = 256
    MAX_BYTES = 2 * MAX_LOG_BYTES

    def __init__(self, calls: CallTable) -> None:
        self._calls = calls
        self._logs: dict[str, _Recent] = {}
        self._size = 0
        self._being_read: WeakValueDictionary[str, EventLog] = WeakValueDictionary()

    def get(self, run: Run) -> EventLog:
        if run.id in self._logs:
            return self._logs[run.id].log
        log = self._being_read[run.id] = self._being_read.get(run.id) or self._rebuild(run)
        return log

    def _rebuild(self, run: Run) -> EventLog:
        """From the rows: an ended Run's final event, or those of a Run's park, with the ids that they had."""
        if run.ended_at:
            log = EventLog(run.last_event_id or ID_AFTER_CRASH)
            log.close(run)
            return log
        asked = self._calls.of_park(run)
        log = EventLog((run.last_event_id or 0) - len(asked))
        log.publish(*events.parked(run, asked))
        answered = [call.wait for call in asked if call.wait and call.wait.answer]
        log.publish(*map(events.wait_ended, sorted(answered, key=lambda wait: wait.event_id)))
        return log

    def take(self, run: Run) -> EventLog:
        """The log of a parked Run that goes on. Its readers stay with it."""
        log = self.get(run)
        if run.id in self._logs:
            self._drop(run.id)
        return log

    def add(self, run: Run, log: EventLog) -> None:
        if not run.ended_at:
            self._being_read[run.id] = log
        if log.size > self.MAX_BYTES:
            return
        self._logs[run.id] = _Recent(run.session_id, log, log.size)
        self._size += log.size
        while len(self._logs) > self.MAX_RUNS or self._size > self.MAX_BYTES:
            self._drop(next(iter(self._logs)))

    def evict(self, session_id: str) -> None:
        for run_id in [run_id for run_id, each in self._logs.items() if each.session_id == session_id]:
            self._drop(run_id)

    def _drop(self, run_id: str) -> None:
        self._size -= self._logs.pop(run_id).size
