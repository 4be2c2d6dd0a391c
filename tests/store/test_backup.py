"""A backup is whole and consistent, and what is restored from it never acts twice."""

import hashlib
import io
import json
import os
import random
import resource
import signal
import socket
import sys
import tarfile
import threading
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest

from tests.support.command import finish, launch, refused
from tests.support.network import REMOTE, through
from tests.support.proxy import call, error
from tests.support.receiver import Receiver
from tests.support.runtime import TOKEN, eventually, in_background
from wisp.failures import ConfigError, WispError
from wisp.runs.restore import restore
from wisp.store.backup import archive
from wisp.store.store import Store


@pytest.fixture
def backup(reused):
    return reused.request("GET", "/v1/backup").data


def test_a_backup_under_load_restores_elsewhere_verifies_and_replays_its_keys(wisp, prepare, proxy, tmp_path):
    def client(name):
        for number in count():
            if stop.is_set():
                return
            answered[key] = wisp.run(idempotencyKey=(key := f"{name}{number}"))

    def list_once(exchange):
        exchange.play("ok" if exchange.body["messages"][-1]["role"] == "tool" else call("fs_list"))

    answered, stop, proxy.default = {}, threading.Event(), list_once
    wisp.rule("fs_write", "deny")
    wisp.post("/v1/auth/login", {"apiKey": "sk-kept"})
    clients = [in_background(client, name) for name in "abc"]
    eventually(lambda: len(answered) > 5)
    before, file = dict(answered), tmp_path / "it's a backup"
    done = finish(launch(wisp, "backup", file, umask=0))
    stop.set()
    assert not any(each.result() for each in clients)
    assert {outcome["status"] for outcome in answered.values()} == {"completed"}
    assert (done.stdout, file.stat().st_mode & 0o777) == (f"{file}\n", 0o600)
    with tarfile.open(file) as tar:
        assert set(tar.getnames()) == {"wisp.db", "login.json", "runtime.json", "audit/000001.jsonl"}

    other = prepare()
    (other.home / "runtime.json").unlink()
    assert "wisp tokens enable" in other.cli("restore", file).stderr
    assert {path.stat().st_mode & 0o777 for path in other.home.rglob("*")} == {0o600, 0o700}
    asked = len(proxy.requests)
    other.start()
    for key, outcome in before.items():
        assert other.run(session=outcome["sessionId"], idempotencyKey=key) == outcome
    verified = other.get("/v1/audit/verify")
    assert verified["ok"]
    assert verified["rows"] >= len(before)
    assert len(proxy.requests) == asked
    assert other.get("/v1/permissions") == wisp.get("/v1/permissions")
    assert other.get("/v1/auth/status")["loggedIn"]
    refused(other.cli("restore", file), 1, "not empty", "the whole folder")


def test_nothing_that_was_open_at_the_backup_acts_after_the_restore(start, prepare, proxy, project):
    wisp = start(confirmationModes=["policy", "interactive"], bashSandbox="off")
    wisp.rule("bash_run")
    proxy.script(
        error(402), call("fs_write", path="a", content=""), call("bash_run", command=">ran; sleep 99")
    )
    with Receiver(503) as receiver:
        receiver.subscribe(wisp)
        requests = {"failed": {}, "parked": {"confirmationMode": "interactive"}, "running": {"wait": False}}
        runs = {key: wisp.run(idempotencyKey=key, **fields) for key, fields in requests.items()}
        runs["queued"] = wisp.run(session=runs["running"]["sessionId"], idempotencyKey="queued", wait=False)
        eventually((project / "ran").exists)
        data = wisp.request("GET", "/v1/backup").data
        wisp.kill()

        other = prepare(confirmationModes=["policy", "interactive"])
        assert restore(io.BytesIO(data), str(other.home)) == 3
        assert "bashSandbox" not in (other.home / "runtime.json").read_text()
        other.start()
        for key, run in runs.items():
            mode = {"confirmationMode": "interactive"} if key == "parked" else {}
            again = other.run(session=run["sessionId"], idempotencyKey=key, **mode)
            assert again == other.post(f"/v1/runs/{run['runId']}/retry")
            assert again == run if key == "failed" else again["status"] == "cancelled"
        confirmation = f"{runs['parked']['runId']}/confirmations/{runs['parked']['confirmations'][0]['id']}"
        assert other.request("POST", f"/v1/runs/{confirmation}", {"decision": "approve"}).status == 410
        assert len(proxy.requests) == 3
        assert not (project / "a").exists()
        assert other.get("/v1/webhooks")["webhooks"][0]["pending"] == 0
        assert [(row["tool"], row["ok"]) for row in other.get("/v1/audit")["entries"]] == [
            ("bash_run", False)
        ]
        assert other.run(session=runs["parked"]["sessionId"])["status"] == "completed"


