"""`wisp login` and `wisp logout`."""

import time
from argparse import ArgumentParser, Namespace

from wisp.cli.connection import connect
from wisp.cli.exits import FAILED, Exit
from wisp.cli.host.status import reattest_if_failed
from wisp.cli.terminal.login import follow_link, prompt
from wisp.cli.terminal.output import note, print_result

_PROBE_TIMEOUT_SECONDS = 20
_POLL_SECONDS = 0.05


def define_login(parser: ArgumentParser) -> None:
    parser.epilog = "With no loginIssuer in the config, it asks for an API key."
    method = parser.add_mutually_exclusive_group()
    method.add_argument(
        "--manual", action="store_true", help="use a browser elsewhere, and paste its address"
    )
    method.add_argument("--api-key-stdin", action="store_true", help="read an API key from stdin")
    parser.set_defaults(handler=_login)


def define_logout(parser: ArgumentParser) -> None:
    parser.set_defaults(handler=_logout)


def _login(args: Namespace) -> None:
    client = connect(args)
    issuer = client.call("GET", "/v1/auth/status")["issuer"]
    if args.api_key_stdin or not issuer:
        client.call("POST", "/v1/auth/login", {"apiKey": prompt("API key", secret=True)})
    else:
        url = client.call("POST", "/v1/auth/login", {"manual": args.manual})["url"]
        follow_link(client, url, args.manual, "wisp login", "/v1/auth/status", "/v1/auth/login/complete")
    # The Runtime tries a new login on the proxy at once. Wait for that, to report a mistyped key now.
    reattest_if_failed(client)
    deadline = time.monotonic() + _PROBE_TIMEOUT_SECONDS
    while (state := client.call("GET", "/v1/health")["status"]) == "booting" and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    status = client.call("GET", "/v1/auth/status")
    print_result(args, status, "logged in" if status["loggedIn"] else "")
    if not status["loggedIn"]:
        raise Exit(FAILED, "the proxy refuses this login (HTTP 401)")
    if state != "ready":
        note(f"The Runtime is {state}, so the proxy may not have tried this login yet: see `wisp status`.")


def _logout(args: Namespace) -> None:
    status = connect(args).call("POST", "/v1/auth/logout")
    print_result(args, status, "logged out")
    if status["loggedIn"]:
        note("WISP_API_KEY in the Runtime's environment still serves as a login.")
