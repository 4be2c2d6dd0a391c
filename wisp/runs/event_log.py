"""A Run's events, in bounded memory. Readers are cursors into the log, so a slow one holds nothing back.

All events share one sequence of ids, so an id is the same place in the Run whatever a reader includes.
What only some readers ask for is kept in lanes with bounds of their own. A command that prints without end
can thus push out its earlier output, and nothing else.
"""

import heapq
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple
from weakref import WeakValueDictionary

import anyio

from wisp.http import sse
from wisp.records.runs import Run
from wisp.runs import events
from wisp.runs.events import Event, Lane
from wisp.store.calls import CallTable
from wisp.text import jsontext

MAX_LOG_BYTES = 4 * 2**20
MAX_DETAIL_BYTES = 2**20  # in each lane but the plain one
KEEP_ALIVE_SECONDS = 15
# The final event's id when a crash has lost the count: above any that was given out.
ID_AFTER_CRASH = 2_000_000_000
_BATCH_BYTES = 2**16
_LANES_OF = {"content": (Lane.CALLS, Lane.OUTPUT), Lane.REASONING.value: (Lane.REASONING,)}


class _Ring:
    """The latest events of one lane, encoded."""

    def __init__(self) -> None:
        self.size = 0
        self.last_dropped = 0  # an id
        self._ids: deque[int] = deque()
        self._events: deque[bytes] = deque()

    def append(self, event_id: int, encoded: bytes) -> None:
        self._ids.append(event_id)
        self._events.append(encoded)
        self.size += len(encoded)

    def shrink_to(self, size: int) -> None:
        while self.size > size:
            self.last_dropped = self._ids.popleft()
            self.size -= len(self._events.popleft())

    def after(self, event_id: int) -> Iterator[tuple[int, bytes]]:
        ids = self._ids
        # Most readers are near the end, and no more events can follow theirs than there are ids left.
        earliest = max(0, len(ids) - (ids[-1] - event_id)) if ids else 0
        for index in range(bisect_right(ids, event_id, earliest), len(ids)):
            yield ids[index], self._events[index]


class EventLog:
    def __init__(self, first_id: int = 1) -> None:
        self.next_id = first_id
        self._plain = _Ring()
        self._plain.last_dropped = first_id - 1
        self._details = defaultdict[Lane, _Ring](_Ring)
        self._closed = False
        self._changed: anyio.Event | None = None

    @property
    def size(self) -> int:
        return self._plain.size

    @property
    def detail_size(self) -> int:
        return sum(ring.size for ring in self._details.values())

    def drop_details(self) -> None:
        for ring in self._details.values():
            ring.shrink_to(0)

    def publish(self, *published: Event) -> None:
        if self._closed:  # a commit that the disk refused may succeed after the Run has ended
            return
        for event in published:
            self._plain.shrink_to(MAX_LOG_BYTES)
            self._append(event)

    def close(self, run: Run) -> None:
        self._closed = True
        self._append(events.ended(run))

    def _append(self, event: Event) -> None:
        if event.data is not None:
            self._plain.append(self.next_id, sse.encode(event.name, event.data, self.next_id))
        if event.detail:
            ring = self._details[event.detail.lane]
            ring.shrink_to(MAX_DETAIL_BYTES)
            ring.append(self.next_id, sse.encode(event.name, event.detail.data, self.next_id))
        self.next_id += 1
        if self._changed:
            self._changed.set()
            self._changed = None

    async def follow(self, after: int, include: Collection[str] = ()) -> AsyncIterator[bytes]:
        """The stream from the event after id `after` to the final one."""
        lanes = [lane for word in _LANES_OF if word in include for lane in _LANES_OF[word]]
        told = dict.fromkeys(lanes, 0)  # the last id in each lane that a `gap` has covered
        keep_alive_at = anyio.current_time() + KEEP_ALIVE_SECONDS  # other readers' events do not put this off
        while after + 1 < self.next_id or not self._closed:
            if after + 1 < self.next_id:
                piece, after = self._gap(after, told) or self._read(after, lanes)
            else:
                self._changed = self._changed or anyio.Event()
                with anyio.CancelScope(deadline=keep_alive_at) as timeout:
                    await self._changed.wait()
                piece = sse.KEEP_ALIVE if timeout.cancelled_caught else b""
            if piece:
                yield piece
                keep_alive_at = anyio.current_time() + KEEP_ALIVE_SECONDS

    def _gap(self, after: int, told: dict[Lane, int]) -> tuple[bytes, int] | None:
        """A `gap` event and the id to go on after, if the reader has missed something that it asked for."""
        if after < self._plain.last_dropped:
            first, _ = next(self._plain.after(after), (self.next_id, b""))
            return sse.encode("gap", jsontext.dumps({"nextId": first})), first - 1
        for lane, covered in told.items():
            if max(after, covered) < (last := self._details[lane].last_dropped):
                told[lane] = last
                return sse.encode("gap", jsontext.dumps({"nextId": after + 1, "only": lane})), after
        return None

    def _read(self, after: int, lanes: Sequence[Lane]) -> tuple[bytes, int]:
        """Some events, and the id to go on after. A large one comes alone, so that readers share one copy."""
        found = self._plain.after(after)
        if lanes:  # of two forms of an event, the one with detail comes first
            detailed = [self._details[lane].after(after) for lane in lanes]
            found = iter(heapq.merge(*detailed, found, key=itemgetter(0)))
        batch: list[bytes] = []
        size = 0
        for event_id, event in found:
            if event_id == after:
                continue
            size += len(event)
            if batch and size > _BATCH_BYTES:
                return b"".join(batch), after
            batch.append(event)
            after = event_id
        return b"".join(batch), self.next_id - 1