def test_a_backup_is_not_saved_where_an_agent_could_read_it_or_over_the_home(reused, tmp_path):
    reused.session()
    (tmp_path / "link").symlink_to(reused.project)
    refused(reused.cli("backup", tmp_path / "link/b.tar"), 1, f"in the Project {reused.project}")
    assert not any(reused.project.iterdir())
    refused(reused.cli("backup", tmp_path), 2, "must name a file")
    (ruled := tmp_path / "ruled").mkdir()
    reused.rule("fs_write", projectRoot=str(ruled))
    for path in (ruled / "deep/b.tar", reused.home / "wisp.db", "relative"):
        assert reused.request("GET", "/v1/backup", saveTo=path).status == 400
    reused.rule("fs_write", "default", projectRoot=str(ruled))


def test_a_backup_that_breaks_off_leaves_the_earlier_one(reused, tmp_path):
    (file := tmp_path / "b.tar").write_text("earlier")
    small = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))}
    refused(finish(launch(reused, "backup", file, **small)), 1, "too large")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_backup_that_is_stopped_leaves_no_part_behind(reused, tmp_path, stop):
    with socket.create_server(("127.0.0.1", 0)) as stalling:
        url = f"http://127.0.0.1:{stalling.getsockname()[1]}"
        process = launch(reused, "backup", tmp_path / "b.tar", "--url", url, "--token", TOKEN)
        with stalling.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n" + bytes(archive.PIECE_BYTES))
            eventually(lambda: any(path.stat().st_size for path in tmp_path.iterdir()))
            process.send_signal(stop)
            assert finish(process).returncode == 1
            assert not any(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_caller_that_hangs_up_leaves_no_copy(start):
    def copies():
        with suppress(FileNotFoundError):
            links = map(os.readlink, Path(f"/proc/{wisp.process.pid}/fd").iterdir())
            return [link for link in links if "db-backup" in link]

    wisp = start(contextWindowTokens=10**7)
    wisp.run("word " * 2_000_000)
    connection = wisp.connect()
    connection.request("GET", "/v1/backup", headers={"Authorization": f"Bearer {TOKEN}"})
    response = connection.getresponse()
    assert eventually(copies)
    assert not list(wisp.home.glob("*backup*"))
    response.close()
    connection.close()
    eventually(lambda: copies() == [])


def test_only_the_owner_gets_a_backup_and_not_through_the_remote_listener(start):
    wisp = start(**REMOTE)
    assert "remote listener" in through(wisp).request("GET", "/v1/backup").json["error"]
    token = wisp.post(
        "/v1/tokens", {"name": "a", "scopes": ["monitor", "run"], "projects": [str(wisp.project)]}
    )
    assert (
        wisp.request("GET", "/v1/backup", headers={"Authorization": f"Bearer {token['token']}"}).status == 403
    )
    assert wisp.request("GET", "/v1/backup", saveTo=wisp.project / "b.tar").status == 400


def test_a_damaged_home_is_not_backed_up(wisp):
    wisp.request("DELETE", f"/v1/sessions/{wisp.session()}")  # which moves the log into the database
    with open(wisp.home / "wisp.db", "r+b") as file:
        file.seek(-4096, os.SEEK_END)
        file.write(bytes(4096))
    assert wisp.request("GET", "/v1/backup").status == 507
    assert wisp.process.wait(30) == 78


def test_an_archive_that_is_cut_or_altered_anywhere_is_refused_with_nothing_written(backup, tmp_path):
    places = [0, 1, 511, 512, *random.Random(1).sample(range(len(backup)), 40), *range(-1100, 0, 13), -1]
    for at in places:
        altered = bytearray(backup)
        altered[at] ^= 1
        for data in (backup[:at], altered, backup + b"\n"):
            with pytest.raises(archive.BadArchive):
                restore(io.BytesIO(data), str(tmp_path / "home"))
    assert not any(tmp_path.iterdir())


def repacked(backup, name, data=b"", **fields):
    """With one more member, and a checksum that fits."""
    with (
        tarfile.open(fileobj=io.BytesIO(backup)) as old,
        tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as new,
    ):
        for member in old:
            if not (data and member.name == name):
                new.addfile(member, old.extractfile(member))
        added = tarfile.TarInfo(name)
        for field, value in {"size": len(data), **fields}.items():
            setattr(added, field, value)
        new.addfile(added, io.BytesIO(data))
    return io.BytesIO(packed.getvalue() + hashlib.sha256(packed.getvalue()).hexdigest().encode() + b"\n")


def test_a_member_that_is_no_file_of_a_home_is_refused_with_nothing_written(backup, tmp_path):
    names = "../a.json", f"{tmp_path}/a.json", "audit/../../a.json", "bin/wisp", "wisp.db", "a.json\n", "."
    kinds = tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.DIRTYPE, tarfile.FIFOTYPE
    for file in (
        *(repacked(backup, name) for name in names),
        *(repacked(backup, "login.json", type=kind, linkname=str(tmp_path / "a")) for kind in kinds),
    ):
        with pytest.raises(archive.BadArchive, match="no file of a home"):
            restore(file, str(tmp_path / "home"))
    assert not any(tmp_path.iterdir())


def test_an_archive_with_a_bad_database_leaves_the_home_empty(backup, tmp_path):
    with pytest.raises(WispError, match=r"the archive's wisp\.db is damaged"):
        restore(repacked(backup, "wisp.db", b"nonsense" * 1000), str(tmp_path))
    assert os.listdir(tmp_path) == ["owner.lock"]


def test_a_restored_config_does_not_lead_back_to_the_old_home(backup, tmp_path):
    restore(repacked(backup, "runtime.json", b'{"wispHome": "/old", "port": 1}'), str(tmp_path))
    assert json.loads((tmp_path / "runtime.json").read_text()) == {"port": 1}


def test_a_restore_that_dies_at_any_step_leaves_no_part_of_a_home_and_can_be_repeated(backup, tmp_path):
    def die_at(step):
        """In a child, just before that change to a folder."""
        steps = count()

        def hook(event, _):
            if event in ("os.rename", "os.mkdir", "os.remove", "os.rmdir") and next(steps) == step:
                os._exit(9)

        if not (pid := os.fork()):
            sys.addaudithook(hook)
            try:
                restore(io.BytesIO(backup), str(home))
                os._exit(0)
            finally:
                os._exit(1)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def names():
        return {path.name for path in home.glob("*")} - {"owner.lock"}

    refusals = 0
    for step in count():
        home = tmp_path / str(step)
        if not (code := die_at(step)):
            break
        assert code == 9
        if "restoring" in names():
            refusals += 1
            with pytest.raises(ConfigError, match="run `wisp restore` again"):
                Store(str(home))
        if "restoring" in names() or not names():
            restore(io.BytesIO(backup), str(home))
        assert names() == {"wisp.db", "reserve", "runtime.json"}
    assert refusals >= 4  # before each of the three files is moved up, and before their folder goes
