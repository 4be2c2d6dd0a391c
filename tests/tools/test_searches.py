"""Searches run a few at a time in each Project, and stop when they are cancelled."""

import threading

import anyio
import pytest
from anyio.to_thread import run_sync

from tests.support.folders import plant
from tests.support.runtime import PATIENCE
from tests.support.workspace import workspace_for
from wisp.concurrency import threads
from wisp.project import listing
from wisp.project.instructions import read_project
from wisp.tools.files import search, text
from wisp.tools.files.tools import FILE_TOOLS

pytestmark = pytest.mark.anyio

TOOLS = {tool.name: tool for tool in FILE_TOOLS}
GLOB = ("fs_glob", {"pattern": "**/*.md"})
LIST = ("fs_list", {})


async def call(project, name, arguments):
    return (await TOOLS[name].run(workspace_for(project), arguments)).text


class Steps:
    """Counts the steps of searches, and holds each until `released` is set."""

    def __init__(self):
        self.taken, self.begun, self.released = 0, threading.Semaphore(0), threading.Event()

    def take(self):
        self.taken += 1
        self.begun.release()
        self.released.wait(PATIENCE)

    def after(self, function):
        def counted(*arguments):
            self.take()
            return function(*arguments)

        return counted


@pytest.mark.parametrize(
    ("tool", "owner", "step"),
    [
        (GLOB, search.globs.Selection, "wants"),
        (LIST, listing, "_kind"),
        (("fs_read", {"path": "0", "offset": -1}), text, "min"),
        (("fs_read", {"path": "0"}), text, "min"),
    ],
    ids=["glob", "list", "count", "read"],
)
async def test_a_cancelled_search_takes_no_further_step(tmp_path, monkeypatch, tool, owner, step):
    project = read_project(plant(tmp_path, dict.fromkeys(map(str, range(50)), "a\n" * 50)))
    steps = Steps()
    monkeypatch.setattr(threads, "THREADS_PER_PROJECT", 1)
    monkeypatch.setattr(listing, "BATCH_ENTRIES", 1)
    monkeypatch.setattr(text, "CHUNK_BYTES", 2)
    monkeypatch.setattr(owner, step, steps.after(getattr(owner, step, min)), raising=False)
    with anyio.fail_after(PATIENCE):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(call, project, *tool)
            await run_sync(steps.begun.acquire)
            tasks.cancel_scope.cancel()
        steps.released.set()
        await threads.in_thread(project.folder.root, len, "")  # once the Project's only thread is free
    assert steps.taken == 1


async def test_long_searches_leave_the_projects_other_threads_free(tmp_path, monkeypatch):
    project, steps = read_project(plant(tmp_path, {"a": "text"})), Steps()
    monkeypatch.setattr(search.globs.Selection, "wants", steps.after(search.globs.Selection.wants))
    with anyio.fail_after(PATIENCE / 2):
        async with anyio.create_task_group() as tasks:
            for _ in range(40):
                tasks.start_soon(call, project, *GLOB)
            for _ in range(threads.SEARCHES_PER_PROJECT):
                await run_sync(steps.begun.acquire)
            assert await call(project, "fs_read", {"path": "a"}) == "text"
            assert steps.taken == threads.SEARCHES_PER_PROJECT
            steps.released.set()


async def test_entries_come_in_order_across_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "BATCH_ENTRIES", 3)
    monkeypatch.setattr(search, "MAX_ENTRIES", 20)
    names = sorted(str(number * 7 % 31) for number in range(31))
    project = read_project(plant(tmp_path, dict.fromkeys(sorted(names, key=hash), "")))
    *listed, note = (await call(project, *LIST)).split("\n")
    assert listed == names[:20] and note.startswith("[11 more")
    assert (await call(project, "fs_glob", {"pattern": "*"})).split("\n")[:-1] == names[:20]
