import os
import resource
import shutil
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.folders import SKILL, plant
from tests.support.runtime import PATIENCE, in_background
from wisp.project import survey
from wisp.project.errors import FolderError
from wisp.project.folder import MAX_FILE_BYTES, Folder
from wisp.project.protected import read_only, unreadable


def contents(folder, path="", enter=lambda _: True):
    return {name: file and file.read() for name, file in folder.open_files(path, lambda _: True, enter)}


@pytest.fixture
def root(tmp_path):
    plant(tmp_path, {"outside/secret": "secret", "project-2/secret": "secret", "project": None})
    return tmp_path / "project"


def everything(folder):
    return [entry.path for entry in folder.walk("", lambda _: True)]


def test_a_file_is_read_by_any_name_that_stays_inside(root):
    folder = plant(root, {"a/b": "text", "link": Path("a"), "absolute": root / "a/b"})
    for path in ("a/b", "./a//b", "a/../a/b", "../project/a/b", "link/b", "absolute", str(root / "a/b")):
        assert folder.read_bytes(path) == b"text"


@pytest.mark.parametrize(
    "path",
    ["../outside/secret", "../project-2/secret", "out/secret", "out/new/file", "file", "dangling", "~/x"],
)
def test_nothing_outside_is_read_listed_or_written(root, path, monkeypatch):
    monkeypatch.setenv("HOME", str(root.parent / "outside"))
    links = {"out": "../outside", "file": "../outside/secret", "dangling": "../outside/new"}
    folder = plant(root, {name: Path(target) for name, target in links.items()})
    for act in (folder.read_bytes, lambda p: list(folder.walk(p)), lambda p: folder.write(p, b"x")):
        with pytest.raises(FolderError, match="outside the Project") as refusal:
            act(path)
        assert not refusal.value.missing
    assert everything(folder) == ["dangling", "file", "out"]
    assert [(p.name, p.read_text()) for p in (root.parent / "outside").iterdir()] == [("secret", "secret")]


def test_a_loop_of_links_does_not_smuggle_an_unresolved_link(root):
    folder = plant(root, {"loop": Path("loop"), "out": Path("../outside")})
    for path in ("loop", "loop/../out/secret"):
        with pytest.raises(FolderError):
            folder.read_bytes(path)
        with pytest.raises(FolderError):
            folder.write(path, b"x")
    assert (root.parent / "outside/secret").read_text() == "secret"


def test_an_endless_chain_of_links_gives_an_error_and_no_crash(root):
    folder = plant(root, {"AGENTS.md": Path("0")} | {str(n): Path(str(n + 1)) for n in range(1500)})
    for act in (
        lambda: folder.read_bytes("0"),
        lambda: folder.write("file", b""),
        lambda: read_only(folder, survey.take(folder.hidden()).git_entries),
    ):
        with suppress(FolderError):  # newer Pythons resolve any length
            act()
    assert not (root / "1500").exists()


def test_a_folder_swapped_for_a_link_meanwhile_leads_nowhere(root):
    folder = plant(root, {"real/secret": "harmless", "link": Path("../outside")})
    stop, seen = threading.Event(), set()

    def swap():
        while not stop.is_set():
            for name in ("real", "link"):
                os.rename(root / name, root / "door")
                os.rename(root / "door", root / name)

    swapper = threading.Thread(target=swap)
    swapper.start()
    try:
        for _ in range(400):
            with suppress(FolderError):
                seen.add(folder.read_bytes("door/secret"))
            with suppress(FolderError):
                seen.update(contents(folder, "door").values())
            with suppress(FolderError):
                folder.edit("door/secret", lambda file: seen.add(file.existing()) or b"harmless")
    finally:
        stop.set()
        swapper.join()
    assert seen <= {b"harmless", None}
    assert (root.parent / "outside/secret").read_text() == "secret"


def test_a_swap_in_the_middle_of_a_walk_or_an_edit_leads_nowhere(root):
    folder = plant(root, {"a/secret": "harmless", "b/secret": "harmless"})

    def swap(name):
        (root / name).rename(root / f"{name}-moved")
        (root / name).symlink_to("../outside")
        return b"edited"

    assert contents(folder, "", lambda entry: entry.name == "a" and bool(swap("a"))) == {}
    with pytest.raises(FolderError):
        folder.edit("b/secret", lambda _: swap("b"))
    assert (root / "b-moved/secret").read_text() == "harmless"
    assert (root.parent / "outside/secret").read_text() == "secret"


