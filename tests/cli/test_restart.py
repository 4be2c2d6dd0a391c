import json
import subprocess

import pytest

from tests.support.command import finish, launch, refused
from tests.support.proxy import Hold
from tests.support.runtime import eventually
from wisp.system import lock

# Restarts the service as systemd does: in a bare environment, and without waiting for it to listen.
SYSTEMCTL = """#!/bin/sh
echo "$*" >> "${0%/*}/calls"
case $2 in
restart)
    ~/.wisp/bin/wisp stop
    (env -i ~/.wisp/bin/wisp serve || touch ~/failed) > /dev/null 2>&1 &
    ;;
is-active) test ! -e ~/failed ;;
esac
"""


@pytest.fixture
def running(user, proxy):
    user.cli("up", "--proxy", proxy.url, "--port", "0")
    return lock.owner(str(user.home))


def test_a_live_run_ends_and_the_new_runtime_has_the_new_config(user, proxy):
    user.cli("init", "--proxy", proxy.url, "--port", "0")
    user.configure(shutdownDrainTimeoutMs=60_000)
    assert user.cli("restart").returncode == 0  # none was running
    proxy.script(hold := Hold("drained"))
    waiting = launch(user, "run", "hello")
    hold.wait()
    user.configure(model="other")
    restarting = launch(user, "restart", "--json", env={"WISP_URL": "http://127.0.0.1:1"})
    eventually(lambda: "runtime.draining" in (user.home / "wisp.log").read_text())
    hold.release()
    assert finish(waiting).stdout == "drained\n"
    assert json.loads(finish(restarting).stdout)["status"] == "ready"
    user.cli("run", "hello")
    assert proxy.requests[-1]["model"] == "other"


@pytest.mark.parametrize("systemd", [False, True])
@pytest.mark.parametrize("fault", [{"port": "x"}, {"attestationMode": "enforce"}])
def test_a_bad_config_stops_nothing(user, running, fault, systemd):
    if systemd:
        user.systemd_refuses()
        user.cli("install")
    user.configure(**fault)
    refused(user.cli("restart"), 78, *fault)
    assert lock.owner(str(user.home)) == running and "restart wisp.service" not in user.systemctl_calls


def test_a_sidecar_is_refused(prepare):
    wisp = prepare()
    wisp.process = launch(wisp, "serve", "--sidecar", stdin=subprocess.PIPE)
    wisp.process.stdout.readline()
    refused(wisp.cli("restart"), 1, "desktop")
    refused(wisp.cli("use", "--local", "tiny"), 1, "desktop")
    assert "tiny" not in (wisp.home / "runtime.json").read_text()
    assert finish(wisp.process).returncode == 0


def test_the_service_is_restarted_by_systemd_whatever_this_shells_variables_are(user, running):
    user.cli("install")
    (user.folder / "programs/systemctl").write_text(SYSTEMCTL)
    assert user.cli("restart", env={"WISP_PORT": "x"}).stdout.startswith("ready")
    assert "restart wisp.service" in user.systemctl_calls and lock.owner(str(user.home)) != running
    assert (user.home / "wisp.log").read_text().count("runtime.listening") == 1
    assert "wisp install" in user.cli("config", "set", "shutdownDrainTimeoutMs", "9").stderr

    user.configure(agentToken=None)  # which the unit might have supplied, so only the start finds it out
    refused(user.cli("restart"), 1, "journalctl")


@pytest.mark.parametrize("unit", ["inactive", "another home's"])
def test_a_runtime_that_up_started_is_not_left_to_systemd(user, running, unit):
    user.systemd_refuses(*["is-active"] * (unit == "inactive"))
    user.cli("install", "--home", user.home if unit == "inactive" else "other")
    assert user.cli("restart").returncode == 0 and lock.owner(str(user.home)) != running
    assert "restart wisp.service" not in user.systemctl_calls
