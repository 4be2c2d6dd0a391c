import threading
from pathlib import Path

import anyio
import pytest
from anyio.to_thread import current_default_thread_limiter, run_sync

import wisp
from tests.support.runtime import PATIENCE
from wisp.concurrency.threads import _SHARED, run_abandonable


@pytest.mark.anyio
async def test_a_token_is_held_until_the_cancel_and_not_by_the_thread_that_is_left():
    begun, released = threading.Event(), threading.Event()

    def hang():
        begun.set()
        released.wait(2 * PATIENCE)

    try:
        with anyio.fail_after(PATIENCE):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(run_abandonable, hang)
                assert await run_sync(begun.wait, PATIENCE)
                assert (_SHARED.borrowed_tokens, current_default_thread_limiter().borrowed_tokens) == (1, 0)
                tasks.cancel_scope.cancel()
        assert _SHARED.borrowed_tokens == 0
    finally:
        released.set()


def test_no_other_module_abandons_a_thread():
    package = Path(wisp.__file__).parent
    users = [file for file in package.rglob("*.py") if "abandon_on_cancel" in file.read_text("utf-8")]
    assert users == [package / "concurrency/threads.py"]
