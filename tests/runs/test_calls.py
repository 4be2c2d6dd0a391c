"""What follows from a call being a row, where it meets a park, a login, an event or a large step."""

import base64
import os
import resource
import signal
import sqlite3
from contextlib import closing, suppress
from http.client import IncompleteRead
from pathlib import Path

import pytest

from tests.support.hub import children
from tests.support.proxy import call, calls
from tests.support.runtime import eventually
from tests.support.wire import watch

SCHEMA = {"type": "object", "properties": {"count": {"type": "integer"}}}
WRITE = "fs_write", {"path": "a", "content": "b"}
MIB = 2**20

needs_proc = pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="reads /proc")


@pytest.fixture
def wisp(start):
    return start(confirmationModes=["policy", "interactive"], toolCallLimit=1000, graphRecursionLimit=1000)


def decide(wisp, parked, index=0, decision="approve", **fields):
    path = f"/v1/runs/{parked['runId']}/confirmations/{parked['confirmations'][index]['id']}"
    return wisp.post(path, {"decision": decision, **fields})


def bytes_moved(wisp, counter):
    """`rchar` or `wchar`: what the Runtime has read from files or written to them."""
    lines = Path(f"/proc/{wisp.process.pid}/io").read_text().splitlines()
    return int(dict(line.split(": ") for line in lines)[counter])


def test_a_call_is_told_of_only_once_its_result_is_on_disk(start, proxy, project):
    wisp = start(bashSandbox="off")
    wisp.rule("bash_run")
    os.mkfifo(project / "gate")
    proxy.script(call("bash_run", command="cat gate"))
    run = wisp.run(wait=False)
    with watch(wisp, run["runId"]) as events:
        with open(project / "gate", "w") as gate, closing(sqlite3.connect(wisp.home / "wisp.db")) as database:
            database.execute("BEGIN IMMEDIATE")  # the command is running, and its result cannot be committed
            gate.close()
            eventually(lambda: "tool.called" in wisp.log)
            wisp.get("/v1/health")  # so that whatever it has published has been sent
            wisp.kill()
        assert not [event for event in until_closed(events) if event.name == "tool_call"]
    assert [row["ok"] for row in wisp.start().get("/v1/audit")["entries"]] == [False]


def until_closed(events):
    with suppress(IncompleteRead, ConnectionError):
        yield from events


def test_an_approved_call_runs_though_no_model_can_be_had(start, proxy, project):
    wisp = start("login_required", confirmationModes=["policy", "interactive"], requireLogin=True)
    wisp.post("/v1/auth/login", {"apiKey": "key"})
    proxy.script(calls(WRITE))
    parked = wisp.run(confirmationMode="interactive")
    wisp.post("/v1/auth/logout")
    outcome = decide(wisp, parked)
    assert outcome["failure"]["reason"] == "not_entitled"
    assert (project / "a").read_text() == "b"
    assert [row["ok"] for row in wisp.get("/v1/audit")["entries"]] == [True]


def test_a_value_that_is_submitted_beside_a_call_that_parks_is_kept(wisp, proxy):
    proxy.script(calls(("submit_output", {"count": 7}), WRITE))
    parked = wisp.run(confirmationMode="interactive", outputSchema=SCHEMA)
    assert decide(wisp.restart(), parked)["output"]["structured"] == {"count": 7}
    assert len(proxy.requests) == 1


def test_a_bad_value_that_was_submitted_before_a_park_is_a_miss(wisp, proxy):
    proxy.script(calls(("submit_output", {"count": "many"}), WRITE), call("submit_output", count=1))
    parked = wisp.run(confirmationMode="interactive", outputSchema=SCHEMA)
    assert decide(wisp.restart(), parked)["output"]["structured"] == {"count": 1}
    assert "$.count" in proxy.results[-1]


def test_submitting_takes_none_of_the_calls_that_a_run_may_make(start, proxy):
    wisp = start(toolCallLimit=1)
    proxy.script(calls(("fs_list", {}), ("submit_output", {"count": 1})))
    assert wisp.run(outputSchema=SCHEMA)["status"] == "completed"


@needs_proc
def test_approving_a_large_step_writes_in_proportion_to_it(wisp, proxy):
    proxy.script(calls(*[("fs_write", {"path": f"f{n}", "content": "x" * 5000}) for n in range(100)]))
    parked = wisp.run(confirmationMode="interactive")
    before = bytes_moved(wisp, "wchar")
    for index in range(99):
        decide(wisp, parked, index, wait=False)
    assert bytes_moved(wisp, "wchar") - before < 99 * 100_000  # the step's own 500 KB are not written again
    assert len(decide(wisp, parked, 99)["artifacts"]) == 100


@needs_proc
def test_an_approval_loads_no_image_that_will_not_be_sent(wisp, proxy, project):
    (project / "shot.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(3 * MIB))
    proxy.script(*[call("fs_read", path="shot.png")] * 10, calls(WRITE))
    parked = wisp.run(confirmationMode="interactive")
    before = bytes_moved(wisp, "rchar")
    assert decide(wisp, parked)["status"] == "completed"
    assert bytes_moved(wisp, "rchar") - before < 20 * MIB  # of the 40 MiB in history


@needs_proc
def test_listing_runs_reads_no_attachment_of_a_queued_message(wisp, proxy):
    proxy.script(calls(WRITE))
    session = wisp.run(confirmationMode="interactive")["sessionId"]
    image = "data:image/png;base64," + base64.b64encode(bytes(6 * MIB)).decode()
    wisp.run([{"type": "image_url", "image_url": {"url": image}}], session, wait=False)
    before = bytes_moved(wisp, "rchar")
    assert wisp.get("/v1/runs", status="queued")["runs"][0]["input"] == "[image]"
    assert bytes_moved(wisp, "rchar") - before < MIB


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="uses Linux's prlimit")
def test_a_validator_that_cannot_start_is_no_miss_of_the_models(wisp, proxy):
    limits = resource.prlimit(wisp.process.pid, resource.RLIMIT_NOFILE)

    def run_out_of_descriptors(exchange):
        [idle] = children(wisp.process.pid, "output.validator")
        os.kill(int(idle.name), signal.SIGKILL)
        eventually(lambda: not idle.exists())
        resource.prlimit(wisp.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        exchange.play(call("submit_output", count=1))

    proxy.script(run_out_of_descriptors, call("submit_output", count=1))
    failed = wisp.run(outputSchema=SCHEMA)
    resource.prlimit(wisp.process.pid, resource.RLIMIT_NOFILE, limits)
    wisp.clear_log()
    assert failed["failure"]["reason"] == "internal"
    assert wisp.post(f"/v1/runs/{failed['runId']}/retry")["output"]["structured"] == {"count": 1}
