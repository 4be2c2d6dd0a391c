"""The homes of released formats that tests/store/homes holds, and kills in the middle of their migration.

Each folder is a real home, dumped after a crash, with placeholders for its Project, proxy and receiver:

- `1` was written by the release of format 1.
- `1-2` is that home once the release of format 2 had opened it, so its rows are still format 1's.
- `2` was written by the release of format 2. `2.json` holds its ids, and what that release answered.

Add one when a format is released, and change none.
"""

import json
import shutil
import signal
import sqlite3
import tempfile
from contextlib import closing
from itertools import pairwise
from pathlib import Path

from tests.support.runtime import CHECKOUT
from wisp.store.migrations import STEPS

HOMES = CHECKOUT / "tests/store/homes"
FOR_EVER = 10**13  # an idempotencyTtlMs under which their keys and Runs have not expired

# Numbers the statements from the migration's first on. It is killed before the one that KILL_AT names, or
# else before the first that follows the migration. For each until then, it prints if a transaction is open.
_TRACER = """
import os, sqlite3, traceback
traced = 0
def trace(connection):
    global traced
    modules = [frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(None)]
    if "wisp.store.migrations" in modules and str(traced) != os.environ["KILL_AT"]:
        print(int(connection.in_transaction), flush=True)
        traced += 1
    elif traced:
        os.kill(os.getpid(), 9)
def connect(*args, connect=sqlite3.connect, **options):
    connection = connect(*args, **options)
    connection.set_trace_callback(lambda _: trace(connection))
    return connection
sqlite3.connect = connect
"""


def unpack(name, home, project, proxy, receiver_url=""):
    shutil.copytree(HOMES / str(name), home, dirs_exist_ok=True)
    dump = (home / "wisp.sql").read_text().replace("{project}", str(project))
    with closing(sqlite3.connect(home / "wisp.db")) as database:
        database.executescript(dump.replace("{receiver}", receiver_url))
        database.execute("PRAGMA journal_mode = WAL")
    login = home / "login.json"
    login.write_text(login.read_text().replace("{origin}", proxy.url.removesuffix("/v1")))
    proxy.key = "example-key"


def told_by_release(name, project):
    return json.loads((HOMES / f"{name}.json").read_text().replace("{project}", str(project)))


def kill_while_migrating(wisp):
    """Kill starts within each step that the home lacks, just before its commit, and just after it."""
    with closing(sqlite3.connect(wisp.home / "wisp.db")) as database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
    for _ in STEPS[version:]:
        with tempfile.TemporaryDirectory() as copy:
            shutil.copytree(wisp.home, copy, dirs_exist_ok=True)
            in_transaction = [*_start_and_kill(wisp, copy, None), False]
        commit = list(pairwise(in_transaction)).index((True, False))
        for statement in (commit // 3, 2 * commit // 3, commit, commit + 1):
            assert len(_start_and_kill(wisp, wisp.home, statement)) == statement


def _start_and_kill(wisp, home, statement):
    """For each of the migration's statements that began, whether it was in a transaction."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(_TRACER)
        env = {"PYTHONPATH": f"{CHECKOUT}:{folder}", "WISP_HOME": str(home), "KILL_AT": str(statement)}
        killed = wisp.cli("serve", "--check", env=env)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    return [line == "1" for line in killed.stdout.split()]
