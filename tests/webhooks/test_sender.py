"""Deliveries from a real Runtime to a receiver that verifies them."""

import resource
import socket
import sqlite3
import threading
from contextlib import closing

import pytest

from tests.support.proxy import Hold, error
from tests.support.receiver import ANSWER
from tests.support.runtime import PATIENCE, eventually, in_background
from wisp.records.clock import now
from wisp.webhooks.sender import MAX_PAUSED_MS, MAX_TRIES

NEVER = 3_600_000  # as webhookRetryBaseMs: no backoff ends while a test runs
needs_prlimit = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="fills the disk with prlimit")


def sql(wisp, statement):
    with closing(sqlite3.connect(wisp.home / "wisp.db")) as db, db:
        return db.execute(statement).fetchall()


def on_disk(wisp, text):
    return any(text.encode() in file.read_bytes() for file in wisp.home.glob("wisp.db*"))


def metric(wisp, name):
    text = wisp.request("GET", "/v1/metrics").data.decode()
    return int(text.partition(f"\nwisp_webhook_deliveries_{name} ")[2].split()[0])


def counted(wisp):
    return [metric(wisp, f'total{{result="{result}"}}') for result in ("delivered", "postponed", "failed")]


def set_room(wisp, room):
    limits = (resource.RLIM_INFINITY if room else 0, resource.RLIM_INFINITY)
    resource.prlimit(wisp.process.pid, resource.RLIMIT_FSIZE, limits)


def held(release, status=204):
    return lambda _: release.wait(4 * PATIENCE) and status


def settle(wisp, other):
    """Another receiver gets several deliveries, which gives a worker that should wait the time not to."""
    other.subscribe(wisp)
    for count in range(1, 6):
        wisp.run()
        other.wait(count)


def test_each_ending_is_delivered_as_the_run_with_its_sessions_key(wisp, proxy, receiver):
    assert counted(wisp) == [0, 0, 0]
    assert metric(wisp, "pending") == 0
    receiver.subscribe(wisp, path="/hook?a=b%20c")
    session = wisp.session(externalKey="chat:7")
    proxy.script("Grüße", error(402), hold := Hold())
    runs = [wisp.run(session=session), wisp.run(session=session)]
    live = in_background(wisp.run, session=session)
    hold.wait()
    wisp.post(f"/v1/sessions/{session}/cancel")
    runs.append(live.result())
    got = receiver.wait_until_sent(wisp)
    assert [each.type for each in got] == ["run.completed", "run.failed", "run.cancelled"]
    assert [each.data for each in got] == runs
    assert {run["externalKey"] for run in runs} == {"chat:7"}
    assert {(each.path, each.headers["content-type"]) for each in got} == {
        ("/hook?a=b%20c", "application/json")
    }
    assert len({each.id for each in got}) == 3
    assert counted(wisp) == [3, 0, 0]
    assert sql(wisp, "SELECT * FROM deliveries") == []


def test_a_webhook_hears_only_its_events_and_its_project(wisp, proxy, receiver, other, tmp_path):
    receiver.subscribe(wisp, ["run.failed"])
    other.subscribe(wisp, projectRoot=str(tmp_path))
    proxy.script("ok", error(402))
    elsewhere, failed = wisp.run(session=wisp.session(projectRoot=str(tmp_path))), wisp.run()
    assert [each.data for each in receiver.wait_until_sent(wisp)] == [failed]
    assert [each.data["runId"] for each in other.wait_until_sent(wisp)] == [elsewhere["runId"]]


def test_a_delivery_is_tried_again_with_the_same_id_and_body(start, receiver):
    wisp, answers = start(webhookRetryBaseMs=1), iter([500, None, 410, 200])
    receiver.subscribe(wisp).answer = lambda _: next(answers)
    wisp.run()
    receiver.wait_until_sent(wisp)
    assert len(receiver.tries) == 4
    assert len({(each.id, each.body) for each in receiver.tries}) == 1
    assert receiver.listed(wisp)["lastError"] is None


