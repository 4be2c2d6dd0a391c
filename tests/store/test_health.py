"""Damage is named and never served, and ready means that Runs will run."""

import copy
import ctypes
import os
import resource
import shutil
import sqlite3
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import anyio
import pytest

from tests.support.command import finish, launch, refused
from tests.support.counterparts import need
from tests.support.proxy import call
from tests.support.runtime import PATIENCE, TOKEN
from wisp.failures import ConfigError, StorageError
from wisp.runs.recovery import recover
from wisp.store import health
from wisp.store.audit.files import AuditFiles
from wisp.store.store import Store

PAGE = 4096


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def execute(home, sql):
    with closing(sqlite3.connect(home / "wisp.db", isolation_level=None)) as database:
        return database.execute(sql).fetchone()


def first_page(home, name):
    return PAGE * (execute(home, f"SELECT rootpage FROM sqlite_master WHERE name = '{name}'")[0] - 1)


def zero_page(home, name):
    overwrite(home / "wisp.db", first_page(home, name), bytes(PAGE))


def alter(home, name, old, new):
    """Change a few bytes inside a page, which stays well-formed."""
    at = (home / "wisp.db").read_bytes().index(old, first_page(home, name))
    overwrite(home / "wisp.db", at, new)


def enlarge(home):
    execute(home, f"CREATE TABLE ballast AS SELECT zeroblob({health.MAX_BYTES_CHECKED_AT_START})")


def storage_error(wisp):
    answer = wisp.request("GET", "/v1/ready")
    failed = answer.json["storageFailed"]
    assert (answer.status, answer.json["ready"]) == ((503, False) if failed else (200, True))
    return answer.json["storageError"] if failed else None


def by_url(wisp, command):
    return wisp.cli(command, "--url", wisp.url, "--token", TOKEN)


def test_commits_that_the_log_has_lost_stop_every_start_until_the_loss_is_accepted(wisp, proxy):
    session, sound = wisp.session(), (wisp.home / "wisp.db-wal").stat().st_size
    proxy.script(call("fs_list"))
    wisp.run(session=session, idempotencyKey="k")
    wisp.kill()
    overwrite(wisp.home / "wisp.db-wal", sound + 100, b"12345678")
    for _ in range(2):
        refused(wisp.cli("serve"), 78, "lost commits", "reach row 1", "--accept-loss")
    assert wisp.cli("serve", "--accept-loss", "--check").returncode == 0
    verified = wisp.start().get("/v1/audit/verify")
    assert (verified["ok"], verified["rows"]) == (True, 1)


def test_a_start_that_misses_the_database_leaves_the_log_for_when_it_is_back(wisp):
    wisp.rule("fs_read", "deny")
    wisp.kill()
    away = (wisp.home / "wisp.db").rename(wisp.home.parent / "away")
    refused(wisp.cli("serve"), 78, "lost commits")
    away.replace(wisp.home / "wisp.db")
    assert {"tool": "fs_read", "decision": "deny"} in wisp.start().get("/v1/permissions")["rules"]


@pytest.fixture
async def home(tmp_path):
    """One that has been used, and that nothing has open."""
    with closing(Store(str(tmp_path)).db) as database:
        sql = "INSERT INTO runs (id, session_id, turn_id, created_at, status, key) VALUES (1, 1, 1, 1, 1, ?)"
        await database.write((sql, ("persimmon",)))
    return tmp_path


async def open_and_check(home, accept_loss=False):
    with health.explaining(str(home)), closing(Store(str(home), accept_loss).db) as database:
        await health.check_at_start(database)


@pytest.mark.anyio
@pytest.mark.parametrize("lose", [os.unlink, lambda path: os.truncate(path, 0)], ids=["deleted", "emptied"])
async def test_an_empty_database_in_a_used_home_is_a_loss_though_no_tool_has_run(home, lose):
    lose(home / "wisp.db")
    for _ in range(2):
        with pytest.raises(ConfigError, match="lost commits"):
            await open_and_check(home)
    await open_and_check(home, accept_loss=True)
    await open_and_check(home)


