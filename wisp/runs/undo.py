"""Takes back what a turn did to files, or does it again. Either all of it is done, or none."""

import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

from wisp.concurrency.threads import in_thread
from wisp.failures import Refusal, StorageError, invalid
from wisp.project.changes.apply import apply, sync_parents
from wisp.project.changes.net import NetChange, moved_branches, net_changes
from wisp.project.changes.plan import make_plan
from wisp.project.folder import Folder
from wisp.project.projects import Projects
from wisp.records.callers import OWNER, Caller
from wisp.records.calls import Call, Wait, WaitReason
from wisp.records.changes import FileChange, with_parents
from wisp.records.clock import now
from wisp.records.rules import Decision
from wisp.records.runs import Run, Session
from wisp.runs.executor import Executor
from wisp.store import history
from wisp.store.blobs import Blobs
from wisp.store.store import Store
from wisp.system.disk import NO_ROOM
from wisp.text.jsontext import fix_surrogates
from wisp.text.wildcards import segments_of

_MAX_PATHS_TOLD = 50


class UndoRequest(NamedTuple):
    run: Run
    session: Session
    caller: Caller
    redo: bool
    paths: Sequence[str] | None  # files or folders; None for all that is pinned
    dry_run: bool

    @property
    def verb(self) -> str:
        return "redo" if self.redo else "undo"


class Restoration(NamedTuple):
    restored: list[str]
    conflicts: list[str]
    moved_branches: Sequence[str] = ()


async def changes_seen_by(
    caller: Caller, store: Store, projects: Projects, run: Run, root: str
) -> list[FileChange]:
    """Those of the Run's turn. One that is not pinned may be anybody's, so only the owner sees it."""
    if store.changes.record_of(root):
        await (await projects.records.of(root)).settle(projects.folder(root))
    return [change for change in await store.changes.of_turn(run.turn_id) if change.pinned or caller is OWNER]


async def undo(store: Store, projects: Projects, executor: Executor, request: UndoRequest) -> Restoration:
    """Raises Refusal or StorageError."""
    _refuse_if_live(store, executor, request.run)
    folder = projects.folder(request.session.project_root)
    await projects.require_folder(folder.root)
    changes = await changes_seen_by(request.caller, store, projects, request.run, folder.root)
    chosen = await in_thread(folder.root, _choose, changes, request.paths)
    record, began = await projects.records.of(folder.root), time.monotonic()
    await store.audit.check_writable()
    # As with a command, instructions that this changes are not obeyed until the owner has accepted them.
    async with (
        projects.trust.shell_call(folder),
        record.outside_a_turn(folder, [each.path for each in chosen]),
    ):
        _refuse_if_live(store, executor, request.run)
        done = None
        try:
            restore = partial(in_thread, folder.root, partial(_restore, folder, record.blobs, chosen))
            if request.dry_run:
                done = await restore(request)
            else:
                done = await _with_marks(store, request, chosen, restore)
        finally:
            if not request.dry_run:
                took = round(1000 * (time.monotonic() - began))
                await _audit_and_tell(store, request, chosen, bool(done and not done.conflicts), took)
    return done._replace(moved_branches=moved_branches(changes))


async def _with_marks(
    store: Store,
    request: UndoRequest,
    chosen: Sequence[NetChange],
    restore: Callable[[UndoRequest], Awaitable[Restoration]],
) -> Restoration:
    """A mark comes back before its bytes do, and goes only after they have gone."""
    root, noted = request.session.project_root, store.marks.before_turn(request.run.turn_id)
    marks = [noted[change.path] for change in chosen if change.path in noted]
    # A path that is as wanted already may hold what a later turn or an upload has marked.
    due = set((await restore(request._replace(dry_run=True))).restored if marks else ())
    marks = [(mark, was_marked) for mark, was_marked in marks if fix_surrogates(mark.path) in due]
    if returning := [mark for mark, was_marked in marks if was_marked or request.redo]:
        await store.marks.update(root, add=returning)
    done = await restore(request)
    leaving = [mark for mark, was_marked in marks if not (was_marked or request.redo)]
    if leaving and not done.conflicts:
        await store.marks.update(root, remove=leaving)
    return done


def _refuse_if_live(store: Store, executor: Executor, run: Run) -> None:
    latest = store.runs.latest_of_turn(run.turn_id)
    if run.turn_id in executor.tasks or not (latest and latest.ended_at):
        raise Refusal(409, "turn_live", "The turn has not ended: wait for it, or cancel it.")


def _choose(changes: Sequence[FileChange], paths: Sequence[str] | None) -> list[NetChange]:
    if paths is None:
        return net_changes(change for change in changes if change.pinned)
    named = {"/".join(segments_of(path)) for path in paths}
    matched, chosen = set(), set()
    everything = net_changes(changes)
    for change in everything:
        if covering := named & {"", *with_parents(fix_surrogates(change.path))}:
            matched |= covering
            chosen.add(change.path)
    if unknown := named - matched - {""}:
        raise invalid(f"paths names {min(unknown)}, which the turn did not change.")
    on_the_way = {parent for path in chosen for parent in with_parents(path)}
    return [change for change in everything if change.path in on_the_way]


def _restore(folder: Folder, blobs: Blobs, chosen: Sequence[NetChange], request: UndoRequest) -> Restoration:
    """Blocks."""
    try:
        plan = make_plan(folder, blobs, chosen, redo=request.redo)
        conflicts = plan.conflicts
        if not (conflicts or request.dry_run):
            conflicts = [step.change for step in apply(folder, blobs, plan.steps)]
            # Also of those that had no step, which a try that was killed may have restored and not synced.
            sync_parents(folder, [change.path for change in chosen])
    except OSError as error:
        if error.errno in NO_ROOM:
            raise StorageError("the Project's disk is full") from None
        advice = f"The files could not be written ({error.strerror}). Mend that, and {request.verb} again."
        raise Refusal(409, "restore_failed", advice) from None
    return Restoration([] if conflicts else _shown([step.change for step in plan.steps]), _shown(conflicts))


def _shown(changes: Sequence[NetChange]) -> list[str]:
    return sorted({fix_surrogates(change.shown_as) for change in changes if change.is_of_a_file})


async def _audit_and_tell(
    store: Store, request: UndoRequest, chosen: Sequence[NetChange], ok: bool, took: int
) -> None:
    """The model is told of all that was asked for, since a try that crashed may have done some of it."""
    run, notices = request.run, []
    if ok and (paths := _shown(chosen)):
        more = f" and {len(paths) - _MAX_PATHS_TOLD} more" if len(paths) > _MAX_PATHS_TOLD else ""
        what = "made again" if request.redo else "undone"
        notice = (
            f"Changes that you made earlier have been {what}, in: {', '.join(paths[:_MAX_PATHS_TOLD])}{more}."
            " Read those files before you rely on them."
        )
        notices.append(history.add_notice(run.session_id, notice))
    ordered = Wait(WaitReason.PERSON, "", "approve", by=request.caller.name)
    row = Call(run.turn_id, 0, 0, run.id, "", tool=request.verb, decision=Decision.ALLOW, wait=ordered)
    row = row._replace(started_at=now() - took, duration_ms=took, ok=ok)
    await store.audit.append(run.session_id, [row], notices)
