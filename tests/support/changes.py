"""Making turns that change files, and reading the record."""

import os
import stat

from tests.support.proxy import call


def shell(wisp, proxy, *commands, **fields):
    """One turn, with a step for each command. Gives its outcome."""
    proxy.script(*[call("bash_run", command=command) for command in commands])
    outcome = wisp.run(**fields)
    assert [made["ok"] for made in outcome["toolCalls"]] == [True] * len(commands), proxy.results
    return outcome


def changes(wisp, outcome):
    """By path, its kind, with a ! if it is not undoable and a ? if it is unpinned."""
    return {
        each["path"]: each["kind"] + "!" * (not each["undoable"]) + "?" * each.get("unpinned", False)
        for each in wisp.everything(f"/v1/runs/{outcome['runId']}/changes", "changes")
    }


def undo(wisp, outcome, **fields):
    return wisp.post(f"/v1/runs/{outcome['runId']}/undo", fields)


def redo(wisp, outcome, **fields):
    return wisp.post(f"/v1/runs/{outcome['runId']}/redo", fields)


def tree(root):
    """By path, the mode, and a file's bytes or a link's target."""
    found = {}
    for folder, folders, files in os.walk(root):
        for path in (os.path.join(folder, name) for name in folders + files):
            mode, content = os.lstat(path).st_mode, None
            if stat.S_ISLNK(mode):
                content = os.readlink(path)
            elif stat.S_ISREG(mode):
                with open(path, "rb") as file:
                    content = file.read()
            found[os.path.relpath(path, root)] = stat.filemode(mode), content
    return found
