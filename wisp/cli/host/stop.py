"""`wisp stop`."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from wisp.cli.connection import find_home
from wisp.cli.exits import NO_RUNTIME, Exit
from wisp.cli.host.background import drain, stoppable_owner
from wisp.cli.options import reject_url_and_token
from wisp.cli.terminal.output import print_result

if TYPE_CHECKING:
    pass


def define_stop(parser: ArgumentParser) -> None:
    parser.set_defaults(handler=_stop)


def _stop(args: Namespace) -> None:
    reject_url_and_token(args)
    home_dir = find_home(args)
    if not (owner := stoppable_owner(home_dir)):
        raise Exit(NO_RUNTIME, f"no Runtime is serving {home_dir}")
    drain(home_dir, owner)
    print_result(args, {"stopped": True, "pid": owner["pid"]}, "stopped")
