"""Files into and out of a Session's Project, under the file tools' confinement.

An upload is first received whole into a file of the home that has no name. So one that breaks off, however
it does, has never touched the Project, and a slow sender holds no thread and no lock.
"""

import errno
import hashlib
import os
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import BinaryIO, NamedTuple

import anyio

from wisp.api.download import PIECE_BYTES, close_file, file_response
from wisp.api.handler import Call, Parts
from wisp.concurrency.threads import CLEANUP_SECONDS, UNLIMITED, in_thread, run_abandonable
from wisp.failures import Refusal, StorageError, invalid, unauthorized
from wisp.http.server import Response, json_response
from wisp.project.errors import FolderError
from wisp.project.folder import Folder
from wisp.project.taint import mark_for_new
from wisp.records.callers import OWNER
from wisp.store.blobs import digest_of
from wisp.system import disk
from wisp.system.nofollow import AtomicWrite
from wisp.text.jsontext import fix_surrogates

MAX_BYTES = 256 * 2**20
_DISK_FAULTS = (*disk.NO_ROOM, errno.EIO, errno.EROFS)


class Content(NamedTuple):
    """An open file, at its start."""

    file: BinaryIO
    size: int
    sha256: str


async def get_file(wisp: Parts, call: Call) -> Response:
    folder, path = _locate(wisp, call)
    try:
        content = await in_thread(folder.root, _open, folder, path)
    except FolderError as error:
        if error.missing:
            raise Refusal(404, "not_found", str(error)) from None
        raise Refusal(403, "file_refused", str(error)) from None
    return file_response(content.file, content.size, content.sha256, folder.root)


async def put_file(wisp: Parts, call: Call) -> Response:
    if "content-range" in call.headers:
        raise invalid("A file is sent whole, without Content-Range.")
    folder, path = _locate(wisp, call)
    with _refusing_writes():  # before the body is read, so that a caller need not send it in vain
        path = await in_thread(folder.root, folder.resolve_for_writing, path)
        replaces = await in_thread(folder.root, _check_match, folder, path, call.headers.get("if-match"))
    async with _received(wisp, call) as content:
        await _commit(wisp, call, folder, path, content)
    etag = f'"{content.sha256}"'
    answer = {"path": fix_surrogates(path), "bytes": content.size, "etag": etag}
    return json_response(answer, 200 if replaces else 201, (("ETag", etag),))


async def _commit(wisp: Parts, call: Call, folder: Folder, path: str, content: Content) -> None:
    """The one step of an upload that changes the Project. `path` is resolved."""

    def check_caller() -> None:
        if call.caller is not OWNER and call.caller.id not in wisp.store.tokens.by_id:
            raise unauthorized("The Service Token has been revoked.")
        wisp.sessions.check_root(wisp.sessions.get(call.path["id"]), folder.root)

    def last_check() -> None:
        _check_match(folder, path, call.headers.get("if-match"))
        anyio.from_thread.run_sync(check_caller)

    atomic, record = AtomicWrite(), await wisp.projects.records.of(folder.root)
    try:
        with _refusing_writes():
            async with record.outside_a_turn(folder, [path]), _marking(wisp, call, folder, path):
                await in_thread(folder.root, folder.copy_in, path, content.file, last_check, atomic)
    except anyio.get_cancelled_exc_class():  # the Runtime is stopping, and will not wait for the thread
        with anyio.move_on_after(CLEANUP_SECONDS, shield=True):
            await run_abandonable(atomic.cancel, limiter=UNLIMITED)
            await run_abandonable(atomic.remove_temp_file, limiter=UNLIMITED)
        raise


@asynccontextmanager
async def _marking(wisp: Parts, call: Call, folder: Folder, path: str) -> AsyncIterator[None]:
    """An upload replaces all of a file, so its sender alone decides whether the file is marked."""
    marks, root = wisp.store.marks, folder.root
    mark = await in_thread(root, mark_for_new, folder, path)
    was_marked = any(each.path == path for each in marks.of(root))
    if not call.caller.trusted:
        await marks.update(root, add=[mark])
    try:
        yield
    except (FolderError, Refusal):  # nothing was written
        if not (call.caller.trusted or was_marked):
            await marks.update(root, remove=[mark])
        raise
    if call.caller.trusted and was_marked:
        await marks.clear(root, [path])


def _locate(wisp: Parts, call: Call) -> tuple[Folder, str]:
    session, path = wisp.sessions.get(call.path["id"]), call.path["path"]
    if fix_surrogates(path) != path or "\0" in path:
        raise invalid("path must be percent-encoded UTF-8, without NUL.")
    return wisp.projects.folder(session.project_root), path


@contextmanager
def _refusing_writes() -> Iterator[None]:
    try:
        yield
    except FolderError as error:
        if error.errno in _DISK_FAULTS:
            raise Refusal(507, "storage_failed", str(error)) from None
        raise Refusal(403, "file_refused", str(error)) from None


@asynccontextmanager
async def _received(wisp: Parts, call: Call) -> AsyncIterator[Content]:
    home, digest, size = wisp.config.wisp_home, hashlib.sha256(), 0

    def append(batch: bytearray) -> None:
        digest.update(batch)
        file.write(batch)

    with _storing():
        file: BinaryIO = await in_thread(home, lambda: tempfile.TemporaryFile(dir=home))  # noqa: SIM115
    try:
        with _storing():
            async for batch in _batches(call):
                await in_thread(home, append, batch)
                size += len(batch)
            await in_thread(home, file.seek, 0)
        yield Content(file, size, digest.hexdigest())
    finally:
        await close_file(file)


async def _batches(call: Call) -> AsyncIterator[bytearray]:
    """The body, in pieces that are worth a trip to a thread."""
    batch = bytearray()
    while piece := await call.piece(MAX_BYTES):
        batch += piece
        if len(batch) >= PIECE_BYTES:
            yield batch
            batch = bytearray()
    yield batch


@contextmanager
def _storing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"the home cannot hold the upload: {error.strerror}") from None


# What follows blocks.


def _open(folder: Folder, path: str) -> Content:
    with folder.open_file(path) as file:
        if os.fstat(file.fileno()).st_size > MAX_BYTES:
            raise FolderError(f"{path} is over {MAX_BYTES // 2**20} MiB, the limit for a file that is sent.")
        sha256, size = digest_of(file), file.tell()
        os.lseek(file.fileno(), 0, os.SEEK_SET)
        return Content(os.fdopen(os.dup(file.fileno()), "rb"), size, sha256)


def _check_match(folder: Folder, path: str, if_match: str | None) -> bool:
    """Raises Refusal unless the file is as the caller expects. Returns whether there is one."""
    version = _version(folder, path)
    if if_match is None:
        if version:
            raise _mismatch("A file is there already: to replace it, send its ETag in If-Match.")
        return False
    if not version:
        raise _mismatch("If-Match was sent, but there is no such file.")
    if if_match != "*":
        with folder.open_file(path) as file:
            sha256 = digest_of(file)
        expected = {tag.strip().strip('"') for tag in if_match.split(",")}
        if sha256 not in expected or _version(folder, path) != version:  # saved while it was being hashed
            raise _mismatch("The file has changed since it had that ETag: get it again.")
    return True


def _version(folder: Folder, path: str) -> tuple[int, ...] | None:
    """None if there is no such file."""
    try:
        with folder.open_file(path) as file:
            return disk.stamp(os.fstat(file.fileno()))
    except FolderError as error:
        if error.errno == errno.ENOENT:
            return None
        raise


def _mismatch(message: str) -> Refusal:
    return Refusal(412, "precondition_failed", message)
