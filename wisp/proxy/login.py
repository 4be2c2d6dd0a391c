"""The Account Login: which bearer token goes to the proxy, and whether a person has to get a new one.

The token is the stored login's (an API key, or an issuer's access token), or else WISP_API_KEY. A 401 from
the proxy marks it as rejected but does not erase it, since the fault may be the proxy's; the mark goes when
the proxy accepts it again. Only a logout, a new login or the issuer's refusal to refresh erases a login.
"""

import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Protocol
from weakref import WeakSet

import anyio
from anyio.abc import TaskStatus

from wisp import log
from wisp.config import Config
from wisp.failures import ConfigError, Reason, Refusal, RunFailure, StorageError, WispError, invalid
from wisp.http.client import Client
from wisp.http.connection import Origin
from wisp.oauth.client import Issuer, OAuthError, Settings
from wisp.oauth.credential import MAX_TOKEN_CHARS, Credential, StoredLogin, is_sendable
from wisp.oauth.fetch import Fetcher, IssuerUnavailable, is_secure
from wisp.oauth.refresh import REFRESH_DRAIN_SECONDS, Refresher
from wisp.oauth.sign_in import SignIn, is_redirect_uri
from wisp.text.jsontext import Json

TRIAL_SECONDS = 30  # how often one Run may try a token that the proxy has rejected

_KEY_RULE = f"must be the key alone: up to {MAX_TOKEN_CHARS} visible ASCII characters, with no space"


class Watcher(Protocol):
    def login_changed(self) -> None: ...


class Login:
    """The terms of `stored` are the proxy's origin, and None when there is no proxy."""

    def __init__(
        self,
        config: Config,
        client: Client,
        stored: StoredLogin[Origin | None],
        from_environment: Credential | None = None,
    ) -> None:
        self.watchers = WeakSet[Watcher]()  # weak, since a login outlives the channels that use it
        self._config = config
        self._origin = stored.terms
        self._stored = stored
        self._from_environment = from_environment
        self._rejected = False
        self._next_trial = 0.0
        self._on_trial: int | None = None  # the id of the task that may try the rejected token
        self._tasks = anyio.create_task_group()
        self._issuer = None if config.login_issuer is None else _issuer(config, client)
        self._sign_in = SignIn(self._tasks, "wisp login", "loginRedirectUri")
        self._refresher = Refresher(self._stored, self._tasks, self._reject)

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        """Own the tasks that refresh tokens and wait for redirects, until cancelled."""
        async with self._tasks:
            task_status.started()
            try:
                await anyio.sleep_forever()
            finally:
                self._refresher.cancel_all(after=REFRESH_DRAIN_SECONDS)

    @property
    def missing(self) -> bool:
        """Whether the state is `login_required`."""
        if self._origin is None:
            return not self._config.local_model
        return self._rejected or (self._config.require_login and self._current is None)

    @property
    def _current(self) -> Credential | None:
        # The stored login comes first, so that `wisp login` also helps when WISP_API_KEY is rejected.
        return self._own or self._from_environment

    @property
    def _own(self) -> Credential | None:
        """The stored login, unless another issuer made it: a refresh token goes to its own issuer alone."""
        stored = self._stored.credential
        return stored if stored and stored.issuer in (None, self._config.login_issuer) else None

    @property
    def _bearer(self) -> str | None:
        return self._current.token if self._current else None

    # For the channel.

    async def token(self) -> str | None:
        """The bearer to send now. Raises RunFailure if it needed a refresh that failed."""
        if self._issuer and (stored := self._own):
            with _as_run_failure():
                await self._refresher.refresh_if_due(self._issuer, stored)
        return self._bearer

    async def refused(self, token: str | None) -> bool:
        """After a 401 for `token`: refresh it if possible, and say whether there is another token to try.

        Raises RunFailure if that is unknown because the issuer cannot be reached.
        """
        stored = self._own
        # If the proxy has rejected a freshly refreshed token too, refreshing at every 401 would not help.
        if self._issuer and stored and stored.token == token and not self._rejected:
            with _as_run_failure(), suppress(OAuthError):  # the refresher has called `_reject`
                await self._refresher.refresh(self._issuer, stored)
        self.lost(token)
        return self._bearer is not None and not self._rejected

    def lost(self, token: str | None) -> None:
        """Note that the proxy rejects `token`, unless a newer one has replaced it."""
        if self._on_trial == anyio.get_current_task().id:
            self._on_trial = None
        if self._origin and token == self._bearer and not self._rejected:
            self._reject()

    def admit_trial(self) -> bool:
        """Whether the calling task, which is one Run, may see whether the rejected token works again."""
        if not self._rejected or self._current is None:
            return False
        if time.monotonic() >= self._next_trial:
            self._on_trial, self._next_trial = anyio.get_current_task().id, time.monotonic() + TRIAL_SECONDS
        return self._on_trial == anyio.get_current_task().id

    def accepted(self) -> None:
        """Note that the proxy has accepted the current token."""
        if self._rejected:
            self._changed("login.accepted")

    # For the routes.

    def status(self) -> Json:
        usable = None if self._rejected else self._current
        return {
            "loggedIn": usable is not None,
            "method": usable.method if usable else None,
            "issuer": self._config.login_issuer,
            **self._sign_in.status(),
        }

    async def use_key(self, api_key: str, is_refused: Callable[[str], Awaitable[bool]]) -> None:
        self._require_proxy()
        key = require_key(api_key)
        if await is_refused(key.token):
            raise Refusal(
                400, "login_refused", "The proxy refuses this key (HTTP 401), so the login is unchanged."
            )
        await self._switch_to(key)

    @asynccontextmanager
    async def replacing(self, key: Credential | None) -> AsyncIterator[None]:
        """Store a key that has passed a trial, and take it back if the block raises. None keeps the login."""
        if key is None:
            yield
            self.accepted()
            return
        earlier = self._stored.newest
        await self._switch_to(key)
        try:
            yield
        except WispError:
            with suppress(StorageError):  # then the key stays, and it does work at this origin
                await self._switch_to(earlier)
            raise

    async def begin(self, manual: bool) -> str:
        """Start a login at the issuer, in place of any that is pending, and give the URL to open."""
        issuer, redirect = self._require_issuer(), self._config.login_redirect_uri
        return await self._sign_in.begin(issuer, redirect, manual, lambda _, tokens: self._switch_to(tokens))

    async def complete(self, redirect_url: str) -> None:
        self._require_issuer()
        await self._sign_in.complete(redirect_url)

    async def logout(self) -> None:
        stored = self._own and self._stored.newest
        await self._switch_to(None)
        if self._issuer and stored and stored.refresh_token:
            await self._issuer.revoke(stored)

    def _require_proxy(self) -> None:
        if self._config.local_model:
            raise invalid("The embedded model needs no login.")
        if self._origin is None:
            raise invalid("There is no proxy to log in to: set proxyUrl, as `wisp use` does.")

    def _require_issuer(self) -> Issuer:
        self._require_proxy()
        if not self._issuer:
            raise invalid("apiKey is required, since no loginIssuer is configured.")
        return self._issuer

    # Changes of state.

    async def _switch_to(self, credential: Credential | None) -> None:
        """Store a new login, or None for a logout, and stop all work on earlier ones."""
        await self._stored.save(credential, self._origin)
        self._sign_in.cancel()
        self._refresher.cancel_all()
        self._changed("login.gained" if credential else "login.ended")

    def _reject(self) -> None:
        self._next_trial = time.monotonic() + TRIAL_SECONDS
        self._changed("login.lost", rejected=True)

    def _changed(self, event: str, *, rejected: bool = False) -> None:
        self._rejected = rejected
        log.info(event)
        for watcher in self.watchers:
            watcher.login_changed()


