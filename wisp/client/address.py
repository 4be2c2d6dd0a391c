"""Where the Runtime is, and the token for it: from the arguments, the environment, or its home."""

import os

from wisp import home
from wisp.client.errors import NotServed, Unreachable, Unsendable
from wisp.failures import ConfigError
from wisp.system import lock


class Address:
    def __init__(self, url: str | None, token: str | None, home_dir: str | None, config: str | None) -> None:
        # An empty token must not fall back to the owner's.
        if token is not None and not token.strip():
            raise Unsendable("the token is empty")
        self.url = self.given_url = (url or os.environ.get("WISP_URL", "")).rstrip("/")
        self.token = self._given_token = (token or os.environ.get("WISP_TOKEN", "")).strip()
        if not (self.token.isascii() and self.token.isprintable()):
            raise Unsendable("the token must be printable ASCII")
        self._home = None if self.url and self.token else find_home(home_dir, config)

    def refresh(self) -> None:
        """Read runtime.lock before each request, since a restart can change the port and the token."""
        if self._home is None:
            return
        served = lock.address(self._home)
        if not (served or self.given_url):  # another program may have the old port by now
            raise NotServed(self._home)
        # The token in runtime.lock is sent only to the address in runtime.lock.
        if served and self.given_url in ("", served["url"]):
            self.url, self.token = served["url"], self._given_token or served["token"]


def find_home(home_dir: str | None, config: str | None) -> str:
    """The home in which to look for a Runtime.

    If the config cannot be read, this falls back to the default home, so that a typing mistake in the file
    does not keep the user from reaching a Runtime that is already running.
    """
    try:
        return home.locate(home_dir, config).home
    except ConfigError as error:
        if home_dir or config or os.environ.get("WISP_HOME"):
            raise Unsendable(str(error)) from None
        if not lock.owner(default := home.absolute(home.DEFAULT)):
            raise Unreachable(f"no Runtime was found, and {error}") from None
        return default
