"""The hosts that a Project's shell may reach, as the owner names them."""

import re
from ipaddress import IPv6Address
from typing import NamedTuple

WEB_PORTS = (80, 443)

_HOST = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|(\*\.)?([^:\s]{1,254}))(?::([0-9]{1,5}))?")
# A name cannot pass for an option, since the owner will paste it into a command.
_NAME = re.compile(r"[a-z0-9_][a-z0-9_-]*(?:\.[a-z0-9_-]+)*")


class Host(NamedTuple):
    name: str  # in lower-case ASCII, or an address. `*.example.org` stands for the names under that one.
    port: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Host":
        """Reads HOST[:PORT]. Raises ValueError."""
        if not (found := _HOST.fullmatch(text)):
            raise ValueError("not a host")
        address, wildcard, name, digits = found.groups("")
        port = int(digits) if digits else None
        if port is not None and not 0 < port < 2**16:
            raise ValueError("not a port")
        if address:
            return cls(str(IPv6Address(address)), port)
        name = name.encode("idna").decode().lower().removesuffix(".")
        if not _NAME.fullmatch(name) or (wildcard and "." not in name):
            raise ValueError("not a host")
        return cls(wildcard + name, port)

    @property
    def is_wildcard(self) -> bool:
        return self.name.startswith("*")

    @property
    def ports(self) -> tuple[int, ...]:
        return (self.port,) if self.port else WEB_PORTS

    def covers(self, target: "Host") -> bool:
        by_name = target.name.endswith(self.name[1:]) if self.is_wildcard else target.name == self.name
        return by_name and target.port in self.ports

    def shortened(self) -> "Host":
        """Without its port, if that goes without saying."""
        return Host(self.name) if self.port in WEB_PORTS else self

    def __str__(self) -> str:
        name = f"[{self.name}]" if ":" in self.name else self.name
        return f"{name}:{self.port}" if self.port else name
