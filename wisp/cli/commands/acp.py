"""`wisp acp`."""

import sys
from argparse import ArgumentParser, Namespace
from functools import partial

from wisp.acp.agent import Agent
from wisp.cli.connection import connect_patiently
from wisp.cli.host import background
from wisp.cli.terminal.output import note
from wisp.jsonrpc import Peer
from wisp.system import shutdown


def define_acp(parser: ArgumentParser) -> None:
    parser.epilog = "An editor runs this command. It starts a Runtime if none is up."
    parser.set_defaults(handler=_acp)


def _acp(args: Namespace) -> None:
    if sys.stdin.isatty():
        note("This command is for an editor to run, and now waits for its messages. Ctrl-D ends it.")
    editor = Peer.on_stdio()
    shutdown.exit_on_stop_signals()
    Agent(partial(connect_patiently, args), partial(background.ensure_reachable, args), editor).serve()
