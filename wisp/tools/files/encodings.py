"""The `encoding` argument of the file tools, and how a write keeps a file's encoding. No I/O."""

import codecs
import re
from functools import lru_cache

from wisp.failures import ToolError
from wisp.text.decoding import Encoding, as_text, encoding_of

NAME_IT = "Tell its encoding from its language, and give that as encoding, such as cp1252 or shift_jis."

_ESCAPE = r"\\x[89a-f][0-9a-f]"

# Python has these among its codecs, but no file is saved in them.
_NOT_FOR_FILES = ("charmap", "idna", "punycode", "raw-unicode-escape", "undefined", "unicode-escape")
# These add a mark of their own to what they encode.
_WITHOUT_MARK = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}


@lru_cache(maxsize=16)  # a search asks for each file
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


def encoding_to_keep(data: bytes, name: str | None) -> Encoding:
    """The one in which a file that holds `data` is saved again. Refuses a name that would convert it."""
    encoding = encoding_for(data, name)
    if not data:
        return encoding._replace(mark="".encode(name or "utf-8"))  # utf-8-sig and utf-16 ask for one
    if encoding.codec != "utf-8" and not encoding.mark and as_text(data) is not None:
        extends_ascii = "a\n".encode(encoding.codec) == b"a\n"
        if not (data.isascii() and extends_ascii):
            raise ToolError("The file is UTF-8, and a write keeps a file's encoding. Leave out encoding.")
    return encoding


def decode(body: bytes, encoding: Encoding) -> str:
    """The text of a file that is about to be changed. `body` is without the mark."""
    try:
        return body.decode(encoding.codec)
    except UnicodeError:
        advice = "Read it, and save it anew with fs_write." if encoding.mark else NAME_IT
        raise ToolError(f"The file is not {label(encoding)}, so nothing was written. {advice}") from None


def encode(text: str, encoding: Encoding) -> bytes:
    try:
        return encoding.mark + text.encode(encoding.codec)
    except UnicodeEncodeError as error:
        char = text[error.start]
        raise ToolError(
            f"{label(encoding)} has no {char} (U+{ord(char):04X}), so nothing was written. "
            "Use another character, or write a new file in UTF-8."
        ) from None


def refuse_copied_escapes(text: str, body: bytes, encoding: Encoding) -> None:
    """`fs_read` shows a byte that it cannot decode as an escape, which must not take that byte's place."""
    if not (escapes := set(re.findall(_ESCAPE, text))):
        return
    escapes -= set(re.findall(_ESCAPE, body.decode(encoding.codec, "replace")))  # the file's own text
    for codec in (encoding.codec, "utf-8"):
        if copied := escapes.intersection(re.findall(_ESCAPE, body.decode(codec, "backslashreplace"))):
            raise ToolError(
                f"{min(copied)} only stands for a byte that could not be decoded, so nothing was written. "
                "Read the file with its encoding, and use the real character."
            )
        if encoding.mark:  # it cannot have been read in any other way
            break


def label(encoding: Encoding) -> str:
    return "UTF-8" if encoding.codec == "utf-8" else encoding.codec
