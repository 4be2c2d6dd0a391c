"""Storing the key in a provider's usual variable as the login.

`POST /v1/auth/login` would give the key to whatever proxy the Runtime was started with, and a flag, a
variable or an older config can have made that another one. So the key is written to the home's login file
with the provider's origin. A Runtime reads that file at its start, and ignores a login for another origin.
"""

import os

from wisp.cli.host.config_file import locked
from wisp.cli.terminal.output import note
from wisp.config import Config
from wisp.proxy.providers import PROVIDERS
from wisp.system import disk


def store(settings: Config, *, replace: bool) -> bool:
    """Store the key if the proxy is a known provider, and return whether the login has changed.

    A login that the user has set up is left alone, unless `replace` says that they named the provider.
    """
    provider = next((each for each in PROVIDERS.values() if each.url == settings.proxy_url), None)
    if not (provider and (variable := provider.key_variable)):
        return False
    # Imported late, so that `wisp up` for any other proxy does not wait for them.
    import anyio

    from wisp.http.connection import Origin
    from wisp.oauth.credential import Credential, is_sendable
    from wisp.proxy.login import load_login

    key, origin = os.environ.get(variable, "").strip(), Origin.of(provider.url)
    disk.make_private_folder(settings.wisp_home)
    with locked(settings.wisp_home):
        stored = load_login(settings, origin)
        has_login = stored.credential or settings.login_issuer or os.environ.get("WISP_API_KEY")
        if has_login and not (key and replace):
            return False
        if not key:
            note(f"There is no key for {origin.host}: set {variable} and run `wisp up`, or run `wisp login`.")
            return False
        if not is_sendable(key):
            note(f"{variable} was not stored: it must hold the key alone, in visible ASCII with no space.")
            return False
        if stored.credential and stored.credential.token == key:
            note(f"The key in {variable} is the login already.")
            return False
        anyio.run(stored.save, Credential(key), origin)
    note(f"Stored the key in {variable} as the login, for {origin.host} alone.")
    return True
