"""The Account Login at an OAuth issuer: the OAuth client, with Wisp's settings and a Run's failures."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from anyio.abc import TaskGroup

from wisp.config import Config
from wisp.failures import ConfigError, Reason, RunFailure, WispError
from wisp.http.client import Client
from wisp.oauth.client import Issuer, OAuthError, Settings
from wisp.oauth.credential import Credential, StoredLogin
from wisp.oauth.fetch import Fetcher, IssuerUnavailable, is_secure
from wisp.oauth.refresh import Refresher
from wisp.oauth.sign_in import SignIn, is_redirect_uri


class IssuerLogin:
    def __init__(
        self,
        config: Config,
        client: Client,
        stored: StoredLogin[Any],
        tasks: TaskGroup,
        on_tokens: Callable[[Credential], Awaitable[None]],
        on_refused: Callable[[], None],
    ) -> None:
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
        self.issuer = Issuer(settings, Fetcher(client))
        self.sign_in = SignIn(tasks, "wisp login", "loginRedirectUri")
        self.refresher = Refresher(stored, tasks, on_refused)
        self._redirect_uri = config.login_redirect_uri
        self._on_tokens = on_tokens

    async def begin(self, manual: bool) -> str:
        return await self.sign_in.begin(
            self.issuer, self._redirect_uri, manual, lambda _, tokens: self._on_tokens(tokens)
        )

    async def refresh_if_due(self, credential: Credential) -> None:
        """Raises RunFailure."""
        with _as_run_failure():
            await self.refresher.refresh_if_due(self.issuer, credential)

    async def refresh(self, credential: Credential) -> None:
        """Raises RunFailure. The issuer's refusal is not raised, since `on_refused` has reported it."""
        with _as_run_failure(), suppress(OAuthError):
            await self.refresher.refresh(self.issuer, credential)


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
