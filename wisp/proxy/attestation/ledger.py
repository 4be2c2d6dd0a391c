"""What the home remembers of each proxy.

attestation.json records, for each origin, whether it has ever shown a quote and whether it stands rejected.
So neither a restart nor an edit of the config can turn a proxy that failed attestation into a trusted one.
"""

import ipaddress
from contextlib import suppress
from copy import copy
from functools import cached_property
from typing import NamedTuple

import anyio

from wisp.config import is_loopback
from wisp.http.connection import Origin
from wisp.store.secrets import SecretFile

FILE = "attestation.json"


class OriginRecord(NamedTuple):
    quoted: bool = False  # it has shown a quote, valid or not
    rejection: str | None = None  # why it was rejected, until a later quote verifies


class Ledger:
    """A Runtime has one, so that no channel's write can undo another's."""

    def __init__(self, home: str) -> None:
        self._file = SecretFile(home, FILE)
        self._writing = anyio.Lock()
        self._is_saved = True

    @cached_property
    def _records(self) -> dict[str, OriginRecord]:
        try:
            origins = self._file.read().get("origins", {})
            records = {origin: OriginRecord(**fields) for origin, fields in origins.items()}
            for record in records.values():
                if not isinstance(record.quoted, bool) or not isinstance(record.rejection, str | None):
                    raise TypeError
        except (TypeError, AttributeError):
            raise self._file.damaged() from None
        return records

    def record(self, origin: Origin) -> OriginRecord:
        """As it is on disk. The first call reads the file, and may raise ConfigError."""
        return self._records.get(_canonical(origin), OriginRecord())

    async def save(self, origin: Origin, record: OriginRecord) -> None:
        """Raises StorageError."""
        with anyio.CancelScope(shield=True):
            async with self._writing:
                if record == self.record(origin):
                    return
                records = self._records | {_canonical(origin): record}
                if self._is_saved:
                    await self._file.write(
                        {"origins": {name: each._asdict() for name, each in records.items()}}
                    )
                self._records = records

    def unsaved(self) -> "Ledger":
        """A copy whose changes stay in memory."""
        ledger = copy(self)
        ledger._is_saved = False
        return ledger


def _canonical(origin: Origin) -> str:
    """One name for every spelling of an origin, so that respelling `proxyUrl` does not shed its record."""
    host = origin.host.rstrip(".")
    with suppress(ValueError):
        host = str(ipaddress.ip_address(host))
    return str(Origin(origin.scheme, "localhost" if is_loopback(host) else host, origin.port))