@pytest.mark.parametrize("replaced_by_link", [False, True])
def test_a_vanished_project_says_so_and_is_not_made_again(root, replaced_by_link):
    folder = plant(root, {})
    shutil.rmtree(root)
    if replaced_by_link:
        root.symlink_to("outside")
    for act in (folder.read_bytes, lambda p: list(folder.walk(p)), lambda p: folder.write(p, b"x")):
        with pytest.raises(FolderError, match="folder is gone"):
            act("secret")
    assert root.exists() == replaced_by_link
    assert (
        unreadable(folder)
        == [*filter(os.path.lexists, read_only(folder, survey.take(folder.hidden()).git_entries))]
        == []
    )


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("pipe", "not a regular file"),
        ("sub", "folder"),
        ("", "folder"),
        ("a\0b", "not a usable path"),
        ("\ud83d", "not a usable path"),
        ("x" * 300, "too long"),
        ("x/" * 3000, "at most"),
        ("file/below", "Not a directory"),
    ],
    ids=lambda value: ascii(value[:12]),
)
def test_what_is_no_regular_file_is_refused_with_the_cause(root, path, words):
    folder = plant(root, {"sub": None, "file": ""})
    os.mkfifo(root / "pipe")
    for act in (folder.read_bytes, lambda p: folder.write(p, b"x"), lambda p: folder.edit(p, lambda _: b"x")):
        with pytest.raises(FolderError, match=words) as refusal:
            act(path)
        str(refusal.value).encode()
    assert everything(folder) == ["file", "pipe", "sub"]


def test_a_missing_file_is_told_from_a_refused_one(root):
    with pytest.raises(FolderError) as refusal:
        plant(root, {}).read_bytes("no/such")
    assert refusal.value.missing


def test_the_size_limit_holds_for_reads_and_writes(root):
    folder = plant(root, {"big": ""})
    os.truncate(root / "big", MAX_FILE_BYTES)
    assert len(folder.read_bytes("big")) == MAX_FILE_BYTES
    os.truncate(root / "big", MAX_FILE_BYTES + 1)
    for act in (lambda: folder.read_bytes("big"), lambda: folder.write("new/big", bytes(MAX_FILE_BYTES + 1))):
        with pytest.raises(FolderError, match="16 MiB"):
            act()
    assert everything(folder) == ["big"]


def test_a_write_keeps_the_mode_and_the_link_and_names_the_real_file(root):
    folder = plant(root, {"bin/run": "old", "link": Path("bin/run")})
    (root / "bin/run").chmod(0o751)
    assert folder.write("link", b"new") == "bin/run"
    assert (root / "link").is_symlink() and (root / "link").read_text() == "new"
    assert (root / "bin/run").stat().st_mode & 0o777 == 0o751


def test_a_read_only_file_stays(root):
    folder = plant(root, {"file": "old"})
    (root / "file").chmod(0o444)
    with pytest.raises(FolderError, match="read-only"):
        folder.write("file", b"new")


def test_a_write_that_fails_halfway_leaves_the_old_file_and_no_draft(root):
    folder = plant(root, {"file": "old"})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(FolderError, match="too large"):
            folder.write("file", bytes(2**21))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert everything(folder) == ["file"] and (root / "file").read_text() == "old"


class TestPrivatePlaces:
    @pytest.fixture
    def home(self, root, monkeypatch):
        monkeypatch.setenv("HOME", str(root))
        files = ["data/db", "data/work/notes", "wisp.json", ".ssh/id", "dotfiles/rc", "code/.rc", "data-2"]
        plant(root, dict.fromkeys(files, "text") | {".rc": Path("dotfiles/rc"), "keys": Path(".ssh")})
        return lambda part="": Folder(str(root / part), (str(root / "data"), str(root / "wisp.json")))

    @pytest.mark.parametrize(
        "path",
        ["data/db", "DATA/db", "wisp.json", ".ssh/id", "keys/id", ".rc", "dotfiles/rc", ".new", "~/.ssh"],
    )
    def test_they_are_closed_under_any_name(self, home, path):
        for act in (home().read_bytes, lambda p: list(home().walk(p)), lambda p: home().write(p, b"x")):
            with pytest.raises(FolderError, match="private"):
                act(path)

    def test_walks_leave_them_out(self, home):
        assert everything(home()) == ["code", "code/.rc", "data-2", "dotfiles", "keys"]
        assert list(contents(home())) == ["code/.rc", "data-2"]

    def test_they_are_closed_from_further_up(self, home):
        with pytest.raises(FolderError, match="private"):
            Folder(os.path.dirname(home().root), ()).read_bytes("project/.ssh/id")

    def test_a_project_inside_one_is_open_but_wisps_home_itself_is_not(self, home):
        assert home("data/work").read_bytes("notes") == home(".ssh").read_bytes("id") == b"text"
        assert unreadable(home("data/work")) == unreadable(home(".ssh")) == []
        with pytest.raises(FolderError, match="private"):
            home("data").read_bytes("db")

    def test_the_sandbox_is_told_of_them(self, home, root):
        names = [".rc", ".ssh", "data", "dotfiles/rc", "wisp.json"]
        assert unreadable(home()) == [str(root / name) for name in names]

    def test_the_runtimes_environment_is_closed_to_a_project_at_the_top(self, root):
        assert Folder("/", ()).read_bytes(str(root.parent / "outside/secret")) == b"secret"
        with pytest.raises(FolderError, match="private"):
            Folder("/", ()).resolve("proc/self/environ")


