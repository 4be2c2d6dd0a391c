"""A Project is opened again only when it has changed, and every Run sees it as it stands."""

import os
import random
import shutil
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest

from tests.support.folders import SKILL, plant
from tests.support.runtime import eventually
from tests.support.workspace import Table
from wisp.project import projects as cache
from wisp.project.instructions import read_project

TREE = {"AGENTS.md": "Rules", ".agents/skills/one/SKILL.md": SKILL, "../shared/two/SKILL.md": SKILL}


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Reads as a Run does, with no time to settle. `read.opened` has each root that was really read."""
    config = SimpleNamespace(
        wisp_home=str(tmp_path / "home"),
        file=str(tmp_path / "config"),
        skill_paths=[str(tmp_path / "shared")],
    )
    reader = cache.Projects(config, SimpleNamespace(baselines=Table(), project_settings=Table()))

    def read(name="project"):
        return anyio.run(reader.read, str(tmp_path / name))

    def spy(folder):
        read.opened.append(os.path.basename(folder.root))
        return read_project(folder)

    read.opened = []
    monkeypatch.setattr(cache, "read_project", spy)
    monkeypatch.setattr(cache, "SETTLE_SECONDS", 0)
    return read


def tick(folder):
    """Wait until the file system's clock has moved."""

    def clock():
        (folder / "clock").touch()
        return (folder / "clock").stat().st_ctime_ns

    before = clock()
    eventually(lambda: clock() > before)


def is_cached(read):
    before = len(read.opened)
    read()
    return len(read.opened) == before


def test_the_agents_own_work_does_not_have_the_project_read_again(tmp_path, read):
    plant(tmp_path / "project", TREE)
    first = read()
    plant(tmp_path / "project", {"notes.md": "new"})
    assert (read(), read.opened) == (first, ["project"])
    assert (first.instructions, len(first.skills)) == ("Rules", 2)


def test_an_edit_that_keeps_the_size_and_the_time_is_seen(tmp_path, read):
    plant(tmp_path / "project", TREE)
    path = tmp_path / "project/AGENTS.md"
    before, _ = path.stat(), read()
    tick(tmp_path)
    path.write_text("Other")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read().instructions == "Other"


def test_a_root_that_has_just_changed_is_not_trusted_to_show_a_new_file(tmp_path, read, monkeypatch):
    (root := tmp_path / "project").mkdir()
    stat, frozen = cache._stat, cache._stat(str(root))  # as a coarse clock would leave it
    monkeypatch.setattr(cache, "_stat", lambda path: frozen if path == str(root) else stat(path))
    monkeypatch.setattr(cache, "SETTLE_SECONDS", 3600)
    read(), read()
    (root / "AGENTS.md").write_text("Be brief")
    assert "Be brief" in str(read().instructions)


def test_a_file_that_was_just_saved_is_not_trusted_to_show_its_next_edit(tmp_path, read, monkeypatch):
    monkeypatch.setattr(cache, "SETTLE_SECONDS", 3600)
    plant(tmp_path / "project", TREE)
    assert read() == read()
    assert len(read.opened) == 2


