"""Who goes next: one at a time in each lane, a few lanes at once, first come first served. No I/O."""

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Scheduler(Generic[T]):
    def __init__(self, slots: int, start: Callable[[T], None]) -> None:
        self.running: set[T] = set()
        self._slots = slots
        self._start = start
        self._lanes: dict[str, list[T]] = {}
        self._ready: dict[T, None] = {}  # first in their lane, and waiting for a slot; a set with an order

    def lane(self, name: str) -> Sequence[T]:
        return tuple(self._lanes.get(name, ()))

    def enter(self, name: str, item: T) -> None:
        self._lanes.setdefault(name, []).append(item)
        self._advance(name)

    def leave(self, name: str, item: T) -> None:
        self._lanes[name].remove(item)
        self._ready.pop(item, None)
        self.running.discard(item)
        self._advance(name)

    def _advance(self, name: str) -> None:
        if not self._lanes[name]:
            del self._lanes[name]
        elif self._lanes[name][0] not in self.running:
            self._ready.setdefault(self._lanes[name][0])
        while self._ready and len(self.running) < self._slots:
            item = next(iter(self._ready))
            del self._ready[item]
            self.running.add(item)
            self._start(item)
