"""What the home remembers of each proxy.

attestation.json records, for each origin, whether it has ever shown a quote and whether it stands rejected.
So neither a restart nor an edit of the config can turn a proxy that failed attestation into a trusted one.
"""

import ipaddress
from contextlib import suppress
from typing import NamedTuple

from wisp.config import is_loopback
from wisp.http.connection import Origin
from wisp.store.secrets import SecretFile

FILE = "attestation.json"


class OriginRecord(NamedTuple):
    quoted: bool = False  # it has shown a quote, valid or not
    rejection: str | None = None  # why it was rejected, until a later quote verifies


class Ledger:
    """The proxy's record in attestation.json. Those of other origins stay, in case `proxyUrl` goes back."""

    def __init__(self, home: str, proxy_url: str) -> None:
        self._origin = _canonical(Origin.of(proxy_url))
        self._file = SecretFile(home, FILE)
        try:
            origins = self._file.read().get("origins", {})
            self._records = {origin: OriginRecord(**fields) for origin, fields in origins.items()}
            for record in self._records.values():
                if not isinstance(record.quoted, bool) or not isinstance(record.rejection, str | None):
                    raise TypeError
        except (TypeError, AttributeError):
            raise self._file.damaged() from None

    @property
    def record(self) -> OriginRecord:
        """As it is on disk."""
        return self._records.get(self._origin, OriginRecord())

    async def save(self, record: OriginRecord) -> None:
        """Raises StorageError."""
        if record != self.record:
            records = self._records | {self._origin: record}
            await self._file.write({"origins": {origin: each._asdict() for origin, each in records.items()}})
            self._records = records


def _canonical(origin: Origin) -> str:
    """One name for every spelling of an origin, so that respelling `proxyUrl` does not shed its record."""
    host = origin.host.rstrip(".")
    with suppress(ValueError):
        host = str(ipaddress.ip_address(host))
    return str(Origin(origin.scheme, "localhost" if is_loopback(host) else host, origin.port))
