"""The `encoding` argument of the file tools."""

import codecs

from wisp.failures import ToolError
from wisp.text.decoding import Encoding, encoding_of

# Python has these among its codecs, but no file is saved in them.
_NOT_FOR_FILES = ("charmap", "idna", "punycode", "raw-unicode-escape", "undefined", "unicode-escape")
# These add a mark of their own to what they encode.
_WITHOUT_MARK = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}


def codec_named(name: str | None) -> str:
    """Python's own name for the encoding that the model has named, or for UTF-8. Raises ToolError."""
    try:
        codec = codecs.lookup(name or "utf-8").name
        if codec not in _NOT_FOR_FILES:
            "a".encode(codec)  # refuses those that are not for text, such as zlib
            return _WITHOUT_MARK.get(codec, codec)
    except (LookupError, ValueError):
        pass
    raise ToolError("There is no such encoding. Use a name such as cp1252, shift_jis, gb18030 or utf-16-le.")


def encoding_for(head: bytes, name: str | None) -> Encoding:
    """Of the file that starts with `head`. Its mark decides, and without one the name does."""
    codec, found = codec_named(name), encoding_of(head)
    return found if found.mark else Encoding(codec)