def test_the_wait_doubles_with_each_try(start, receiver):
    wisp = start(webhookRetryBaseMs=100_000)
    receiver.subscribe(wisp).answer = 500
    wisp.run()
    eventually(lambda: receiver.listed(wisp)["lastError"])
    wisp.stop()
    sql(wisp, "UPDATE deliveries SET tries = 3, due_at = 1")
    before = now()
    wisp.start()
    [(due_at,)] = eventually(lambda: sql(wisp, "SELECT due_at FROM deliveries WHERE tries = 4"))
    assert due_at - before >= 0.9 * 800_000
    assert len(receiver.tries) == 2


def test_a_crash_repeats_the_delivery_under_way_and_announces_the_run_that_it_ended(wisp, proxy, receiver):
    receiver.subscribe(wisp).answer = held(release := threading.Event(), None)
    wisp.run()
    [first] = eventually(lambda: receiver.tries)
    proxy.script(hold := Hold())
    live = wisp.run(wait=False)
    hold.wait()
    wisp.kill()
    release.set()
    receiver.answer = 204
    again, recovered = receiver.wait_until_sent(wisp.start())
    assert (again.id, again.body) == (first.id, first.body)
    assert recovered.type == "run.failed"
    assert recovered.data == wisp.outcome(live["runId"])


@needs_prlimit
def test_an_ending_that_a_full_disk_changed_is_announced_as_it_was_stored(wisp, proxy, receiver):
    def fill(exchange):
        set_room(wisp, False)
        exchange.play("an answer")

    receiver.subscribe(wisp)
    proxy.script(fill)
    failed = wisp.run()
    set_room(wisp, True)
    [delivery] = receiver.wait()
    assert (delivery.type, delivery.data) == ("run.failed", failed)


def test_a_redirect_is_not_followed(start, receiver, other):
    wisp = start(webhookRetryBaseMs=NEVER)
    receiver.subscribe(wisp).answer = 307
    receiver.answer_headers, other.secret = {"Location": other.url}, receiver.secret
    wisp.run()
    assert "redirects are not followed" in eventually(lambda: receiver.listed(wisp)["lastError"])
    assert not other.tries
    assert receiver.listed(wisp)["pending"] == 1


def test_a_receiver_that_hangs_delays_no_run_and_no_other_receiver(wisp, receiver, other):
    receiver.subscribe(wisp).answer = held(release := threading.Event())
    settle(wisp, other)
    assert len(receiver.tries) == 1
    assert receiver.listed(wisp)["lastError"] is None
    release.set()
    assert [each.data for each in receiver.wait(5)] == [each.data for each in other.deliveries]


def test_a_receiver_that_is_down_is_not_sent_its_whole_backlog(start, receiver, other):
    wisp = start(webhookRetryBaseMs=NEVER)
    receiver.subscribe(wisp).answer = 500
    settle(wisp, other)
    other.wait_until_sent(wisp)
    eventually(lambda: counted(wisp)[1] >= 2)
    assert len(receiver.tries) == 2
    assert receiver.listed(wisp)["pending"] == metric(wisp, "pending") == 5


def test_a_receiver_that_asks_for_a_pause_gets_it(start, receiver, other):
    wisp = start(webhookRetryBaseMs=1)
    receiver.subscribe(wisp).answer = 429
    receiver.answer_headers = {"Retry-After": "3000"}
    settle(wisp, other)
    assert len(receiver.tries) == 1


def test_deliveries_that_are_refused_hold_up_no_later_one(start, proxy, receiver):
    wisp = start(webhookRetryBaseMs=NEVER)
    receiver.subscribe(wisp).answer = lambda delivery: 400 if delivery.type == "run.failed" else 204
    proxy.script(*[error(402)] * 10)
    *_, good = [wisp.run() for _ in range(11)]
    assert [each.data for each in receiver.wait()] == [good]
    assert len(receiver.tries) == 11


