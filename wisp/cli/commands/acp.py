"""`wisp acp`."""

import os
import sys
from argparse import ArgumentParser, Namespace
from functools import partial

from wisp import home
from wisp.acp.agent import Agent
from wisp.acp.api import Host
from wisp.acp.rpc import Editor
from wisp.cli.connection import connect, find_home
from wisp.cli.host import background
from wisp.cli.terminal.output import note
from wisp.failures import ConfigError
from wisp.system import shutdown

_NO_CONFIG = (
    "Wisp is not set up yet: there is no {}. In a terminal, run `wisp up --provider NAME --model MODEL`, and"
    " then try again. `wisp up --help` lists the providers, and the other ways to reach a model."
)


def define_acp(parser: ArgumentParser) -> None:
    parser.epilog = "An editor runs this command. It starts a Runtime if none is up."
    parser.set_defaults(handler=_acp)


def _acp(args: Namespace) -> None:
    if sys.stdin.isatty():
        note("This command is for an editor to run, and now waits for its messages. Ctrl-D ends it.")
    # The protocol gets stdout to itself: whatever else is printed from here on goes to stderr.
    protocol = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    shutdown.exit_on_stop_signals()
    host = Host(partial(connect, args), partial(_ensure_running, args))
    Agent(host, Editor(sys.stdin.buffer, protocol)).serve()


def _ensure_running(args: Namespace) -> None:
    if args.url or os.environ.get("WISP_URL"):  # a Runtime that was named by its address is not ours to start
        connect(args).call("GET", "/v1/health")  # a wrong address is reported at once
        return
    try:
        background.ensure_running(args, find_home(args), {})
    except ConfigError:
        if os.path.exists(config_file := home.locate(args.home, args.config).config_file):
            raise
        raise ConfigError(_NO_CONFIG.format(config_file)) from None
