"""`wisp diff`, `undo`, `redo` and `runs artifacts`."""

import json
import shlex
import subprocess

import pytest

from tests.support.command import Terminal, finish, launch, refused
from tests.support.folders import plant
from tests.support.proxy import call
from tests.support.runtime import eventually
from wisp.cli.commands import artifacts, changes
from wisp.cli.exits import Exit
from wisp.cli.terminal.output import shell_word

BEFORE = {"a.txt": "one\n", "src/b.txt": "two\n"}
EDIT = "echo ONE >a.txt; echo TWO >src/b.txt; echo new >'src/c d.txt'"


@pytest.fixture
def wisp(start):
    wisp = start(bashSandbox="off")
    wisp.rule("bash_run")
    return wisp


@pytest.fixture
def turn(wisp, proxy, project):
    """Plants `tree`, and gives the id of a Run whose shell ran `command`."""

    def turn(command=EDIT, tree=BEFORE):
        plant(project, tree)
        proxy.script(call("bash_run", command=command))
        return wisp.run()["runId"]

    return turn


def files(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_a_pipe_gets_the_exact_bytes_and_git_applies_them(wisp, turn, tmp_path):
    turn(r"printf 'caf\xe9\r\n\033[2J' >>a.txt")
    with (tmp_path / "patch").open("wb") as patch:
        finish(launch(wisp, "diff", stdout=patch))
    plant(copy := tmp_path / "copy", BEFORE)
    subprocess.run(["git", "apply", "../patch"], cwd=copy, check=True, capture_output=True)
    assert (copy / "a.txt").read_bytes() == b"one\ncaf\xe9\r\n\x1b[2J"


def test_a_terminal_gets_colours_and_none_of_a_files_control_characters(wisp, turn):
    turn(r"printf '\033[2J\xc2\x9b\xe9\r\n' >a.txt", {"a.txt": "-- one\n"})
    screen = Terminal(wisp, "diff", env={"TERM": "xterm", "NO_COLOR": ""}).finish().screen
    assert screen[-3:-1] == ["\x1b[31m--- one\x1b[m", "\x1b[32m+<U+001B>[2J<U+009B>\\xe9^M\x1b[m"]


def test_the_list_is_of_the_latest_turn_that_changed_a_file(wisp, turn):
    turn("echo >earlier")
    turn(r"rm a.txt; echo >$'x\n\033y'")
    wisp.run()
    assert wisp.cli("diff", "--stat").stdout == "deleted  a.txt\ncreated  x<U+000A><U+001B>y\n"


def test_undo_and_redo_go_back_and_forth(wisp, turn, project):
    turn()
    after = files(project)
    assert wisp.cli("undo").stdout == "restored  a.txt\nrestored  src/b.txt\nrestored  src/c d.txt\n"
    assert files(project) == BEFORE
    assert "nothing to undo" in wisp.cli("undo").stderr
    wisp.cli("redo")
    assert files(project) == after


def test_a_dry_run_writes_nothing(wisp, turn, project):
    turn()
    assert "would restore  a.txt" in wisp.cli("undo", "--dry-run").stdout
    assert files(project)["a.txt"] == "ONE\n"


def test_a_conflict_writes_nothing_and_the_line_that_is_shown_undoes_the_rest(wisp, turn, project):
    turn()
    plant(project, {"src/b.txt": "the owner's\n"})
    mine = files(project)
    done = wisp.cli("undo", cwd=project / "src")
    assert (done.returncode, done.stdout) == (1, "conflict  src/b.txt\n")
    assert files(project) == mine
    wisp.cli(*shlex.split(done.stderr.splitlines()[-1])[1:], cwd=project / "src")
    assert files(project) == BEFORE | {"src/b.txt": "the owner's\n"}


def test_no_line_is_offered_once_the_rest_is_undone(wisp, turn, project):
    turn()
    plant(project, {"a.txt": "the owner's\n"})
    wisp.cli("undo", "--path", "src")
    assert "the rest" not in wisp.cli("undo").stderr


def test_a_change_found_after_a_crash_is_named_and_undone_only_by_its_path(wisp, proxy, project):
    proxy.script(call("bash_run", command="echo half >made; sleep 60"))
    run = wisp.run(wait=False)["runId"]
    eventually((project / "made").exists)
    refused(wisp.cli("undo", run), 1, "has not ended")
    wisp.kill()
    wisp.start()
    assert "only when --path names them:\n  made\n" in wisp.cli("undo").stderr
    assert wisp.cli("undo", "--path", "made").stdout == "restored  made\n"


def test_a_path_starts_at_the_current_folder(wisp, turn, project):
    turn()
    done = wisp.cli("undo", "--path", ".", "--json", cwd=project / "src")
    assert json.loads(done.stdout)["restored"] == ["src/b.txt", "src/c d.txt"]


def test_a_path_that_names_no_change_is_refused(wisp, turn):
    turn()
    refused(wisp.cli("undo", "--path", "../elsewhere"), 2, "outside")
    refused(wisp.cli("undo", "--path", "typo"), 1, "typo")


def test_a_subfolder_that_the_turn_left_alone_does_not_take_it(wisp, turn, project):
    turn(tree=BEFORE | {"other/file": ""})
    refused(wisp.cli("undo", cwd=project / "other"), 1, "no turn has changed")


def test_a_branch_that_the_turn_moved_is_named(wisp, turn, project):
    commit = "git -c user.name=A -c user.email=a@example.com commit -q --allow-empty -m one"
    subprocess.run(f"git init -qb work && {commit}", shell=True, cwd=project, check=True)
    turn(f"echo ONE >a.txt; {commit}")
    assert "leaves where they are:\n  work\n" in wisp.cli("undo").stderr


def test_a_long_rest_is_named_by_the_folders_that_hold_nothing_else():
    paths = [*(f"out/{number}" for number in range(30)), "src/a", "src/conflict", "doc/a"]
    listed = [*({"path": path} for path in paths), {"path": "doc/anybody's", "unpinned": True}]
    assert changes._rest(listed, [], ["src/conflict"]) == ["doc/a", "out", "src/a"]


@pytest.mark.parametrize("name", ["a b", "$(id)'", "line\nbreak'\\1", "\x1b[2Jé"])
def test_a_name_in_a_line_to_paste_is_itself_again_in_the_shell(name):
    assert shell_word(name).isprintable()
    assert subprocess.check_output(["bash", "-c", f"printf %s {shell_word(name)}"]) == name.encode()


def test_artifacts_are_saved_as_the_run_left_them(wisp, turn, project, tmp_path):
    run = turn()
    left = files(project)
    plant(project, {"a.txt": "later"})
    assert wisp.cli("runs", "artifacts", run, "--save", tmp_path / "out").returncode == 0
    assert files(tmp_path / "out") == left


def test_saving_replaces_nothing_unless_forced(wisp, turn, tmp_path):
    command = ("runs", "artifacts", turn(), "--save", out := tmp_path / "out")
    plant(out, {"src/b.txt": "mine"})
    refused(wisp.cli(*command), 1, "src/b.txt exists already")
    assert files(out) == {"src/b.txt": "mine"}
    wisp.cli(*command, "--force")
    assert files(out)["src/b.txt"] == "TWO\n"


def test_an_artifact_that_was_not_kept_is_named_and_the_others_are_saved(wisp, turn, tmp_path):
    run = turn("truncate -s 65M large; echo small >small")
    done = wisp.cli("runs", "artifacts", run, "--save", tmp_path / "out")
    assert (done.returncode, done.stderr.split()[0]) == (1, "large")
    assert files(tmp_path / "out") == {"small": "small\n"}


@pytest.mark.parametrize("name", ["../x", "a/../../x", "/x", "", ".", "link/x", "a\0", "a/.Git/config"])
def test_no_artifacts_name_leads_out_of_the_folder(tmp_path, name):
    (out := tmp_path / "out").mkdir()
    (out / "link").symlink_to(tmp_path)
    with pytest.raises(Exit, match="nothing was saved"):
        artifacts._target(str(out), name)
