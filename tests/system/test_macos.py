"""What macOS needs, run on Linux against stand-ins for its calls and for `launchctl`."""

import errno
import fcntl
import json
import os
import plistlib
import resource
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.command import refused, user  # noqa: F401
from tests.support.runtime import PATIENCE, eventually
from wisp.store.database import Database
from wisp.system import disk, limits, lock, nofollow

# The command, with the service manager that macOS would choose.
WISP = [
    sys.executable,
    "-c",
    "import subprocess, sys, wisp.cli, wisp.system.disk;"
    "sys.platform = 'darwin'; import wisp.system.service; sys.platform = 'linux';"
    "sys.exit(wisp.cli.main())",
]
# It runs the agent in a bare environment, and like the real one it does not wait for it to start or stop.
LAUNCHCTL = f"""#!{sys.executable} -IS
import os, plistlib, signal, subprocess, sys
here, verb = os.path.dirname(sys.argv[0]), sys.argv[1]
print(verb, file=open(here + "/calls", "a"))
pid = os.path.exists(here + "/pid") and int(open(here + "/pid").read())
try:
    alive = pid and open(f"/proc/{{pid}}/stat").read().split()[2] != "Z"
except OSError:
    alive = False
if verb == "print" and pid and not alive:  # only now does it count as unloaded
    os.unlink(here + "/pid")
if verb == "bootstrap" and not pid:
    agent = plistlib.load(open(sys.argv[3], "rb"))
    started = subprocess.Popen(agent["ProgramArguments"], env={{}}, stdout=-3, stderr=-3)
    print(started.pid, file=open(here + "/pid", "w"))
elif verb == "bootout" and alive:
    os.kill(pid, signal.SIGTERM)
elif verb in ("print", "kickstart") and alive:
    print(f"\\tpid = {{pid}}")
elif verb not in ("enable", "print-disabled"):
    sys.exit(5)
"""


def test_launchd_runs_the_runtime_from_install_through_restart_to_uninstall(user, proxy):  # noqa: F811
    (program := user.folder / "programs/launchctl").write_text(LAUNCHCTL)
    program.chmod(0o755)
    (home := user.folder / "a <&> 'é'").mkdir()
    (home / "runtime.json").write_text(json.dumps({"agentToken": "t" * 32, "port": 0, "proxyUrl": proxy.url}))
    file = user.folder / "Library/LaunchAgents/wisp.runtime.plist"

    def cli(*args):
        done = user.cli(*args, env={"WISP_HOME": str(home)}, command=WISP)
        assert done.returncode == 0 and "systemctl" not in done.stderr and "linger" not in done.stderr, done
        return done.stdout

    assert json.loads(cli("install", "--json"))["started"] and not user.unit.exists()
    agent = plistlib.loads(file.read_bytes())
    assert (
        agent["KeepAlive"] == {"SuccessfulExit": False} and agent["RunAtLoad"] and agent["ExitTimeOut"] > 15
    )
    first = eventually(lambda: lock.address(str(home)))["pid"]
    cli("restart")
    assert first != lock.owner(str(home))["pid"] == int((user.folder / "programs/pid").read_text())
    assert "enabled and running" in cli("doctor") and "runtime.stopped" in (home / "wisp.log").read_text()
    refused(user.cli("install", "--home", "other", command=WISP), 1, "not this home's")
    cli("uninstall")
    assert not file.exists() and not lock.owner(str(home))


def test_the_agent_ends_in_a_success_if_the_config_is_bad_so_that_launchd_leaves_it_stopped(user):  # noqa: F811
    (program := user.folder / "programs/launchctl").write_text("#!/bin/sh\nexit 5\n")
    program.chmod(0o755)
    assert user.cli("init").returncode == user.cli("install", command=WISP).returncode == 0
    user.configure(port="none")
    agent = plistlib.loads((user.folder / "Library/LaunchAgents/wisp.runtime.plist").read_bytes())
    done = subprocess.run(agent["ProgramArguments"], env={}, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0 and done.stderr.count("\n") == 1 and "port" in done.stderr


@pytest.mark.parametrize(("refusal", "expected"), [(0, "full"), (errno.ENOTSUP, "plain"), (errno.EIO, None)])
def test_files_are_synced_past_the_drives_cache_where_that_can_be_done(
    tmp_path, monkeypatch, refusal, expected
):
    def full_sync(descriptor, command):
        if refusal:
            raise OSError(refusal, "refused")
        made.append("full" if command == 51 else command)

    made = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    monkeypatch.setattr(os, "fsync", lambda _: made.append("plain"))
    if not expected:
        with pytest.raises(OSError, match="refused"):
            disk.write_private(str(tmp_path / "a"), "")
        return
    disk.write_private(str(tmp_path / "a"), "")
    with nofollow.open_folder(str(tmp_path)) as folder:
        nofollow.AtomicWrite().run(folder, "b", b"")
    assert made == [expected] * 4  # each file, and its folder


@pytest.mark.anyio
async def test_sqlite_is_told_to_sync_fully(tmp_path):
    with closing(Database(str(tmp_path))) as database:
        assert database.row("PRAGMA fullfsync") == database.row("PRAGMA checkpoint_fullfsync") == (1,)


def test_no_limit_on_descriptors_is_taken_as_what_every_macos_allows(monkeypatch):
    none, asked = 2**63 - 1, []
    monkeypatch.setattr(resource, "RLIM_INFINITY", none)
    monkeypatch.setattr(resource, "setrlimit", lambda _, values: asked.append(values))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (256, none))
    limits.raise_descriptor_limit()
    monkeypatch.setattr(resource, "getrlimit", lambda _: (none, none))
    assert asked == [(10240, none)] and limits.descriptor_limit() == 10240
