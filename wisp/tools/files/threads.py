"""How the file tools use worker threads.

They take none from anyio's default limiter, which the audit and the store depend on. A cancel does not
wait for the disk: the call ends at once, and its thread is left to finish alone.

Writes get a thread each. Searches (`fs_list`, `fs_glob`, and `fs_read` looking for its line) cannot, because
they keep the CPU busy for seconds, and a few such threads hold the GIL so much that the event loop hardly
runs. So a search is a generator that runs for a short time slice, and only one slice runs at a time.

The slices are scheduled round-robin, by two first-come-first-served locks. A search takes its Run's lock
before it queues for the lock that all searches share, so a Run has one place in that queue however many
searches it has started. A small search therefore waits for one slice of each other Run, and a large one
gets its Run's equal share however many small ones arrive.
"""

import math
import threading
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

import anyio
from anyio.to_thread import run_sync

from wisp import log
from wisp.concurrency.threads import run_abandonable
from wisp.system.nofollow import AtomicWrite

T = TypeVar("T")

Pausable = Generator[None, None, T]  # blocking work, which yields wherever it may be paused

CLEANUP_SECONDS = 0.5
SLICE_SECONDS = 0.002
STALL_SECONDS = 0.1  # a slice that takes this long is waiting for a disk, and must not hold up the others

_READS_AND_WRITES = anyio.CapacityLimiter(40)  # each may hold a whole file in memory
_UNLIMITED = anyio.CapacityLimiter(math.inf)
_SEARCH_LOCK = anyio.Lock(fast_acquire=True)
_run_locks: WeakValueDictionary[str | None, anyio.Lock] = WeakValueDictionary()


async def run_read(read: Callable[[], T]) -> T:
    return await run_abandonable(read, limiter=_READS_AND_WRITES)


async def run_write(write: Callable[[AtomicWrite], T]) -> T:
    """Once this has raised a cancellation, the thread that is left behind can no longer change anything."""
    atomic = AtomicWrite()
    try:
        return await run_abandonable(write, atomic, limiter=_READS_AND_WRITES)
    except anyio.get_cancelled_exc_class():
        with anyio.CancelScope(shield=True):
            await run_sync(atomic.cancel, limiter=_UNLIMITED)
            # A disk that hangs in fsync may hang in unlink too. The file then goes when the disk is back.
            with anyio.move_on_after(CLEANUP_SECONDS):
                await run_abandonable(atomic.remove_temp_file, limiter=_UNLIMITED)
        raise


async def run_search(work: Pausable[T]) -> T:
    """Run `work` to the end, in slices. Return what it returns, and raise what it raises."""
    search = _Search(work)
    run_lock = _run_locks.setdefault(log.run_id.get(), anyio.Lock(fast_acquire=True))
    try:
        while not search.done:
            async with run_lock, _SEARCH_LOCK:
                with anyio.move_on_after(STALL_SECONDS) as stall:
                    await run_abandonable(search.run_slice, limiter=_UNLIMITED)
            if stall.cancelled_caught:
                await run_abandonable(search.wait_for_slice, limiter=_UNLIMITED)
        if search.error:
            raise search.error
        return search.result
    finally:
        search.close()


class _Search(Generic[T]):
    """Keeps the outcome, which would be lost with the thread's result when a stalled slice is abandoned."""

    result: T

    def __init__(self, work: Pausable[T]) -> None:
        self._work = work
        self._running = threading.Lock()
        self._closed = False
        self.done = False
        self.error: Exception | None = None

    def run_slice(self) -> None:
        with self._running:
            deadline = time.monotonic() + SLICE_SECONDS
            try:
                next(self._work)
                while time.monotonic() < deadline:
                    next(self._work)
                return
            except StopIteration as end:
                self.result = end.value
            except Exception as error:
                self.error = error
            finally:
                if self._closed:
                    self.close()
            self.done = True

    def close(self) -> None:
        """Release the files that the work holds open."""
        self._closed = True
        with suppress(ValueError):  # a thread is running it, and closes it at the end of that slice
            self._work.close()

    def wait_for_slice(self) -> None:
        with self._running:
            pass
