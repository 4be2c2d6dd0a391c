"""The parts of a command line that several commands share."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from wisp.cli.exits import USAGE, Exit


class Actions:
    """A command's subcommands, such as `list` in `wisp sessions list`."""

    def __init__(self, parser: ArgumentParser) -> None:
        self._group = parser.add_subparsers(title="actions", metavar="ACTION")

    def add(self, name: str, handler: Callable[[Namespace], int | None], summary: str) -> ArgumentParser:
        action = self._group.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        action.set_defaults(handler=handler)
        return action


def add_operand(parser: ArgumentParser, name: str, summary: str, **options: Any) -> None:
    parser.add_argument(name, type=nonempty, metavar=name.upper(), help=summary, **options)


def add_project(parser: ArgumentParser, summary: str, **options: Any) -> None:
    parser.add_argument("--project", type=project_root, metavar="PATH", help=summary, **options)


def add_limit(parser: ArgumentParser) -> None:
    parser.add_argument("--limit", type=positive_int, default=50, metavar="N", help="how many (default 50)")


def add_local(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--local",
        nargs="?",
        const="Qwen/Qwen3-4B-GGUF:Q4_K_M",
        metavar="MODEL",
        help="run a model in Wisp: tiny, a .gguf file, or repo:quant from Hugging Face (default %(const)s)",
    )


def reject_empty_options(args: Namespace) -> None:
    """Taken as unset, a secret or a path that failed to arrive would mean the owner, or the default home."""
    for option, variable in (
        ("home", "WISP_HOME"),
        ("url", "WISP_URL"),
        ("token", "WISP_TOKEN"),
        ("config", ""),
    ):
        name, value = f"--{option}", getattr(args, option)
        if value is None and variable:
            name, value = variable, os.environ.get(variable)
        if value is not None and not value.strip():
            raise Exit(USAGE, f"{name} is set but empty: give it a value, or leave it out")


def reject_url_and_token(args: Namespace) -> None:
    if args.url or args.token:
        hint = "; the model's address goes in --proxy" if args.url and "proxy" in args else ""
        raise Exit(USAGE, f"this command acts on a home: name it with --home, not --url or --token{hint}")


def project_root(path: str) -> str:
    """A Project's root, as the Runtime stores it."""
    try:
        return os.path.realpath(os.path.expanduser(nonempty(path)))
    except FileNotFoundError:
        raise Exit(USAGE, "the current folder no longer exists") from None


def nonempty(text: str) -> str:
    """Reject an empty argument, which usually comes from a shell variable that was not set."""
    if not text:
        raise ArgumentTypeError("must not be empty")
    return text


def seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < (value := float(text)) < 1e8:
            return value
    raise ArgumentTypeError("must be a number of seconds above 0")


def dollars(text: str) -> float:
    with suppress(ValueError):
        if 0 < (value := float(text)) <= 1e9:
            return value
    raise ArgumentTypeError("must be a number of US dollars above 0, like 0.50")


def positive_int(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text)):
        raise ArgumentTypeError("must be a whole number above 0")
    return int(text)
