"""A bad disk is waited for, a bad statement is not, and the audit's chain moves only with a commit."""

import sqlite3
from contextlib import AsyncExitStack, closing, contextmanager

import anyio
import pytest
from anyio.to_thread import current_default_thread_limiter

from tests.support.runtime import PATIENCE
from wisp.concurrency import threads
from wisp.failures import StorageError
from wisp.records.calls import Call
from wisp.store import health
from wisp.store.store import Store

pytestmark = pytest.mark.anyio

CALL = Call("run_1", 0, 0, "run_1", "call_1", tool="fs_list", decision="allow")
WRONG_COLUMN = "UPDATE rules SET no_such_column = 1", ()
BAD_CHANGES = {
    "a wrong column": WRONG_COLUMN,
    "a constraint": ("INSERT INTO rules VALUES (NULL, NULL, NULL, NULL, NULL)", ()),
    "a value of no SQL type": ("DELETE FROM rules WHERE tool = ?", (object(),)),
}
with_each_bad_change = pytest.mark.parametrize("bad", BAD_CHANGES.values(), ids=BAD_CHANGES)


def rule(tool):
    return "INSERT INTO rules VALUES ('/p', ?, '', 'ask', 0)", (tool,)


def tools(store):
    return [tool for (tool,) in store.db.rows("SELECT tool FROM rules WHERE project_root = '/p'")]


@pytest.fixture
async def store(tmp_path):
    store = Store(str(tmp_path))
    with closing(store.db):
        await store.db.write(("PRAGMA busy_timeout = 0", ()))
        yield store


@contextmanager
def refusing_commits(store):
    with closing(sqlite3.connect(f"{store.db.folder}/wisp.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


@with_each_bad_change
async def test_a_bad_statement_is_not_retried_and_holds_up_no_later_write(store, bad):
    dropped = store.db.write_with_retry(rule("a"), bad)
    await store.db.write(rule("b"))
    assert isinstance(dropped.error, sqlite3.Error)
    assert not store.db.has_pending
    assert tools(store) == ["b"]


async def test_a_bad_statement_is_not_taken_for_a_bad_disk(store):
    with pytest.raises(sqlite3.OperationalError):
        await store.db.write(WRONG_COLUMN)
    assert not store.db.has_failed


async def test_a_bad_statement_in_a_long_read_is_not_taken_for_a_bad_disk(store):
    with pytest.raises(sqlite3.OperationalError):
        await store.db.scan_ids("SELECT no_such_column FROM rules", ())


async def test_no_write_passes_one_that_the_disk_has_refused(store):
    await store.db.write(("PRAGMA max_page_count = 100", ()))
    store.db.write_with_retry(rule("x" * 10**6))
    with pytest.raises(StorageError):
        await store.db.write(rule("small"))
    assert tools(store) == []


@with_each_bad_change
async def test_a_write_that_is_dropped_leaves_no_gap_in_the_audit(store, bad):
    committed = []
    await store.audit.append("ses_1", [CALL], [])
    with pytest.raises(sqlite3.Error):
        await store.audit.append("ses_1", [CALL], [bad], lambda: committed.append("dropped"))
    await store.audit.append("ses_1", [CALL], [])
    verified = await store.audit.verify()
    assert (verified["ok"], verified["rows"]) == (True, 2)
    assert committed == []


async def test_a_shared_commit_that_is_rolled_back_leaves_no_gap_in_the_audit(store):
    async with anyio.create_task_group() as callers:
        callers.start_soon(store.audit.append, "ses_1", [CALL, CALL], [])
        callers.start_soon(spoil_the_commit, store)
        callers.start_soon(store.audit.append, "ses_1", [CALL], [])
    verified = await store.audit.verify()
    assert (verified["ok"], verified["rows"]) == (True, 3)


async def spoil_the_commit(store):
    with pytest.raises(sqlite3.Error):
        await store.db.write(WRONG_COLUMN)


async def test_on_commit_is_called_before_the_caller_goes_on_and_reads_see_the_changes(store):
    seen = []
    await store.audit.append("ses_1", [CALL], [rule("a")], lambda: seen.append(tools(store)))
    assert seen == [["a"]]


async def test_on_commit_waits_for_the_retry_that_succeeds(store):
    seen = []
    with refusing_commits(store):
        with pytest.raises(StorageError):
            await store.audit.append("ses_1", [CALL], [rule("a")], lambda: seen.append(tools(store)))
        with pytest.raises(StorageError):
            await store.db.flush()
    assert seen == []
    await store.db.flush()
    assert seen == [["a"]]
    assert (await store.audit.verify())["rows"] == 1


async def test_a_callback_that_crashes_stops_no_write(store):
    with anyio.fail_after(PATIENCE):
        store.db.write_with_retry(rule("a"), on_commit=lambda: 1 / 0)
        await store.db.write(rule("b"))
    assert tools(store) == ["a", "b"]


async def test_the_audit_and_health_work_while_every_shared_thread_is_held(store):
    async with AsyncExitStack() as held:
        for limiter in (current_default_thread_limiter(), threads._SHARED):
            for _ in range(limiter.total_tokens):
                await limiter.acquire_on_behalf_of(borrower := object())
                held.callback(limiter.release_on_behalf_of, borrower)
        with anyio.fail_after(PATIENCE):
            await store.audit.check_writable()
            await store.audit.append("ses_1", [CALL], [])
            assert (await store.audit.verify())["ok"]
            assert await health.storage_error(store) is None
