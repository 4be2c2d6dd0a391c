"""Processes for work that may never end, such as a regular expression that backtracks.

A thread could not be stopped, and would hold the GIL. A process can be killed. But it takes far longer to
start than most jobs take, so one that has finished its job is kept a while for the next.

A worker has one owner for life, so nothing that a job leaves in its memory can reach another caller. Each
owner also has a queue of its own, so one's slow jobs keep nobody else waiting.
"""

import json
import time
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from subprocess import DEVNULL, PIPE
from typing import Any
from weakref import WeakValueDictionary

import anyio

from wisp.system import process

WORKERS_PER_OWNER = 4
MAX_IDLE = 8  # of all owners together
IDLE_SECONDS = 60

_Key = tuple[str, Hashable]  # a module, and an owner

_limiters: WeakValueDictionary[_Key, anyio.CapacityLimiter] = WeakValueDictionary()
_idle: list["Worker"] = []  # the one that has waited longest is first


@dataclass(eq=False)
class Worker:
    key: _Key
    child: process.Child
    stack: AsyncExitStack  # closing it kills the process
    is_mid_job: bool = False
    idle_since: float = 0.0

    async def run(self, job: object, on_answer: Callable[[Any], None]) -> bool:
        """False if the process died before it had finished."""
        assert self.child.stdin and self.child.stdout
        self.is_mid_job = True
        with suppress(anyio.BrokenResourceError, ConnectionError):
            await self.child.stdin.send(json.dumps(job).encode() + b"\n")
            unfinished = b""
            async for chunk in self.child.stdout:
                *lines, unfinished = (unfinished + chunk).split(b"\n")
                for line in lines:
                    if not line:
                        self.is_mid_job = False
                        return True
                    on_answer(json.loads(line))
        return False

    async def end(self) -> None:
        await self.stack.aclose()


@asynccontextmanager
async def borrow(module: str, owner: Hashable) -> AsyncIterator[Worker]:
    """A process that runs `module`. It is killed if the block ends in the middle of a job.

    Raises OSError if none can be started.
    """
    key = module, owner
    async with _limiters.setdefault(key, anyio.CapacityLimiter(WORKERS_PER_OWNER)):
        worker = await _take_idle(key) or await _start(key)
        try:
            yield worker
        finally:
            await (worker.end() if worker.is_mid_job else _keep(worker))


async def end_idle() -> None:
    """A background job, which ends each worker that has had nothing to do for IDLE_SECONDS."""
    try:
        while True:
            waited = time.monotonic() - _idle[0].idle_since if _idle else 0
            if waited < IDLE_SECONDS:
                await anyio.sleep(IDLE_SECONDS - waited)
            else:
                await _idle.pop(0).end()
    finally:
        while _idle:
            await _idle.pop().end()


async def _take_idle(key: _Key) -> Worker | None:
    """The one that was used last, so that those which a burst has left over grow old."""
    while worker := next((each for each in reversed(_idle) if each.key == key), None):
        _idle.remove(worker)
        if worker.child.returncode is None:
            return worker
        await worker.end()
    return None


async def _start(key: _Key) -> Worker:
    stack, argv = AsyncExitStack(), process.python(key[0])
    spawning = process.spawn(argv, env=process.python_environment(), stdin=PIPE, stderr=DEVNULL)
    return Worker(key, await stack.enter_async_context(spawning), stack)


async def _keep(worker: Worker) -> None:
    worker.idle_since = time.monotonic()
    _idle.append(worker)
    if len(_idle) > MAX_IDLE:
        await _idle.pop(0).end()
