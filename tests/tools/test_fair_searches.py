"""Searches share the CPU and the threads fairly. The tests count slices, and measure no time."""

import os
import threading
from collections import Counter
from contextlib import asynccontextmanager
from itertools import count

import anyio
import pytest
from anyio.to_thread import current_default_thread_limiter, run_sync

from tests.support.folders import plant
from tests.support.runtime import PATIENCE
from tests.support.workspace import workspace_for
from wisp.failures import ToolError
from wisp.log import run_id
from wisp.project import folder
from wisp.project.instructions import read_project
from wisp.records.clock import new_id
from wisp.tools.files import search, threads
from wisp.tools.files.tools import FILE_TOOLS

pytestmark = pytest.mark.anyio

TOOLS = {tool.name: tool for tool in FILE_TOOLS}
GLOB = ("fs_glob", {"pattern": "**/*.md"})
LIST = ("fs_list", {})


@pytest.fixture(autouse=True)
def pause_at_every_yield(monkeypatch):
    monkeypatch.setattr(threads, "SLICE_SECONDS", 0)
    monkeypatch.setattr(threads, "STALL_SECONDS", 2 * PATIENCE)
    monkeypatch.setattr(search, "TIMEOUT_SECONDS", 2 * PATIENCE)


async def call(project, name, arguments):
    return (await TOOLS[name].run(workspace_for(project), arguments)).text


async def side_by_side(function, calls):
    """As a Run makes its read-only calls."""
    run_id.set(new_id("run"))
    async with anyio.create_task_group() as tasks:
        for arguments in calls:
            tasks.start_soon(function, *arguments)


@asynccontextmanager
async def other_runs(function, runs):
    with anyio.fail_after(PATIENCE):
        async with anyio.create_task_group() as tasks:
            for calls in runs:
                tasks.start_soon(side_by_side, function, calls)
            await anyio.wait_all_tasks_blocked()
            yield
            tasks.cancel_scope.cancel()


async def happens(event):
    assert await run_sync(event.wait, PATIENCE, limiter=anyio.CapacityLimiter(1))


def logged(log, name, slices=None):
    for _ in count() if slices is None else range(slices):
        log.append(name)
        yield


async def test_a_run_with_one_search_gets_as_many_slices_as_a_run_with_eight():
    log = []
    async with other_runs(threads.run_search, [[[logged(log, run)] for _ in range(8)] for run in "abcde"]):
        await threads.run_search(logged(log, "mine", 21))
    mine = [index for index, name in enumerate(log) if name == "mine"]
    assert Counter(log[mine[0] : mine[-1]]) == dict.fromkeys([*"abcde", "mine"], 20)


async def test_a_stream_of_small_searches_does_not_starve_a_large_one():
    log = []

    async def keep_searching():
        while True:
            await threads.run_search(logged(log, "small", 1))

    async with other_runs(keep_searching, [[()] * 8]):
        await threads.run_search(logged(log, "large", 51))
    large = [index for index, name in enumerate(log) if name == "large"]
    assert log[large[0] : large[-1]].count("small") <= 50


@pytest.mark.parametrize("large", [GLOB, LIST], ids=["glob", "list"])
async def test_a_small_listing_overtakes_forty_searches_of_one_large_folder(tmp_path, monkeypatch, large):
    project = read_project(plant(tmp_path, {"small/a": "", **dict.fromkeys(map(str, range(500)), "")}))
    seen, kind = [], folder._kind
    monkeypatch.setattr(folder, "BATCH_ENTRIES", 1)
    monkeypatch.setattr(folder, "_kind", lambda item: seen.append(item.name) or kind(item))
    async with other_runs(call, [[(project, *large)] * 8] * 5):
        before = len(seen)
        assert await call(project, "fs_list", {"path": "small"}) == "a"
        assert len(seen) - before < 20


async def test_a_glob_can_be_paused_between_entries_that_do_not_match(tmp_path, monkeypatch):
    project = read_project(plant(tmp_path, dict.fromkeys(map(str, range(50)), "")))
    slices, run_slice = [], threads._Search.run_slice
    monkeypatch.setattr(threads._Search, "run_slice", lambda self: slices.append(run_slice(self)))
    assert await call(project, *GLOB) == "No matches."
    assert len(slices) > 50


