"""`wisp mcp`."""

import sys
from argparse import ArgumentParser, Namespace
from functools import cache, partial

from wisp.cli.connection import connect_patiently, find_home
from wisp.cli.host import background
from wisp.cli.options import add_project, seconds
from wisp.cli.terminal.output import note
from wisp.jsonrpc import Peer
from wisp.mcp import token
from wisp.mcp.server import Server
from wisp.mcp.tasks import Tasks
from wisp.system import shutdown
from wisp.system.paths import resolved

WAIT_SECONDS = 25  # many clients give up on a call after a minute, and a restart may add to this


def define_mcp(parser: ArgumentParser) -> None:
    parser.epilog = "Another agent runs this command. It starts a Runtime if none is up."
    add_project(parser, "in place of the current folder", default=".")
    summary = "how long a call waits before it gives the Run's id instead"
    parser.add_argument("--wait", type=seconds, default=WAIT_SECONDS, metavar="SECONDS", help=summary)
    parser.set_defaults(handler=_mcp)


def _mcp(args: Namespace) -> None:
    if sys.stdin.isatty():
        note("This command is for another agent to run, and now waits for its messages. Ctrl-D ends it.")
    root = resolved(args.project)

    @cache  # so that a token that is revoked stays so for as long as this process lives
    def tasks() -> Tasks:
        return Tasks(token.confined(partial(connect_patiently, args), find_home(args), root), root, args.wait)

    def open_tasks() -> Tasks:
        background.ensure_reachable(args)
        return tasks()

    peer = Peer.on_stdio()
    shutdown.exit_on_stop_signals()
    Server(open_tasks, peer).serve()
