"""`wisp models`."""

from argparse import ArgumentParser, Namespace

from wisp.cli.connection import connect
from wisp.cli.exits import FAILED
from wisp.cli.terminal.models import format_models
from wisp.cli.terminal.output import note, print_result


def define_models(parser: ArgumentParser) -> None:
    parser.set_defaults(handler=_models)


def _models(args: Namespace) -> int:
    catalog = connect(args).get_all("/v1/models", "models")
    print_result(args, catalog, format_models(catalog))
    if catalog["stateReason"]:
        note(catalog["stateReason"])
    return FAILED if catalog["stateReason"] else 0