@pytest.fixture
def hung_disk(monkeypatch):
    """Opening anything called `hung` blocks until the second event is set. The first says that it has."""
    entered, released, real_open = threading.Event(), threading.Event(), os.open

    def slow_open(path, *args, **kwargs):
        if path == "hung":
            entered.set()
            released.wait(2 * PATIENCE)
        return real_open(path, *args, **kwargs)

    monkeypatch.setattr(os, "open", slow_open)
    yield entered, released
    released.set()


@pytest.mark.parametrize(
    "hung",
    [GLOB, ("fs_list", {"path": "hung"}), ("fs_read", {"path": "hung/a"})],
    ids=["glob", "list", "read"],
)
async def test_file_tools_take_none_of_the_threads_that_the_audit_needs(tmp_path, hung_disk, hung):
    project = read_project(plant(tmp_path, {"hung/a": ""}))
    async with other_runs(call, [[(project, *hung)] * 8] * 5):
        await happens(hung_disk[0])
        assert current_default_thread_limiter().borrowed_tokens == 0


async def test_reads_that_were_cancelled_on_a_hung_disk_do_not_hold_up_a_write(tmp_path, hung_disk):
    def hang():
        hung_disk[0].set()
        hung_disk[1].wait(2 * PATIENCE)

    for _ in range(int(threads._READS_AND_WRITES.total_tokens)):
        hung_disk[0].clear()
        async with other_runs(threads.run_read, [[[hang]]]):
            await happens(hung_disk[0])
    with anyio.fail_after(PATIENCE):
        await call(read_project(plant(tmp_path, {})), "fs_write", {"path": "a", "content": "text"})
    assert (tmp_path / "a").read_text() == "text"


async def test_only_one_slice_runs_at_a_time(tmp_path, hung_disk):
    project, log = read_project(plant(tmp_path, {"hung/a": ""})), []
    async with other_runs(call, [[(project, *GLOB)]]):
        await happens(hung_disk[0])
        async with other_runs(threads.run_search, [[[logged(log, "other")]]]):
            assert (log, threads._UNLIMITED.borrowed_tokens) == ([], 1)


async def test_a_search_that_hangs_on_a_disk_lets_others_pass_and_keeps_its_outcome(
    tmp_path, monkeypatch, hung_disk
):
    monkeypatch.setattr(threads, "STALL_SECONDS", 0.01)
    project, (entered, released) = read_project(plant(tmp_path, {"a": ""})), hung_disk

    async def list_missing_folder():
        with pytest.raises(ToolError, match="Cannot list hung"):
            await call(project, "fs_list", {"path": "hung"})

    with anyio.fail_after(PATIENCE):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(list_missing_folder)
            await happens(entered)
            assert await call(project, *LIST) == "a"
            assert threads._UNLIMITED.borrowed_tokens == 1  # it waits, and does not queue for more slices
            assert not threads._SEARCH_LOCK.locked()
            released.set()


async def test_a_search_that_is_cancelled_between_slices_is_closed(tmp_path, hung_disk):
    def work():
        try:
            yield
        finally:
            closed.append(True)

    project, closed, paused = read_project(plant(tmp_path, {"hung/a": ""})), [], work()
    next(paused)
    async with other_runs(call, [[(project, *GLOB)]]):
        await happens(hung_disk[0])
        async with other_runs(threads.run_search, [[[paused]]]):
            assert not closed
        assert closed


async def test_a_search_that_is_cancelled_during_a_slice_is_closed_after_it(hung_disk):
    def work():
        try:
            hung_disk[0].set()
            hung_disk[1].wait(PATIENCE)
            yield
        finally:
            closed.set()

    closed, running = threading.Event(), work()
    async with other_runs(threads.run_search, [[[running]]]):
        await happens(hung_disk[0])
    hung_disk[1].set()
    await happens(closed)


async def test_entries_come_in_order_across_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "BATCH_ENTRIES", 3)
    monkeypatch.setattr(search, "MAX_ENTRIES", 20)
    names = sorted(str(number * 7 % 31) for number in range(31))
    project = read_project(plant(tmp_path, dict.fromkeys(sorted(names, key=hash), "")))
    *listed, note = (await call(project, *LIST)).split("\n")
    assert listed == names[:20] and note.startswith("[11 more")
    assert (await call(project, "fs_glob", {"pattern": "*"})).split("\n")[:-1] == names[:20]
