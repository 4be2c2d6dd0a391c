"""`wisp attestation`."""

import json
from argparse import ArgumentParser, Namespace

from wisp.cli.client import Client
from wisp.cli.output import FAILED, answer, note, table

_DETAILS = ("mode", "scope", "reason", "checkedAt", "transportFailures")
_PASTE = (
    "To accept these measurements, check them against what the proxy's operator publishes,"
    " add the set to attestationMeasurements in runtime.json, and start the Runtime again."
)


def define_attestation(parser: ArgumentParser) -> None:
    parser.add_argument("--refresh", action="store_true", help="attest now, and show the new verdict")
    parser.set_defaults(act=_show)


def renew_failure(client: Client) -> None:
    """Attest again after a failed verdict, which may date from before this start or this login."""
    if client.call("GET", "/v1/health")["status"] == "attestation_failed":
        client.call("POST", "/v1/attestation/refresh")


def _show(args: Namespace) -> int:
    method, path = ("POST", "/v1/attestation/refresh") if args.refresh else ("GET", "/v1/attestation")
    found = Client(args).call(method, path)
    text = table([("verdict", found["verdict"]), *((name, found[name]) for name in _DETAILS if found[name])])
    if found["measurements"]:
        text += "\n\nmeasurements last seen\n" + json.dumps(found["measurements"], indent=2)
    answer(args, found, text)
    for warning in found["warnings"]:
        note(warning)
    if found["measurements"] and "attestationMeasurements" in (found["reason"] or ""):
        note(_PASTE)
    return 0 if found["verdict"] in ("verified", "graced", "off") else FAILED
