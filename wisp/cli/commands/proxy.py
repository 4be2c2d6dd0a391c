"""The commands about the proxy: `wisp login`, `logout`, `models` and `attestation`."""

import json
import time
from argparse import ArgumentParser, Namespace

from wisp.cli.connection import connect
from wisp.cli.exits import FAILED, Exit
from wisp.cli.host.status import reattest_if_failed
from wisp.cli.terminal.login import follow_link, prompt
from wisp.cli.terminal.models import format_models
from wisp.cli.terminal.output import note, print_result, table

_PROBE_TIMEOUT_SECONDS = 20
_POLL_SECONDS = 0.05
_ATTESTATION_FIELDS = ("mode", "scope", "reason", "checkedAt", "transportFailures")
_MEASUREMENTS_FIX = (
    "To accept these measurements, check them against what the proxy's operator publishes,"
    " add the set to attestationMeasurements with `wisp config set`, and run `wisp restart`."
)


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


def define_models(parser: ArgumentParser) -> None:
    parser.set_defaults(handler=_models)


def _models(args: Namespace) -> int:
    catalog = connect(args).get_all("/v1/models", "models")
    print_result(args, catalog, format_models(catalog))
    if catalog["stateReason"]:
        note(catalog["stateReason"])
    return FAILED if catalog["stateReason"] else 0


def define_attestation(parser: ArgumentParser) -> None:
    parser.add_argument("--refresh", action="store_true", help="attest now, and show the new verdict")
    parser.set_defaults(handler=_attestation)


def _attestation(args: Namespace) -> int:
    method, path = ("POST", "/v1/attestation/refresh") if args.refresh else ("GET", "/v1/attestation")
    found = connect(args).call(method, path)
    text = table(
        [("verdict", found["verdict"]), *((name, found[name]) for name in _ATTESTATION_FIELDS if found[name])]
    )
    if found["measurements"]:
        text += "\n\nmeasurements last seen\n" + json.dumps(found["measurements"], indent=2)
    print_result(args, found, text)
    for warning in found["warnings"]:
        note(warning)
    if found["measurements"] and "attestationMeasurements" in (found["reason"] or ""):
        note(_MEASUREMENTS_FIX)
    return 0 if found["verdict"] in ("verified", "graced", "off") else FAILED
