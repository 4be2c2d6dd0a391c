"""A request's content blocks, as the content of one message."""

import base64
from collections.abc import Iterator
from urllib.parse import unquote_to_bytes

import anyio

from wisp.failures import invalid
from wisp.records import media
from wisp.records.messages import Content, File, Image, Part
from wisp.records.taint import Taint, TaintKind
from wisp.text.decoding import decode
from wisp.text.jsontext import Json
from wisp.text.sanitize import drop_invisible, frame, sanitize

THIRD_PARTY = Taint(TaintKind.THIRD_PARTY, "input")

_CHUNK = 2**16
_HEAD_BYTES = 2**13  # as for fs_read, a NUL in these makes a file binary
_URL_HEAD_CHARS = 1024
_LARGE_INPUTS = anyio.CapacityLimiter(1)  # more threads would only take the GIL from the event loop


async def convert(blocks: list[Json], field: str = "input") -> Content:
    chars = sum(
        100 + len(block["file"]["file_data"] if "file" in block else block.get("text", ""))
        for block in blocks
    )
    if chars <= _CHUNK:
        return of_blocks(blocks, field)
    return await anyio.to_thread.run_sync(of_blocks, blocks, field, limiter=_LARGE_INPUTS)


def of_blocks(blocks: list[Json], field: str = "input") -> Content:
    texts: list[str] = []
    parts: list[Part] = []
    for index, block in enumerate(blocks):
        text, attachment = _read(block, f"{field}[{index}]")
        if third_party := block.get("author") == "third_party":
            text = drop_invisible(text)  # its frame does the rest of the sanitising
        if not text or text.isspace():
            continue
        texts.append(frame("third_party", text) if third_party else text)
        if attachment is None or third_party:
            parts.append(texts[-1])
        if attachment:
            parts.append(attachment)
    has_third_party = any(block.get("author") == "third_party" for block in blocks)
    return Content(
        "\n\n".join(texts),
        () if all(isinstance(p, str) for p in parts) else parts,
        THIRD_PARTY if has_third_party else None,
    )


def _read(block: Json, field: str) -> tuple[str, Image | File | None]:
    """A block's text or, for one that goes to the model as it is, a placeholder and the part itself."""
    match block["type"]:
        case "image_url":
            return "[image]", Image(
                _labelled_by_bytes(block["image_url"]["url"]), block["image_url"].get("detail")
            )
        case "file":
            return _read_file(block["file"]["filename"], block["file"]["file_data"], block, field)
        case "pdf_text" if block["text"].strip():
            return _document(block.get("filename", "document.pdf"), block["text"], block), None
    return block["text"], None


def _labelled_by_bytes(url: str) -> str:
    """Providers refuse a data: URL whose media type is not that of its image."""
    head, comma, _ = url[:_URL_HEAD_CHARS].partition(",")
    if not (comma and head.startswith("data:") and head.endswith(";base64")):
        return url
    start = len(head) + 1
    try:
        media_type = media.type_of(base64.b64decode(url[start : start + 16]))
    except ValueError:
        return url
    return f"data:{media_type};base64,{url[start:]}" if media_type else url


def _read_file(name: str, encoded: str, block: Json, field: str) -> tuple[str, Image | File | None]:
    try:
        declared, data = _parse_file_data(encoded)
    except ValueError:
        raise invalid(f"{field}.file.file_data must be base64 or a data: URL.") from None
    media_type = media.type_of(data)
    if media_type is None and "\0" not in decode(data[:_HEAD_BYTES], "ignore"):
        return _document(name, _shown(data), block), None
    name = sanitize(name)
    part = media.as_part(media_type or declared or "application/octet-stream", data, name)
    return f"[{'image' if isinstance(part, Image) else 'file'}: {name}]", part


def _shown(data: bytes) -> str:
    try:
        return decode(data)
    except UnicodeDecodeError as error:
        note = f"[The file is not {error.encoding.upper()}. Other bytes show as escapes, such as \\xeb.]"
        return f"{decode(data, 'backslashreplace')}\n{note}"


def _document(name: str, text: str, block: Json) -> str:
    # A third party's block gets a frame of its own, and frames do not nest.
    third_party = block.get("author") == "third_party"
    return f"[file: {name}]\n{text}" if third_party else frame("file", text, name=name)


def _parse_file_data(encoded: str) -> tuple[str, bytes]:
    declared = ""
    if encoded.startswith("data:"):
        head, encoded = encoded[5:].split(",", 1)
        declared = head.partition(";")[0]
        data = b"".join(map(unquote_to_bytes, _chunks(encoded)))
        if not head.endswith(";base64"):
            return declared, data
        encoded = data.decode()
    digits = "".join(["".join(chunk.split()) for chunk in _chunks(encoded)])
    return declared, base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)


def _chunks(text: str) -> Iterator[str]:
    """Unquoting and splitting make an object of each piece of their input, so they get a little at a time."""
    start = 0
    while start < len(text):
        end = start + _CHUNK
        if (escape := text.rfind("%", end - 2, end)) >= 0:  # keep its digits with it
            end = escape
        yield text[start:end]
        start = end