@pytest.mark.anyio
async def test_the_database_may_be_a_link_to_another_folder(home, tmp_path_factory):
    (home / "wisp.db").symlink_to((home / "wisp.db").rename(tmp_path_factory.mktemp("disk") / "far.db"))
    store = Store(str(home))
    with closing(store.db):
        assert await store.db.write(("DELETE FROM runs", ())) == 1
        assert not await health.storage_error(store)


@pytest.mark.anyio
async def test_the_empty_database_of_a_first_start_that_was_killed_is_no_loss(tmp_path):
    (tmp_path / "wisp.db").touch()
    await open_and_check(tmp_path)
    assert execute(tmp_path, "SELECT count(*) FROM rules")[0]


@pytest.mark.anyio
async def test_rows_that_a_kill_may_have_left_unsynced_reach_the_files_only_after_a_sync(home, monkeypatch):
    """Or a power cut after the restart could leave the files ahead of the database, which reads as a loss."""
    logged = []
    monkeypatch.setattr(AuditFiles, "append", lambda *_: logged.append(os.path.getsize(home / "wisp.db-wal")))
    with closing(sqlite3.connect(home / "wisp.db", isolation_level=None)) as killed:
        killed.execute("INSERT INTO audit VALUES (1, 'session', '{}')")
        store = Store(str(home))
    with closing(store.db):
        assert os.path.getsize(home / "wisp.db-wal")
        await recover(store)
    assert logged == [0]


