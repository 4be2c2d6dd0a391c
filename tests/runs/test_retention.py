import resource
import sqlite3
from contextlib import ExitStack, closing

import pytest

from tests.support.proxy import Hold, call, error
from tests.support.runtime import eventually
from tests.support.wire import Wire

YEAR_MS = 365 * 86_400_000


def holds(wisp, word):
    return any(word in file.read_bytes() for file in wisp.home.rglob("*") if file.is_file())


def test_an_idle_history_is_erased_and_the_session_and_its_key_stay(start, proxy):
    wisp = start(historyRetentionMs=200)
    proxy.script(hold := Hold())
    busy = wisp.run("busy", wait=False)["sessionId"]
    hold.wait()
    wisp.run("persimmon", session := wisp.session(externalKey="chat"))
    eventually(lambda: not wisp.history(session) and not holds(wisp, b"persimmon"))
    assert wisp.history(busy) == [("user", "busy")]
    assert wisp.session(externalKey="chat") == session
    assert wisp.run("afresh", session)["status"] == "completed" and len(proxy.messages) == 2
    hold.release()


def test_a_turn_whose_history_is_erased_is_not_continued(start, proxy):
    wisp = start(historyRetentionMs=200)
    proxy.script(call("fs_list"), error(402))
    failed = wisp.run(session=(session := wisp.session()), idempotencyKey="k")
    eventually(lambda: not wisp.history(session))
    assert wisp.run(session=session, idempotencyKey="k") == failed


def test_a_record_lasts_as_long_as_its_key_and_then_goes(start):
    wisp = start(runRecordRetentionMs=1, historyRetentionMs=200, idempotencyTtlMs=YEAR_MS)
    kept = wisp.run(idempotencyKey="k")
    eventually(lambda: not wisp.history(kept["sessionId"]))  # so the sweeper has been by
    assert wisp.get(f"/v1/runs/{kept['runId']}") == kept
    wisp.restart(idempotencyTtlMs=1)
    eventually(lambda: wisp.request("GET", f"/v1/runs/{kept['runId']}").status == 404)


def test_a_turn_keeps_its_first_record_while_a_retry_is_under_way(start, proxy):
    wisp = start()
    proxy.script(error(402), "unrelated", hold := Hold())
    failed, unrelated = wisp.run(idempotencyKey="k"), wisp.run()
    wisp.restart(runRecordRetentionMs=2000, idempotencyTtlMs=1)
    retry = wisp.post(f"/v1/runs/{failed['runId']}/retry", {"wait": False})
    eventually(lambda: wisp.request("GET", f"/v1/runs/{unrelated['runId']}").status == 404)
    assert wisp.run(session=failed["sessionId"], idempotencyKey="k", wait=False)["runId"] == retry["runId"]
    hold.release()


def test_a_reader_delays_the_erasure_of_a_deleted_session_and_nothing_else(wisp):
    wisp.run("persimmon", session := wisp.session())
    with closing(sqlite3.connect(wisp.home / "wisp.db", isolation_level=None)) as reader:
        reader.executescript("BEGIN; SELECT * FROM messages")
        assert wisp.request("DELETE", f"/v1/sessions/{session}").status == 204
        assert wisp.run()["status"] == "completed"
    eventually(lambda: not holds(wisp, b"persimmon"))


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="changes a running process's limit")
def test_a_sweep_that_fails_is_logged_and_the_next_one_works(start):
    wisp = start(runRecordRetentionMs=1, idempotencyTtlMs=1)
    resource.prlimit(wisp.process.pid, resource.RLIMIT_NOFILE, (64, 64))  # below what its caps allow for
    with ExitStack() as crowd:
        for _ in range(200):
            crowd.enter_context(Wire(wisp.url))
        eventually(lambda: "task=retention" in wisp.log)
    run = wisp.run()
    eventually(lambda: wisp.request("GET", f"/v1/runs/{run['runId']}").status == 404)
    wisp.clear_log()


def test_a_run_from_a_clock_that_was_ahead_does_not_keep_later_ones(wisp):
    ahead, later = wisp.run(), wisp.run()
    with closing(sqlite3.connect(wisp.home / "wisp.db")) as database, database:
        sql = "UPDATE runs SET created_at = created_at + ?1, ended_at = ended_at + ?1 WHERE id = ?2"
        database.execute(sql, (YEAR_MS, ahead["runId"]))
    wisp.restart(runRecordRetentionMs=1, idempotencyTtlMs=1)
    eventually(lambda: wisp.request("GET", f"/v1/runs/{later['runId']}").status == 404)
