"""A turn's changes as a diff that `git apply` takes. Everything here blocks."""

import os
import re
import stat
from collections.abc import Iterator, Sequence

from wisp.project.changes.net import net_changes
from wisp.records.changes import ABSENT, FileChange, Subject, Version
from wisp.store.blobs import Blobs
from wisp.text.diff import hunks

_BINARY_TEST_BYTES = 8000  # git looks for a NUL in as many
_NEEDS_ESCAPE = re.compile(r'["\\\x00-\x1f\x7f\udc80-\udcff]')


def patch(changes: Sequence[FileChange], blobs: Blobs) -> Iterator[bytes]:
    """Files that cannot be shown are named first, where git takes any line for a comment."""
    shown = []
    for net in net_changes(change for change in changes if change.subject == Subject.FILE):
        for span in net.spans:
            before, after = (each if each.has_bytes else ABSENT for each in (span.before, span.after))
            if before.is_same_as(after):
                continue
            old, new = _names(span.path, before, after)
            if not (_is_kept(before, blobs) and _is_kept(after, blobs)):
                yield b"Files %s and %s differ, and were not kept\n" % (old, new)
            elif before.digest != after.digest and (_is_binary(before, blobs) or _is_binary(after, blobs)):
                yield b"Binary files %s and %s differ\n" % (old, new)
            elif before.mode and after.mode and stat.S_IFMT(before.mode) != stat.S_IFMT(after.mode):
                shown += [FileChange(span.path, before, ABSENT), FileChange(span.path, ABSENT, after)]
            else:
                shown.append(FileChange(span.path, before, after))
    for change in shown:
        yield _of_one_file(change, blobs)


def _of_one_file(change: FileChange, blobs: Blobs) -> bytes:
    before, after, lines = change.before, change.after, []
    if not before.mode:
        lines.append(b"new file mode %s\n" % _git_mode(after))
    elif not after.mode:
        lines.append(b"deleted file mode %s\n" % _git_mode(before))
    elif _git_mode(before) != _git_mode(after):
        lines.append(b"old mode %s\nnew mode %s\n" % (_git_mode(before), _git_mode(after)))
    elif stat.S_ISLNK(before.mode):  # without its mode, git outside a repository takes a link for a file
        lines.append(b"index 0000000..0000000 120000\n")
    if before.digest != after.digest and (body := hunks(_bytes(before, blobs), _bytes(after, blobs))):
        for lead, name in zip((b"---", b"+++"), _names(change.path, before, after), strict=True):
            lines.append(b"%s %s%s\n" % (lead, name, b"\t" if b" " in name else b""))
        lines.append(body)
    if not lines:  # only permissions that git does not track have changed
        return b""
    return b"".join(
        [b"diff --git %s %s\n" % (_quoted(f"a/{change.path}"), _quoted(f"b/{change.path}")), *lines]
    )


def _names(path: str, before: Version, after: Version) -> tuple[bytes, bytes]:
    old = _quoted(f"a/{path}") if before.mode else b"/dev/null"
    new = _quoted(f"b/{path}") if after.mode else b"/dev/null"
    return old, new


def _quoted(name: str) -> bytes:
    """As git writes a name that holds a control character, a quote, or a byte that is not text."""
    escaped = _NEEDS_ESCAPE.sub(lambda found: f"\\{ord(found[0]) & 0xFF:03o}", name)
    return os.fsencode(name if escaped == name else f'"{escaped}"')


def _git_mode(version: Version) -> bytes:
    if stat.S_ISLNK(version.mode):
        return b"120000"
    return b"100755" if version.mode & stat.S_IXUSR else b"100644"


def _is_kept(version: Version, blobs: Blobs) -> bool:
    return version.digest is not None and (version.digest == "" or blobs.has(version.digest))


def _bytes(version: Version, blobs: Blobs) -> bytes:
    return blobs.read(version.digest) if version.digest else b""


def _is_binary(version: Version, blobs: Blobs) -> bool:
    if not version.digest:
        return False
    with blobs.open(version.digest) as blob:
        return b"\0" in blob.read(_BINARY_TEST_BYTES)
