"""The requests of a login, and where they may go.

A server that asks for a login names its metadata and its issuer, and the issuer names its endpoints. Left
unchecked, a remote server could thus aim Wisp, or the user's browser, at services that only this machine
can reach. So such an address is looked up first, and must be public. If the name leads elsewhere a moment
later, no request follows: the address must be https, and a local service has no certificate for that name.

Only a request for metadata follows a redirect, and only within its origin. So a code, a token or a secret
goes only to an address that has been checked.
"""

import re
from contextlib import suppress
from typing import TypeGuard
from urllib.parse import urljoin, urlsplit

import anyio

from wisp.config import is_loopback
from wisp.failures import WispError
from wisp.http.addresses import is_local, is_public, look_up
from wisp.http.client import Client
from wisp.http.connection import Origin, TransportError
from wisp.oauth.credential import is_sendable
from wisp.text import jsontext
from wisp.text.jsontext import Json

TIMEOUT = 30
MAX_ANSWER_BYTES = 2**20
MAX_REDIRECTS = 5

_AUTHORITY = re.compile(r"[\w.:\[\]-]+")  # browsers and Python disagree on one with `\`, `@` or `%`


class IssuerUnavailable(WispError):
    """The issuer gave no usable answer. The code or token that was sent may still be good."""


class Fetcher:
    """`named_by` is the server that the addresses come from, or None if the user has configured them.

    Whether that server is remote is read from its URL and never from DNS, which its owner controls.
    """

    def __init__(self, client: Client, named_by: Origin | None = None, allow_private: bool = False) -> None:
        self._client = client
        self._named_by = named_by
        self._allow_private = allow_private

    async def check(self, url: str) -> None:
        """Raises IssuerUnavailable unless `url` may be requested, or shown to the user."""
        if self._named_by is None:
            return
        if not (is_secure(url) and _AUTHORITY.fullmatch(urlsplit(url).netloc)):
            raise IssuerUnavailable("the server names an address that is not a plain https URL")
        origin = Origin.of(url)
        if origin == self._named_by or is_loopback(self._named_by.host):
            return
        addresses = await look_up(origin.host)
        name = origin.host.rstrip(".")  # a browser needs no lookup to take these names for loopback
        if is_loopback(name) or name.endswith(".localhost") or any(map(is_local, addresses)):
            raise IssuerUnavailable("the server is remote, and names a loopback or link-local address")
        if self._allow_private:
            return
        if not addresses:
            advice = "if only HTTPS_PROXY can do that, use --allow-private"
            raise IssuerUnavailable(f"the server names a host that cannot be looked up ({advice})")
        if not all(map(is_public, addresses)):
            raise IssuerUnavailable("the server names a private address, which needs --allow-private")

    async def metadata(self, url: str) -> tuple[int, Json]:
        """As `request`, for a public document."""
        for _ in range(1 + MAX_REDIRECTS):
            status, location, document = await self._exchange("GET", url, {}, b"")
            if status not in (301, 302, 303, 307, 308) or not (target := _within_origin(url, location)):
                break
            url = target
        return status, document

    async def request(
        self, verb: str, url: str, headers: dict[str, str] | None = None, body: bytes = b""
    ) -> tuple[int, Json]:
        """The answer's status and JSON object, which is empty if the body is anything else."""
        status, _, document = await self._exchange(verb, url, headers or {}, body)
        return status, document

    async def _exchange(
        self, verb: str, url: str, headers: dict[str, str], body: bytes
    ) -> tuple[int, str, Json]:
        """The answer's status, Location and JSON object."""
        headers = headers | {"accept": "application/json"}
        who = "the server" if is_secure(url) and Origin.of(url) == self._named_by else "the issuer"
        try:
            with anyio.fail_after(TIMEOUT):
                await self.check(url)
                # Never resent: an issuer that sees a code or a refresh token twice may treat it as stolen.
                async with self._client.request(verb, url, headers, body, at_most_once=bool(body)) as reply:
                    status, data = reply.status, await reply.read(MAX_ANSWER_BYTES)
                    location = reply.headers.get("location", "")
        except TimeoutError:
            raise IssuerUnavailable(f"{who} did not answer in time") from None
        except TransportError as error:
            raise IssuerUnavailable(f"{who} cannot be reached: {error}") from None
        with suppress(ValueError):
            if isinstance(answer := jsontext.loads(data), dict):
                return status, location, answer
        return status, location, {}


def _within_origin(url: str, location: str) -> str | None:
    with suppress(ValueError):
        if location and Origin.of(target := urljoin(url, location)) == Origin.of(url):
            return target
    return None


def is_secure(url: object) -> TypeGuard[str]:
    """Whether `url` is safe to print, and a request to it is encrypted or never leaves this machine."""
    with suppress(ValueError):
        if is_sendable(url):
            origin = Origin.of(url)
            return origin.scheme == "https" or is_loopback(origin.host)
    return False
