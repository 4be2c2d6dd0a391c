"""The drain, and recovery after a crash."""

import signal
import socket
from urllib.parse import urlsplit

import pytest

from tests.support.proxy import Hold, call, calls, chunk, frames
from tests.support.runtime import eventually, in_background


def reason(outcome):
    return outcome["failure"]["reason"]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_the_drain_closes_the_door_ends_the_queue_and_lets_live_runs_finish(start, proxy, how):
    wisp = start(shutdownDrainTimeoutMs=600_000)
    proxy.script(hold := Hold("in time"))
    live = in_background(wisp.run, "live", session := wisp.session())
    hold.wait()
    queued = in_background(wisp.run, "queued", session, idempotencyKey="q")
    eventually(lambda: wisp.get("/v1/runs", status="queued")["runs"])
    idle = wisp.connect()
    idle.request("GET", "/v1/health")
    idle.getresponse().read()
    wisp.process.send_signal(how)

    assert reason(queued.result()) == "shutdown"
    assert idle.sock.recv(1) == b""
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urlsplit(wisp.url).port))
    hold.release()
    assert live.result()["output"]["text"] == "in time"
    assert wisp.process.wait(30) == 0 and not (wisp.home / "runtime.lock").exists()

    continued = wisp.restart().post(f"/v1/runs/{queued.result()['runId']}/retry")
    assert wisp.run("queued", session, idempotencyKey="q") == continued
    assert [text for _, text in wisp.history(session)] == ["live", "in time", "queued", "ok"]


@pytest.mark.parametrize("window", [50, 600_000], ids=["the window ends", "a second signal"])
def test_a_run_that_outlasts_the_drain_still_gets_its_outcome(start, proxy, window):
    wisp = start(shutdownDrainTimeoutMs=window)
    proxy.script(hold := Hold())
    live = in_background(wisp.run)
    hold.wait()
    wisp.process.terminate()
    if window > 50:
        eventually(lambda: "runtime.draining" in wisp.log)
        wisp.process.terminate()
    assert reason(live.result()) == "shutdown" and wisp.process.wait(30) == 0
    assert wisp.restart().get(f"/v1/runs/{live.result()['runId']}") == live.result()


def test_after_a_crash_unfinished_runs_have_failed_and_can_go_on(wisp, proxy):
    proxy.script(call("fs_list"), hold := Hold())
    session = wisp.session()
    runs = [wisp.run(text, session, idempotencyKey=text, wait=False)["runId"] for text in ("live", "queued")]
    hold.wait()
    wisp.kill()
    wisp.restart()

    live, queued = (wisp.get(f"/v1/runs/{run}") for run in runs)
    assert (reason(live), reason(queued)) == ("shutdown", "shutdown")
    assert [made["ok"] for made in live["toolCalls"]] == [True] and live["usage"]["inputTokens"] == 10
    for text, run in zip(("live", "queued"), runs, strict=True):
        assert wisp.run(text, session, idempotencyKey=text)["retryOf"] == run
    assert [text for role, text in wisp.history(session) if role == "user"] == ["live", "queued"]
    assert wisp.get("/v1/audit/verify")["rows"] == 1


def test_a_call_cut_off_by_a_crash_is_audited_once_and_never_repeated(start, proxy, project):
    wisp = start(bashSandbox="off", bashTimeoutMs=600_000)
    wisp.rule("bash_run")
    proxy.script(calls(("bash_run", {"command": "echo x >> effects; sleep 600"}), ("fs_list", {})))
    wisp.run(session=(session := wisp.session()), idempotencyKey="k", wait=False)
    eventually(lambda: (project / "effects").exists() and (project / "effects").read_text())
    for _ in range(2):
        wisp.kill()
        wisp.restart()
    outcome = wisp.run(session=session, idempotencyKey="k")

    assert outcome["status"] == "completed" and (project / "effects").read_text() == "x\n"
    assert [(made["name"], made["ok"]) for made in outcome["toolCalls"]] == [("bash_run", False)]
    assert "may have acted" in proxy.results[0] and "did not run" in proxy.results[1]
    (row,) = wisp.get("/v1/audit")["entries"]
    assert (row["tool"], row["ok"], row["decision"], row["args"]) == (
        "bash_run",
        False,
        "allow",
        {"command": "string"},
    )
    assert wisp.get("/v1/audit/verify")["ok"]


def test_signals_that_keep_coming_stop_a_flood_of_text_and_spoil_no_exit(start, proxy):
    def flood(exchange):
        exchange.begin()
        while True:
            exchange.write(frames(*[chunk({"content": "a"})] * 500))

    wisp = start(shutdownDrainTimeoutMs=600_000)
    proxy.script(flood)
    live = in_background(wisp.run)
    proxy.wait_for_requests(1)
    eventually(lambda: wisp.process.terminate() or wisp.process.poll() is not None)
    assert reason(live.result()) == "shutdown"
    assert wisp.process.returncode == 0 and not (wisp.home / "runtime.lock").exists()
