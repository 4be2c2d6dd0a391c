"""What a command prints.

Results go to stdout and everything else to stderr. Control characters are removed from both, because text
from a model or a Connector could otherwise send escape sequences to the user's terminal.
"""

import json
import os
import re
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

_CONTROL_CHARACTERS = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"


def strip_controls(text: str) -> str:
    return text if text.isprintable() else re.sub(_CONTROL_CHARACTERS, "", text)


def print_text(text: str, end: str = "\n") -> None:
    print(strip_controls(text), end=end, flush=True)


def note(text: str) -> None:
    """Print a hint or a warning on stderr."""
    print(strip_controls(text), file=sys.stderr, flush=True)


def print_result(args: Namespace, document: object, text: str) -> None:
    """Print `document` under --json, and else `text`, if there is any."""
    if args.json:
        print(json.dumps(document, indent=2), flush=True)
    elif text:
        print_text(text)


def table(rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns, with each row on one line."""
    cells = [[_one_line("-" if cell is None else str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _one_line(text: str) -> str:
    return strip_controls(text).replace("\n", " ").replace("\t", " ")


def shell_word(text: str) -> str:
    """`text` as one word of a line to paste. Bash and zsh read the form that holds control characters."""
    if text.isprintable():
        return shlex.quote(text)
    escaped = re.sub(rb"[^ -~]|['\\]", lambda byte: b"\\%03o" % ord(byte[0]), os.fsencode(text))
    return f"$'{escaped.decode()}'"


def command_line(args: Namespace, *words: str) -> str:
    """A `wisp` line to paste, which reaches the same Runtime as this command."""
    line = ["wisp", *words]
    for option in ("home", "config", "url"):
        if value := getattr(args, option):
            line += [f"--{option}", value]
    return " ".join(map(shell_word, line))


def print_page(args: Namespace, page: dict[str, Any], text: str) -> None:
    """Like `print_result`, with a note if `--limit` has left rows out."""
    print_result(args, page, text)
    if page["nextCursor"] and not args.json:
        note(f"These are the newest {args.limit}. --limit shows more.")


def screen_width() -> int:
    """The columns of the terminal that the output will reach, perhaps through a pager."""
    for stream in (1, 2, 0):
        with suppress(OSError):
            return os.get_terminal_size(stream).columns or 80
    return 80


def format_time(timestamp: str) -> str:
    """Drop the fraction of a second from one of the API's timestamps."""
    return timestamp[:19] + "Z"
