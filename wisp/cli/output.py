"""Answers go to stdout and all else to stderr, and neither can carry an escape sequence to a terminal."""

import json
import re
import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence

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
        encoded = json.dumps(document, ensure_ascii=False, indent=2)
        print(re.sub(_CONTROL, lambda found: f"\\u{ord(found[0]):04x}", encoded))
    elif text:
        say(text)


def table(rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns, with each row on one line."""
    cells = [[re.sub(r"[\n\t]", " ", "-" if cell is None else str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def to_the_second(time: str) -> str:
    return time[:19] + "Z"
