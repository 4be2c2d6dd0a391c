"""Stopping waits for nothing: not for messages that are still being checked, and not for other stops."""

import signal
import sqlite3
from contextlib import closing

import pytest

from tests.support.proxy import Hold, call
from tests.support.runtime import eventually, in_background
from tests.support.wire import Wire, post

# A validator takes its whole allowance of processor time over this schema, and then it is refused.
CHAIN = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
SLOW_SCHEMA = {"$ref": "#/$defs/d0", "$defs": CHAIN | {"d40": {}}}


@pytest.fixture
def busy(wisp, proxy):
    """A token's live Run, and behind it the answer to a message that is slow to check."""
    token = wisp.holder("ci", "run")
    proxy.script(hold := Hold())
    live = token.run(wait=False)
    hold.wait()
    body = {"input": "later", "outputSchema": SLOW_SCHEMA}
    behind = in_background(token.request, "POST", f"/v1/sessions/{live['sessionId']}/runs", body)
    eventually(lambda: is_checking_a_schema(wisp))
    return live, behind


def is_checking_a_schema(wisp):
    with open(f"/proc/{wisp.process.pid}/task/{wisp.process.pid}/children") as children:
        return children.read()


@pytest.mark.parametrize(
    "request_line",
    ["POST /v1/sessions/{sessionId}/cancel", "POST /v1/runs/{runId}/cancel", "DELETE /v1/tokens/ci"],
)
def test_a_stop_does_not_wait_for_a_message_that_is_being_checked(wisp, busy, request_line):
    live, behind = busy
    assert wisp.request(*request_line.format(**live).split()).status < 300
    assert wisp.get(f"/v1/runs/{live['runId']}")["status"] == "cancelled"
    assert not behind.done()


def test_a_revocation_does_not_show_until_it_is_on_disk(wisp):
    token = wisp.holder("ci", "run")
    with closing(sqlite3.connect(wisp.home / "wisp.db", isolation_level=None)) as database:
        database.execute("BEGIN IMMEDIATE")
        revoking = in_background(wisp.request, "DELETE", "/v1/tokens/ci")
        statuses = {token.request("GET", "/v1/sessions").status for _ in range(20)}
        database.execute("ROLLBACK")
    assert statuses == {200}
    assert revoking.result().status == 204
    assert token.request("GET", "/v1/sessions").status == 401


def test_a_crash_just_after_a_revocation_leaves_no_parked_run_of_that_token(start, proxy):
    wisp = start(confirmationModes=["policy", "interactive"])
    proxy.script(call("fs_write", path="a", content="b"))
    parked = wisp.holder("ci", "run").run(confirmationMode="interactive")
    wisp.stop(signal.SIGKILL)
    with closing(sqlite3.connect(wisp.home / "wisp.db")) as database, database:
        database.execute("DELETE FROM tokens")
    assert wisp.start().get(f"/v1/runs/{parked['runId']}")["status"] == "cancelled"


def test_a_cancel_reaches_a_message_that_names_its_session_and_waits_behind_another(wisp, proxy, project):
    name = {"projectRoot": str(project), "externalKey": "chat"}
    session, proxy.default = wisp.session(**name), Hold()
    in_background(
        wisp.request, "POST", "/v1/runs", {"session": name, "input": "a", "outputSchema": SLOW_SCHEMA}
    )
    eventually(lambda: is_checking_a_schema(wisp))
    with Wire(wisp.url) as behind:
        behind.send(post("/v1/runs", {"session": name, "input": "b", "wait": False}))
        wisp.get("/v1/health")  # so that it has been read
        assert wisp.request("POST", f"/v1/sessions/{session}/cancel").status == 202
        assert behind.answer().json["status"] == "cancelled"
