"""`wisp run --standalone`: a Runtime that lasts for one command."""

import os
import secrets
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from wisp import home
from wisp.cli.host.background import ensure_running
from wisp.cli.options import reject_url_and_token


@contextmanager
def runtime(args: Namespace) -> Iterator[bool]:
    """Make sure that the home has a Runtime. Gives whether it is this command's own."""
    reject_url_and_token(args)
    if os.environ.get("WISP_URL"):
        yield False
        return
    location = home.locate(args.home, args.config)
    if not (os.environ.get("WISP_AGENT_TOKEN") or home.read_config(location.config_file).get("agentToken")):
        os.environ["WISP_AGENT_TOKEN"] = secrets.token_urlsafe(32)  # so that a CI job needs no config
    child = ensure_running(args, location.home, {}, standalone=True)
    try:
        yield bool(child)
    finally:
        if child:
            child.communicate()  # it drains when its stdin closes, as it would if this command were killed
