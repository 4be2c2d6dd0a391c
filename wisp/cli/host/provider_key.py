"""Making the key in a provider's usual variable the login.

The key always travels with its provider's address: in `PUT /v1/model`, or into login.json if no Runtime is
running. `POST /v1/auth/login` would give it to whatever proxy the Runtime has at that moment.
"""

import os
from typing import TYPE_CHECKING, NamedTuple

from wisp.cli.terminal.output import note
from wisp.config import Config
from wisp.proxy.providers import PROVIDERS, name_at
from wisp.system import disk
from wisp.system.lock import locked

if TYPE_CHECKING:
    from wisp.http.connection import Origin


class Key(NamedTuple):
    value: str
    variable: str
    url: str
    origin: "Origin"

    def note_stored(self) -> None:
        note(f"Stored the key in {self.variable} as the login, for {self.origin.host} alone.")


def find(settings: Config, *, replace: bool) -> Key | None:
    """The key to store, if the proxy is a known provider.

    A login that the user has set up is left alone, unless `replace` says that they named the provider.
    """
    name = name_at(settings.proxy_url)
    if not (name and (variable := PROVIDERS[name].key_variable)):
        return None
    # Imported late, so that `wisp up` for any other proxy does not wait for them.
    from wisp.http.connection import Origin
    from wisp.oauth.credential import is_sendable
    from wisp.proxy.logins import LoginFile

    key, origin = os.environ.get(variable, "").strip(), Origin.of(PROVIDERS[name].url)
    stored = LoginFile(settings.wisp_home).at(origin).credential
    has_login = stored or settings.login_issuer or os.environ.get("WISP_API_KEY")
    if has_login and not (key and replace):
        return None
    if not key:
        note(f"There is no key for {origin.host}: set {variable} and run `wisp up`, or run `wisp login`.")
    elif not is_sendable(key):
        note(f"{variable} was not stored: it must hold the key alone, in visible ASCII with no space.")
    elif stored and stored.token == key:
        note(f"The key in {variable} is the login already.")
    else:
        return Key(key, variable, PROVIDERS[name].url, origin)
    return None


def store(home_dir: str, key: Key) -> None:
    """For the next start."""
    import anyio

    from wisp.oauth.credential import Credential
    from wisp.proxy.logins import LoginFile

    disk.make_private_folder(home_dir)
    with locked(home_dir):
        anyio.run(LoginFile(home_dir).at(key.origin).save, Credential(key.value), key.origin)
    key.note_stored()
