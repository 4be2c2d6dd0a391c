"""What a Run's turn did to files: the list, the diff and the artifacts, and undo and redo."""

import json
import os
from collections.abc import AsyncIterator
from contextlib import suppress

from wisp.api.download import file_response
from wisp.api.handler import Call, Parts, listing
from wisp.api.runs import find_run
from wisp.concurrency.threads import run_abandonable
from wisp.failures import Refusal, StorageError, ToolError, not_found
from wisp.http.server import Response, Stream, json_response
from wisp.project.changes import net
from wisp.project.changes.patch import patch
from wisp.records.changes import FileChange
from wisp.runs import undo
from wisp.store.blobs import Blobs
from wisp.text.jsontext import Json, fix_surrogates


async def _changes(wisp: Parts, call: Call) -> tuple[list[FileChange], Blobs]:
    run = find_run(wisp, call)
    root = wisp.sessions.get(run.session_id).project_root
    changes = await undo.changes_seen_by(call.caller, wisp.store, wisp.projects, run, root)
    return changes, Blobs(wisp.config.wisp_home, wisp.store.changes.record_of(root) or "")


async def list_changes(wisp: Parts, call: Call) -> Response:
    changes, _ = await _changes(wisp, call)
    listed, page = await run_abandonable(net.listing, changes), call.page()
    start = page.cursor or 0
    end = start + page.limit
    return listing("changes", [_view(each) for each in listed[start:end]], end if end < len(listed) else None)


def _view(change: net.Listed) -> Json:
    view: Json = {"path": fix_surrogates(change.path), "kind": change.kind, "undoable": change.undoable}
    return view if change.pinned else view | {"unpinned": True}


async def get_diff(wisp: Parts, call: Call) -> Response:
    parts = patch(*await _changes(wisp, call))

    async def pieces() -> AsyncIterator[bytes]:
        while (piece := await run_abandonable(next, parts, None)) is not None:
            yield piece

    headers = (("X-Content-Type-Options", "nosniff"), ("Cache-Control", "no-store"))
    return Response(200, Stream(pieces()), "text/x-diff", headers)


async def get_artifact(wisp: Parts, call: Call) -> Response:
    run, index = find_run(wisp, call), call.path["index"]
    paths = {str(number): path for number, path in enumerate(json.loads(run.outcome or "")["artifacts"])}
    if index not in paths:
        raise not_found("artifact")
    for artifact in wisp.store.changes.artifacts(run.turn_id):
        if fix_surrogates(artifact.path) == paths[index] and artifact.digest:
            blobs = Blobs(wisp.config.wisp_home, artifact.record_id)
            with suppress(FileNotFoundError):
                file = await run_abandonable(blobs.open, artifact.digest)
                return file_response(file, os.fstat(file.fileno()).st_size, artifact.digest, blobs.folder)
    raise Refusal(410, "artifact_gone", "The bytes that the Run left in this file were not kept.")


async def undo_run(wisp: Parts, call: Call) -> Response:
    return await _restore(wisp, call, redo=False)


async def redo_run(wisp: Parts, call: Call) -> Response:
    return await _restore(wisp, call, redo=True)


async def _restore(wisp: Parts, call: Call, redo: bool) -> Response:
    body, run = call.body(), find_run(wisp, call)
    session = wisp.sessions.get(run.session_id)
    request = undo.UndoRequest(run, session, call.caller, redo, body.get("paths"), body.get("dryRun", False))
    try:
        done = await undo.undo(wisp.store, wisp.projects, wisp.executor, request)
    except ToolError:  # from taking the baseline of the instructions
        raise StorageError("the home cannot be written") from None
    branches = [fix_surrogates(name) for name in done.moved_branches]
    return json_response({"restored": done.restored, "conflicts": done.conflicts, "movedBranches": branches})
