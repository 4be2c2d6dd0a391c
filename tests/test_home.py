import fcntl
import json
import os
import signal
import socket
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.command import finish, launch, refused
from tests.support.proxy import Hold, call
from tests.support.runtime import TOKEN, environment, eventually, in_background
from wisp import __version__
from wisp.system import lock


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"agentToken": None}, "agentToken is missing"),
        ({"agentToken": TOKEN[:31]}, "at least 32"),
        ({"maxConcurentRuns": 1}, "did you mean maxConcurrentRuns?"),
        ({"wispHome": "elsewhere"}, "found through WISP_HOME"),
        ({"toolCallLimit": -1}, "toolCallLimit must be at least 0"),
        ({"host": "0.0.0.0"}, "loopback"),
        ("{", "not valid JSON at line 1, column 2"),
        ('"text"', "not a JSON object"),
    ],
)
def test_a_bad_config_is_exit_78_with_one_line(prepare, settings, cause):
    wisp = prepare(**settings) if isinstance(settings, dict) else prepare()
    if isinstance(settings, str):
        (wisp.home / "runtime.json").write_text(settings)
    refused(done := wisp.cli("serve"), 78, cause)
    assert TOKEN[:31] not in done.stderr
    assert os.listdir(wisp.home) == ["runtime.json"]


def test_a_port_in_use_is_exit_78(prepare):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        wisp = prepare(port=taken.getsockname()[1])
        refused(wisp.cli("serve"), 78, f"port {wisp.config['port']}", "in use")
    assert not (wisp.home / "runtime.lock").exists()


def test_a_home_written_by_a_newer_release_is_exit_78_and_is_left_alone(wisp):
    wisp.stop()
    [database] = [
        path for path in wisp.home.glob("*") if path.is_file() and path.read_bytes()[:6] == b"SQLite"
    ]
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("PRAGMA user_version = 9999")
    before = database.read_bytes()
    refused(wisp.cli("serve"), 78, "newer")
    assert database.read_bytes() == before


def test_a_home_or_config_that_cannot_be_one_is_exit_78(prepare, tmp_path):
    wisp, env = prepare(), {"WISP_AGENT_TOKEN": TOKEN}
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o1777)
    refused(wisp.cli("serve", "--home", shared, env=env), 78, "shared with other users")
    assert stat.S_IMODE(shared.stat().st_mode) == 0o1777
    refused(wisp.cli("serve", "--home", wisp.home / "runtime.json", env=env), 78, "not a folder")
    refused(wisp.cli("serve", "--config", "missing.json", env=env), 78, "does not exist")
    refused(wisp.cli("serve", "--config", tmp_path, env=env), 78, "cannot be read")


def test_of_simultaneous_starts_one_wins_and_the_others_name_it(prepare):
    wisp = prepare()
    starts = [launch(wisp, "serve") for _ in range(4)]
    try:
        eventually(lambda: sum(process.poll() is not None for process in starts) == 3)
        [winner] = [process for process in starts if process.poll() is None]
        for loser in set(starts) - {winner}:
            refused(finish(loser), 78, f"kind serve, pid {winner.pid}")
        assert eventually(lambda: lock.address(str(wisp.home)))["pid"] == winner.pid
    finally:
        for process in starts:
            process.kill()
    finish(winner)


CONTENDER = """
import os, sys
from wisp.system import lock
from wisp.failures import ConfigError
folder = sys.argv[1]
for _ in range(400):
    try:
        with lock.hold(folder, "serve"):
            os.mkdir(f"{folder}/inside")
            assert lock.owner(folder)["pid"] == os.getpid()
            os.rmdir(f"{folder}/inside")
            print("won")
    except ConfigError as error:
        assert "kind serve" in str(error), error
"""


def test_the_home_has_one_holder_however_starts_and_readers_interleave(tmp_path):
    command = [sys.executable, "-c", CONTENDER, tmp_path]
    contenders = [subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) for _ in range(4)]
    assert b"won" in b"".join(process.communicate()[0] for process in contenders)
    assert [process.returncode for process in contenders] == [0] * 4


