"""OAuth's grants (RFC 6749): an authorization code with PKCE, a refresh token, and client credentials.

This file makes the requests to the issuer and keeps nothing. sign_in.py receives the redirect, and
refresh.py decides when to renew a token.

The ID token is never read: Wisp needs a bearer token, and has no use for the user's identity.
"""

import base64
import hashlib
import math
import re
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from urllib.parse import parse_qsl, quote, quote_plus, urlencode

import anyio

from wisp.failures import WispError, invalid
from wisp.oauth.credential import Credential, is_sendable
from wisp.oauth.discovery import find_issuer, listed
from wisp.oauth.fetch import Fetcher, IssuerUnavailable, is_secure
from wisp.text import jsontext
from wisp.text.jsontext import Json

REVOKE_TIMEOUT = 3
REFRESH_AHEAD = 60  # seconds before a token expires

_TOKEN_ERRORS = (  # RFC 6749, section 5.2
    "invalid_request",
    "invalid_client",
    "invalid_grant",
    "unauthorized_client",
    "unsupported_grant_type",
    "invalid_scope",
)
_RETRYABLE_ERRORS = ("server_error", "temporarily_unavailable")
# The most preferred first. Issuers built on MCP's Python SDK list Basic, but read the id only from the form.
_AUTH_METHODS = ("none", "client_secret_post", "client_secret_basic")


class OAuthError(WispError):
    """The issuer refused with one of OAuth's error codes, and would refuse the same request again."""


@dataclass(frozen=True, repr=False)
class Settings:
    """Which issuer to use, and how this client is registered there. Connectors store these fields by name."""

    issuer_url: str
    label: str  # what error messages call `issuer_url`, so that the user knows which setting to fix
    client_id: str | None  # None until it is registered
    client_secret: str | None
    scopes: Sequence[str]
    resource: str | None = None  # the one server that the tokens are for (RFC 8707)
    client_credentials: bool = False  # the client acts for itself, with no user
    auth_method: str | None = None  # how the secret is sent; by default, Basic if the issuer takes it
    metadata: Json | None = None  # the issuer's; without it, it is fetched for each request


@dataclass(frozen=True, repr=False)
class AuthorizationRequest:
    """A login that has been started. The user opens `url`, and comes back with a code."""

    url: str
    redirect_uri: str
    state: str
    verifier: str  # PKCE's code_verifier
    metadata: Json  # the issuer's discovery document
    label: str  # as in Settings

    def read_redirect(self, redirect_url: str) -> str:
        """The authorization code in the redirect.

        Raises Refusal if the redirect is not this attempt's, and OAuthError if it reports an error.
        """
        # A long address that was copied may have gained line breaks or quotes.
        address = "".join(redirect_url.split()).strip("'\"<>")
        fields = dict(parse_qsl(address.partition("#")[0].split("?", 1)[-1]))
        if "state" not in fields or not fields.keys() & {"code", "error"}:
            raise invalid("redirectUrl must be the whole address the browser ended on, with code and state.")
        if not secrets.compare_digest(fields["state"].encode(), self.state.encode()):
            raise invalid("redirectUrl belongs to another login attempt: use the newest link.")
        # RFC 9207: `iss` tells who sent the code. It would prove nothing if it could just be left out.
        promises_iss = self.metadata.get("authorization_response_iss_parameter_supported") is True
        if promises_iss and "iss" not in fields:
            raise invalid(f"redirectUrl has no iss, though {self.label} promises one: use the whole address.")
        if fields.get("iss", self.metadata["issuer"]) != self.metadata["issuer"]:
            raise invalid(f"redirectUrl comes from another issuer than {self.label}.")
        if "error" in fields:
            raise _oauth_error(_error_code(fields["error"]))
        return fields["code"]


