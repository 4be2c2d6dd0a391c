"""Replacing text in a file's bytes. LF and CRLF match each other, and the file keeps its own format."""

import io
import re

from wisp.failures import ToolError
from wisp.text.decoding import Encoding
from wisp.text.sanitize import defuse, has_look_alike, restore
from wisp.tools.files import encodings, nearest
from wisp.tools.files.text import is_binary

_REPEATED = "old is in the file more than once. Add the text around it"
_TOKEN_CHARS = 64  # old may end inside a token, which then takes this much of the file to recognise


class NoMatch(ToolError):
    """Its message may quote the file."""


def replace(
    data: bytes, old: bytes, new: bytes, *, replace_all: bool, limit: int, encoding_name: str | None = None
) -> bytes:
    """`data` with `old` replaced. A result that would exceed `limit` bytes is refused before it is built."""
    encoding = encodings.encoding_to_keep(data, encoding_name)
    if is_binary(data, encoding):
        raise ToolError("The file is binary, and only text can be edited. Use the shell if you have one.")
    body = data.removeprefix(encoding.mark)
    encodings.refuse_copied_escapes((old + new).decode(), body, encoding)
    if encoding.codec == "utf-8":  # edited as bytes, so that those which are not UTF-8 are kept
        if not _is_safe_in_any_encoding(body, old, new):
            encodings.decode(body, encoding)
        return encoding.mark + _replace_in_utf8(body, old, new, replace_all, limit)
    text = encodings.decode(body, encoding)
    _check_round_trip(data, text, encoding)
    edited = _replace_in_utf8(text.encode(), old, new, replace_all, limit)
    return encodings.encode(edited.decode(), encoding)


def _is_safe_in_any_encoding(data: bytes, old: bytes, new: bytes) -> bool:
    """In Shift JIS, GBK and Big5, the second byte of a character can look like an ASCII letter or digit."""
    if not (old + new).isascii():
        return False
    first_line = old.splitlines()[0]
    return old < b"0" or not re.search(rb"[\x80-\xff]" + re.escape(first_line), data)


def _check_round_trip(data: bytes, text: str, encoding: Encoding) -> None:
    """Some encodings have two spellings of one character."""
    if encodings.encode(text, encoding) != data:
        raise ToolError(
            f"Saving the file as {encoding.codec} would change bytes outside old. "
            "Check the encoding, or replace the whole file with fs_write."
        )


def _replace_in_utf8(data: bytes, old: bytes, new: bytes, replace_all: bool, limit: int) -> bytes:
    lf_data, old, new = (text.replace(b"\r\n", b"\n") for text in (data, old, new))
    if has_look_alike((old + new).decode()):
        old, new = _undo_defuse(lf_data.decode(errors="replace"), old.decode(), new.decode())
    if old == new:
        raise ToolError("old and new are the same, line ends aside, so nothing would change. Check new.")
    if not (count := lf_data.count(old)):
        advice = nearest.describe(lf_data, old.decode()) or "Read the file, and copy the text exactly."
        raise NoMatch(f"old is not in the file. {advice}")
    if not replace_all and lf_data.find(old, lf_data.find(old) + 1) >= 0:
        raise ToolError(f"{_REPEATED}, or set replaceAll.")
    if len(data) + count * (len(new) - len(old)) > limit:
        raise ToolError(f"The file would grow past {limit >> 20} MiB. Put the new text in another file.")
    if len(lf_data) == len(data):  # every line ends in LF
        return data.replace(old, new)
    if lf_data.count(b"\n") == len(data) - len(lf_data):  # every line ends in CRLF
        return lf_data.replace(old, new).replace(b"\n", b"\r\n")
    return _replace_in_mixed(data, lf_data, old, new)


def _undo_defuse(text: str, old: str, new: str) -> tuple[bytes, bytes]:
    """The model saw the file's `text` defused, so `old` is looked for there. Defusing keeps every index."""
    shown = defuse(text)
    spellings = {text[match.start() : match.end()] for match in re.finditer(re.escape(old), shown)}
    if len(spellings) > 1:
        raise ToolError(f"{_REPEATED}, and edit one place at a time.")
    if not spellings:
        return restore(old, text).encode(), restore(new, text).encode()
    real, end = spellings.pop(), shown.index(old) + len(old)
    after = text[end : end + _TOKEN_CHARS]
    return real.encode(), restore(new + after, text, real + after)[: len(new)].encode()


def _replace_in_mixed(data: bytes, lf_data: bytes, old: bytes, new: bytes) -> bytes:
    """Replace in a file that has both LF and CRLF. `lf_data` is `data` with LF only.

    Each new line ends as the old line in its position did, and extra lines end as the last old one did.
    `crlf` has one flag for each line of the file, and `new_crlf` collects the flags for the result.
    """
    crlf = bytes(line.endswith(b"\r\n") for line in io.BytesIO(data) if line.endswith(b"\n"))
    old_newlines, new_newlines = old.count(b"\n"), new.count(b"\n")
    new_crlf, line, position = bytearray(), 0, 0
    while (start := lf_data.find(old, position)) >= 0:
        first = line + lf_data.count(b"\n", position, start)
        new_crlf += crlf[line : first + min(old_newlines, new_newlines)]
        line, position = first + old_newlines, start + len(old)
        last = min(line - old.endswith(b"\n"), len(crlf) - 1)
        new_crlf += crlf[last : last + 1] * (new_newlines - old_newlines)
    ends = iter(new_crlf + crlf[line:])
    result = bytearray()
    for text in io.BytesIO(lf_data.replace(old, new)):
        result += text[:-1] + b"\r\n" if text.endswith(b"\n") and next(ends) else text
    return bytes(result)
