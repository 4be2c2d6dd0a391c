"""Holds a Service Token's requests to its cap on bytes in flight, and has its costly ones take turns.

A body counts while it is read and acted on, and an answer until it has been sent. A small one never counts,
because the cap on connections bounds those. Nothing is refused once it has changed anything.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from weakref import WeakValueDictionary

from wisp.http.router import Operation
from wisp.http.server import MAX_BODY_BYTES, Deferred, Request, Response
from wisp.runs.caps import Caps

# These end work or let it go on, so they are answered at every cap.
URGENT = frozenset({"cancel_run", "cancel_runs", "revoke_token", "confirm_call", "claim_call", "answer_call"})
REPLAYED = ("Idempotent-Replayed", "true")

SMALL_BYTES = 64 * 2**10
READS_AT_ONCE = 2  # of one route, by one token

# These move a piece at a time, so each counts as the same whatever its size. A diff's piece is a whole file.
_TRANSFER_BYTES = dict.fromkeys(("put_file", "get_file", "get_artifact"), 2 * 2**20) | {"get_diff": 8 * 2**20}


class RequestCaps:
    def __init__(self, caps: Caps) -> None:
        self._caps = caps
        self._turns = WeakValueDictionary[tuple[str, str], asyncio.Semaphore]()  # by token and kind

    async def serve(
        self,
        token_id: str,
        operation: Operation,
        request: Request,
        dispatch: Callable[[Request], Awaitable[Response | Deferred]],
    ) -> Response | Deferred:
        only_reads, is_urgent = request.method in ("GET", "HEAD"), operation.id in URGENT
        transfer, for_body, for_answer = (_Hold(self._caps, token_id) for _ in range(3))
        request.at_end(transfer.release)
        request.at_end(for_answer.release)

        async def read_body() -> bytes:
            body, declared = bytearray(), int(request.headers.get("content-length", 0))
            await make_room(declared if declared <= MAX_BODY_BYTES else 0)  # a larger one is about to get 413
            while piece := await request.piece(MAX_BODY_BYTES):
                body += piece
                await make_room(len(body))
            return bytes(body)

        async def make_room(size: int) -> None:
            if size > max(for_body.size, SMALL_BYTES):
                if is_urgent and not for_body.size:
                    await until_handled.enter_async_context(self._turn(token_id, "large and urgent", 1))
                for_body.resize(size, may_refuse=not is_urgent)

        def count(response: Response) -> Response:
            if isinstance(response.body, bytes) and len(response.body) > SMALL_BYTES:
                changed_nothing = only_reads or REPLAYED in response.headers
                for_answer.resize(len(response.body), may_refuse=changed_nothing)
            return response

        async def count_later(wait: Callable[[], Awaitable[Response]]) -> Response:
            return count(await wait())

        async with AsyncExitStack() as until_handled:
            until_handled.callback(for_body.release)
            if operation.id in _TRANSFER_BYTES:
                transfer.resize(_TRANSFER_BYTES[operation.id], may_refuse=True)
            if only_reads and operation.id != "list_skills":  # whose requests share one look at the disk
                await until_handled.enter_async_context(self._turn(token_id, operation.id, READS_AT_ONCE))
                await asyncio.sleep(0)  # or reads that never wait would all run before anybody else's turn
            answer = await dispatch(request._replace(body=read_body))
        return Deferred(partial(count_later, answer.wait)) if isinstance(answer, Deferred) else count(answer)

    def _turn(self, token_id: str, kind: str, at_once: int) -> asyncio.Semaphore:
        return self._turns.setdefault((token_id, kind), asyncio.Semaphore(at_once))


class _Hold:
    """Some of a token's bytes in flight."""

    def __init__(self, caps: Caps, token_id: str) -> None:
        self.size = 0
        self._caps = caps
        self._token_id = token_id

    def resize(self, size: int, may_refuse: bool) -> None:
        if may_refuse:
            self._caps.check_room(self._token_id, size, besides=self.size)
        self._caps.add_bytes(self._token_id, size - self.size)
        self.size = size

    def release(self) -> None:
        self.resize(0, may_refuse=False)