@pytest.mark.anyio
async def test_any_page_that_is_zeroed_or_cut_off_is_found_at_the_start(home):
    whole = (home / "wisp.db").read_bytes()
    for at in range(0, len(whole), PAGE):
        zeroed = whole[:at] + bytes(PAGE) + whole[at + PAGE :]
        for data in {zeroed, whole[: at + PAGE // 2]} - {whole}:
            shutil.rmtree(copy := home / "copy", ignore_errors=True)
            copy.mkdir()
            (copy / "wisp.db").write_bytes(data)
            if data is zeroed or at + PAGE < len(whole):  # SQLite reads the rest of a last page as zeros
                with pytest.raises(ConfigError, match="is damaged"):
                    await open_and_check(copy, accept_loss=True)


@pytest.mark.anyio
@pytest.mark.parametrize(
    "change",
    [
        ("runs_by_key", b"persimmon", b"persimmoN"),
        ("rules", b"allow", b"alloW"),
        ("rules", b"allow", b"\xff"),
    ],
    ids=["a key's index", "a Decision", "not text"],
)
async def test_damage_inside_a_page_is_found_at_the_start(home, change):
    alter(home, *change)
    with pytest.raises(ConfigError, match="is damaged"):
        await open_and_check(home)


@pytest.mark.anyio
async def test_a_large_home_is_checked_after_its_start_and_takes_no_write_once_damage_is_found(
    home, monkeypatch
):
    monkeypatch.setattr(health, "FIRST_CHECK_SECONDS", 0)
    enlarge(home)
    zero_page(home, "memories")
    with closing(Store(str(home)).db) as database:
        await health.check_at_start(database)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(health.keep_checking, database)
            with anyio.fail_after(PATIENCE):
                await database.damaged.wait()
            tasks.cancel_scope.cancel()
        with pytest.raises(StorageError, match="damaged"):
            await database.write(("DELETE FROM rules", ()))


@pytest.mark.anyio
@pytest.mark.parametrize("use", ["read", "write"])
async def test_damage_is_noticed_by_whatever_meets_it_first(home, use):
    zero_page(home, "memories")
    with closing(Store(str(home)).db) as database, pytest.raises((sqlite3.DatabaseError, StorageError)):
        if use == "write":
            await database.write(("INSERT INTO memories VALUES (1, 1, 1, 1, 1, 1, 1)", ()))
        else:
            database.rows("SELECT * FROM memories")
    assert database.damaged.is_set()


@pytest.mark.anyio
async def test_a_cancel_interrupts_a_long_read(home):
    def endless(connection):
        connection.create_function("begun", 0, lambda: anyio.from_thread.run_sync(scope.cancel))
        with suppress(sqlite3.OperationalError):
            sql = "WITH n(i) AS (SELECT begun() UNION ALL SELECT 1 FROM n) SELECT count(*) FROM n"
            connection.execute(sql)
        ended.append(True)

    ended = []
    with closing(Store(str(home)).db) as database, anyio.CancelScope() as scope:
        await database.scan(endless)
    with anyio.fail_after(PATIENCE):
        while not ended:
            await anyio.sleep(0.01)


def test_damage_that_is_met_while_serving_stops_the_runtime_and_its_next_start(wisp):
    wisp.session()
    wisp.stop()
    enlarge(wisp.home)
    shutil.copy(wisp.home / "wisp.db", sound := wisp.home / "sound")
    zero_page(wisp.home, "sessions")
    with closing(wisp.start().connect()) as connection:
        connection.request("GET", "/v1/sessions", headers={"Authorization": f"Bearer {TOKEN}"})
        assert connection.getresponse().status == 500
    assert wisp.process.wait(PATIENCE) == 78
    assert "is damaged" in wisp.log.splitlines()[-1]
    wisp.clear_log()
    done = wisp.cli("serve", "--check")
    assert done.returncode == 78
    assert "is damaged" in done.stderr
    assert "frames" not in done.stderr
    sound.replace(wisp.home / "wisp.db")
    assert wisp.cli("serve", "--check").returncode == 0
    assert not (wisp.home / "damaged").exists()


def test_a_home_that_has_moved_runs_nothing_until_it_is_back(wisp, proxy):
    session = wisp.session()
    proxy.default = call("fs_list")
    moved = wisp.home.rename(wisp.home.with_name("moved"))
    assert wisp.run(session=session)["failure"]["reason"] == "internal"
    assert not proxy.requests
    assert "moved or deleted" in storage_error(wisp)
    assert not wisp.home.exists()
    for command in ("status", "doctor"):
        done = wisp.cli(command, "--home", moved)
        assert done.returncode == 1
        assert "moved or deleted" in done.stdout + done.stderr
    moved.rename(wisp.home)
    proxy.default = "ok"
    assert not storage_error(wisp)
    assert wisp.run(session=session)["status"] == "completed"

    shutil.copytree(wisp.home.rename(moved), wisp.home)  # as `mv` to another disk and back would leave it
    assert "moved or deleted" in storage_error(wisp)
    shutil.rmtree(wisp.home)
    assert wisp.run(session=session)["status"] == "failed"
    assert storage_error(wisp)


def test_the_runtime_of_a_moved_home_leaves_alone_the_one_that_has_taken_its_place(wisp):
    old = wisp.process
    wisp.home.rename(wisp.home.with_name("moved"))
    try:
        wisp.home.mkdir()
        wisp.configure()
        wisp.start()
    finally:
        old.terminate()
    assert old.wait(PATIENCE) == 0
    assert wisp.cli("status").returncode == 0


def test_the_runtime_of_a_moved_home_writes_no_secret_into_the_home_that_has_taken_its_place(wisp):
    old = copy.copy(wisp)
    wisp.home.rename(wisp.home.with_name("moved"))
    try:
        wisp.home.mkdir()
        wisp.configure()
        wisp.start().post("/v1/auth/login", {"apiKey": "sk-new"})
        assert old.request("POST", "/v1/auth/login", {"apiKey": "sk-old"}).status == 507
        assert old.request("POST", "/v1/connectors", {"name": "a", "command": "sh"}).status == 507
    finally:
        old.stop()
    assert "sk-new" in (wisp.home / "login.json").read_text()
    assert not (wisp.home / "connectors.json").exists()


def test_what_has_failed_keeps_the_runtime_unready_until_it_works_again(wisp, proxy):
    (wisp.home / "audit").write_text("in the way")
    proxy.script(call("fs_list"))
    assert wisp.run()["status"] == "failed"
    assert "audit" in storage_error(wisp)
    (wisp.home / "audit").unlink()
    assert not storage_error(wisp)


@pytest.mark.anyio
async def test_a_database_that_refuses_commits_is_unready_though_the_disk_has_room(home):
    store = Store(str(home))
    with closing(store.db), closing(sqlite3.connect(home / "wisp.db", isolation_level=None)) as other:
        await store.db.write(("PRAGMA busy_timeout = 0", ()))
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StorageError):
            await store.db.write(("DELETE FROM rules", ()))
        assert "locked" in await health.storage_error(store)
        other.execute("ROLLBACK")
        assert not await health.storage_error(store)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="sets a quota with Linux's prlimit")
