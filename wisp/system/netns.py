"""Listens inside a sandbox's network, and hands the sockets out. Run as `netns.py PID PORT...`.

It is a script, with the standard library only, because a process that has threads cannot join a user
namespace, and none can leave one. Its stdin is a Unix socket, on which it sends a listener for each port.
"""

import ctypes
import fcntl
import os
import socket
import sys

assert sys.platform != "win32"

_NS_GET_USERNS = 0xB701


def main(pid: int, ports: list[int]) -> None:
    network = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
    # The network's owner, and not the command's own user namespace, which is nested and has no say over it.
    # Joining the one that we are already in fails, so this can never listen on the machine's own network.
    _join(fcntl.ioctl(network, _NS_GET_USERNS))
    _join(network)
    # On every address, since loopback is the only interface, and may not be up yet.
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    listeners = [socket.create_server(("", port), family=family, dualstack_ipv6=both) for port in ports]
    socket.send_fds(socket.socket(fileno=0), [b"."], [listener.fileno() for listener in listeners])


def _join(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace, 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]), [*map(int, sys.argv[2:])])
    except OSError as error:
        sys.exit(error.strerror)