def test_the_address_comes_and_goes_and_the_owner_lock_stays(wisp):
    address = json.loads((wisp.home / "runtime.lock").read_text())
    assert address == {
        "url": wisp.url,
        "token": address["token"],
        "config": str(wisp.home / "runtime.json"),
        "modelSettings": address["modelSettings"] | {"proxyUrl": wisp.config["proxyUrl"]},
        "pid": wisp.process.pid,
        "version": __version__,
        "kind": "serve",
    }
    inode = (wisp.home / "owner.lock").stat().st_ino
    assert wisp.stop(signal.SIGINT) == 0
    assert not (wisp.home / "runtime.lock").exists()
    assert (wisp.restart().home / "owner.lock").stat().st_ino == inode


def test_the_home_is_private_whatever_the_umask(prepare, proxy):
    wisp = prepare()
    wisp.home.chmod(0o755)
    (wisp.home / "runtime.json").chmod(0o644)
    wisp.start(umask=0)
    proxy.script(call("fs_list"))
    wisp.run()
    wisp.post("/v1/auth/login", {"apiKey": "key"})
    paths = [wisp.home, *wisp.home.rglob("*")]
    assert any(path.suffix == ".jsonl" for path in paths)
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in paths}
    assert modes == {path: 0o700 if path.is_dir() else 0o600 for path in paths}


def test_after_a_crash_a_stranger_with_the_old_pid_and_port_gets_no_token_and_no_signal(prepare):
    wisp = prepare()
    with (
        socket.create_server(("127.0.0.1", 0)) as port,
        subprocess.Popen("cat", stdin=subprocess.PIPE) as stranger,
    ):
        left = {"kind": "serve", "pid": stranger.pid}
        (wisp.home / "owner.lock").write_text(json.dumps(left))
        url = f"http://127.0.0.1:{port.getsockname()[1]}"
        (wisp.home / "runtime.lock").write_text(json.dumps(left | {"url": url, "token": TOKEN}))
        for command in (["status"], ["run", "hello"], ["stop"]):
            refused(wisp.cli(*command), 4, "no Runtime is serving")
        assert wisp.start().cli("run", "hello").stdout == "ok\n"
        port.setblocking(False)
        with pytest.raises(BlockingIOError):
            port.accept()
        assert stranger.poll() is None


def test_what_a_crash_left_is_gone_before_the_next_owner_has_the_lock(tmp_path, monkeypatch):
    for name in (lock.OWNER_LOCK, lock.RUNTIME_LOCK):
        (tmp_path / name).write_text('{"kind": "serve", "pid": 1}')
    flock, seen = fcntl.flock, []

    def look_first(descriptor, mode):
        if mode & fcntl.LOCK_EX:
            seen.append({path.name: path.read_text().strip() for path in tmp_path.iterdir()})
        flock(descriptor, mode)

    monkeypatch.setattr(fcntl, "flock", look_first)
    with lock.hold(str(tmp_path), "serve"):
        assert seen == [{lock.OWNER_LOCK: ""}]


@pytest.mark.parametrize("text", ["", "{", "[]", "{}", '{"pid": 1, "url": "http://127.0.0.1:1"}'])
def test_an_address_that_is_not_the_holders_is_none(tmp_path, text):
    with lock.hold(str(tmp_path), "serve"):
        Path(tmp_path, lock.RUNTIME_LOCK).write_text(text)
        assert lock.address(str(tmp_path)) is None


def test_a_hang_up_drains_however_often_it_comes(prepare, proxy):
    wisp = prepare(shutdownDrainTimeoutMs=60_000)
    wisp.start(preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL))
    proxy.script(hold := Hold())
    live = in_background(wisp.run)
    hold.wait()
    wisp.process.send_signal(signal.SIGHUP)
    eventually(lambda: "runtime.draining" in wisp.log)
    wisp.process.send_signal(signal.SIGHUP)
    assert not hold.hung_up.wait(0.3)
    hold.release()
    assert live.result()["status"] == "completed" and wisp.process.wait(30) == 0


def test_a_hang_up_that_was_ignored_at_the_start_stays_ignored(prepare):
    wisp = prepare().start(preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    wisp.process.send_signal(signal.SIGHUP)
    assert wisp.run()["status"] == "completed" and "draining" not in wisp.log
