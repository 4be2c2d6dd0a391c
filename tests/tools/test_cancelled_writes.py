"""A cancel at each phase of `fs_write` and `fs_edit`. The disk is made to hang in one system call."""

import os
import threading
from contextlib import asynccontextmanager

import anyio
import pytest
from anyio.to_thread import run_sync

from tests.support.folders import plant
from tests.support.runtime import PATIENCE
from tests.support.workspace import workspace_for
from wisp.project.folder import Folder
from wisp.project.instructions import read_project
from wisp.system.nofollow import AtomicWrite
from wisp.tools.files.tools import FILE_TOOLS

pytestmark = pytest.mark.anyio

TOOLS = {tool.name: tool for tool in FILE_TOOLS}
REPLACE = ("fs_write", {"path": "f", "content": "new"})
CREATE = ("fs_write", {"path": "a/b/f", "content": "new"})
EDIT = ("fs_edit", {"path": "f", "old": "old", "new": "new"})


class Spy:
    """Replaces a function, and tells when it is entered and left. With `hang`, it waits to be released."""

    def __init__(self, monkeypatch, owner, name, hang=False):
        self.entered, self.released, self.left = threading.Event(), threading.Event(), threading.Event()
        real = getattr(owner, name)

        def spy(*args, **kwargs):
            self.entered.set()
            try:
                if hang:
                    self.released.wait(PATIENCE)
                return real(*args, **kwargs)
            finally:
                self.left.set()

        monkeypatch.setattr(owner, name, spy)


async def happens(event):
    assert await run_sync(event.wait, PATIENCE)


@asynccontextmanager
async def cancelled_at_exit(project, call):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(TOOLS[call[0]].run, workspace_for(project), call[1])
        yield tasks
        tasks.cancel_scope.cancel()


def tree(root):
    return {str(path.relative_to(root)): path.is_file() and path.read_text() for path in root.rglob("*")}


@pytest.fixture
def project(tmp_path):
    return read_project(plant(tmp_path, {"f": "old"}))


@pytest.mark.parametrize("call", [REPLACE, CREATE, EDIT], ids=["replace", "create", "edit"])
async def test_a_cancel_does_not_wait_for_the_sync_and_leaves_nothing(project, tmp_path, monkeypatch, call):
    sync, write = Spy(monkeypatch, os, "fsync", hang=True), Spy(monkeypatch, AtomicWrite, "run")
    async with cancelled_at_exit(project, call):
        await happens(sync.entered)
    assert not sync.left.is_set() and tree(tmp_path) == {"f": "old"}
    sync.released.set()
    await happens(write.left)
    assert tree(tmp_path) == {"f": "old"}


@pytest.mark.parametrize("call", [REPLACE, CREATE, EDIT], ids=["replace", "create", "edit"])
async def test_a_write_that_is_cancelled_while_it_waits_for_its_file_never_starts(
    project, tmp_path, monkeypatch, call
):
    sync, write = Spy(monkeypatch, os, "fsync"), Spy(monkeypatch, AtomicWrite, "run")
    with project.folder._lock_for_writing(call[1]["path"]):
        waiting = Spy(monkeypatch, Folder, "_lock_for_writing")
        async with cancelled_at_exit(project, call):
            await happens(waiting.entered)
    await happens(write.left)
    assert not sync.entered.is_set() and tree(tmp_path) == {"f": "old"}


async def test_a_cancel_that_comes_during_the_commit_is_answered_after_it(project, tmp_path, monkeypatch):
    rename, cancel = Spy(monkeypatch, os, "rename", hang=True), Spy(monkeypatch, AtomicWrite, "cancel")

    async def release_rename():
        with anyio.CancelScope(shield=True):
            await happens(cancel.entered)
            await run_sync(cancel.left.wait, 0.2)  # time for a cancel that does not wait to show itself
            answered_early.append(cancel.left.is_set())
            rename.released.set()

    answered_early = []
    async with cancelled_at_exit(project, CREATE) as tasks:
        await happens(rename.entered)
        tasks.start_soon(release_rename)
    assert answered_early == [False]
    assert tree(tmp_path) == {"f": "old", "a": False, "a/b": False, "a/b/f": "new"}


async def test_a_cancel_does_not_wait_for_a_disk_that_cannot_even_delete(project, tmp_path, monkeypatch):
    sync, unlink = Spy(monkeypatch, os, "fsync", hang=True), Spy(monkeypatch, os, "unlink", hang=True)
    write = Spy(monkeypatch, AtomicWrite, "run")
    async with cancelled_at_exit(project, REPLACE):
        await happens(sync.entered)
    assert not unlink.left.is_set()
    sync.released.set()
    unlink.released.set()
    await happens(write.left)
    assert tree(tmp_path) == {"f": "old"}