class _Recent(NamedTuple):
    session_id: str
    log: EventLog
    size: int  # when it was added


class RecentLogs:
    """The logs of the Runs that ended or parked last, for a reader who comes a little late."""

    MAX_RUNS = 256
    MAX_BYTES = 2 * MAX_LOG_BYTES
    MAX_DETAIL_BYTES = 4 * MAX_DETAIL_BYTES

    def __init__(self, calls: CallTable) -> None:
        self._calls = calls
        self._logs: dict[str, _Recent] = {}
        self._size = 0
        self._detail_sizes: dict[str, int] = {}  # counted apart, so that details push out no log
        self._being_read: WeakValueDictionary[str, EventLog] = WeakValueDictionary()

    def get(self, run: Run) -> EventLog:
        if run.id in self._logs:
            return self._logs[run.id].log
        log = self._being_read[run.id] = self._being_read.get(run.id) or self._rebuild(run)
        return log

    def _rebuild(self, run: Run) -> EventLog:
        """From the rows: an ended Run's final event, or those of a Run's park, with the ids that they had."""
        if run.ended_at or run.joined:
            log = EventLog(run.last_event_id or ID_AFTER_CRASH)
            log.close(run)
            return log
        asked = self._calls.of_park(run)
        log = EventLog((run.last_event_id or 0) - len(asked))
        log.publish(*events.parked(run, asked))
        waits = [call.handover if call.is_handed_over else call.wait for call in asked]
        answered = [wait for wait in waits if wait and wait.event_id]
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
        if log.detail_size:
            self._detail_sizes[run.id] = log.detail_size
            while sum(self._detail_sizes.values()) > self.MAX_DETAIL_BYTES:
                oldest = next(iter(self._detail_sizes))
                self._logs[oldest].log.drop_details()
                del self._detail_sizes[oldest]

    def evict(self, session_id: str) -> None:
        for run_id in [run_id for run_id, each in self._logs.items() if each.session_id == session_id]:
            self._drop(run_id)

    def _drop(self, run_id: str) -> None:
        self._size -= self._logs.pop(run_id).size
        self._detail_sizes.pop(run_id, None)
