"""What a login leaves behind: an API key, or an issuer's tokens."""

import math
import re
import time
from dataclasses import dataclass
from typing import TypeGuard
from urllib.parse import urlsplit

from wisp.config import is_loopback
from wisp.jsontext import Json

MAX_TOKEN_CHARS = 16384
REFRESH_AHEAD = 60


@dataclass(frozen=True, repr=False, eq=False)
class Credential:
    """An API key is a token with no issuer. Times are by the wall clock, since they outlive the process."""

    token: str
    issuer: str | None = None
    refresh_token: str | None = None
    refresh_at: float = math.inf
    expires_at: float = math.inf

    @classmethod
    def issued(cls, issuer: str, token: str, refresh_token: str | None, lifetime: int | None) -> "Credential":
        if lifetime is None:
            return cls(token, issuer, refresh_token)
        expires_at = time.time() + lifetime
        return cls(token, issuer, refresh_token, expires_at - min(REFRESH_AHEAD, lifetime / 2), expires_at)

    @classmethod
    def from_json(cls, stored: Json) -> "Credential":
        """Raises ValueError or TypeError if `stored` is damaged."""
        token, issuer, refresh_token = map(stored.get, ("token", "issuer", "refreshToken"))
        if not is_sendable(token) or (refresh_token and not (issuer and isinstance(refresh_token, str))):
            raise ValueError("not a token")
        times = (float(stored.get(name, math.inf)) for name in ("refreshAt", "expiresAt"))
        return cls(token, issuer, refresh_token, *times)

    def to_json(self) -> Json:
        fields = {
            "token": self.token,
            "issuer": self.issuer,
            "refreshToken": self.refresh_token,
            "refreshAt": self.refresh_at,
            "expiresAt": self.expires_at,
        }
        return {name: value for name, value in fields.items() if value not in (None, math.inf)}

    @property
    def method(self) -> str:
        return "oauth" if self.issuer else "api_key"


def is_sendable(text: object) -> TypeGuard[str]:
    """Whether `text` can stand in a header or a request line as it is."""
    return isinstance(text, str) and len(text) <= MAX_TOKEN_CHARS and bool(re.fullmatch("[!-~]+", text))


def is_protected(url: str) -> bool:
    """Whether what goes to `url` is out of the network's sight."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    return parts.scheme == "https" or (parts.scheme == "http" and is_loopback(parts.hostname or ""))
