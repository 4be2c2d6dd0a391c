"""The record and undo, where they meet a kill, a cancel, a failing disk, a deletion or each other."""

import os
import resource
import shutil
from threading import Event

import pytest

from tests.support import old_homes
from tests.support.changes import changes, shell, tree, undo
from tests.support.counterparts import need
from tests.support.disk import OK, THEN_FULL, Disk
from tests.support.proxy import call, overflow
from tests.support.runtime import PATIENCE, eventually, in_background


def ask_to_undo(wisp, outcome):
    return wisp.request("POST", f"/v1/runs/{outcome['runId']}/undo")


def with_shell(start, **settings):
    wisp = start(**{"bashSandbox": "off"} | settings)
    wisp.rule("bash_run")
    return wisp


@pytest.fixture
def disk(project, tmp_path):
    """The Project's own."""
    for name in "abc":
        (project / name).write_text(name * 100)
    with Disk(project, tmp_path) as disk:
        yield disk


def test_an_undo_that_fills_the_projects_disk_changes_nothing(start, proxy, project, disk):
    wisp = with_shell(start, env=disk.env)
    outcome = shell(wisp, proxy, "rm a b; echo new > c; touch d")
    after = tree(project)
    disk.on_sync = lambda _: THEN_FULL
    assert ask_to_undo(wisp, outcome).status == 507
    assert tree(project) == after


KILL_AT_THE_SECOND_RENAME = """
import os
from wisp.system import entries

def rename_and_arm(*args, rename=entries.rename):
    rename(*args)
    entries.rename = lambda *_: os.kill(os.getpid(), 9)

entries.rename = rename_and_arm
"""


def test_an_undo_that_is_killed_half_way_is_finished_by_repeating_it(wisp, proxy, project, tmp_path):
    for name in "abc":
        (project / name).write_text(name)
    before = tree(project)
    outcome = shell(wisp, proxy, "echo new > a; rm b c; mkdir b; touch b/inside d")
    (tmp_path / "sitecustomize.py").write_text(KILL_AT_THE_SECOND_RENAME)
    plain = wisp.env
    wisp.env = plain | {"PYTHONPATH": f"{plain['PYTHONPATH']}{os.pathsep}{tmp_path}"}
    with pytest.raises(ConnectionError):
        ask_to_undo(wisp.restart(), outcome)
    wisp.kill()
    wisp.env = plain
    assert undo(wisp.start(), outcome)["restored"] == ["b", "c"]
    assert tree(project) == before


def test_what_the_owner_saves_while_an_undo_writes_is_a_conflict(start, proxy, project, disk):
    wisp = with_shell(start, env=disk.env)
    outcome = shell(wisp, proxy, "echo new | tee a b")
    disk.on_sync = lambda _: (project / "b").write_text("the owner's") and OK
    assert undo(wisp, outcome)["conflicts"] == ["b"]
    assert (project / "a").read_text() == "new\n"


def test_a_cancel_during_the_commit_of_a_scan_records_each_change_once(prepare, proxy, project, tmp_path):
    wisp, waiting, cancelled = prepare(bashSandbox="off"), Event(), Event()

    def hold_the_commit(path):
        if path.name == "wisp.db-wal" and (project / "a").exists() and not waiting.is_set():
            waiting.set()
            cancelled.wait(PATIENCE)
        return OK

    with Disk(wisp.home, tmp_path) as disk:
        wisp.env |= {name: str(value) for name, value in disk.env.items()}
        wisp.start().rule("bash_run")
        disk.on_sync = hold_the_commit
        proxy.script(call("bash_run", command="echo 1 > a"))
        run = wisp.run(wait=False)
        assert waiting.wait(PATIENCE)
        cancel = in_background(wisp.post, f"/v1/runs/{run['runId']}/cancel")
        with pytest.raises(TimeoutError):  # its answer waits for the disk
            cancel.result(0.5)
        cancelled.set()
        cancel.result()
        assert changes(wisp, run) == {"a": "created"}
        wisp.kill()


