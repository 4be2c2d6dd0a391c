"""One thread that stands by for short blocking work. Handing work to it costs far less than anyio's way."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Standby:
    def __init__(self) -> None:
        self.is_free = True  # work that hangs keeps the thread, so a caller needs another way then
        self._jobs: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]]] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, daemon=True)

    async def run(self, work: Callable[[], T]) -> T:
        """Only while it `is_free`. A cancel ends the call at once, and leaves the thread to finish alone."""
        if not self._thread.is_alive():
            self._thread.start()
        self.is_free = False
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._jobs.put((work, done))
        return await done

    def _serve(self) -> None:
        while True:
            self._do(*self._jobs.get())

    def _do(self, work: Callable[[], T], done: asyncio.Future[T]) -> None:
        result, error = None, None
        try:
            result = work()
        except BaseException as raised:
            error = raised
        self.is_free = True
        with suppress(RuntimeError):  # the event loop has closed
            done.get_loop().call_soon_threadsafe(_settle, done, result, error)


def _settle(done: asyncio.Future[Any], result: object, error: BaseException | None) -> None:
    if done.cancelled():
        return
    if error:
        done.set_exception(error)
    else:
        done.set_result(result)
