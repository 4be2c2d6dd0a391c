"""Answers go to stdout and all else to stderr, and neither can carry an escape sequence to a terminal."""

import json
import re
import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import Any

from wisp.failures import WispError

FAILED, USAGE, NO_RUNTIME, BAD_TOKEN, EX_CONFIG = 1, 2, 4, 5, 78

_CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"


class Exit(WispError):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


def harmless(text: str) -> str:
    return text if text.isprintable() else re.sub(_CONTROL, "", text)


def say(text: str, end: str = "\n") -> None:
    print(harmless(text), end=end, flush=True)


def note(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)


def answer(args: Namespace, document: object, text: str) -> None:
    """Print `document` under --json, and else `text`, if there is any."""
    if args.json:
        print(json.dumps(document, indent=2), flush=True)
    elif text:
        say(text)


def table(rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns, with each row on one line."""
    cells = [[_one_line("-" if cell is None else str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _one_line(text: str) -> str:
    return harmless(text).replace("\n", " ").replace("\t", " ")


def listing(args: Namespace, page: dict[str, Any], text: str) -> None:
    """`answer`, for a page that `--limit` may have cut."""
    answer(args, page, text)
    if page["nextCursor"] and not args.json:
        note(f"These are the newest {args.limit}. --limit shows more.")


def to_the_second(time: str) -> str:
    return time[:19] + "Z"
