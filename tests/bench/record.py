"""What the record of changes adds to a shell call, beside `find`, and its first copy, beside `cp -r`."""

import os
import shutil
import subprocess
import time
from functools import partial
from statistics import median

from harness import Http, milliseconds, report

FIND = ["find", ".", "-printf", "%s %T@ %C@ %i %m\\n"]  # it takes each file's status, as the record must
ROUNDS = 7


def make_tree(root, files):
    """Files of 0.2 to 8 KB that all differ, 25 to a folder."""
    for number in range(files):
        folder = root / f"{number // 2500}/{number // 25}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.txt").write_text(f"line of file {number}\n" * (10 + number % 400))
    os.sync()
    time.sleep(0.05)  # or the newest would be read twice


def copy_and_sync(source, target):
    subprocess.run(["cp", "-r", source, target], check=True)
    os.sync()


def record(start, _):
    for files in (1000, 10_000, 100_000):
        with start() as (peer, _, _):
            measure(peer, files)


def measure(peer, files):
    def command(recorded):
        """A shell that cannot write is not recorded, and is otherwise the same."""
        http.post("/v1/projects/settings", {"projectRoot": str(root), "bashReadOnly": not recorded})
        path, outcomes = f"/v1/sessions/{peer.session(http)}/runs", []
        took = milliseconds(lambda: outcomes.append(http.post(path, {"input": "!run true"})))
        assert outcomes[0]["toolCalls"][0]["ok"] and not outcomes[0]["warnings"]
        return took

    http, root = Http(peer.port, peer.headers), peer.state / "project"
    http.post("/v1/permissions/rule", {"tool": "bash_run", "decision": "allow"})
    make_tree(root, files)
    command(recorded=False)
    copy = milliseconds(partial(copy_and_sync, root, peer.state / "copy"))
    first = command(recorded=True)
    find = partial(subprocess.run, FIND, cwd=root, stdout=subprocess.DEVNULL, check=True)
    rounds = [(command(True), command(False), milliseconds(find) + milliseconds(find)) for _ in range(ROUNDS)]
    recorded, plain, finds = map(median, zip(*rounds, strict=True))
    report(
        phase="record",
        files=files,
        added_ms=recorded - plain,
        two_finds_ms=finds,
        added_over_finds=(recorded - plain) / finds,
        first_copy_ms=first - recorded,
        cp_and_sync_ms=copy,
        first_copy_over_cp=(first - recorded) / copy,
    )
    shutil.rmtree(peer.state / "copy")
