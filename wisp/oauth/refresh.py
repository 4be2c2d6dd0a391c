"""Renewing a login's tokens.

A refresh outlasts the Run that starts it, so it works in a task of its own. A fault there is logged, and
fails that one refresh.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from typing import Any

import anyio
from anyio.abc import TaskGroup

from wisp import log
from wisp.concurrency.tasks import contain
from wisp.failures import StorageError, WispError
from wisp.oauth.client import Issuer, OAuthError
from wisp.oauth.credential import Credential, StoredLogin
from wisp.oauth.fetch import IssuerUnavailable

EARLY_REFRESH_TIMEOUT = 3  # seconds that a Run waits for a refresh while its token is still good
REFRESH_DRAIN_SECONDS = 3  # how long a stopping Runtime waits for a refresh, so as to store its result


class _Refresh:
    def __init__(self) -> None:
        # Shielded: the issuer may have retired the old refresh token already, so losing its answer would
        # lose the login. Only `Refresher.cancel_all` ends it early.
        self.scope = anyio.CancelScope(shield=True)
        self.done = anyio.Event()
        self.failure: WispError | None = None


class Refresher:
    """All who need the stored login renewed share one request to the issuer.

    A refresh fails with OAuthError if the issuer has refused the login, which is then erased, and
    `on_refused` is called. After IssuerUnavailable, or any other WispError, the login is kept.
    """

    def __init__(
        self,
        stored: StoredLogin[Any],
        tasks: TaskGroup,
        on_refused: Callable[[], None] = lambda: None,
        **log_fields: str,
    ) -> None:
        self._stored = stored
        self._tasks = tasks
        self._on_refused = on_refused
        self._log_fields = log_fields
        self._running: dict[Credential, _Refresh] = {}  # an earlier login's may not have ended yet

    async def refresh_if_due(self, issuer: Issuer, credential: Credential) -> None:
        """Does not fail if the token is still good and the issuer is merely out of reach."""
        if (now := time.time()) < credential.refresh_at:
            return
        if now < credential.expires_at:
            timeout = min(EARLY_REFRESH_TIMEOUT, (credential.expires_at - now) / 2)
            with anyio.move_on_after(timeout), suppress(IssuerUnavailable):
                await self.refresh(issuer, credential)
        else:
            await self.refresh(issuer, credential)

    async def refresh(self, issuer: Issuer, credential: Credential) -> None:
        """Join the refresh of `credential`, or start one."""
        if not issuer.can_refresh(credential):
            return
        if not (refresh := self._running.get(credential)):
            refresh = self._running[credential] = _Refresh()
            self._tasks.start_soon(self._run, refresh, issuer, credential)
        await refresh.done.wait()
        has_newer_login = self._stored.credential not in (credential, None)
        if refresh.failure and not has_newer_login:
            raise copy(refresh.failure)

    def cancel_all(self, after: float = 0) -> None:
        """Cancel the refreshes that are running, unless they end within `after` seconds."""
        for refresh in self._running.values():
            refresh.scope.deadline = anyio.current_time() + after

    async def _run(self, refresh: _Refresh, issuer: Issuer, credential: Credential) -> None:
        async def renew() -> None:
            refresh.failure = await self._renew(issuer, credential)

        with refresh.scope:
            if not await contain("login.refresh", renew):
                refresh.failure = WispError("the login could not be refreshed")
        if refresh.failure:
            log.warning("login.refresh_failed", cause=str(refresh.failure), **self._log_fields)
        del self._running[credential]
        refresh.done.set()

    async def _renew(self, issuer: Issuer, old: Credential) -> WispError | None:
        """Get new tokens and store them, or say why not, in a new error: a traceback would hold tokens."""
        try:
            new = self._stored.unsaved or await issuer.refresh(old)
            await self._stored.save_refreshed(old, new)
        except IssuerUnavailable as error:
            return IssuerUnavailable(f"the login cannot be refreshed: {error}")
        except OAuthError as error:
            if await self._stored.discard(old):
                self._on_refused()
            return OAuthError(str(error))
        except StorageError as error:
            return StorageError(f"the refreshed login cannot be stored: {error}")
        return None
