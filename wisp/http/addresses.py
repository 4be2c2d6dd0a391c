"""Where a name leads: to this machine, a private network, or the internet."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import anyio

_NAT64 = ip_network("64:ff9b::/96")


async def look_up(host: str) -> list[IPv4Address | IPv6Address]:
    try:
        found = await anyio.getaddrinfo(host, None)
    except (OSError, ValueError):
        return []
    return [_unwrap(ip_address(address[0])) for *_, address in found]


def _unwrap(address: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """The IPv4 address that an IPv6 address stands for, if it stands for one."""
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address


def is_local(address: IPv4Address | IPv6Address) -> bool:
    """This machine, or its link, where clouds keep the service that hands out a machine's credentials."""
    return address.is_loopback or address.is_unspecified or address.is_link_local


def is_public(address: IPv4Address | IPv6Address) -> bool:
    is_site_local = isinstance(address, IPv6Address) and address.is_site_local
    return address.is_global and not (address.is_reserved or address.is_multicast or is_site_local)
