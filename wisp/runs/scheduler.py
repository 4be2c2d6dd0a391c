"""Decides which Run goes next. No I/O."""

from collections.abc import Callable, Container, Hashable, Sequence
from heapq import heappop, heappush
from itertools import count
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Scheduler(Generic[T]):
    """One item at a time in each lane, `slots` lanes at once, in order of arrival.

    Nothing starts in a lane while it is in `held`. The caller lets it go by entering an item as `first`.
    """

    def __init__(self, slots: int, start: Callable[[T], None], held: Container[str] = ()) -> None:
        self._held = held
        self.running: set[T] = set()
        self._slots = slots
        self._start = start
        self._lanes: dict[str, list[T]] = {}
        self._numbers = count()
        self._waiting: dict[T, int] = {}  # each with its number of arrival
        self._ready: list[tuple[int, T]] = []  # a heap of those that have been first in their lane

    def lane(self, name: str) -> Sequence[T]:
        return tuple(self._lanes.get(name, ()))

    def enter(self, name: str, item: T, first: bool = False) -> None:
        self._waiting[item] = next(self._numbers)
        lane = self._lanes.setdefault(name, [])
        lane.insert(0 if first else len(lane), item)
        if lane[0] == item:
            self._advance(name)

    def leave(self, name: str, item: T) -> None:
        was_first = self._lanes[name][0] == item
        self._lanes[name].remove(item)
        self._waiting.pop(item, None)
        self.running.discard(item)
        if was_first:
            self._advance(name)

    def _advance(self, name: str) -> None:
        if not (lane := self._lanes[name]):
            del self._lanes[name]
        elif name not in self._held:
            heappush(self._ready, (self._waiting[lane[0]], lane[0]))
        while self._ready and len(self.running) < self._slots:
            _, item = heappop(self._ready)
            if self._waiting.pop(item, None) is not None:  # else it has left meanwhile
                self.running.add(item)
                self._start(item)
