"""What the record holds, whom it blames, and when it lets go."""

import os
import resource
import subprocess

import pytest

from tests.support.changes import changes, shell, tree, undo
from tests.support.proxy import call, error
from tests.support.runtime import eventually


def artifact(wisp, outcome, index=0):
    return wisp.request("GET", f"/v1/runs/{outcome['runId']}/artifacts/{index}")


def kept(wisp):
    return {path.read_bytes() for path in wisp.home.glob("changes/*/*")}


def test_an_artifact_is_what_its_turn_left_whatever_came_later(wisp, proxy):
    first = shell(wisp, proxy, "mkdir out; echo chart > out/a.png; touch gone", "rm gone")
    shell(wisp, proxy, "echo other > out/a.png")
    assert first["artifacts"] == ["out/a.png"]
    assert artifact(wisp, first).data == b"chart\n"


def test_a_continued_turn_has_one_record(wisp, proxy, project):
    proxy.script(call("bash_run", command="echo 1 > a"), error(402), call("fs_write", path="b", content="2"))
    failed = wisp.run()
    continued = wisp.post(f"/v1/runs/{failed['runId']}/retry")
    assert continued["artifacts"] == ["a", "b"]
    assert undo(wisp, failed)["restored"] == ["a", "b"]


def test_ignored_files_count_and_caches_do_not(wisp, proxy, project):
    (project / ".gitignore").write_text("*.log")
    (project / "target").mkdir()
    (project / "target/CACHEDIR.TAG").touch()
    (project / "src").mkdir()
    made = "mkdir node_modules .venv __pycache__; touch a.log {node_modules,.venv,__pycache__,target}/x"
    outcome = shell(wisp, proxy, f"{made}; touch src/CACHEDIR.TAG src/x")
    assert changes(wisp, outcome).keys() == {"a.log", "src/CACHEDIR.TAG", "src/x"}


def test_an_edit_whose_time_is_put_back_is_found(wisp, proxy, project):
    (project / "a").write_text("1")
    os.utime(project / "a", (1, 1))
    outcome = shell(wisp, proxy, "sleep 0.05", "true", "printf 2 > a; touch -d @1 a")
    assert changes(wisp, outcome) == {"a": "modified"}


def test_a_file_over_the_limit_is_listed_and_stops_an_undo(wisp, proxy, project):
    outcome = shell(wisp, proxy, "truncate -s 65M big; touch small")
    assert changes(wisp, outcome) == {"big": "created!", "small": "created"}
    assert undo(wisp, outcome)["conflicts"] == ["big"]
    assert artifact(wisp, outcome).status == 410


@pytest.mark.parametrize("settings", [{"undoMaxBytes": 1000}])
def test_past_its_room_ignored_files_give_way_and_then_large_ones(wisp, proxy, project):
    (project / ".gitignore").write_text("*.log")
    for name, size in {"a.log": 10, "small": 100, "middle": 500, "large": 900}.items():
        (project / name).write_text(name[0] * size)
    outcome = shell(wisp, proxy, "rm a.log small middle large")
    assert changes(wisp, outcome) == {
        "a.log": "deleted!",
        "large": "deleted!",
        "middle": "deleted",
        "small": "deleted",
    }


def test_in_the_home_folder_only_the_file_tools_are_recorded(prepare, proxy, project):
    wisp = prepare(bashSandbox="off", env={"HOME": project}).start()
    wisp.rule("bash_run")
    wisp.rule("fs_write")
    proxy.script(call("bash_run", command="touch a"), call("fs_write", path="b", content=""))
    outcome = wisp.run()
    assert outcome["warnings"] == [{"code": "changes_incomplete", "name": str(project)}]
    assert changes(wisp, outcome) == {"b": "created"}


@pytest.mark.parametrize(
    "step", [call("bash_run", command="rm a"), call("fs_edit", path="a", old="x", new="y")]
)
def test_a_call_does_not_run_if_the_earlier_bytes_cannot_be_kept(wisp, proxy, project, step):
    (project / "a").write_text(text := "x" + "\n" * 6_000_000)
    resource.prlimit(wisp.process.pid, resource.RLIMIT_FSIZE, (5_000_000, resource.RLIM_INFINITY))
    proxy.script(step)
    wisp.run()
    assert "could not have been undone" in proxy.results[0]
    assert (project / "a").read_text() == text


def test_a_cancelled_commands_changes_are_its_turns(wisp, proxy, project):
    proxy.script(call("bash_run", command="touch a; sleep 60"))
    run = wisp.run(wait=False)
    eventually((project / "a").exists)
    wisp.post(f"/v1/runs/{run['runId']}/cancel")
    assert changes(wisp, run) == {"a": "created"}