def trial_login(config: Config, client: Client, token: str | None) -> Login:
    """One that holds `token` in memory, so that a 401 in a trial marks no login that Runs use."""

    async def keep_nothing(*_: object) -> None:
        pass

    stored = StoredLogin(keep_nothing, Credential(token) if token else None, origin_of(config))
    return Login(config, client, stored)


def origin_of(config: Config) -> Origin | None:
    return Origin.of(config.proxy_url) if config.proxy_url else None


def _issuer(config: Config, client: Client) -> Issuer:
    """Raises ConfigError."""
    if not is_secure(config.login_issuer):
        raise ConfigError("loginIssuer must use https, unless it is on loopback")
    if not is_redirect_uri(config.login_redirect_uri):
        raise ConfigError("loginRedirectUri must be an http:// URL on loopback")
    settings = Settings(
        issuer_url=config.login_issuer,
        label="loginIssuer",
        client_id=config.login_client_id,
        client_secret=config.login_client_secret,
        scopes=config.login_scopes,
    )
    return Issuer(settings, Fetcher(client))


@contextmanager
def _as_run_failure() -> Iterator[None]:
    try:
        yield
    except IssuerUnavailable as error:
        raise RunFailure(Reason.NETWORK, str(error)) from None
    except OAuthError as error:
        raise RunFailure(Reason.NOT_ENTITLED, f"{error}; run `wisp login`") from None
    except WispError as error:
        raise RunFailure(Reason.INTERNAL, str(error)) from None


def require_key(api_key: str) -> Credential:
    if not (key := _parse_key(api_key)):
        raise invalid(f"apiKey {_KEY_RULE}.")
    return key


def _parse_key(text: str) -> Credential | None:
    key = text.removeprefix("\ufeff").strip()
    return Credential(key) if is_sendable(key) else None


def environment_key() -> Credential | None:
    text = os.environ.get("WISP_API_KEY", "").strip()
    key = _parse_key(text)
    if text and not key:
        raise ConfigError(f"WISP_API_KEY {_KEY_RULE}")
    return key
