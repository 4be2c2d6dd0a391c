"""`--header` and `--header-stdin`. The second keeps a secret out of the shell's history and of `ps`."""

import sys
from argparse import ArgumentParser, Namespace

from wisp.cli.exits import USAGE, Exit
from wisp.text.decoding import decode

_MAX_HEADER_BYTES = 65536


def add_headers(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--header", action="append", default=[], metavar="'NAME: VALUE'", help="an HTTP header"
    )
    parser.add_argument("--header-stdin", action="store_true", help="read headers from stdin, one a line")


def read_headers(args: Namespace) -> dict[str, str]:
    return dict(map(_parse_header, args.header + _header_lines(args)))


def _parse_header(text: str) -> tuple[str, str]:
    name, separator, value = text.partition(":")
    if not separator:
        raise Exit(USAGE, "a header must look like 'Authorization: Bearer TOKEN'")
    return name.strip(), value


def _header_lines(args: Namespace) -> list[str]:
    if not args.header_stdin:
        return []
    data = sys.stdin.buffer.read(_MAX_HEADER_BYTES + 1)
    if len(data) > _MAX_HEADER_BYTES:
        raise Exit(USAGE, f"--header-stdin takes at most {_MAX_HEADER_BYTES} bytes")
    try:
        lines = [line for line in decode(data).splitlines() if line.strip()]
    except UnicodeDecodeError:
        raise Exit(USAGE, "the headers on stdin are not UTF-8") from None
    if not lines:
        raise Exit(USAGE, "--header-stdin found no header on stdin")
    return lines
