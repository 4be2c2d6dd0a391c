"""Blocking work that a cancel does not wait for, such as a read from a disk that may hang.

A thread cannot be interrupted. A cancel ends the call at once, and leaves the thread to finish alone. It
keeps its place in its limiter until then, so a disk that never answers holds a fixed number of threads,
however often it is asked.

Each Project has a limiter of its own, so one on a dead mount holds up no other. None of these is anyio's
default limiter, which the audit and the store depend on. One more thread stands by for the look at a Project
that every Run begins with, and is used whenever it is free.
"""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, TypeVarTuple, cast
from weakref import WeakValueDictionary

import anyio
from anyio.to_thread import run_sync

from wisp.concurrency.standby import Standby

T = TypeVar("T")
Args = TypeVarTuple("Args")

THREADS_PER_PROJECT = 16
SEARCHES_PER_PROJECT = 2  # a search keeps the CPU busy, and takes the GIL from the event loop
CLEANUP_SECONDS = 2

UNLIMITED = anyio.CapacityLimiter(math.inf)  # for cleaning up, which must not queue behind what has hung
_SHARED = anyio.CapacityLimiter(40)
_project_limiters: WeakValueDictionary[str, anyio.CapacityLimiter] = WeakValueDictionary()
_search_limiters: WeakValueDictionary[str, anyio.CapacityLimiter] = WeakValueDictionary()
_looks: "WeakValueDictionary[object, _Look]" = WeakValueDictionary()
_standby = Standby()


async def in_thread(root: str, work: Callable[[*Args], T], *args: *Args) -> T:
    """Run `work`, which looks at the disk of the Project at `root`, in one of that Project's threads."""
    limiter = _project_limiters.setdefault(root, anyio.CapacityLimiter(THREADS_PER_PROJECT))
    return await run_abandonable(work, *args, limiter=limiter)


@dataclass
class _Look:
    begun: int = 0  # how many times
    ended: int = 0  # which of those gave `result`
    result: Any = None
    under_way: anyio.Event | None = None


async def shared_look(root: str, work: Callable[[*Args], T], *args: *Args) -> T:
    """As `in_thread`, for work that only reads. Callers that ask while it is under way share the next one.

    So each gets a result that is no older than its request, and a busy Project is not read once for each.
    """
    look = _looks.setdefault((work, args), _Look())
    begun_before = look.begun
    while look.ended <= begun_before:
        if look.under_way:
            await look.under_way.wait()
            continue
        look.begun += 1
        look.under_way = under_way = anyio.Event()
        try:
            if _standby.is_free:
                look.result = await _standby.run(partial(work, *args))
            else:
                look.result = await in_thread(root, work, *args)
            look.ended = look.begun
        finally:
            look.under_way = None
            under_way.set()
    return cast(T, look.result)


async def search_in_thread(root: str, work: Callable[[*Args], T], *args: *Args) -> T:
    """As `in_thread`, for work that may take seconds. It calls `anyio.from_thread.check_cancelled` often."""
    async with _search_limiters.setdefault(root, anyio.CapacityLimiter(SEARCHES_PER_PROJECT)):
        return await in_thread(root, work, *args)


async def run_abandonable(
    work: Callable[[*Args], T], *args: *Args, limiter: anyio.CapacityLimiter = _SHARED
) -> T:
    """For work that looks at no Project, or that brings a limiter of its own."""
    return await run_sync(work, *args, abandon_on_cancel=True, limiter=limiter)


async def clean_up(step: Callable[[], Awaitable[T]]) -> T:
    """Take a step that is safe to repeat, after a cancel too. The cancel waits CLEANUP_SECONDS at most."""
    try:
        return await step()
    except anyio.get_cancelled_exc_class():
        with anyio.move_on_after(CLEANUP_SECONDS, shield=True):
            await step()
        raise
