"""`fs_write` and `fs_edit`."""

from collections.abc import Callable
from contextlib import suppress

import anyio

from wisp.concurrency.threads import CLEANUP_SECONDS, UNLIMITED, in_thread, run_abandonable
from wisp.project.folder import MAX_FILE_BYTES, FolderError
from wisp.records.calls import Result
from wisp.system.nofollow import AtomicWrite
from wisp.text.decoding import decode
from wisp.text.jsontext import Json, fix_surrogates
from wisp.text.sanitize import has_look_alike, restore
from wisp.tools.files import edit, paths
from wisp.tools.tool import Workspace


async def write_file(workspace: Workspace, arguments: Json) -> Result:
    folder = workspace.project.folder

    def write(atomic: AtomicWrite) -> Result:
        content, before = fix_surrogates(arguments["content"]), b""
        if has_look_alike(content):
            with suppress(FolderError):
                before = folder.read_bytes(arguments["path"])
        data = restore(content, decode(before, "replace")).encode()
        path = fix_surrogates(folder.write(arguments["path"], data, atomic))
        return Result(f"Wrote {len(data)} bytes to {path}.")

    async with (
        paths.with_advice(workspace.project, arguments["path"]),
        workspace.record.write(arguments["path"]),
    ):
        return await _write_in_thread(folder.root, write)


async def edit_file(workspace: Workspace, arguments: Json) -> Result:
    folder = workspace.project.folder

    def change(data: bytes) -> bytes:
        old, new = fix_surrogates(arguments["old"]).encode(), fix_surrogates(arguments["new"]).encode()
        return edit.replace(
            data, old, new, replace_all=arguments.get("replaceAll", False), limit=MAX_FILE_BYTES
        )

    def write(atomic: AtomicWrite) -> Result:
        path = fix_surrogates(folder.edit(arguments["path"], change, atomic))
        return Result(f"Edited {path}.")

    async with (
        paths.with_advice(workspace.project, arguments["path"]),
        workspace.record.write(arguments["path"]),
    ):
        return await _write_in_thread(folder.root, write)


async def _write_in_thread(root: str, write: Callable[[AtomicWrite], Result]) -> Result:
    """Once this has raised a cancellation, the thread that is left behind can no longer change anything."""
    atomic = AtomicWrite()
    try:
        return await in_thread(root, write, atomic)
    except anyio.get_cancelled_exc_class():
        with anyio.CancelScope(shield=True):
            await run_abandonable(atomic.cancel, limiter=UNLIMITED)
            # A disk that hangs in fsync may hang in unlink too. The file then goes when the disk is back.
            with anyio.move_on_after(CLEANUP_SECONDS):
                await run_abandonable(atomic.remove_temp_file, limiter=UNLIMITED)
        raise
