"""The Account Login: which bearer goes to the proxy, and whether a person has to get a new one."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import anyio
from anyio.abc import TaskGroup, TaskStatus

from wisp import log
from wisp.config import Config, is_loopback
from wisp.failures import ConfigError, Reason, RunFailure, StorageError, invalid
from wisp.http.client import Client, Origin
from wisp.jsontext import Json
from wisp.proxy.login.credential import MAX_TOKEN_CHARS, Credential, is_protected, is_sendable
from wisp.store.secrets import SecretFile

if TYPE_CHECKING:
    from wisp.proxy.login.signin import SignIn

FILE = "login.json"
PATIENCE = 3  # seconds to wait for a refresh when a Run could go on without it, or the Runtime is stopping

_KEY_RULE = f"must be the key alone: up to {MAX_TOKEN_CHARS} visible ASCII characters, with no space"


@dataclass
class _Refresh:
    # The issuer may already have rotated the token, so nobody's cancel may stop this halfway.
    scope: anyio.CancelScope = field(default_factory=lambda: anyio.CancelScope(shield=True))
    done: anyio.Event = field(default_factory=anyio.Event)
    failure: RunFailure | None = None


class Login:
    """`origin` is the proxy's, and None when there is no proxy or the model is embedded."""

    def __init__(self, config: Config, client: Client, origin: Origin | None) -> None:
        _check_issuer(config)
        self.on_change: Callable[[], None] = lambda: None
        self._config = config
        self._client = client
        self._origin = origin
        self._file = SecretFile(config.wisp_home, FILE)
        self._writing = anyio.Lock()
        self._stored = self._load()
        self._from_environment = _environment_key() if origin else None
        self._rejected = False
        self._refresh: _Refresh | None = None
        self._unsaved: dict[Credential, Credential] = {}  # a refresh's result that the disk did not take
        self._tasks: TaskGroup

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        async with anyio.create_task_group() as self._tasks:
            task_status.started()
            try:
                await anyio.sleep_forever()
            finally:
                if self._refresh:
                    self._refresh.scope.deadline = anyio.current_time() + PATIENCE

    @property
    def missing(self) -> bool:
        """Whether the state is `login_required`."""
        if self._origin is None:
            return not self._config.local_model
        return self._rejected or (self._config.require_login and not self.has_credentials)

    @property
    def has_credentials(self) -> bool:
        """Whether there is a key or a token to send, even one that the proxy has refused."""
        return self._current is not None

    @property
    def _current(self) -> Credential | None:
        # The stored login comes first, so that `wisp login` mends a refused WISP_API_KEY too.
        return self._stored or self._from_environment

    @property
    def _bearer(self) -> str | None:
        return self._current.token if self._current else None

    # For the channel.

    async def token(self) -> str | None:
        """The bearer to send now. Raises RunFailure if it needed a refresh that failed."""
        held = self._stored
        if held and held.refresh_token and (now := time.time()) >= held.refresh_at:
            if now < held.expires_at:
                with anyio.move_on_after(min(PATIENCE, (held.expires_at - now) / 2)):
                    failure = await self._refreshed(held)
                    if failure and failure.reason is not Reason.NETWORK:
                        raise failure
            elif failure := await self._refreshed(held):
                raise failure
        return self._bearer

    async def refused(self, token: str | None) -> bool:
        """The proxy answered 401 to `token`. Is there another to try?

        Raises RunFailure if that is unknown because the issuer cannot be reached.
        """
        held = self._stored
        # Once a fresh token has been refused too, each further 401 is not worth a refresh.
        if held and held.token == token and held.refresh_token and not self._rejected:
            failure = await self._refreshed(held)
            if failure and failure.reason is not Reason.NOT_ENTITLED:
                raise failure
        self.lost(token)
        return self._bearer is not None and not self._rejected

    def lost(self, token: str | None) -> None:
        """The proxy refuses `token` for now. It is kept, since the fault may be the proxy's."""
        if self._origin and token == self._bearer and not self._rejected:
            self._changed("login.lost", rejected=True)

    def accepted(self) -> None:
        """The proxy took the current token."""
        if self._rejected:
            self._changed("login.accepted")

    # For the routes.

    def status(self) -> Json:
        held = None if self._rejected else self._current
        return {
            "loggedIn": held is not None,
            "method": held.method if held else None,
            "issuer": self._config.login_issuer,
            **(self._sign_in.status() if self._uses_issuer else {"pending": False}),
        }

    async def use_key(self, api_key: str) -> None:
        self._need_proxy()
        if not (key := _read_key(api_key)):
            raise invalid(f"apiKey {_KEY_RULE}.")
        await self._adopt(key)

    async def begin(self, manual: bool) -> str:
        """Start a login at the issuer, in place of any that is pending, and give the URL to open."""
        self._need_issuer()
        return await self._sign_in.begin(self._tasks, manual)

    async def complete(self, redirect_url: str) -> None:
        self._need_issuer()
        await self._sign_in.complete(redirect_url)

    async def logout(self) -> None:
        held = self._stored
        await self._adopt(None)
        if held and held.refresh_token:
            await self._sign_in.issuer.revoke(held.refresh_token)

    def _need_proxy(self) -> None:
        if self._config.local_model:
            raise invalid("The embedded model needs no login.")
        if self._origin is None:
            raise invalid("There is no proxy to log in to: set proxyUrl, and start the Runtime again.")

    def _need_issuer(self) -> None:
        self._need_proxy()
        if not self._uses_issuer:
            raise invalid("apiKey is required, since no loginIssuer is configured.")

    @property
    def _uses_issuer(self) -> bool:
        return self._config.login_issuer is not None

    @cached_property
    def _sign_in(self) -> "SignIn":
        from wisp.proxy.login.signin import SignIn

        return SignIn(self._config, self._client, self._adopt)

    # Refreshing.

    async def _refreshed(self, held: Credential) -> RunFailure | None:
        """Join the refresh that is under way, or start one."""
        if self._refresh is None:
            self._refresh = _Refresh()
            self._tasks.start_soon(self._run_refresh, self._refresh, held)
        refresh = self._refresh
        await refresh.done.wait()
        if self._stored not in (held, None) or not refresh.failure:  # a newer login is as good
            return None
        return RunFailure(refresh.failure.reason, refresh.failure.detail)

    async def _run_refresh(self, refresh: _Refresh, held: Credential) -> None:
        try:
            with refresh.scope:
                await self._renew(held)
        except RunFailure as failure:
            log.warning("login.refresh_failed", cause=failure.detail)
            refresh.failure = failure
        finally:
            self._refresh = None
            refresh.done.set()

    async def _renew(self, held: Credential) -> None:
        from wisp.proxy.login import oauth

        assert held.refresh_token
        try:
            fresh = self._unsaved.get(held) or await self._sign_in.issuer.refresh(held.refresh_token)
            self._unsaved = {held: fresh}
            await self._swap(held, fresh)
        except oauth.Unreachable as error:
            raise RunFailure(Reason.NETWORK, f"the login cannot be refreshed: {error}") from None
        except oauth.Refused as error:
            await self._drop(held)
            raise RunFailure(Reason.NOT_ENTITLED, f"{error}; run `wisp login`") from None
        except StorageError as error:
            raise RunFailure(Reason.INTERNAL, f"the refreshed login cannot be stored: {error}") from None

    # Storing. A token is on disk before it is used.

    def _load(self) -> Credential | None:
        document = self._file.read()
        if self._origin is None or document.get("origin") != str(self._origin):
            return None
        try:
            held = Credential.from_json(document)
        except (ValueError, TypeError):
            path = os.path.join(self._config.wisp_home, FILE)
            raise ConfigError(f"{path} is damaged: restore it, or remove it") from None
        # A refresh token goes to the issuer that made it, and to no other.
        return held if held.issuer in (None, self._config.login_issuer) else None

    async def _adopt(self, credential: Credential | None) -> None:
        with anyio.CancelScope(shield=True):
            async with self._writing:
                await self._store(credential)
        if self._uses_issuer:
            self._sign_in.abandon()
        self._changed("login.gained" if credential else "login.ended")

    async def _swap(self, held: Credential, fresh: Credential) -> None:
        """Replace `held`, unless a login or a logout has done so meanwhile."""
        async with self._writing:
            if self._stored is held:
                await self._store(fresh)

    async def _drop(self, held: Credential) -> None:
        async with self._writing:
            if self._stored is held:
                with suppress(StorageError):  # the issuer would only refuse it again
                    await self._store(None)
                self._stored = None
                self._changed("login.lost", rejected=True)

    async def _store(self, credential: Credential | None) -> None:
        await self._file.write({"origin": str(self._origin), **credential.to_json()} if credential else {})
        self._stored, self._unsaved = credential, {}

    def _changed(self, event: str, *, rejected: bool = False) -> None:
        self._rejected = rejected
        log.info(event)
        self.on_change()


def _read_key(text: str) -> Credential | None:
    key = text.removeprefix("\ufeff").strip()
    return Credential(key) if is_sendable(key) else None


def _environment_key() -> Credential | None:
    text = os.environ.get("WISP_API_KEY", "").strip()
    key = _read_key(text)
    if text and not key:
        raise ConfigError(f"WISP_API_KEY {_KEY_RULE}")
    return key


def _check_issuer(config: Config) -> None:
    if config.login_issuer is None:
        return
    if not is_protected(config.login_issuer):
        raise ConfigError("loginIssuer must use https, unless it is on loopback")
    redirect = urlsplit(config.login_redirect_uri)
    if redirect.scheme != "http" or not is_loopback(redirect.hostname or ""):
        raise ConfigError("loginRedirectUri must be an http:// URL on loopback")