def test_a_log_that_cannot_grow_is_emptied_and_no_run_notices(wisp):
    resource.prlimit(wisp.process.pid, resource.RLIMIT_FSIZE, (2**19, 2**19))
    assert {wisp.run()["status"] for _ in range(10)} == {"completed"}


def test_a_start_that_may_not_write_for_a_quota_is_exit_75(prepare):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    for command in ("serve", "up"):
        refused(finish(launch(prepare(), command, preexec_fn=limit)), 75, "no room")


class SmallDisk:
    """A tmpfs at `folder` that only processes which `enter` see there. The test has it at `path`."""

    def __init__(self, holder, folder):
        self.path, self._holder = Path(f"/proc/{holder.pid}/root{folder}"), holder

    def enter(self):
        for kind in ("user", "mnt"):
            assert not ctypes.CDLL(None).setns(os.open(f"/proc/{self._holder.pid}/ns/{kind}", os.O_RDONLY), 0)

    def fill(self):
        with open(self.path / "filler", "ab", 0) as filler, suppress(OSError):
            while True:
                filler.write(bytes(2**16))


@pytest.fixture
def on_small_disk(prepare):
    need(shutil.which("unshare"), "unshare is not installed")
    wisp = prepare(contextWindowTokens=10**6)
    script = 'mount -t tmpfs -o size=12m,mode=700 small "$0" && echo mounted && cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, wisp.home]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        need(holder.stdout.readline(), "this user may not make a mount namespace")
        disk = SmallDisk(holder, wisp.home)
        wisp.home = disk.path
        wisp.configure()
        yield wisp.start(preexec_fn=disk.enter), disk
        wisp.kill()


def test_a_disk_that_others_fill_is_told_and_sessions_can_still_be_deleted(on_small_disk):
    wisp, disk = on_small_disk
    sessions = [wisp.run("persimmon " * 50_000)["sessionId"] for _ in range(2)]
    wisp.request("DELETE", f"/v1/sessions/{wisp.session()}")  # which leaves no spare room in the log
    disk.fill()
    assert "No space left" in storage_error(wisp)
    assert wisp.run(session=sessions[0])["status"] == "failed"
    done = by_url(wisp, "status")
    assert (done.returncode, done.stdout.split()[0]) == (1, "storage_failed")
    assert "No space" in done.stderr
    assert "MiB free" in wisp.request("GET", "/v1/backup").json["error"]
    for session in sessions:
        disk.fill()
        assert wisp.request("DELETE", f"/v1/sessions/{session}").status == 204
    assert not any(b"persimmon" in file.read_bytes() for file in wisp.home.glob("wisp.db*"))

    wisp.stop()
    disk.fill()
    refused(finish(launch(wisp, "serve", preexec_fn=disk.enter)), 75, "no room")
    (wisp.home / "filler").unlink()
    wisp.start(preexec_fn=disk.enter)
    disk.fill()
    assert storage_error(wisp)
    (wisp.home / "filler").unlink()
    assert not storage_error(wisp)
    assert wisp.run()["status"] == "completed"


def test_a_disk_that_the_home_has_filled_is_usable_again_after_deletes(on_small_disk):
    wisp, _ = on_small_disk
    sessions = [wisp.session() for _ in range(100)]
    used = next(
        n for n, each in enumerate(sessions) if wisp.run("word " * 40_000, each)["status"] == "failed"
    )
    assert used > 20
    assert storage_error(wisp)
    for session in sessions[: used // 2]:
        assert wisp.request("DELETE", f"/v1/sessions/{session}").status == 204
    assert not storage_error(wisp)
    assert all(wisp.run("word " * 40_000, each)["status"] == "completed" for each in sessions[-5:])
