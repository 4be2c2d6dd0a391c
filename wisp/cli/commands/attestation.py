"""`wisp attestation`."""

import json
from argparse import ArgumentParser, Namespace

from wisp.cli.connection import connect
from wisp.cli.exits import FAILED
from wisp.cli.terminal.output import note, print_result, table

_ATTESTATION_FIELDS = ("mode", "scope", "reason", "checkedAt", "transportFailures")
_MEASUREMENTS_FIX = (
    "To accept these measurements, check them against what the proxy's operator publishes,"
    " add the set to attestationMeasurements with `wisp config set`, and run `wisp restart`."
)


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