def test_a_change_found_after_a_crash_is_the_owners_to_see_and_to_name(wisp, proxy, project):
    token = wisp.holder("ci", "run", "files")
    proxy.script(call("bash_run", command="touch a"), call("bash_run", command="touch b; sleep 60"))
    run = token.run(wait=False)
    eventually((project / "b").exists)
    wisp.kill()
    token = wisp.start().seen_with(token.token)
    assert changes(wisp, run) == {"a": "created", "b": "created?"}
    assert changes(token, run) == {"a": "created"}
    assert undo(wisp, run)["restored"] == ["a"]
    assert undo(wisp, run, paths=["b"])["restored"] == ["b"]


def test_what_is_found_while_two_commands_are_open_is_pinned_on_neither(wisp, proxy, project):
    wait_for = "while [ ! -e {} ]; do sleep 0.01; done".format
    proxy.script(call("bash_run", command=f"touch alone; {wait_for('../end')}"))
    first = wisp.run(wait=False)
    eventually((project / "alone").exists)
    second = shell(wisp, proxy, "touch both")
    proxy.script(call("fs_write", path="written", content=""))
    third = wisp.run()
    (project.parent / "end").touch()
    wisp.outcome(first["runId"])
    assert changes(wisp, first) == {"alone": "created", "both": "created?"}
    assert changes(wisp, second) == {"both": "created?"}
    assert changes(wisp, third) == {"written": "created"}


def test_git_applies_the_diff(wisp, proxy, project, tmp_path):
    (project / "a b").write_bytes(b"1\r\n\xe9")
    (project / "gone").write_text("x\n")
    (project / "link").symlink_to("gone")
    subprocess.run(["cp", "-a", project, copy := tmp_path / "copy"], check=True)
    odd = "echo 1 > $'\"\\t\\xff'; printf '\\0' > binary"
    outcome = shell(
        wisp, proxy, f"echo 2 >> 'a b'; chmod +x 'a b'; rm gone; ln -sf x link; touch empty; {odd}"
    )
    diff = wisp.request("GET", f"/v1/runs/{outcome['runId']}/diff").data
    assert diff.startswith(b"Binary files /dev/null and b/binary differ\n")
    subprocess.run(["git", "apply", "--whitespace=nowarn"], cwd=copy, input=diff, check=True)
    (project / "binary").unlink()
    assert tree(copy) == tree(project)


def test_the_latest_turn_that_changed_a_file_is_found(wisp, proxy, project):
    wanted = shell(wisp, proxy, "touch a")
    shell(wisp, proxy, "mkdir d; touch b", "rm b")
    assert [run["runId"] for run in wisp.get("/v1/runs", changedIn=project)["runs"]] == [wanted["runId"]]


def test_a_changes_bytes_go_with_its_run_and_the_copies_with_the_last_run(wisp, proxy, project):
    (project / "same").write_text("same")
    (project / "a").write_text("old")
    first, last = shell(wisp, proxy, "printf new > a"), wisp.run()
    assert kept(wisp) == {b"same", b"old", b"new"}
    wisp.request("DELETE", f"/v1/sessions/{first['sessionId']}")
    assert kept(wisp) == {b"same", b"new"}
    wisp.request("DELETE", f"/v1/sessions/{last['sessionId']}")
    assert kept(wisp) == set()


@pytest.mark.parametrize("settings", [{"runRecordRetentionMs": 300, "idempotencyTtlMs": 300}])
def test_retention_erases_the_bytes(wisp, proxy):
    shell(wisp, proxy, "echo 1 > a")
    eventually(lambda: not list(wisp.home.glob("changes/*/*")))


def test_a_backup_holds_the_changes_and_no_other_copy(wisp, proxy, project, prepare, tmp_path):
    (project / "same").write_text("same")
    (project / "a").write_text("old")
    outcome = shell(wisp, proxy, "printf new > a")
    assert wisp.cli("backup", tmp_path / "b.tar").returncode == 0
    other = prepare(bashSandbox="off")
    assert other.cli("restore", tmp_path / "b.tar").returncode == 0
    assert kept(other) == {b"old", b"new"}
    assert undo(other.start(), outcome)["restored"] == ["a"]
    before = tree(project)
    undo(other, shell(other, proxy, "rm same"))
    assert tree(project) == before


def test_a_run_that_changes_nothing_by_tool_makes_no_record(wisp, proxy, project):
    (project / "a").write_text("1")
    proxy.script(call("fs_read", path="a"))
    wisp.run()
    assert not (wisp.home / "changes").exists()


def test_a_token_finds_its_own_latest_turn_that_changed_a_file(wisp, proxy, project):
    token = wisp.holder("ci", "run")
    own = shell(token, proxy, "touch a")
    shell(wisp, proxy, "touch b")
    assert [run["runId"] for run in token.get("/v1/runs", changedIn=project)["runs"]] == [own["runId"]]
