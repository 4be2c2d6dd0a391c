"""The one place that decides what a Service Token reaches. The owner's requests never come here.

A route is closed unless `openapi.json` opens it to one of the token's scopes. A Session or Run that is named
in the path must be within the token's reach, and any other is answered as if it did not exist. Both are
checked before the handler runs, and so before any key is replayed. Listings are narrowed by their queries.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Set
from contextlib import suppress
from functools import partial
from typing import TypeVar

import anyio

from wisp.failures import Refusal, forbidden, not_found, unauthorized
from wisp.http.router import Operation
from wisp.http.server import Deferred, Request, Response, Stream
from wisp.records.callers import OWNER, Caller, Scope
from wisp.records.clock import now
from wisp.records.runs import Run, Session, Status
from wisp.store.store import Store

T = TypeVar("T")

SECRET_PREFIX = "wisp_"


class Access:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._waits = defaultdict[str, set[anyio.CancelScope]](set)  # by token, where its open requests wait

    def authenticate(self, secret: str) -> Caller:
        if not (token := self._store.tokens.with_secret(secret)):
            if secret.startswith(SECRET_PREFIX):
                raise unauthorized("The Service Token is wrong, or has been revoked or rotated.")
            raise unauthorized(
                "The bearer token is missing or wrong; runtime.lock has a new one after each start."
            )
        if token.expires_at and now() >= token.expires_at:
            raise unauthorized("The Service Token has expired.")
        if not token.enabled:
            fix = f"wisp tokens enable {token.caller.name}"
            raise unauthorized(f"The Service Token came from a backup, and waits for the owner's `{fix}`.")
        return token.caller

    async def serve(
        self,
        token: Caller,
        operation: Operation,
        path: dict[str, str],
        request: Request,
        dispatch: Callable[[Request], Awaitable[Response | Deferred]],
    ) -> Response | Deferred:
        if not (granted := token.scopes & operation.scopes):
            needed = " or ".join(sorted(operation.scopes))
            raise forbidden(
                f"This route needs the scope {needed}." if needed else "This route is the owner's alone."
            )
        if operation.template.startswith("/v1/sessions/{id}"):
            if not (session := self._store.sessions.get(path["id"])) or not may_use(token, session):
                raise not_found("Session")
        elif operation.template.startswith("/v1/runs/{id}") and not self._reaches_run(token, granted, path):
            raise not_found("Run")

        async def piece(limit: int) -> bytes:
            return await self._until_revoked(token, partial(request.piece, limit))

        body = partial(self._until_revoked, token, request.body)
        answer = await dispatch(request._replace(body=body, piece=piece))
        if isinstance(answer, Deferred):
            return Deferred(partial(self._until_revoked, token, answer.wait))
        if isinstance(stream := answer.body, Stream):
            return answer._replace(body=stream._replace(pieces=self._pieces(token, stream.pieces)))
        return answer

    def _reaches_run(self, token: Caller, granted: Set[str], path: dict[str, str]) -> bool:
        if not (run := self._store.runs.get(path["id"])):
            return False
        if granted & {Scope.RUN, Scope.FILES} and may_read(token, run):
            return True
        return Scope.CONFIRM in granted and self.may_decide(token, run, path.get("confirmationId"))

    def may_decide(self, token: Caller, run: Run, wait_id: str | None = None) -> bool:
        session = self._store.sessions.get(run.session_id)
        if Scope.CONFIRM not in token.scopes or not session or session.project_root not in token.projects:
            return False
        # A decision may be sent again after the Run has gone on.
        awaits_a_person = run.status == Status.PARKED and not self._store.calls.has_handover(run)
        return awaits_a_person or bool(wait_id and self._store.calls.with_wait(run, wait_id))

    # Revoking. A handler is never interrupted, only what waits before or after it.

    def end_requests(self, token_id: str) -> None:
        for scope in self._waits.pop(token_id, ()):
            scope.cancel()

    async def _until_revoked(self, token: Caller, wait: Callable[[], Awaitable[T]]) -> T:
        if token.id in self._store.tokens.by_id:
            waits = self._waits[token.id]
            with anyio.CancelScope() as scope:
                waits.add(scope)
                try:
                    result = await wait()
                finally:
                    waits.discard(scope)
            if not scope.cancel_called:
                return result
        raise unauthorized("The Service Token has been revoked.")

    async def _pieces(self, token: Caller, pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        with suppress(Refusal, StopAsyncIteration):
            while True:
                yield await self._until_revoked(token, pieces.__anext__)


def may_use(caller: Caller, session: Session) -> bool:
    """A handler asks this itself of a Session that a body names."""
    return caller is OWNER or session.creator == caller.id


def may_read(caller: Caller, run: Run) -> bool:
    """Whether the caller may see what the Run says and does. Deciding on its calls is not enough."""
    return caller is OWNER or (Scope.RUN in caller.scopes and run.session_creator == caller.id)
