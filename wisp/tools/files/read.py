"""`fs_read`: one page of a text file of any size, or an image or a PDF."""

import io
import os
from itertools import islice
from typing import NamedTuple

from anyio.from_thread import check_cancelled

from wisp.concurrency.threads import in_thread
from wisp.failures import ToolError
from wisp.project.folder import MAX_FILE_BYTES
from wisp.records import media
from wisp.records.calls import Result
from wisp.records.seen import Shown, fingerprint
from wisp.text.jsontext import Json, fix_surrogates
from wisp.text.sanitize import sanitize
from wisp.tools.files import encodings, paths
from wisp.tools.files.text import TextFile, is_binary
from wisp.tools.tool import Workspace

MAX_LINES = 2000
MAX_PAGE_BYTES = 50_000
NOTES_CHARS = 500
MAX_COUNTED_BYTES = 2**27  # a larger file is not read to its end just to say how many lines it has


class _Excerpt(NamedTuple):
    """Of the file's text in UTF-8."""

    data: bytes
    start: int
    size: int  # of the whole text, if its lines were counted
    lines: int | None


def page_size(workspace: Workspace) -> int:
    """How much a result may hold before its notes, so that the toolbox does not cut out its middle."""
    return min(MAX_PAGE_BYTES, max(workspace.max_result_chars - NOTES_CHARS, workspace.max_result_chars // 4))


async def read_file(workspace: Workspace, arguments: Json) -> Result:
    async with paths.with_advice(workspace.project, arguments["path"]):
        return await in_thread(workspace.project.folder.root, _read, workspace, arguments)


def _read(workspace: Workspace, arguments: Json) -> Result:
    path = arguments["path"]
    place = paths.place_of(workspace.project, path)
    with place.folder.open_file(path) as file:
        # A file that `fs_write` could replace is read once, so that its page and its fingerprint agree.
        size = os.fstat(file.fileno()).st_size
        whole = file.read(size) if size <= MAX_FILE_BYTES else None
        source = file if whole is None else io.BytesIO(whole)
        text, name = TextFile(source, arguments.get("encoding")), fix_surrogates(os.path.basename(path))
        if media_type := media.type_of(text.head):
            data = text.head + source.read(min(text.size, media.MAX_PDF_BYTES))  # enough to be over any limit
            media.check_limits(media_type, data)
            part = media.as_part(media_type, data, sanitize(name))
            return Result(f"[Attached: {name}, {media_type}, {len(data)} bytes.]", attachments=(part,))
        if is_binary(text.head, text.encoding):
            raise ToolError(
                f"{name} is binary. Only text, PNG, JPEG, GIF, WebP and PDF can be read. "
                "Convert it to one of those, or ask for that."
            )
        page, excerpt = _read_text(text, arguments, page_size(workspace))
    if whole is None:
        return Result(page)
    content, end = (
        fingerprint(place.prefix + place.folder.resolve(path), whole),
        excerpt.start + len(excerpt.data),
    )
    return Result(
        page, seen=Shown(content, f"{content} {text.encoding.codec}", excerpt.start, end, excerpt.size)
    )


def _read_text(text: TextFile, arguments: Json, size: int) -> tuple[str, _Excerpt]:
    """A page with its notes, and which part of the text it is."""
    first = int(arguments.get("offset", 1))  # JSON Schema lets 3.0 pass as an integer
    column = int(arguments.get("column", 0))
    if first < 0:
        first += 1 + _count_lines(text)
    first = max(first, 1)
    excerpt = _read_from(text, first, column, size)
    data, total = excerpt.data, excerpt.lines
    if total == 0:
        return "[The file is empty.]", excerpt
    if total and first > total:
        raise ToolError(f"offset is past the end: the last line is {total}. offset -20 gives the last 20.")

    whole_lines = data if len(data) <= size else data[: data.rfind(b"\n", 0, size) + 1]
    lines = [*islice(io.BytesIO(whole_lines), min(int(arguments.get("limit", MAX_LINES)), MAX_LINES))]
    page, last, notes = b"".join(lines), first + max(len(lines) - 1, 0), []
    extent = f"of {total}" if total else f"of a file of {text.size // 10**6} MB"
    if data and not lines:
        page = data[: _character_start(data, size)]
        onward = f"Go on with offset {first} and column {column + len(page)}, or search it with fs_grep."
        notes.append(f"[Line {first} {extent} is too long to show whole. {onward}]")
    elif last != total:
        tail = "" if total else " A negative offset reads the end, and counts the lines."
        notes.append(f"[Lines {first} to {last} {extent}. Go on with offset {last + 1}.{tail}]")
    elif first > 1 or column:
        notes.append(f"[Lines {first} to {last} {extent}.]")
    if text.has_escapes:
        advice = "" if text.encoding.mark else f" {encodings.NAME_IT}"
        notes.append(
            f"[The file is not {encodings.label(text.encoding)}: some bytes show as escapes.{advice}]"
        )
    shown = page.decode(errors="replace")  # `column` may be inside a character
    return "\n".join([shown.removesuffix("\n"), *notes]) if notes else shown, excerpt._replace(data=page)


def _count_lines(text: TextFile) -> int:
    newlines, chunk = 0, b"\n"
    for chunk in text.chunks():
        newlines += chunk.count(b"\n")
        check_cancelled()
    return newlines + (not chunk.endswith(b"\n"))


def _read_from(text: TextFile, line: int, column: int, size: int) -> _Excerpt:
    """Over `size` bytes from there on, or all that is left."""
    data, start, passed, newlines, chunk = b"", 0, 0, 0, b"\n"
    for chunk in text.chunks():
        to_skip = max(line - 1 - newlines, 0)
        newlines += chunk.count(b"\n")
        passed += len(chunk)
        if len(data) > size:
            if text.size > MAX_COUNTED_BYTES:
                return _Excerpt(data, start, passed, None)
        elif newlines >= line - 1:
            part = chunk.split(b"\n", to_skip)[-1]
            first_line, line_end, _ = part.partition(b"\n")
            data += part[min(column, len(first_line)) :]
            start = passed - len(data)
            column = 0 if line_end else max(column - len(first_line), 0)
        check_cancelled()
    return _Excerpt(data, start, passed, newlines + (not chunk.endswith(b"\n")))


def _character_start(data: bytes, index: int) -> int:
    """In UTF-8, a character's second to fourth bytes start with the bits 10."""
    return next((at for at in range(index, max(index - 4, 0), -1) if data[at] >> 6 != 0b10), index)
