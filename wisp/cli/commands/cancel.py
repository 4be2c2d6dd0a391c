"""`wisp cancel`."""

from argparse import ArgumentParser, Namespace

from wisp.cli.connection import connect
from wisp.cli.options import nonempty
from wisp.cli.terminal.output import note, print_result
from wisp.client.api import quote_segment


def define_cancel(parser: ArgumentParser) -> None:
    parser.add_argument("target", type=nonempty, metavar="SESSION|RUN", help="its id")
    parser.set_defaults(handler=_cancel)


def _cancel(args: Namespace) -> None:
    kind = "runs" if args.target.startswith("run_") else "sessions"
    stopped = connect(args).call("POST", f"/v1/{kind}/{quote_segment(args.target)}/cancel") or {"runIds": []}
    print_result(args, stopped, "\n".join(f"cancelled {run_id}" for run_id in stopped["runIds"]))
    if not stopped["runIds"]:
        note("There was nothing to cancel.")
