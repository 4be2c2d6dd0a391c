"""Service Tokens. They are few and are read at every request, so a copy stays in memory.

Only a secret's SHA-256 is kept. Secrets are 256 random bits, so a slow hash would add nothing.
"""

import hashlib
import json
from typing import NamedTuple

import anyio

from wisp.records.callers import Caller
from wisp.records.clock import now
from wisp.store.database import Change, Database

DAY_MS = 86_400_000


class Token(NamedTuple):
    caller: Caller
    digest: str
    created_at: int
    daily_tokens: int | None = None
    expires_at: int | None = None
    old_digest: str | None = None  # of the secret before the last rotation
    old_until: int = 0
    enabled: bool = True  # not after a restore, since it may have been revoked after the backup


class Tokens:
    def __init__(self, database: Database) -> None:
        self._db = database
        self.changing = anyio.Lock()  # held from reading a token until its change is stored
        self.by_id: dict[str, Token] = {}
        self._spent: dict[str, tuple[int, int]] = {}  # by id, a UTC day and the model's tokens spent on it
        for token_id, document, day, spent in database.rows("SELECT * FROM tokens"):
            stored = json.loads(document)
            caller = Caller(
                token_id, frozenset(stored.pop("scopes")), stored.pop("projects"), stored.pop("trusted")
            )
            self.by_id[token_id], self._spent[token_id] = Token(caller, **stored), (day, spent)

    def named(self, name: str) -> Token | None:
        return next((token for token in self.by_id.values() if token.caller.name == name), None)

    def with_secret(self, secret: str) -> Token | None:
        presented = digest(secret)
        for token in self.by_id.values():
            if presented == token.digest or (presented == token.old_digest and now() < token.old_until):
                return token
        return None

    async def save(self, token: Token) -> None:
        await self._db.write(save(token))
        self.by_id[token.caller.id] = token

    async def delete(self, token_id: str) -> None:
        """After a StorageError the token is refused all the same, and the write is retried."""
        try:
            await self._db.write_with_retry(("DELETE FROM tokens WHERE id = ?", (token_id,))).wait()
        finally:
            self.by_id.pop(token_id, None)
            self._spent.pop(token_id, None)

    # The daily budget.

    def spent_today(self, token_id: str) -> int:
        day, spent = self._spent.get(token_id, (0, 0))
        return spent if day == now() // DAY_MS else 0

    def is_exhausted(self, token_id: str) -> bool:
        token = self.by_id.get(token_id)
        return bool(token and token.daily_tokens and self.spent_today(token_id) >= token.daily_tokens)

    def charge(self, token_id: str, tokens: int) -> None:
        """The count reaches the disk with the next commit."""
        self._spent[token_id] = spent = now() // DAY_MS, self.spent_today(token_id) + tokens
        self._db.write_later(("UPDATE tokens SET spent_on = ?, spent = ? WHERE id = ?", (*spent, token_id)))


def save(token: Token) -> Change:
    stored = token._asdict() | token.caller._asdict() | {"scopes": sorted(token.caller.scopes)}
    del stored["caller"], stored["id"]
    sql = "INSERT INTO tokens (id, document) VALUES (?1, ?2) ON CONFLICT (id) DO UPDATE SET document = ?2"
    return sql, (token.caller.id, json.dumps(stored))


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