@pytest.mark.parametrize(
    "more",
    [
        {"AGENTS.md": b"caf\xe9"},
        {".agents/skills/one/SKILL.md": "no front matter"},
        {f".claude/skills/{number}/SKILL.md": SKILL for number in range(cache.MAX_PATHS)},
        {f".claude/skills/{number}/SKILL.md": SKILL + "x" * (cache.MAX_BYTES // 8) for number in range(8)},
    ],
    ids=["unreadable", "broken", "many", "large"],
)
def test_a_faulty_or_large_project_is_not_kept(tmp_path, read, more):
    plant(tmp_path / "project", TREE | more)
    assert read() == read()
    assert len(read.opened) == 2


def test_the_project_that_was_used_longest_ago_is_dropped(tmp_path, read, monkeypatch):
    monkeypatch.setattr(cache, "MAX_PROJECTS", 2)
    for name in "abacab":
        plant(tmp_path / name, {})
        read(name)
    assert read.opened == list("abcb")


@pytest.mark.parametrize("moved", ["project", "project/.agents", "project/docs", "project/docs/rules.md"])
def test_what_is_moved_out_and_linked_to_is_refused_at_once(tmp_path, read, moved):
    plant(tmp_path / "project", TREE | {"AGENTS.md": Path("docs/rules.md"), "docs/rules.md": "Rules"})
    assert read().complete
    tick(tmp_path)
    (tmp_path / moved).symlink_to((tmp_path / moved).rename(tmp_path / "elsewhere"))
    assert not read().complete


def test_a_link_that_follows_its_target_out_of_the_project_is_refused_at_once(tmp_path, read):
    root = tmp_path / "project"
    plant(root, {"AGENTS.md": Path("current"), "current": Path("docs/rules.md"), "docs/rules.md": "Rules"})
    assert read().instructions == "Rules"
    (root / "docs").rename(tmp_path / "docs")  # which changes nothing in the status of rules.md
    (root / "current").unlink()
    (root / "current").symlink_to("../docs/rules.md")
    assert read().instructions == ""


@pytest.mark.parametrize("field", ["st_dev", "st_ino", "st_size", "st_mtime_ns", "st_ctime_ns"])
def test_an_edit_is_seen_on_a_file_system_that_shows_it_in_one_field_only(tmp_path, read, monkeypatch, field):
    plant(tmp_path / "project", TREE)
    path, real_stat = str(tmp_path / "project/AGENTS.md"), os.stat
    status = SimpleNamespace(st_dev=1, st_ino=1, st_size=1, st_mtime_ns=1, st_ctime_ns=1)
    monkeypatch.setattr(os, "stat", lambda name, **more: status if name == path else real_stat(name, **more))
    assert read() == read() and len(read.opened) == 1
    Path(path).write_text("Other")
    setattr(status, field, 2)
    assert read().instructions == "Other"


def test_an_edit_that_comes_during_a_read_is_seen_by_the_next(tmp_path, read, monkeypatch):
    def read_then_edit(folder):
        project = read_project(folder)
        plant(tmp_path / "project", {"AGENTS.md": "Newer rules"})
        tick(tmp_path)
        return project

    plant(tmp_path / "project", TREE)
    monkeypatch.setattr(cache, "read_project", read_then_edit)
    assert [read().instructions, read().instructions] == ["Rules", "Newer rules"]


def test_an_empty_project_that_is_replaced_by_a_file_is_reported_missing(tmp_path, read):
    plant(tmp_path / "project", {})
    assert not read().warnings
    (tmp_path / "project").rmdir()
    (tmp_path / "project").touch()
    assert read().warnings[0]["code"] == "project_missing"


def test_a_dangling_link_that_appears_is_reported(tmp_path, read):
    plant(tmp_path / "project", {})
    assert not read().warnings
    plant(tmp_path / "project", {"AGENTS.md": Path("nowhere")})
    assert read().warnings[0]["code"] == "instructions_unreadable"


def test_a_project_with_too_many_folders_to_check_is_not_kept(tmp_path, read, monkeypatch):
    monkeypatch.setattr(cache, "MAX_LOOKUPS", 2)
    plant(tmp_path / "project", TREE)
    assert read() == read()
    assert len(read.opened) == 2


@pytest.mark.parametrize("seed", range(4))
def test_after_any_change_the_cache_answers_as_the_uncached_code_does(tmp_path, read, seed):
    chance, root = random.Random(seed), tmp_path / "project"
    skills = [".agents/skills/one", ".agents/skills/.two", ".claude/skills/one", "../shared/three", "real"]
    files = ["AGENTS.md", "CLAUDE.md", *(f"{skill}/SKILL.md" for skill in skills)]
    linked = TREE | {"AGENTS.md": Path("real/SKILL.md"), "real/SKILL.md": SKILL}
    folder = plant(root, TREE, [tmp_path / "shared"])

    def remove(path):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)

    def link(name, target):
        remove(root / name)
        plant(root, {name: root / target})

    def move_out(path):
        return path.rename(tmp_path / f"moved-{chance.random()}")

    def move_out_and_link(path):
        path.symlink_to(move_out(path))

    def edit_and_keep_the_time(path):
        before = path.stat()
        path.write_text(path.read_text()[:-1] + str(chance.randrange(10)))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    movable = [".agents", ".agents/skills", "", *skills, *files]
    changes = [
        *[lambda: move_out_and_link(root / chance.choice(movable))] * 2,
        *[lambda: plant(root, {chance.choice(files): f"{SKILL}{chance.randrange(10)}"})] * 4,
        *[lambda: remove(Path(os.path.normpath(root / chance.choice([*files, *skills]))))] * 3,
        lambda: remove(root / chance.choice([".agents", ".claude/skills", "../shared", ""])),
        lambda: link(chance.choice(files[:-1]), files[-1]),
        lambda: link(chance.choice(skills[:-1]), skills[-1]),
        lambda: link("AGENTS.md", move_out(root / "real") / "SKILL.md"),
        lambda: edit_and_keep_the_time(root / chance.choice(files)),
        lambda: None,
    ]
    for _ in range(150):
        with suppress(OSError):  # such as a write through a dangling link
            chance.choice(changes)()
        assert read()._replace(folder=folder) == read_project(folder)
        tick(tmp_path)
        read()
        if not is_cached(read):  # then the next change would test nothing, so start again
            for path in (root, tmp_path / "shared"):
                remove(path)
            plant(root, chance.choice([TREE, linked, {}]))
            tick(tmp_path)
            read()
            assert is_cached(read)
