"""Turning a user's bytes into text. A byte-order mark decides, and otherwise they are UTF-8.

Nothing is guessed, because detectors misread small files too often.
"""

import codecs
from typing import NamedTuple


class Encoding(NamedTuple):
    """How a file was saved: `mark + text.encode(codec)` gives its bytes again."""

    codec: str
    mark: bytes = b""


_UNMARKED = Encoding("utf-8")
_MARKED = (
    Encoding("utf-8", codecs.BOM_UTF8),
    Encoding("utf-32-le", codecs.BOM_UTF32_LE),  # before UTF-16, whose mark is the start of this one
    Encoding("utf-32-be", codecs.BOM_UTF32_BE),
    Encoding("utf-16-le", codecs.BOM_UTF16_LE),
    Encoding("utf-16-be", codecs.BOM_UTF16_BE),
)


def encoding_of(data: bytes) -> Encoding:
    return next((each for each in _MARKED if data.startswith(each.mark)), _UNMARKED)


def decode(data: bytes, errors: str = "strict") -> str:
    """The text, without its mark. `errors` is as for `bytes.decode`."""
    encoding = encoding_of(data)
    return data.removeprefix(encoding.mark).decode(encoding.codec, errors)


def as_text(data: bytes) -> str | None:
    """The text, or None if the bytes do not decode or hold a NUL, as no text does."""
    try:
        text = decode(data)
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text