def test_a_change_that_the_home_had_no_room_for_can_be_undone_once_it_has(wisp, proxy, project):
    (project / "a").write_text("old")
    (project.parent / "big").write_bytes(bytes(6_000_000))
    resource.prlimit(wisp.process.pid, resource.RLIMIT_FSIZE, (5_000_000, resource.RLIM_INFINITY))
    outcome = shell(wisp, proxy, "echo new > a; mv ../big .")
    resource.prlimit(wisp.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert undo(wisp, outcome, paths=["."])["restored"] == ["a", "big"]


def test_a_crash_does_not_make_a_cache_the_turns(wisp, proxy, project):
    (project / "target").mkdir()
    (project / "target/CACHEDIR.TAG").touch()
    proxy.script(call("bash_run", command="touch a; sleep 60"))
    run = wisp.run(wait=False)
    eventually((project / "a").exists)
    wisp.kill()
    assert changes(wisp.start(), run) == {"a": "created?"}


def test_an_undo_on_a_hung_disk_holds_up_no_deletion_and_leaves_no_notice(start, proxy, disk):
    wisp, hung, answering = with_shell(start, env=disk.env), Event(), Event()
    outcome = shell(wisp, proxy, "echo new > a; touch zanzibar")
    disk.on_sync = lambda _: hung.set() or (answering.wait(PATIENCE) and OK)
    undoing = in_background(ask_to_undo, wisp, outcome)
    assert hung.wait(PATIENCE)
    deleting = in_background(wisp.request, "DELETE", f"/v1/sessions/{outcome['sessionId']}")
    assert deleting.result(PATIENCE / 2).status < 300
    answering.set()
    assert undoing.result().status == 200
    wisp.stop()
    assert b"undone, in" not in b"".join(file.read_bytes() for file in wisp.home.glob("wisp.db*"))


def test_a_session_that_is_deleted_during_a_command_leaves_no_bytes(wisp, proxy, project):
    (project / "a").write_text("old")
    proxy.script(call("bash_run", command="echo new > a; touch b; sleep 60"))
    run = wisp.run(session=(session := wisp.session()), wait=False)
    eventually((project / "b").exists)
    wisp.request("DELETE", f"/v1/sessions/{session}")
    assert wisp.request("GET", f"/v1/runs/{run['runId']}/changes").status == 404
    assert not list(wisp.home.glob("changes/*/*"))


def test_of_two_undos_at_once_one_does_it_all(wisp, proxy):
    outcome = shell(wisp, proxy, "touch {1..50}")
    both = [in_background(undo, wisp, outcome) for _ in range(2)]
    assert sorted(len(each.result()["restored"]) for each in both) == [0, 50]


def test_the_model_is_told_of_an_undo_through_a_compaction(wisp, proxy):
    outcome = shell(wisp, proxy, "echo 1 > zanzibar")
    undo(wisp, outcome)
    proxy.script(overflow, "the summary", "ok")
    wisp.run("next", outcome["sessionId"])
    assert "the summary" in str(proxy.messages)
    assert "undone, in: zanzibar" in str(proxy.messages)


def test_the_owners_save_that_the_turn_then_moved_is_never_undone(wisp, proxy, project):
    def owner_saves(exchange):
        (project / "a").write_text("the owner's")
        exchange.play(call("bash_run", command="mv a b"))

    proxy.script(call("bash_run", command="echo 1 > a"), owner_saves)
    assert undo(wisp, wisp.run())["conflicts"] == ["a"]


def test_what_was_in_a_closed_folder_is_not_the_work_of_the_turn_that_opens_it(wisp, proxy, project):
    if os.geteuid() == 0:
        pytest.skip("no folder is closed to root")
    (project / "d").mkdir()
    (project / "d/own").write_text("the owner's")
    (project / "d").chmod(0)
    undo(wisp, shell(wisp, proxy, "chmod 700 d"))
    (project / "d").chmod(0o700)
    assert (project / "d/own").exists()


def test_files_come_back_in_a_folder_that_was_read_only_all_along(wisp, proxy, project):
    (project / "d").mkdir()
    (project / "d/a").write_text("old")
    (project / "d").chmod(0o555)
    before = tree(project)
    undo(wisp, shell(wisp, proxy, "echo new > d/a; chmod u+w d; touch d/b; chmod u-w d"))
    assert tree(project) == before


def test_in_the_sandbox_a_destroyed_repository_comes_back(start, proxy, project):
    need(shutil.which("bwrap"), "bubblewrap is not installed")
    wisp = with_shell(start, bashSandbox=None)
    commit = "git -c user.name=a -c user.email=a@example.org commit -qm first"
    assert os.system(f"cd {project} && git init -q && echo 1 > a && git add a && {commit}") == 0
    before = tree(project)
    undo(wisp, shell(wisp, proxy, "rm -rf .git a; true"))
    assert tree(project) == before


def test_a_turn_is_undone_where_its_project_has_moved_to(wisp, proxy, project, tmp_path):
    (project / "a").write_text("old")
    outcome = shell(wisp, proxy, "echo new > a")
    project.rename(moved := tmp_path / "moved")
    wisp.post("/v1/projects/move", {"from": str(project), "to": str(moved)})
    undo(wisp, outcome)
    assert (moved / "a").read_text() == "old"


def test_the_files_of_an_earlier_releases_run_are_conflicts(prepare, proxy, project):
    wisp = prepare()
    old_homes.unpack(2, wisp.home, project, proxy)
    wisp.configure(runRecordRetentionMs=old_homes.FOR_EVER, idempotencyTtlMs=old_homes.FOR_EVER)
    run = next(run for run in wisp.start().everything("/v1/runs", "runs") if run.get("artifacts"))
    assert undo(wisp, run)["conflicts"] == sorted(run["artifacts"])
