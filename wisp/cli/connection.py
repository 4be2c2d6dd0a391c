"""Finds the Runtime that a command speaks to."""

import os
from argparse import Namespace
from typing import Any

from wisp import home
from wisp.cli.exits import USAGE, Exit
from wisp.client.api import Client
from wisp.client.errors import Unreachable
from wisp.failures import ConfigError
from wisp.system import lock


class NotServed(Unreachable):
    """No Runtime holds the home's lock."""

    def __init__(self, home_dir: str) -> None:
        self.problem = f"no Runtime is serving {home_dir}"
        super().__init__(f"{self.problem}: start one with `wisp up`")


class _OwnerClient(Client):
    """Reads runtime.lock for each request, since a command may outlast a restart and so its token."""

    def __init__(self, home_dir: str, address: dict[str, Any], pinned: bool) -> None:
        super().__init__(address["url"], address["token"])
        self._home_dir = home_dir
        self._pinned = pinned  # the user named this URL

    def locate(self) -> None:
        address = lock.address(self._home_dir)
        if address and not (self._pinned and address["url"] != self.url):
            self.url, self.token = address["url"], address["token"]


def connect(args: Namespace) -> Client:
    """A client for the Runtime that the flags, the environment or the lock file name."""
    url = (args.url or os.environ.get("WISP_URL", "")).rstrip("/")
    token = (args.token or os.environ.get("WISP_TOKEN", "")).strip()
    if not (url and token):
        home_dir = find_home(args)
        address = lock.address(home_dir)
        if not (url or address):
            raise NotServed(home_dir)
        # The token in runtime.lock is sent only to the address in runtime.lock.
        if address and url in ("", address["url"]):
            return (
                Client(address["url"], token) if token else _OwnerClient(home_dir, address, pinned=bool(url))
            )
    return Client(url, token)


def find_home(args: Namespace) -> str:
    """The home in which to look for a Runtime.

    If the config cannot be read, this falls back to the default home, so that a typing mistake in the file
    does not keep the user from reaching a Runtime that is already running.
    """
    try:
        return home.locate(args.home, args.config).home
    except ConfigError as error:
        if args.home or args.config or os.environ.get("WISP_HOME"):
            raise Exit(USAGE, str(error)) from None
        if not lock.owner(default := home.absolute(home.DEFAULT)):
            raise Unreachable(f"no Runtime was found, and {error}") from None
        return default
