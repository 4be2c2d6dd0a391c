"""Finding an issuer's metadata: from the issuer's own URL, or from a server that has asked for a token.

    the server's 401 (RFC 6750)  ->  the server's metadata (RFC 9728)  ->  the issuer's metadata (RFC 8414)

Everything here may raise IssuerUnavailable.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import urlsplit

from wisp.http.connection import Origin
from wisp.oauth.fetch import Fetcher, IssuerUnavailable, is_secure
from wisp.text.jsontext import Json

MAX_SCOPES = 256

_SCOPE = re.compile(r"[!#-\[\]-~]{1,256}")  # RFC 6749, section 3.3
_SCHEME_OR_PARAMETER = re.compile(r'([^\s,="]+)(?:\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*)))?')


@dataclass(frozen=True, repr=False)
class Challenge:
    """What a WWW-Authenticate header says about bearer tokens."""

    metadata_url: str | None = None
    scopes: tuple[str, ...] = ()
    insufficient_scope: bool = False

    @classmethod
    def parse(cls, header: str) -> "Challenge":
        scheme, fields = "", {}
        for found in _SCHEME_OR_PARAMETER.finditer(header):
            name, quoted, plain = found.groups()
            if quoted is None and plain is None:
                scheme = name.lower()
            elif scheme == "bearer":
                fields[name.lower()] = plain if quoted is None else re.sub(r"\\(.)", r"\1", quoted)
        scopes = valid_scopes(fields.get("scope", "").split())
        return cls(fields.get("resource_metadata"), scopes, fields.get("error") == "insufficient_scope")


@dataclass(frozen=True, repr=False)
class ProtectedResource:
    """How to get a token for one server."""

    resource: str  # what to call the server in requests to the issuer (RFC 8707)
    scopes: tuple[str, ...]
    metadata: Json  # the issuer's


async def find_issuer(fetcher: Fetcher, issuer_url: str, label: str, *, openid_first: bool = False) -> Json:
    """The issuer's metadata. `label` is what error messages call `issuer_url`."""
    urls = _issuer_metadata_urls(issuer_url.rstrip("/"))
    metadata, statuses = await _first(fetcher, [urls[-1], *urls[:-1]] if openid_first else urls, "issuer")
    if not metadata:
        answers = ", ".join(map(str, statuses))
        raise IssuerUnavailable(f"{label} gave no OpenID or OAuth metadata (HTTP {answers})")
    if metadata["issuer"].rstrip("/") != issuer_url.rstrip("/"):
        raise IssuerUnavailable(f"the metadata at {label} names another issuer")
    return metadata


async def find_resource(fetcher: Fetcher, url: str, metadata_url: str | None) -> ProtectedResource:
    """`url` is the server's, and `metadata_url` is from its Challenge."""
    parts = urlsplit(url)
    origin = f"{parts.scheme}://{parts.netloc}".lower()
    well_known = f"{origin}/.well-known/oauth-protected-resource"
    urls = [metadata_url] if metadata_url else [well_known + parts.path.rstrip("/"), well_known]
    document, statuses = await _first(fetcher, urls, "resource")
    if not document:
        if metadata_url or _is_transient(statuses):
            raise IssuerUnavailable(f"the server gave no metadata about its login (HTTP {statuses[0]})")
        return ProtectedResource(origin + parts.path, (), await _own_issuer(fetcher, origin))
    # Otherwise a server could pose as another, and be handed a token that is good there.
    if not _covers(document["resource"], url):
        raise IssuerUnavailable("the server's metadata describes another resource than its url")
    issuers = listed(document, "authorization_servers")
    if not (issuers and is_secure(issuers[0])):
        raise IssuerUnavailable("the server's metadata names no issuer with https")
    metadata = await find_issuer(fetcher, issuers[0], "the server's issuer")
    scopes = valid_scopes(listed(document, "scopes_supported"))
    return ProtectedResource(document["resource"], scopes, metadata)


def listed(metadata: Json, name: str) -> list[str]:
    """The strings in one of the metadata's lists."""
    value = metadata.get(name)
    return [each for each in value if isinstance(each, str)] if isinstance(value, list) else []


def valid_scopes(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(_SCOPE.fullmatch, names)))[:MAX_SCOPES]


async def _own_issuer(fetcher: Fetcher, origin: str) -> Json:
    """By MCP's revision 2025-03-26 a server is its own issuer, and has set paths if it has no metadata."""
    metadata, statuses = await _first(fetcher, _issuer_metadata_urls(origin), "issuer")
    if metadata:
        if not (is_secure(metadata["issuer"]) and Origin.of(metadata["issuer"]) == Origin.of(origin)):
            raise IssuerUnavailable("the metadata at the server names another issuer")
        return metadata
    if _is_transient(statuses):
        raise IssuerUnavailable(f"the server gave no metadata about its login (HTTP {max(statuses)})")
    return {
        "issuer": origin,
        "authorization_endpoint": f"{origin}/authorize",
        "token_endpoint": f"{origin}/token",
        "registration_endpoint": f"{origin}/register",
        "code_challenge_methods_supported": ["S256"],
    }


async def _first(fetcher: Fetcher, urls: list[str], field: str) -> tuple[Json, list[int]]:
    """The first document that has `field`, if any has, and the statuses of the answers before it."""
    statuses: list[int] = []
    for url in dict.fromkeys(urls):
        status, document = await fetcher.metadata(url)
        if status == 200 and isinstance(document.get(field), str):
            return document, statuses
        statuses.append(status)
    return {}, statuses


def _is_transient(statuses: list[int]) -> bool:
    return any(status == 429 or status >= 500 for status in statuses)


def _issuer_metadata_urls(issuer_url: str) -> list[str]:
    """RFC 8414 puts a well-known name before the issuer's path. OpenID Connect appends one."""
    parts = urlsplit(issuer_url)
    origin = f"{parts.scheme}://{parts.netloc}"
    return [
        f"{origin}/.well-known/oauth-authorization-server{parts.path}",
        f"{origin}/.well-known/openid-configuration{parts.path}",
        f"{issuer_url}/.well-known/openid-configuration",
    ]


def _covers(resource: str, url: str) -> bool:
    """Whether `resource` is `url`, or a path above it on the same origin."""
    if not is_secure(resource) or "#" in resource or Origin.of(resource) != Origin.of(url):
        return False
    return f"{urlsplit(url).path}/".startswith(f"{urlsplit(resource).path.rstrip('/')}/")
