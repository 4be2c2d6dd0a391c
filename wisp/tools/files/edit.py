"""Replacing text in a file's bytes. LF and CRLF match each other, and the file keeps its own format."""

import io
import re

from wisp.failures import ToolError
from wisp.text.decoding import decode, encoding_of
from wisp.text.sanitize import defuse, has_look_alike, restore
from wisp.tools.files import nearest
from wisp.tools.files.text import is_binary

_REPEATED = "old is in the file more than once. Add the text around it"
_TOKEN_CHARS = 64  # old may end inside a token, which then takes this much of the file to recognise


def replace(data: bytes, old: bytes, new: bytes, *, replace_all: bool, limit: int) -> bytes:
    """`data` with `old` replaced. A result that would exceed `limit` bytes is refused before it is built."""
    if is_binary(data):
        raise ToolError("The file is binary, and only text can be edited. fs_write can replace all of it.")
    encoding = encoding_of(data)
    if encoding.codec == "utf-8":  # edited as bytes, so that those which are not UTF-8 are kept
        return _replace_in_utf8(data, old, new, replace_all, limit)
    try:
        data = decode(data).encode()
    except UnicodeDecodeError:
        raise ToolError(
            f"The file is not valid {encoding.codec}. Read it, and save it anew with fs_write."
        ) from None
    edited = _replace_in_utf8(data, old, new, replace_all, limit).decode()
    return encoding.mark + edited.encode(encoding.codec)


def _replace_in_utf8(data: bytes, old: bytes, new: bytes, replace_all: bool, limit: int) -> bytes:
    lf_data, old, new = (text.replace(b"\r\n", b"\n") for text in (data, old, new))
    if has_look_alike((old + new).decode()):
        old, new = _undo_defuse(lf_data.decode(errors="replace"), old.decode(), new.decode())
    if old == new:
        raise ToolError("old and new are the same, line ends aside, so nothing would change. Check new.")
    if not (count := lf_data.count(old)):
        advice = nearest.describe(lf_data, old.decode()) or "Read the file, and copy the text exactly."
        raise ToolError(f"old is not in the file. {advice}")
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