class Issuer:
    """Every method may raise IssuerUnavailable."""

    def __init__(self, settings: Settings, fetcher: Fetcher) -> None:
        self.settings = settings
        self._fetcher = fetcher

    async def register(self, redirect_uri: str) -> "Issuer":
        """Register a new client (RFC 7591), and give this issuer as that client sees it."""
        metadata = await self._discover()
        supported = listed(metadata, "token_endpoint_auth_methods_supported")
        method = next((each for each in _AUTH_METHODS if each in supported), "none")
        client = {
            "client_name": "Wisp",
            "application_type": "native",
            "redirect_uris": [redirect_uri],
            "grant_types": ["authorization_code", "refresh_token"],
            "response_types": ["code"],
            "token_endpoint_auth_method": method,
            "scope": " ".join(self.settings.scopes),
        }
        status, answer = 404, dict[str, object]()
        if "registration_endpoint" in metadata:
            url, body = _endpoint(metadata, "registration_endpoint"), jsontext.dumps(_given(client)).encode()
            status, answer = await self._fetcher.request(
                "POST", url, {"content-type": "application/json"}, body
            )
        if status not in (200, 201) or not is_sendable(client_id := answer.get("client_id")):
            cause = "it offers no registration" if status == 404 else _cause(status, answer)
            raise IssuerUnavailable(f"the issuer did not register Wisp ({cause}), so it needs a --client-id")
        method = str(answer.get("token_endpoint_auth_method") or method)
        secret = answer.get("client_secret")
        secret = secret if method != "none" and is_sendable(secret) else None
        settings = replace(self.settings, client_id=client_id, client_secret=secret, auth_method=method)
        return Issuer(settings, self._fetcher)

    async def begin(self, redirect_uri: str) -> AuthorizationRequest:
        metadata = await self._discover()
        endpoint = _endpoint(metadata, "authorization_endpoint")
        await self._fetcher.check(endpoint)
        state, verifier = secrets.token_urlsafe(24), secrets.token_urlsafe(48)
        challenge = base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).rstrip(b"=")
        fields = {
            "response_type": "code",
            "client_id": self.settings.client_id,
            "redirect_uri": redirect_uri,
            "scope": " ".join(self.settings.scopes),
            "resource": self.settings.resource,
            "state": state,
            "code_challenge": challenge.decode(),
            "code_challenge_method": "S256",
            # OpenID Connect Core, section 11: without it an issuer may withhold the refresh token.
            "prompt": "consent" if "offline_access" in self.settings.scopes else "",
        }
        url = endpoint + ("&" if "?" in endpoint else "?") + urlencode(_given(fields), quote_via=quote)
        return AuthorizationRequest(url, redirect_uri, state, verifier, metadata, self.settings.label)

    async def redeem(self, attempt: AuthorizationRequest, code: str) -> Credential:
        """Exchange an authorization code for tokens. Raises OAuthError."""
        form = {
            "grant_type": "authorization_code",
            "code": code,
            "redirect_uri": attempt.redirect_uri,
            "code_verifier": attempt.verifier,
        }
        return await self._request_tokens(attempt.metadata, form)

    async def grant_to_client(self) -> Credential:
        """Exchange the client's own credentials for a token. Raises OAuthError."""
        form = {"grant_type": "client_credentials", "scope": " ".join(self.settings.scopes)}
        return await self._request_tokens(await self._discover(), form)

    def can_refresh(self, credential: Credential) -> bool:
        return self.settings.client_credentials or bool(credential.refresh_token)

    async def refresh(self, credential: Credential) -> Credential:
        """Raises OAuthError."""
        if self.settings.client_credentials:
            return await self.grant_to_client()
        assert credential.refresh_token
        form = {"grant_type": "refresh_token", "refresh_token": credential.refresh_token}
        return await self._request_tokens(await self._discover(), form)

    async def revoke(self, credential: Credential) -> None:
        """Ask the issuer to forget a login (RFC 7009), if it offers that and answers quickly."""
        kind = "refresh_token" if credential.refresh_token else "access_token"
        form = {"token": credential.refresh_token or credential.token, "token_type_hint": kind}
        with anyio.move_on_after(REVOKE_TIMEOUT), suppress(IssuerUnavailable):
            await self._post(await self._discover(), "revocation_endpoint", form)

    async def _discover(self) -> Json:
        url, label = self.settings.issuer_url, self.settings.label
        return self.settings.metadata or await find_issuer(self._fetcher, url, label, openid_first=True)

    async def _request_tokens(self, metadata: Json, form: dict[str, str]) -> Credential:
        form = _given(form | {"resource": self.settings.resource})
        status, answer = await self._post(metadata, "token_endpoint", form)
        error = _error_code(answer.get("error"))
        if status in (200, 400, 401, 403) and _is_refusal(error, form["grant_type"]):
            raise _oauth_error(error)
        if status != 200 or not is_sendable(answer.get("access_token")):
            raise IssuerUnavailable(f"the issuer gave no token ({_cause(status, answer)})")
        if str(answer.get("token_type", "bearer")).lower() != "bearer":
            raise IssuerUnavailable("the issuer gave a token that is not a bearer token")
        rotated = answer.get("refresh_token")
        refresh_token = rotated if rotated and isinstance(rotated, str) else form.get("refresh_token")
        stated = re.fullmatch(r"([1-9]\d{0,11})(\.\d*)?", str(answer.get("expires_in")))
        lifetime = int(stated[1]) if stated else math.inf
        expires_at = time.time() + lifetime
        refresh_at = expires_at - min(REFRESH_AHEAD, lifetime / 2)
        issuer_url = self.settings.issuer_url
        return Credential(answer["access_token"], issuer_url, refresh_token, refresh_at, expires_at)

    async def _post(self, metadata: Json, endpoint: str, form: dict[str, str]) -> tuple[int, Json]:
        client_id, secret = self.settings.client_id, self.settings.client_secret
        assert client_id is not None
        headers = {"content-type": "application/x-www-form-urlencoded"}
        methods = self.settings.auth_method or str(metadata.get("token_endpoint_auth_methods_supported"))
        if not secret:
            form = form | {"client_id": client_id}
        elif "client_secret_post" in methods and "client_secret_basic" not in methods:
            form = form | {"client_id": client_id, "client_secret": secret}
        else:
            pair = f"{quote_plus(client_id)}:{quote_plus(secret)}"
            headers["authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        url = _endpoint(metadata, endpoint)
        return await self._fetcher.request("POST", url, headers, urlencode(form).encode())


def _given(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value}


def _endpoint(metadata: Json, name: str) -> str:
    if not is_secure(url := metadata.get(name)):
        raise IssuerUnavailable(f"the issuer's metadata has no {name} with https")
    return url


def _cause(status: int, answer: Json) -> str:
    error = _error_code(answer.get("error"))
    return f"HTTP {status}, {error}" if error else f"HTTP {status}"


def _error_code(error: object) -> str | None:
    """`error`, if it looks like an OAuth code. Free text is never quoted, since it may repeat a secret."""
    return error if isinstance(error, str) and re.fullmatch("[a-z_]{1,40}", error) else None


def _is_refusal(code: str | None, grant_type: str) -> bool:
    # A refused refresh erases the login, and a gateway in front of the issuer has errors of its own, so
    # only the standard's codes count. A refused sign-in erases nothing, and its user is waiting to be told.
    if grant_type != "authorization_code":
        return code in _TOKEN_ERRORS
    return code is not None and code not in _RETRYABLE_ERRORS


def _oauth_error(code: str | None) -> OAuthError:
    if code == "invalid_scope":
        fix = "name the scopes that it grants: a Connector's with --scope, the proxy's in loginScopes"
        return OAuthError(f"the issuer refused: {code}; {fix}")
    return OAuthError(f"the issuer refused: {code}" if code else "the issuer refused")
