"""The Service Token that `wisp mcp` works with.

The other agent may have read anything, so it never acts as the owner. Each folder has one untrusted token.
Its secret is kept in the home, because threads and Runs belong to their token, and must outlast this process.
"""

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress

from wisp.client.api import Client
from wisp.client.errors import ApiError
from wisp.system.disk import make_private_folder, write_private
from wisp.system.lock import locked

FOLDER = "mcp-tokens"


def confined(connect: Callable[[str | None], Client], home: str, root: str) -> Client:
    """A client with a Service Token. `connect` takes a token, or None for the one that the user has."""
    given = connect(None)
    if not _is_answered(given, "/v1/tokens", unless=403):  # it is a Service Token already
        return given
    name = _token_name(root, given.address.given_url)
    make_private_folder(folder := os.path.join(home, FOLDER))
    path = os.path.join(folder, name)
    with locked(folder):  # or two servers that start together could undo each other's token
        with suppress(FileNotFoundError), open(path, encoding="ascii", errors="ignore") as file:
            if (secret := file.read().strip()) and _is_answered(connect(secret), "/v1/sessions", unless=401):
                return connect(secret)
        write_private(path, secret := _new_secret(given, name, root))
        return connect(secret)


def _is_answered(client: Client, listing: str, unless: int) -> bool:
    try:
        client.call_patiently("GET", listing, limit=1)
    except ApiError as error:
        if error.status != unless:
            raise
        return False
    return True


def _token_name(root: str, url: str) -> str:
    """The URL counts, so that one Runtime's secret is never tried on another."""
    label = re.sub(r"[^A-Za-z0-9._-]", "", os.path.basename(root))[:32]
    digest = hashlib.sha256(os.fsencode(f"{root}\0{url}")).hexdigest()
    return f"mcp-{label}-{digest[:12]}"


def _new_secret(owner: Client, name: str, root: str) -> str:
    try:
        token = owner.call_patiently(
            "POST", "/v1/tokens", {"name": name, "scopes": ["run"], "projects": [root]}
        )
    except ApiError as error:
        if error.code != "token_exists":
            raise
        token = owner.call_patiently("POST", f"/v1/tokens/{name}/rotate", {})  # its secret has been lost
    return str(token["token"])
