"""`wisp runs artifacts`: list the files that a turn left, or save them."""

import os
from argparse import Namespace
from contextlib import closing
from pathlib import PurePath

from wisp.cli.commands.files import save
from wisp.cli.connection import connect
from wisp.cli.exits import FAILED, USAGE, Exit
from wisp.cli.terminal.output import note, print_result
from wisp.client.api import quote_segment
from wisp.client.errors import ApiError
from wisp.text.review import spelled_out


def list_or_save(args: Namespace) -> int:
    if args.force and not args.save:
        raise Exit(USAGE, "--force goes with --save")
    client, route = connect(args), f"/v1/runs/{quote_segment(args.run)}"
    run = client.call("GET", route)
    if run["status"] in ("queued", "running", "parked"):
        raise Exit(FAILED, f"the Run is {run['status']}, and has its artifacts once it has ended")
    if not (names := run["artifacts"]):
        note("The Run has no artifacts.")
    if not args.save:
        print_result(args, {"artifacts": names}, "\n".join(map(spelled_out, names)))
        return 0

    targets = [_target(os.path.expanduser(args.save), name) for name in names]
    existing = {*filter(os.path.lexists, targets)}
    if existing and not args.force:
        more = f", with {len(existing) - 1} more" if len(existing) > 1 else ""
        shown = spelled_out(min(existing))
        raise Exit(FAILED, f"{shown} exists already{more}, so nothing was saved: --force replaces files")
    saved, gone = [], []
    for index, target in enumerate(targets):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        try:
            with closing(client.download(f"{route}/artifacts/{index}")) as pieces:
                # Two names can be one file, as where letter case is ignored, and the first must then stay.
                save(pieces, target, replace=target in existing)
            saved.append(target)
        except ApiError as error:
            if error.code != "artifact_gone":
                raise
            gone.append(names[index])
            note(f"{spelled_out(names[index])} was not saved, since the Runtime has not kept its bytes.")
    print_result(args, {"saved": saved, "gone": gone}, "\n".join(map(spelled_out, saved)))
    return FAILED if gone else 0


def _target(folder: str, name: str) -> str:
    """Where the artifact goes. Its name comes from the Runtime, and `folder` may hold links."""
    target, parts = os.path.join(folder, name), PurePath(name).parts
    if not parts or ".." in parts or "\0" in name or not _is_below(target, folder):
        raise Exit(FAILED, f"{spelled_out(name)} would lead out of {folder}, so nothing was saved")
    if ".git" in map(str.casefold, parts):  # git would run a hook, or a command in its config
        raise Exit(FAILED, f"{spelled_out(name)} would change git's own files, so nothing was saved")
    return target


def _is_below(path: str, folder: str) -> bool:
    return PurePath(os.path.realpath(folder)) in PurePath(os.path.realpath(path)).parents
