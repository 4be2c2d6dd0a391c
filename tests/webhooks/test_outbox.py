"""The outbox and its sender in this process, for the moments that a whole Runtime cannot be stopped at."""

import threading
from contextlib import closing

import anyio
import pytest

from wisp.failures import StorageError
from wisp.records.runs import Session
from wisp.store.store import Store
from wisp.store.webhooks import Webhook
from wisp.webhooks import request
from wisp.webhooks.sender import send_all

pytestmark = pytest.mark.anyio

EVENT = "confirmation.required"
SESSION = Session("ses_1", "/project", "api", "key", None, 0, 0)


@pytest.fixture
async def store(tmp_path, receiver):
    store, receiver.secret = Store(str(tmp_path)), request.new_secret()
    with closing(store.db):
        assert not store.webhooks.all
        await store.webhooks.add(Webhook("whk_1", receiver.url, receiver.secret, "/project", 0, [EVENT]))
        yield store


async def send_until(store, condition):
    async with anyio.create_task_group() as group:
        group.start_soon(send_all, store, 1)
        await anyio.wait_all_tasks_blocked()
        await store.db.write_with_retry(*store.webhooks.announce(EVENT, SESSION, {"runId": "run_1"})).wait()
        with anyio.fail_after(30):
            while not condition():
                await anyio.sleep(0.01)
        group.cancel_scope.cancel()


async def test_a_commit_alone_wakes_the_idle_sender(store, receiver):
    assert store.webhooks.hears(EVENT, "/project")
    assert not store.webhooks.hears(EVENT, "/other")
    assert not store.webhooks.hears("run.failed", "/project")
    await send_until(store, lambda: receiver.deliveries)
    assert receiver.deliveries[0].data == {"runId": "run_1"}


async def test_nothing_is_stored_for_a_webhook_that_was_removed_before_the_commit(store):
    changes = store.webhooks.announce(EVENT, SESSION, {})
    await store.webhooks.remove("whk_1")
    assert changes
    assert await store.db.write(*changes) == 0


async def test_a_delivery_is_not_repeated_while_the_disk_cannot_record_it(store, receiver, monkeypatch):
    async def full_once(*_):
        monkeypatch.undo()
        raise StorageError("full")

    monkeypatch.setattr(store.db, "write", full_once)
    await send_until(store, lambda: not store.webhooks.health("whk_1").pending)
    assert len(receiver.tries) == 1


async def test_a_receiver_that_never_answers_fails_the_try(store, receiver, monkeypatch):
    monkeypatch.setattr(request, "TIMEOUT_SECONDS", 0.05)
    release = threading.Event()
    receiver.answer = lambda _: release.wait(60) and None
    await send_until(store, lambda: store.webhooks.health("whk_1").last_error)
    release.set()
    assert "no answer came" in store.webhooks.health("whk_1").last_error


async def test_a_2xx_counts_though_its_body_never_ends(store, receiver):
    receiver.answer, receiver.answer_headers = 200, {"Content-Length": 10**9}
    await send_until(store, lambda: not store.webhooks.health("whk_1").pending)
    assert len(receiver.tries) == 1


async def test_what_is_announced_during_a_removal_goes_with_the_webhook(store):
    async with anyio.create_task_group() as group:
        group.start_soon(store.webhooks.remove, "whk_1")
        group.start_soon(store.db.write, *store.webhooks.announce(EVENT, SESSION, {}))
    assert store.db.rows("SELECT * FROM deliveries") == []
