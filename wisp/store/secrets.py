"""Small JSON documents that are kept out of the database: logins, Connectors, attestation verdicts."""

import json
import os

import anyio

from wisp.failures import ConfigError, StorageError
from wisp.system import disk
from wisp.text.jsontext import Json

FORMAT = 1


class SecretFile:
    """A 0600 file in the home, read once at start and replaced whole."""

    def __init__(self, home_dir: str, name: str) -> None:
        self._path = os.path.join(home_dir, name)
        self._thread = anyio.CapacityLimiter(1)  # one write at a time, whatever holds the shared threads
        self._home = os.stat(home_dir) if os.path.isdir(home_dir) else None

    def read(self) -> Json:
        """The document, empty if none was written. One that is damaged stops the start, and is kept."""
        try:
            with open(self._path, "rb") as file:
                document: Json = json.load(file)
            newer = document.pop("format") > FORMAT
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            raise self.damaged() from None
        if newer:
            raise ConfigError(f"{self._path} was written by a newer release of Wisp: upgrade")
        return document

    def damaged(self) -> ConfigError:
        return ConfigError(f"{self._path} is damaged or unreadable: restore it, or remove it")

    async def write(self, document: Json) -> None:
        """Writes land in the order of the calls, and a cancel does not stop one."""
        text = json.dumps({"format": FORMAT, **document}, indent=2) + "\n"
        with anyio.CancelScope(shield=True):
            try:
                await anyio.to_thread.run_sync(self._write, text, limiter=self._thread)
            except OSError as error:
                raise StorageError(f"the home cannot be written: {error.strerror}") from None

    def _write(self, text: str) -> None:
        # If the home has been moved away, the folder that is now at its path may be another Runtime's.
        if self._home and not os.path.samestat(self._home, os.stat(os.path.dirname(self._path))):
            raise StorageError("the home has been moved or deleted")
        disk.write_private(self._path, text)
