"""`wisp diff`, `wisp undo` and `wisp redo`."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import PurePath, PurePosixPath
from typing import Any

from wisp.cli.connection import connect
from wisp.cli.exits import FAILED, USAGE, Exit
from wisp.cli.options import add_operand, nonempty, project_root
from wisp.cli.terminal.diff import print_diff
from wisp.cli.terminal.output import command_line, note, print_result, table
from wisp.cli.terminal.runs import project_of
from wisp.client.api import Client, quote_segment
from wisp.client.errors import ApiError
from wisp.text.review import spelled_out

_MAX_FILES_NAMED = 20  # in a line to paste; past this it names their folders, where it can
_WHICH_RUN = "a Run's id (default: this folder's latest turn that changed a file)"


def define_diff(parser: ArgumentParser) -> None:
    add_operand(parser, "run", _WHICH_RUN, nargs="?")
    parser.add_argument("--stat", action="store_true", help="only list the files")
    parser.set_defaults(handler=_diff)


def define_undo(parser: ArgumentParser) -> None:
    parser.epilog = "If a file has been changed since, nothing is written, and the exit code is 1."
    add_operand(parser, "run", _WHICH_RUN, nargs="?")
    parser.add_argument("--path", action="append", type=nonempty, help="only this file or folder; repeatable")
    parser.add_argument("--dry-run", action="store_true", help="say what would happen, and write nothing")
    parser.set_defaults(handler=_restore)


define_redo = define_undo


def _diff(args: Namespace) -> None:
    client = connect(args)
    run_id = args.run or _latest_run(client)
    changes = _changes(client, run_id)
    if args.stat:
        print_result(args, {"runId": run_id, "changes": changes}, table(map(_row, changes)))
    else:
        with closing(client.download(f"{_route(run_id)}/diff")) as pieces:
            if args.json:
                text = b"".join(pieces).decode(errors="backslashreplace")
                print_result(args, {"runId": run_id, "changes": changes, "diff": text}, "")
            elif sys.stdout.isatty():
                print_diff(pieces)
            else:
                sys.stdout.buffer.writelines(pieces)
        sys.stdout.flush()
    if not changes:
        note(f"{run_id} changed no file.")
    if unpinned := _unpinned(changes):
        note(f"These are unpinned, and may not be this turn's work:\n{_listed(unpinned)}")


def _row(change: Any) -> Sequence[str]:
    remarks = ["unpinned"] if change.get("unpinned") else []
    if not change["undoable"]:
        remarks.append("cannot be undone")
    return change["kind"], spelled_out(change["path"]), ", ".join(remarks)


def _restore(args: Namespace) -> int:
    client, verb = connect(args), args.command
    run_id = args.run or _latest_run(client)
    root = project_of(client, client.call("GET", _route(run_id)))
    named = [_in_project(path, root) for path in args.path or ()]
    changes = _changes(client, run_id)
    route = f"{_route(run_id)}/{verb}"
    answer = client.call("POST", route, {"paths": named or None, "dryRun": args.dry_run}, timeout=None)

    done = "would restore" if args.dry_run else "restored"
    rows = [("conflict", path) for path in answer["conflicts"]] + [(done, p) for p in answer["restored"]]
    print_result(args, answer | {"runId": run_id}, table((word, spelled_out(path)) for word, path in rows))
    if not rows:
        note(f"There is nothing to {verb} of {run_id}.")
    if branches := answer["movedBranches"]:
        note(f"The turn moved these git branches, which {verb} leaves where they are:\n{_listed(branches)}")
    if not named and (unpinned := _unpinned(changes)):
        note(f"These are unpinned, so {verb} takes them only when --path names them:\n{_listed(unpinned)}")
    if not answer["conflicts"]:
        return 0
    note("Nothing was written, since a file in conflict has been changed since, or its bytes were not kept.")
    rest = _rest(changes, named, answer["conflicts"])
    if rest and client.call("POST", route, {"paths": rest, "dryRun": True}, timeout=None)["restored"]:
        note(f"To {verb} the rest:\n  {_command(args, run_id, [_as_typed(path, root) for path in rest])}")
    return FAILED


def _route(run_id: str) -> str:
    return f"/v1/runs/{quote_segment(run_id)}"


def _changes(client: Client, run_id: str) -> list[Any]:
    return list(client.get_all(f"{_route(run_id)}/changes", "changes")["changes"])


def _unpinned(changes: list[Any]) -> list[str]:
    return [change["path"] for change in changes if change.get("unpinned")]


def _listed(names: list[str]) -> str:
    return "\n".join(f"  {spelled_out(name)}" for name in names)


def _latest_run(client: Client) -> str:
    """In a subfolder, the Project's latest turn counts only if it changed a file there.

    Otherwise `wisp undo` in a folder where Wisp never ran could take back a turn in the user's home folder.
    """
    here = PurePath(project_root("."))
    for run in client.call("GET", "/v1/runs", changedIn=here, limit=1)["runs"]:
        return str(run["runId"])
    for root in here.parents:
        with suppress(ApiError):  # it cannot be a Project, or is not this token's
            for run in client.call("GET", "/v1/runs", changedIn=root, limit=1)["runs"]:
                if any(root.joinpath(c["path"]).is_relative_to(here) for c in _changes(client, run["runId"])):
                    return str(run["runId"])
    raise Exit(FAILED, "no turn has changed a file in this folder: name a Run, from `wisp runs list`")


# Paths. Those of the API are relative to the Project, and those on a command line to the current folder.


def _start(root: str) -> str:
    """Where a typed path starts. Outside the Project, as with a remote Runtime, that is the Project's top."""
    return here if PurePath(here := project_root(".")).is_relative_to(root) else root


def _in_project(typed: str, root: str) -> str:
    path = os.path.normpath(os.path.join(_start(root), typed))
    # A link in the Project can be the change itself, so links are resolved only to find the way there.
    linked = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    for candidate in map(PurePath, (path, linked, os.path.realpath(path))):
        if candidate.is_relative_to(root):
            return candidate.relative_to(root).as_posix()
    raise Exit(USAGE, f"{typed} is outside the Run's Project, {root}")


def _as_typed(path: str, root: str) -> str:
    typed = os.path.relpath(os.path.join(root, path), _start(root))
    return f"./{typed}" if typed.startswith("-") else typed


def _leading_to(path: str) -> list[str]:
    """`.`, `a` and `a/b` for `a/b`."""
    return [*map(str, reversed(PurePosixPath(path).parents)), path]


def _rest(changes: list[Any], named: list[str], conflicts: list[str]) -> list[str]:
    """Paths that cover all that was asked for, and no conflict."""
    chosen, blocked = set(named), set(conflicts)

    def is_wanted(change: Any) -> bool:
        way = _leading_to(change["path"])
        was_asked_for = not chosen.isdisjoint(way) if chosen else not change.get("unpinned")
        return was_asked_for and blocked.isdisjoint(way)

    wanted = {change["path"] for change in changes if is_wanted(change)}
    unwanted = {change["path"] for change in changes} - wanted | blocked
    too_wide = {".", *(each for path in unwanted for each in _leading_to(path))}
    files = sorted(wanted - too_wide)
    if len(files) <= _MAX_FILES_NAMED:
        return files
    return sorted({next(each for each in _leading_to(path) if each not in too_wide) for path in files})


def _command(args: Namespace, run_id: str, paths: list[str]) -> str:
    words = [args.command, run_id]
    if args.dry_run:
        words.append("--dry-run")
    for path in paths:
        words += ["--path", path]
    return command_line(args, *words)
