"""Which connections one command may make, and the making of them."""

from contextlib import suppress
from enum import Enum, auto

import anyio

from wisp.failures import StorageError
from wisp.http import addresses, tcp
from wisp.http.connection import Origin, TransportError
from wisp.http.dial import Dialer, Tunnel
from wisp.project.taint import SessionTaint
from wisp.records.hosts import Host
from wisp.records.rules import ProjectSettings
from wisp.records.taint import Taint, TaintKind

CONNECT_SECONDS = 10
MAX_FAILURES = 3  # as many as a call's result tells of


class Reason(Enum):
    NOT_NAMED = auto()
    TAINTED = auto()  # it is a package host
    NOT_PUBLIC = auto()  # only a wildcard covers it
    UNREACHABLE = auto()


class NoConnection(Exception):
    def __init__(self, reason: Reason) -> None:
        self.reason = reason


class Egress:
    def __init__(self, settings: ProjectSettings, taint: SessionTaint) -> None:
        self.settings = settings
        self.failures: dict[Host, Reason] = {}
        self._taint = taint
        self._dialer = Dialer()

    async def open(self, target: Host, scheme: str) -> Tunnel:
        """With the scheme `https` it obeys the Runtime's own HTTPS_PROXY. Raises NoConnection."""
        try:
            tunnel = await self._dial(target, scheme, await self._admit(target))
        except NoConnection as error:
            if len(self.failures) < MAX_FAILURES:
                self.failures[target] = error.reason
            raise
        self.failures.pop(target, None)
        return tunnel

    async def _admit(self, target: Host) -> Host:
        """The entry that lets `target` through. No other name is even looked up, as that would send it."""
        allowed = [host for host in self.settings.bash_hosts if host.covers(target)]
        packages = [host for host in self.settings.bash_package_hosts if host.covers(target)]
        if not (entries := allowed if self._taint.is_set else allowed + packages):
            raise NoConnection(Reason.TAINTED if packages else Reason.NOT_NAMED)
        entry = min(entries, key=lambda host: host.is_wildcard)
        # Not before, or naming any host would close the package hosts to every Session of the Project.
        if entry in allowed:
            try:
                await self._taint.add_mid_call(Taint(TaintKind.SHELL, str(entry)))
            except StorageError:
                raise NoConnection(Reason.UNREACHABLE) from None
        return entry

    async def _dial(self, target: Host, scheme: str, entry: Host) -> Tunnel:
        assert target.port
        origin = Origin(scheme, target.name, target.port)
        with anyio.move_on_after(CONNECT_SECONDS):
            # The address that was checked is dialled, since a second lookup could give another.
            for address in await _public_addresses(target) if entry.is_wildcard else [target.name]:
                with suppress(TransportError, ValueError, *tcp.ERRORS):
                    return await self._dialer.tunnel(origin, address)
        raise NoConnection(Reason.UNREACHABLE)


async def _public_addresses(target: Host) -> list[str]:
    found = await addresses.look_up(target.name)
    if not found or not all(map(addresses.is_public, found)):
        raise NoConnection(Reason.NOT_PUBLIC)
    return [*dict.fromkeys(map(str, found))]
