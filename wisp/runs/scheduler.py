"""Decides which Run goes next. No I/O."""

from collections import Counter
from collections.abc import Callable, Container, Hashable, Sequence
from heapq import heappop, heappush
from itertools import count
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T", bound=Hashable)


class _Place(NamedTuple):
    rank: int  # its number of arrival, or its parent's
    number: int
    sender: str


class Scheduler(Generic[T]):
    """One item at a time in each lane, and `slots` lanes at once.

    Free slots go to senders in turn, and to a sender's items in order of arrival. Only the owner, who is the
    sender "", can take the last free slot while holding another. So no other sender can hold them all.

    Nothing starts in a lane while it is in `held`. The caller lets it go by entering an item as `first`.
    """

    def __init__(self, slots: int, start: Callable[[T], None], held: Container[str] = ()) -> None:
        self._held = held
        self.running: set[T] = set()
        self._slots = slots
        self._start = start
        self._lanes: dict[str, list[T]] = {}
        self._numbers = count()
        self._places: dict[T, _Place] = {}
        self._slots_held = Counter[str]()  # by sender
        # By sender, in the order of their turns: a heap of the items that have been first in their lane.
        self._ready: dict[str, list[tuple[_Place, T]]] = {}

    def lane(self, name: str) -> Sequence[T]:
        return tuple(self._lanes.get(name, ()))

    def enter(
        self, name: str, item: T, first: bool = False, sender: str = "", parent: T | None = None
    ) -> None:
        """A child has its parent's rank, so that work which has begun is finished before more begins."""
        number = next(self._numbers)
        self._places[item] = _Place(number if parent is None else self._places[parent].rank, number, sender)
        lane = self._lanes.setdefault(name, [])
        lane.insert(0 if first else len(lane), item)
        if lane[0] == item:
            self._advance(name)

    def leave(self, name: str, item: T) -> None:
        was_first = self._lanes[name][0] == item
        self._lanes[name].remove(item)
        self._free_slot(item)
        del self._places[item]
        if was_first:
            self._advance(name)

    def pause(self, item: T) -> None:
        """Give up a running item's slot. It stays first in its lane, and starts again after `resume`."""
        self._free_slot(item)
        self._fill_slots()

    def resume(self, item: T) -> None:
        self._make_ready(item)
        self._fill_slots()

    def _free_slot(self, item: T) -> None:
        if item in self.running:
            self.running.remove(item)
            self._slots_held[self._places[item].sender] -= 1

    def _advance(self, name: str) -> None:
        if not (lane := self._lanes[name]):
            del self._lanes[name]
        elif name not in self._held:
            self._make_ready(lane[0])
        self._fill_slots()

    def _make_ready(self, item: T) -> None:
        place = self._places[item]
        heappush(self._ready.setdefault(place.sender, []), (place, item))

    def _fill_slots(self) -> None:
        while free := self._slots - len(self.running):
            senders = (each for each in self._ready if free > 1 or not (each and self._slots_held[each]))
            if (sender := next(senders, None)) is None:
                return
            heap = self._ready[sender]
            _, item = heappop(heap)
            may_start = item in self._places and item not in self.running  # it may have left meanwhile
            if may_start or not heap:
                del self._ready[sender]
            if may_start:
                if heap:
                    self._ready[sender] = heap
                self.running.add(item)
                self._slots_held[sender] += 1
                self._start(item)
