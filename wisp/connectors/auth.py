"""The login of an HTTP Connector, by MCP's authorization specification.

A login begins only when the owner asks for one. A Run never opens a link or registers a client: it uses the
stored token, renews it if it can, and otherwise goes on without the Connector.

A login is tied to one URL, and to the issuer's endpoints as they were when it began. So nothing that the
server says later can lead a refresh token or the client's secret elsewhere. When the issuer refuses a
refresh, the tokens are erased but the client is kept, so that logging in again takes no flags.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import NamedTuple

import anyio
from anyio.abc import TaskGroup

from wisp import log
from wisp.connectors import streamable_http
from wisp.connectors.connector import Endpoint
from wisp.connectors.mcp import Undelivered
from wisp.failures import Refusal, WispError, invalid
from wisp.http.client import Client
from wisp.http.connection import Origin
from wisp.oauth.client import Issuer, OAuthError, Settings
from wisp.oauth.credential import Credential, StoredLogin
from wisp.oauth.discovery import Challenge, ProtectedResource, find_resource, listed, valid_scopes
from wisp.oauth.fetch import Fetcher, IssuerUnavailable, is_secure
from wisp.oauth.refresh import REFRESH_DRAIN_SECONDS, Refresher
from wisp.oauth.sign_in import SignIn, is_redirect_uri
from wisp.text.jsontext import Json

DISCOVERY_TIMEOUT = 60
ANY_PORT_REDIRECT = "http://127.0.0.1:0/callback"
FIXED_REDIRECT = "http://127.0.0.1:3009/callback"  # for a client that was registered by hand

_USED_METADATA = (
    "issuer", "authorization_endpoint", "token_endpoint", "registration_endpoint", "revocation_endpoint",
    "token_endpoint_auth_methods_supported", "authorization_response_iss_parameter_supported",
)  # fmt: skip
_CLIENT_OPTIONS = ("clientId", "clientSecret", "clientCredentials")

_Save = Callable[[Json | None], Awaitable[None]]


class _Terms(NamedTuple):
    """What is stored beside the tokens."""

    options: Json  # as the owner gave them
    issuer: Issuer | None = None
    lacking: tuple[str, ...] = ()  # the scopes that the server has asked for since this login

    def also_lacking(self, scopes: Sequence[str]) -> "_Terms":
        return self._replace(lacking=valid_scopes([*self.lacking, *scopes]))


class ConnectorLogin:
    """`save` stores a document with the Connector, and `stored` is the one that it was last given."""

    def __init__(
        self, name: str, url: str, stored: Json | None, save: _Save, client: Client, tasks: TaskGroup
    ) -> None:
        self.url = url
        self._name = name
        self._command = f"wisp connectors login {name}"
        self._client = client
        self._stored = StoredLogin(partial(_persist, save), None, _Terms({}))
        self._sign_in = SignIn(tasks, self._command, "--redirect-uri")
        self._refresher = Refresher(self._stored, tasks, connector=name)
        self._challenge = Challenge()  # the server's latest
        self._refused: str | None = None  # the MCP method that the server refused, until it works again
        self._closed = anyio.Event()
        with suppress(LookupError, TypeError, ValueError, AttributeError, OverflowError):
            if stored:  # a damaged login is no login, and costs only this Connector
                issuer = Issuer(Settings(**stored["client"]), self._fetcher(stored["options"]))
                credential = stored["tokens"] and Credential.from_json(stored["tokens"])
                lacking = valid_scopes(listed(stored, "lackingScopes"))
                self._stored.hold(credential, _Terms(stored["options"], issuer, lacking))

    async def run(self) -> None:
        """Wait for `close`, or for the Runtime's stop, which a refresh may not hold up for long."""
        try:
            await self._closed.wait()
        finally:
            self._refresher.cancel_all(after=0 if self._closed.is_set() else REFRESH_DRAIN_SECONDS)

    def close(self) -> None:
        """Drop every secret, since the Connector is gone or has another URL."""
        self._stored.hold(None, _Terms({}))
        self._sign_in.cancel()
        self._closed.set()

    # For the transport.

    @property
    def bearer(self) -> str | None:
        return self._stored.credential.token if self._stored.credential else None

    async def fresh_bearer(self) -> str | None:
        """Raises Undelivered if the token needed a refresh that may work later."""
        await self._refresh(self._refresher.refresh_if_due)
        return self.bearer

    async def renew(self, refused: str | None) -> bool:
        """After a 401 for this token, whether there is another to try. Raises as `fresh_bearer` does."""
        if refused == self.bearer:
            await self._refresh(self._refresher.refresh)
        return self.bearer not in (None, refused)

    async def note_refusal(self, method: str, challenge: Challenge) -> str:
        """Remember what the next login must ask for, and say what is wrong and how to fix it."""
        self._refused, self._challenge = method, challenge
        if challenge.insufficient_scope:
            await self._stored.amend(lambda terms: terms.also_lacking(challenge.scopes))
            return f"it wants a scope that its login lacks: run `{self._command}`"
        if self._stored.terms.issuer:
            return f"its login has expired or is refused: run `{self._command}`"
        return f"it answered with HTTP 401: run `{self._command}`, or check the credentials in its headers"

    def note_answer(self, method: str) -> None:
        if method == self._refused:
            self._refused = None

    async def _refresh(self, how: Callable[[Issuer, Credential], Awaitable[None]]) -> None:
        try:
            if self._stored.terms.issuer and self._stored.credential:
                with suppress(OAuthError):  # the tokens are gone, and the server's 401 will tell the rest
                    await how(self._stored.terms.issuer, self._stored.credential)
        except WispError as error:
            raise Undelivered(f"{error}; if that lasts, run `{self._command}`") from None

    # For the routes.

    @property
    def required(self) -> bool:
        return self._refused is not None

    def status(self) -> Json:
        issuer = self._stored.terms.issuer
        return {
            "loggedIn": self._stored.credential is not None,
            "issuer": issuer and issuer.settings.issuer_url,
            "scopes": list(issuer.settings.scopes) if issuer else [],
            **self._sign_in.status(),
        }

    async def begin(self, body: Json) -> Json:
        """Log in with client credentials, or start a login and give the `url` to open. Raises Refusal."""
        options = self._options(body)
        try:
            issuer = await self._find_issuer(options, body.get("scopes"))
            if "clientId" in options and "clientId" not in body and not self._is_same_issuer(issuer):
                raise invalid("The server now names another issuer: give a --client-id that is known there.")
            if issuer.settings.client_credentials:
                await self._switch_to(options, issuer, await issuer.grant_to_client())
                return self.status()
        except IssuerUnavailable as error:
            raise Refusal(502, "issuer_unreachable", f"The login cannot start: {error}.") from None
        except OAuthError as error:
            raise Refusal(400, "login_refused", f"The login failed, since {error}.") from None
        redirect = options.get("redirectUri", FIXED_REDIRECT if "clientId" in options else ANY_PORT_REDIRECT)
        url = await self._sign_in.begin(
            issuer, redirect, body.get("manual", False), partial(self._switch_to, options)
        )
        if self._closed.is_set():
            self._sign_in.cancel()
        return self.status() | {"url": url}

    async def complete(self, redirect_url: str) -> None:
        await self._sign_in.complete(redirect_url)

    async def logout(self) -> None:
        issuer, credential = self._stored.terms.issuer, self._stored.newest
        self._sign_in.cancel()
        await self._switch_to({}, None, None)
        if issuer and credential:
            await issuer.revoke(credential)

    def _options(self, body: Json) -> Json:
        """The last login's options, with the body's laid over them. A new client replaces the old whole."""
        if not is_secure(self.url):
            raise invalid("A login needs a url with https, unless the server is on loopback.")
        if "redirectUri" in body and not is_redirect_uri(body["redirectUri"]):
            raise invalid("redirectUri must be an http:// URL on loopback.")
        if body.get("clientCredentials") and "clientSecret" not in body:
            raise invalid("clientCredentials needs a clientId and a clientSecret.")
        if "clientSecret" in body and "clientId" not in body:
            raise invalid("clientSecret needs a clientId.")
        dropped = _CLIENT_OPTIONS if "clientId" in body else ()
        kept = {key: value for key, value in self._stored.terms.options.items() if key not in dropped}
        return kept | {key: value for key, value in body.items() if key not in ("manual", "scopes")}

    def _is_same_issuer(self, issuer: Issuer) -> bool:
        last = self._stored.terms.issuer
        return last is not None and last.settings.issuer_url == issuer.settings.issuer_url

    def _fetcher(self, options: Json) -> Fetcher:
        return Fetcher(self._client, Origin.of(self.url), options.get("allowPrivate", False))

    async def _find_issuer(self, options: Json, scopes: list[str] | None) -> Issuer:
        """Raises IssuerUnavailable."""
        fetcher, unattended = self._fetcher(options), options.get("clientCredentials", False)
        with anyio.move_on_after(DISCOVERY_TIMEOUT) as limit:
            async with streamable_http.connect(Endpoint(self.url, {}), self._client, self) as transport:
                challenge = await transport.probe() or self._challenge
            found = await find_resource(fetcher, self.url, challenge.metadata_url)
        if limit.cancelled_caught:
            raise IssuerUnavailable("the server did not answer in time")
        if not unattended and "S256" not in listed(found.metadata, "code_challenge_methods_supported"):
            raise IssuerUnavailable("the issuer's metadata does not offer PKCE with S256, which MCP requires")
        scopes = [*(self._choose_scopes(challenge, found) if scopes is None else scopes)]
        # offline_access asks for a refresh token. It is never sent alone, because an issuer gives its
        # default scopes only to a request that names none.
        if scopes and not unattended and "offline_access" in listed(found.metadata, "scopes_supported"):
            scopes.append("offline_access")
        methods = listed(found.metadata, "token_endpoint_auth_methods_supported")
        settings = Settings(
            issuer_url=found.metadata["issuer"],
            label="the server's issuer",
            client_id=options.get("clientId"),
            client_secret=options.get("clientSecret"),
            scopes=valid_scopes(scopes),
            resource=found.resource,
            client_credentials=unattended,
            auth_method="client_secret_post" if "client_secret_post" in methods else None,  # as in `register`
            metadata={name: found.metadata[name] for name in _USED_METADATA if name in found.metadata},
        )
        return Issuer(settings, fetcher)

    def _choose_scopes(self, challenge: Challenge, found: ProtectedResource) -> Sequence[str]:
        """The last login's, or else the server's choice, and any that it has found lacking."""
        last = self._stored.terms.issuer
        before = last.settings.scopes if last and last.settings.issuer_url == found.metadata["issuer"] else ()
        chosen = before or challenge.scopes or self._challenge.scopes or found.scopes
        return [*chosen, *self._stored.terms.lacking]

    async def _switch_to(self, options: Json, issuer: Issuer | None, credential: Credential | None) -> None:
        await self._stored.save(credential, _Terms(options, issuer))
        self._sign_in.cancel()
        self._refresher.cancel_all()
        self._refused, self._challenge = None, Challenge()
        log.info("connector.logged_in" if credential else "connector.logged_out", connector=self._name)


async def _persist(save: _Save, credential: Credential | None, terms: _Terms) -> None:
    if terms.issuer is None:
        await save(None)
        return
    await save(
        {
            "options": terms.options,
            "client": asdict(terms.issuer.settings),
            "tokens": credential and credential.to_json(),
            "lackingScopes": list(terms.lacking),
        }
    )
