"""The result of a login, which is an API key or an issuer's tokens, and how it is kept."""

import math
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeGuard, TypeVar

import anyio

from wisp.failures import StorageError
from wisp.text.jsontext import Json

T = TypeVar("T")

MAX_TOKEN_CHARS = 16384


@dataclass(frozen=True, repr=False, eq=False)
class Credential:
    """An API key is a token with no issuer. Times are by the wall clock, since they outlive the process."""

    token: str
    issuer: str | None = None
    refresh_token: str | None = None
    refresh_at: float = math.inf
    expires_at: float = math.inf

    @classmethod
    def from_json(cls, stored: Json) -> "Credential":
        """Raises ValueError, TypeError or OverflowError if `stored` is damaged."""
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


class StoredLogin(Generic[T]):
    """Holds one login, and the `terms` on which it was given. A credential is on disk before it is used.

    `persist` writes both, and raises StorageError.
    """

    def __init__(
        self,
        persist: Callable[[Credential | None, T], Awaitable[None]],
        credential: Credential | None,
        terms: T,
    ) -> None:
        self._persist = persist
        self._writing = anyio.Lock()
        self.credential = credential
        self.terms = terms
        # The result of refreshing `credential`, if it could not be written. The issuer may have retired
        # the old refresh token, so the next refresh must retry the write and not the request.
        self.unsaved: Credential | None = None

    @property
    def newest(self) -> Credential | None:
        """Whichever the issuer gave last, and so the one to revoke."""
        return self.unsaved or self.credential

    async def save(self, credential: Credential | None, terms: T) -> None:
        """Store a new login, or None for a logout. Raises StorageError."""
        with anyio.CancelScope(shield=True):
            async with self._writing:
                await self._write(credential, terms)

    async def amend(self, change: Callable[[T], T]) -> None:
        """Change the terms alone. If they cannot be written, they are still known until a restart."""
        async with self._writing:
            before, self.terms = self.terms, change(self.terms)
            if self.terms != before:
                with suppress(StorageError):
                    await self._persist(self.credential, self.terms)

    async def save_refreshed(self, old: Credential, new: Credential) -> None:
        """Replace `old`, unless a login or a logout has done so meanwhile. Raises StorageError."""
        async with self._writing:
            if self.credential is old:
                self.unsaved = new
                await self._write(new, self.terms)

    async def discard(self, refused: Credential) -> bool:
        """Erase a credential that the issuer has refused. False if it had been replaced already."""
        async with self._writing:
            if self.credential is not refused:
                return False
            with suppress(StorageError):  # harmless: after a restart the issuer refuses it again
                await self._write(None, self.terms)
            self.credential = None
            return True

    def hold(self, credential: Credential | None, terms: T) -> None:
        """Change what is in memory, and leave the disk as it is."""
        self.credential, self.terms, self.unsaved = credential, terms, None

    async def _write(self, credential: Credential | None, terms: T) -> None:
        await self._persist(credential, terms)
        self.hold(credential, terms)


def is_sendable(text: object) -> TypeGuard[str]:
    """Whether `text` can be sent in a header or a request line without escaping."""
    return isinstance(text, str) and len(text) <= MAX_TOKEN_CHARS and bool(re.fullmatch("[!-~]+", text))
