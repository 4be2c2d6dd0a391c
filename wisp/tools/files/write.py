"""`fs_write` and `fs_edit`. Each is a function from the file as it is to the file as it will be.

`_apply` saves what that function gives, and `_preview` only shows it, so the two cannot differ.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import anyio

from wisp.concurrency.threads import CLEANUP_SECONDS, UNLIMITED, in_thread, run_abandonable
from wisp.failures import ToolError
from wisp.project.folder import MAX_FILE_BYTES, FileContent
from wisp.records import media
from wisp.records.calls import Diff, Preview, Result
from wisp.records.seen import Edited, Written, fingerprint
from wisp.system.nofollow import AtomicWrite, check_size
from wisp.text.decoding import Encoding
from wisp.text.diff import hunks
from wisp.text.jsontext import Json, fix_surrogates
from wisp.text.sanitize import restore
from wisp.tools.files import edit, encodings, paths
from wisp.tools.files.text import is_binary
from wisp.tools.tool import Draft, Rehearsal, Workspace

MAX_DRAFT_BYTES = 4 * MAX_FILE_BYTES  # of a step; past it, a second change of a file fails and is made again
MAX_DIFF_CHARS = 2**16  # for watchers
MAX_DIFFED_BYTES = 2**19  # a larger file is not compared for them, as every write would pay for that

_NOT_AS_APPROVED = (
    "is not as it was in the change that the person approved: it has been changed since, or an earlier call"
    " on it did not run. Nothing was written. Read it, and make the call again."
)

Knows = Callable[[str], bool]  # whether the model knows all of the file with this fingerprint
Rewrite = Callable[[Json, FileContent, Knows], bytes]


class _Applied(NamedTuple):
    path: str
    size: int
    before: str  # fingerprints
    after: str
    diff: Diff
    warning: str = ""


async def write_file(workspace: Workspace, arguments: Json) -> Result:
    done = await _apply(workspace, arguments, _replaced)
    text = f"Wrote {done.size} bytes to {done.path}.{done.warning}"
    return Result(text, seen=Written(done.after), diff=done.diff)


async def edit_file(workspace: Workspace, arguments: Json) -> Result:
    done = await _apply(workspace, arguments, _edited)
    text = f"Edited {done.path}.{done.warning}"
    return Result(text, seen=Edited(done.before, done.after), diff=done.diff)


async def check_write(workspace: Workspace, arguments: Json, rehearsal: Rehearsal) -> Preview:
    return await _preview(workspace, arguments, rehearsal, _replaced)


async def check_edit(workspace: Workspace, arguments: Json, rehearsal: Rehearsal) -> Preview:
    return await _preview(workspace, arguments, rehearsal, _edited)


# What the file will be.


def _replaced(arguments: Json, file: FileContent, knows: Knows) -> bytes:
    old, name, content = file.data or b"", arguments.get("encoding"), fix_surrogates(arguments["content"])
    encoding = encodings.encoding_to_keep(old, name)
    body = old.removeprefix(encoding.mark)
    if encoding.mark:
        content = content.removeprefix("\ufeff")
    new = encodings.encode(restore(content, body.decode(encoding.codec, "replace")), encoding)
    if new == old or not body:
        return new
    is_known = knows(fingerprint(file.path, old))
    if not is_known and (is_binary(old, encoding) or media.type_of(old)):
        raise ToolError(
            f"{file.path} exists and is not text, so it was not replaced. Use another name, or the shell."
        )
    if not is_known:
        raise ToolError(
            f"{file.path} exists, and you have not seen all that it now holds, so it was not replaced. "
            "Read all of it with fs_read first, or change a part with fs_edit."
        )
    if not encoding.mark:
        encodings.decode(body, encoding)  # refuses a file that is in some other encoding
    encodings.refuse_copied_escapes(content, body, encoding)
    return new


def _edited(arguments: Json, file: FileContent, _: Knows) -> bytes:
    return edit.replace(
        file.existing(),
        fix_surrogates(arguments["old"]).encode(),
        fix_surrogates(arguments["new"]).encode(),
        replace_all=arguments.get("replaceAll", False),
        limit=MAX_FILE_BYTES,
        encoding_name=arguments.get("encoding"),
    )


# Saving it.


async def _apply(workspace: Workspace, arguments: Json, rewrite: Rewrite) -> _Applied:
    """The one place where a file tool writes."""
    folder, approved, atomic = workspace.project.folder, workspace.approved, AtomicWrite()
    done: _Applied

    def change(file: FileContent) -> bytes:
        nonlocal done
        before = fingerprint(file.path, file.data)
        if approved and approved.basis != before:
            raise ToolError(f"{file.path} {_NOT_AS_APPROVED}")
        data = rewrite(arguments, file, lambda key: anyio.from_thread.run_sync(workspace.knows, key))
        diff = _diff_for_watchers(file, data, arguments.get("encoding"))
        done = _Applied(fix_surrogates(file.path), len(data), before, fingerprint(file.path, data), diff)
        return data

    path = arguments["path"]
    async with paths.with_advice(workspace.project, path), workspace.record.write(path):
        await _write_in_thread(folder.root, partial(folder.edit, path, change), atomic)
    if error := atomic.sync_error:
        return done._replace(
            warning=f" But its folder could not be synced to the disk ({error.strerror}), so a power cut may "
            "undo this. Say so in your answer."
        )
    return done


async def _write_in_thread(root: str, write: Callable[[AtomicWrite], object], atomic: AtomicWrite) -> None:
    """Once this has raised a cancellation, the thread that is left behind can no longer change anything."""
    try:
        await in_thread(root, write, atomic)
    except anyio.get_cancelled_exc_class():
        with anyio.CancelScope(shield=True):
            await run_abandonable(atomic.cancel, limiter=UNLIMITED)
            # A disk that hangs in fsync may hang in unlink too. The file then goes when the disk is back.
            with anyio.move_on_after(CLEANUP_SECONDS):
                await run_abandonable(atomic.remove_temp_file, limiter=UNLIMITED)
        raise


# Showing it.


async def _preview(workspace: Workspace, arguments: Json, rehearsal: Rehearsal, rewrite: Rewrite) -> Preview:
    folder, path, drafts = workspace.project.folder, arguments["path"], rehearsal.drafts

    def rehearse() -> Preview:
        file = folder.read_for_writing(path)
        if draft := drafts.get(file.path):
            file = file._replace(data=draft.data)
        before = fingerprint(file.path, file.data)
        is_known = draft.is_known if draft else anyio.from_thread.run_sync(workspace.knows, before)
        with folder.translate_errors("write", path):
            data = rewrite(arguments, file, lambda _: is_known)
            check_size(len(data), MAX_FILE_BYTES)
        if draft or sum(len(each.data) for each in drafts.values()) < MAX_DRAFT_BYTES:
            drafts[file.path] = Draft(data, is_known or rewrite is _replaced)
        return Preview(_diff(file, data, encodings.encoding_for(data, arguments.get("encoding"))), before)

    # Nobody has approved this call, so its error must not show what the Rules keep the model from reading.
    if rehearsal.may_read:
        async with paths.with_advice(workspace.project, path):
            return await in_thread(folder.root, rehearse)
    try:
        return await in_thread(folder.root, rehearse)
    except edit.NoMatch:
        raise ToolError("old is not in the file.") from None


def _diff_for_watchers(file: FileContent, data: bytes, encoding_name: str | None) -> Diff:
    if max(len(file.data or b""), len(data)) > MAX_DIFFED_BYTES:
        return Diff("", truncated=True)
    text = _diff(file, data, encodings.encoding_for(data, encoding_name))
    if len(text) <= MAX_DIFF_CHARS:
        return Diff(text)
    return Diff(text[: text.rfind("\n", 0, MAX_DIFF_CHARS) + 1], truncated=True)


def _diff(file: FileContent, data: bytes, encoding: Encoding) -> str:
    if data == file.data:
        return ""
    old, new = (
        each.decode(encoding.codec, "backslashreplace").encode(errors="backslashreplace")
        for each in (file.data or b"", data)
    )
    old_name = "/dev/null" if file.data is None else _quoted(f"a/{file.path}")
    return f"--- {old_name}\n+++ {_quoted(f'b/{file.path}')}\n{hunks(old, new).decode()}"


def _quoted(name: str) -> str:
    """A name must not be able to add a line to the diff."""
    return name if name.isprintable() else json.dumps(fix_surrogates(name), ensure_ascii=False)
