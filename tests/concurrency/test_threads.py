import threading
from itertools import count
from pathlib import Path

import anyio
import pytest
from anyio.to_thread import current_default_thread_limiter, run_sync

import wisp
from tests.support.runtime import PATIENCE
from wisp.concurrency.threads import THREADS_PER_PROJECT, in_thread, shared_look

pytestmark = pytest.mark.anyio


@pytest.fixture
async def hung(tmp_path):
    """A Project whose threads all hang, and whose callers have given up. Also gives what ends the hang."""
    begun, released = threading.Semaphore(0), threading.Event()

    def hang():
        begun.release()
        released.wait(2 * PATIENCE)

    with anyio.fail_after(PATIENCE):
        async with anyio.create_task_group() as tasks:
            for _ in range(100):
                tasks.start_soon(in_thread, str(tmp_path), hang)
            for _ in range(THREADS_PER_PROJECT):
                await run_sync(begun.acquire)
            tasks.cancel_scope.cancel()
    yield str(tmp_path), released
    released.set()


async def test_a_hung_project_takes_no_thread_from_another_or_from_the_audit(hung):
    with anyio.fail_after(PATIENCE):
        assert await in_thread("/another", len, "abc") == 3
    assert current_default_thread_limiter().borrowed_tokens == 0


async def test_a_hung_project_gets_no_more_threads_until_its_own_return(hung):
    root, released = hung
    saw_the_release = []
    with anyio.fail_after(PATIENCE):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(in_thread, root, lambda: saw_the_release.append(released.is_set()))
            await anyio.wait_all_tasks_blocked()
            await in_thread("/another", len, "")
            released.set()
    assert saw_the_release == [True]


def test_no_other_module_abandons_a_thread():
    package = Path(wisp.__file__).parent
    users = [file for file in package.rglob("*.py") if "abandon_on_cancel" in file.read_text("utf-8")]
    assert users == [package / "concurrency/threads.py"]


@pytest.mark.anyio
async def test_callers_that_ask_during_a_look_share_the_next_one_and_never_get_an_older_one():
    entered, release, looks, seen = threading.Event(), threading.Event(), count(1), []

    def look():
        number = next(looks)
        entered.set()
        release.wait()
        return number

    async def ask():
        seen.append(await shared_look("root", look))

    async with anyio.create_task_group() as group:
        group.start_soon(ask)
        await anyio.to_thread.run_sync(entered.wait)
        for _ in range(8):
            group.start_soon(ask)
        await anyio.wait_all_tasks_blocked()
        release.set()
    assert seen == [1] + [2] * 8


async def test_a_look_that_hangs_holds_up_neither_its_cancel_nor_a_look_at_another_project():
    entered, release = threading.Event(), threading.Event()

    def hang():
        entered.set()
        release.wait(2 * PATIENCE)

    try:
        with anyio.fail_after(PATIENCE):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(shared_look, "/hung", hang)
                await run_sync(entered.wait)
                tasks.cancel_scope.cancel()
            assert await shared_look("/another", len, "abc") == 3
    finally:
        release.set()


async def test_what_a_look_raises_reaches_its_caller():
    with pytest.raises(ValueError), anyio.fail_after(PATIENCE):
        await shared_look("root", int, "not a number")
