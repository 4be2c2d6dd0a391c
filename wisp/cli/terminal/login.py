"""Leads the person through a login: asks for a key, or sends them to the issuer."""

import os
import sys
import threading
import time
import webbrowser
from getpass import getpass

from wisp.cli.exits import FAILED, USAGE, Exit
from wisp.cli.terminal.output import note
from wisp.client.api import Client
from wisp.client.errors import ApiError
from wisp.system import user
from wisp.text.decoding import decode

_REDIRECT_POLL_SECONDS = 0.2
_MAX_INPUT_BYTES = 2**15  # above the Runtime's own limit, so that the Runtime reports an overlong input


def prompt(label: str, *, secret: bool = False) -> str:
    if secret and sys.stdin.isatty():
        try:
            text = getpass(f"{label} (not shown): ")
        except EOFError:
            text = ""
    else:
        note(f"{label}:")
        text = decode(sys.stdin.buffer.readline(_MAX_INPUT_BYTES), "replace")
    if not text.strip():
        raise Exit(USAGE, f"no {label} was given")
    return text.strip()


def follow_link(
    client: Client, url: str, manual: bool, command: str, status_path: str, complete_path: str
) -> None:
    """Send the user to the issuer, and return once the Runtime has the redirect. `command` is this one."""
    note(f"Open this link in a browser:\n\n{url}\n")
    if manual:
        _complete_manually(client, status_path, complete_path)
    else:
        _open_browser(url)
        note(f"Waiting for it. If the browser is on another machine, use `{command} --manual`.")
        _wait_for_redirect(client, status_path)


def _complete_manually(client: Client, status_path: str, complete_path: str) -> None:
    note("The browser will end on a page that does not load. Paste that page's address here.")
    while True:
        try:
            client.call("POST", complete_path, {"redirectUrl": prompt("address")})
            return
        except ApiError as error:
            if not (sys.stdin.isatty() and client.call("GET", status_path)["pending"]):
                raise
            note(str(error))


def _open_browser(url: str) -> None:
    # With no display, webbrowser would start a text browser in this very terminal.
    if os.environ.get("BROWSER") or (user.has_display() and sys.stderr.isatty()):
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()


def _wait_for_redirect(client: Client, status_path: str) -> None:
    while (status := client.call("GET", status_path))["pending"]:
        time.sleep(_REDIRECT_POLL_SECONDS)
    if "lastError" in status or not status["loggedIn"]:
        raise Exit(FAILED, status.get("lastError", "the login was not finished, or is refused"))
