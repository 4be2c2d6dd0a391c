"""The Runtime that a command's options name."""

from argparse import Namespace

from wisp.client import address
from wisp.client.api import Client


def connect(args: Namespace) -> Client:
    """A command reports a Runtime that is away, and does not wait for it."""
    client = Client(args.url, args.token, home=args.home, config=args.config, patience=0)
    client.address.refresh()
    return client


def connect_patiently(args: Namespace, token: str | None = None) -> Client:
    """For a command that serves another program, and so outlasts restarts."""
    return Client(args.url, token or args.token, home=args.home, config=args.config)


def find_home(args: Namespace) -> str:
    return address.find_home(args.home, args.config)