class TestProtectedPlaces:
    @pytest.fixture
    def folder(self, root):
        tree = {
            "AGENTS.md": Path("docs/rules.md"),
            "docs/rules.md": "Rules",
            ".claude/skills/linked": Path("../../shared/linked"),
            "shared/linked/SKILL.md": Path("../text.md"),
            "shared/text.md": SKILL,
            "extra/one/SKILL.md": SKILL,
            ".git/config": "",
            ".git/hooks/pre-commit": Path("../../scripts/check"),
            "scripts/check": "",
            "lib/nested/.git/config": "",
            "tree/.git": "gitdir: ../bare\n",
            "bare/config": "",
            "alias": Path(".git"),
        }
        return Folder(plant(root, tree).root, (), (str(root / "extra"),))

    @pytest.mark.parametrize(
        "path",
        [
            *("AGENTS.md", "CLAUDE.md", "claude.MD", "docs/rules.md", "docs/../CLAUDE.md", "CLAUDE.md/x"),
            *(".agents/skills/new/SKILL.md", ".Settings/Skills/x", "shared/linked/run.py", "shared/text.md"),
            *("extra/two/SKILL.md", ".git/config", ".GIT/hooks/post-merge", ".git/commondir", "alias/config"),
            *("scripts/check", "lib/nested/.git/config", "new/.git", "tree/.git", "bare/../tree/.git"),
        ],
    )
    def test_they_cannot_be_written(self, folder, path):
        before = contents(folder)
        for act in (lambda: folder.write(path, b"x"), lambda: folder.edit(path, lambda _: b"x")):
            with pytest.raises(FolderError, match="protected"):
                act()
        assert contents(folder) == before

    def test_the_folder_that_a_git_file_points_to_is_protected(self, root):
        folder = plant(root, {".git": "gitdir: .bare\n", ".bare/config": ""})
        with pytest.raises(FolderError, match="protected"):
            folder.write(".bare/hooks/pre-commit", b"x")

    @pytest.mark.parametrize(
        "path", [".gitignore", ".github/x", "AGENTS.md.bak", "docs/AGENTS.md", ".claude/x"]
    )
    def test_their_neighbours_can(self, folder, path):
        assert folder.read_bytes(folder.write(path, b"x")) == b"x"

    def test_the_sandbox_is_told_of_those_that_trust_does_not_watch(self, folder, root):
        assert {
            os.path.relpath(path, root)
            for path in filter(os.path.lexists, read_only(folder, survey.take(folder.hidden()).git_entries))
        } == {
            *("extra", ".git/config", ".git/hooks", "scripts/check"),
            *(".git/hooks/pre-commit", "lib/nested/.git/config", "tree/.git", "bare/config"),
        }

    def test_the_sandbox_is_never_told_to_show_what_is_outside_or_hidden(self, root):
        plant(root, {"a": Path("../outside/secret"), "b": Path("data/db"), "data/db": ""})
        folder = Folder(str(root), (str(root / "data"),), (str(root / "a"), str(root / "b")))
        assert [*filter(os.path.lexists, read_only(folder, survey.take(folder.hidden()).git_entries))] == [
            str(root / "a"),
            str(root / "b"),
        ]


def test_a_write_that_hangs_holds_up_no_write_of_another_file(tmp_path):
    folder = plant(tmp_path, {"hung": ""})

    def write_others(_):
        for number in range(300):
            in_background(folder.write, str(number), b"").result(PATIENCE)
        return b"done"

    folder.edit("hung", write_others)
    assert (tmp_path / "hung").read_bytes() == b"done"