def test_a_delivery_is_given_up_after_its_last_try_and_not_before(start, receiver):
    wisp = start(webhookRetryBaseMs=NEVER)
    receiver.subscribe(wisp).answer = 500
    wisp.run()
    eventually(lambda: receiver.listed(wisp)["lastError"])
    wisp.stop()
    sql(wisp, f"UPDATE deliveries SET due_at = 0, tries = {MAX_TRIES - 2}")
    wisp.start()
    eventually(lambda: counted(wisp) == [0, 1, 0])
    wisp.stop()
    sql(wisp, "UPDATE deliveries SET due_at = 0")
    receiver.wait_until_sent(wisp.start())
    assert receiver.listed(wisp)["failed"] == 1
    assert counted(wisp) == [0, 0, 1]
    assert sql(wisp, "SELECT * FROM deliveries") == []


def add_backlog(wisp, rows):
    copies = f"""WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {rows})
        INSERT INTO deliveries (id, webhook_id, session_id, body)
        SELECT id || i, webhook_id, session_id, body FROM n CROSS JOIN deliveries"""
    sql(wisp, copies)


def test_a_backlog_is_given_up_once_it_has_waited_through_a_day_of_failed_tries(start, receiver):
    wisp = start(webhookRetryBaseMs=10)
    receiver.subscribe(wisp).answer = 500
    wisp.run()
    add_backlog(wisp, 450)
    eventually(lambda: sql(wisp, "SELECT 1 FROM webhooks WHERE paused_ms > 100"))
    assert receiver.listed(wisp)["failed"] == 0
    sql(wisp, f"UPDATE webhooks SET paused_ms = {MAX_PAUSED_MS - 1}")
    young = wisp.run()
    eventually(lambda: receiver.listed(wisp)["failed"] == 451)
    receiver.answer = 204
    assert [each.data for each in receiver.wait_until_sent(wisp)] == [young]


def test_deleting_a_session_drops_what_was_not_sent_of_it(start, proxy, receiver):
    wisp = start(webhookRetryBaseMs=NEVER)
    receiver.subscribe(wisp).answer = 500
    proxy.script("a private answer", "another answer")
    private, _ = wisp.run(), wisp.run()
    assert wisp.request("DELETE", f"/v1/sessions/{private['sessionId']}").status == 204
    assert receiver.listed(wisp)["pending"] == 1
    assert on_disk(wisp, "another answer")
    assert not on_disk(wisp, "a private answer")


def test_removing_a_webhook_drops_its_backlog_and_its_secret(start, receiver, other):
    wisp = start(webhookRetryBaseMs=NEVER)
    receiver.subscribe(wisp).answer = 500
    wisp.run()
    add_backlog(wisp, 450)
    assert wisp.request("DELETE", f"/v1/webhooks/{receiver.id}").status == 204
    assert sql(wisp, "SELECT * FROM deliveries") == []
    assert not on_disk(wisp, receiver.secret)
    assert wisp.get("/v1/webhooks")["webhooks"] == []
    settle(wisp, other)


def test_removing_a_webhook_ends_the_try_under_way(wisp):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        added = wisp.post("/v1/webhooks", {"url": url, "events": ["run.completed"]})
        wisp.run()
        with silent.accept()[0] as connection:
            wisp.request("DELETE", f"/v1/webhooks/{added['id']}")
            connection.settimeout(10)  # shorter than the try's own limit
            while connection.recv(2**16):
                pass


def test_nothing_private_reaches_the_log_the_metrics_or_the_last_error(start, proxy, receiver):
    wisp = start(webhookRetryBaseMs=NEVER)
    receiver.subscribe(
        wisp, path="/private-path?private-query", headers={"X-Key": "private-value"}
    ).answer = 500
    with socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{down.getsockname()[1]}/private-path?private-query"
        wisp.post("/v1/webhooks", {"url": url, "events": ["run.completed"]})
        proxy.script("private-answer")
        wisp.run(session=wisp.session(externalKey="private-key"))
        eventually(lambda: counted(wisp)[1] == 2)
    errors = {row["lastError"] for row in wisp.get("/v1/webhooks")["webhooks"]}
    assert errors == {"the receiver answered HTTP 500", "no connection could be made"}
    metrics = wisp.request("GET", "/v1/metrics").data.decode()
    wisp.stop()
    assert wisp.log.count("webhook.try_failed") == 2
    for private in ("private-", receiver.secret.removeprefix("whsec_"), ANSWER):
        assert private not in wisp.log + metrics
