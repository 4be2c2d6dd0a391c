"""Blocking work that a cancel does not wait for, such as a read from a disk that may hang."""

import math
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import anyio
from anyio.to_thread import run_sync

T = TypeVar("T")
Args = TypeVarTuple("Args")

_SHARED = anyio.CapacityLimiter(40)  # not anyio's default limiter, which the audit and the store depend on
_UNLIMITED = anyio.CapacityLimiter(math.inf)


async def run_abandonable(
    work: Callable[[*Args], T], *args: *Args, limiter: anyio.CapacityLimiter = _SHARED
) -> T:
    """Run `work` in a thread. A cancel ends this call at once, and leaves the thread to finish alone.

    The caller holds the limiter's token, so a cancel frees it. From anyio 4.17 on, `run_sync` would leave
    it with the thread, and one hung disk could then take every token until it is back.
    """
    async with limiter:
        return await run_sync(work, *args, abandon_on_cancel=True, limiter=_UNLIMITED)
