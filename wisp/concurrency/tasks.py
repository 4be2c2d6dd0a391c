"""Background tasks: how long to wait before trying again, and how a fault in one is kept from spreading.

An exception that leaves a task cancels its whole task group, and in the end the Runtime. So each job
in the background is started through `contain` or `supervise`.
"""

import random
import time
from collections.abc import Awaitable, Callable

import anyio

from wisp import log

Job = Callable[[], Awaitable[object]]

STEADY_SECONDS = 60  # a job that has run this long has recovered, and its earlier failures no longer count


def backoff(
    failures: int, first: float = 0.25, longest: float = 15.0, jitter: float = 0.0, factor: float = 2.0
) -> float:
    """Seconds to wait after this many failures in a row: `first`, then `factor` times as long each time.

    `jitter` is the fraction by which the wait may vary, so that callers who failed together spread out.
    """
    grown = first * factor ** min(failures - 1, 64)
    return min(grown, longest) * random.uniform(1 - jitter, 1 + jitter)


async def contain(name: str, job: Job) -> bool:
    """Run `job` once. If it raises, log that and return False."""
    try:
        await job()
    except Exception as error:
        log.error("task.crashed", error, task=name)
        return False
    return True


async def supervise(name: str, job: Job) -> None:
    """Run `job` until it returns, and start it again, after a backoff, whenever it raises."""
    failures, began = 0, time.monotonic()
    while not await contain(name, job):
        failures = 1 if time.monotonic() - began > STEADY_SECONDS else failures + 1
        await anyio.sleep(backoff(failures))
        began = time.monotonic()
