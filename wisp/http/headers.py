"""What a header may hold, and the writing of a head.

h11 parses every head that comes in. Those that go out are written here, which is much cheaper.
"""

import re
from collections.abc import Iterable

HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
HEADER_VALUE = re.compile(r"[\t -~]*")
_TARGET = re.compile(r"[!-~]+")


def format_head(start_line: str, fields: Iterable[tuple[str, str]]) -> bytes:
    """Raises ValueError. With a line break, whoever chose a header's text could write the rest."""
    lines = [start_line]
    for name, value in fields:
        if not (HEADER_NAME.fullmatch(name) and HEADER_VALUE.fullmatch(value)):
            raise ValueError("a header is malformed")
        lines.append(f"{name}: {value}")
    return "\r\n".join([*lines, "\r\n"]).encode()


def request_head(method: str, target: str, fields: Iterable[tuple[str, str]]) -> bytes:
    """Raises ValueError."""
    if not _TARGET.fullmatch(target):
        raise ValueError("the target is malformed")
    return format_head(f"{method} {target} HTTP/1.1", fields)
