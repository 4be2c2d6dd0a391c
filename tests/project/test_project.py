import os
from pathlib import Path

import pytest

from tests.support.folders import SKILL, plant
from wisp.project.errors import FolderError
from wisp.project.folder import Folder
from wisp.project.instructions import MAX_INSTRUCTION_BYTES, read_project


@pytest.mark.parametrize(
    ("tree", "instructions"),
    [
        ({}, ""),
        ({"CLAUDE.md": "second"}, "second"),
        ({"AGENTS.md": "first", "CLAUDE.md": "second"}, "first"),
        ({"AGENTS.md": Path("CLAUDE.md"), "CLAUDE.md": "second"}, "second"),
        ({"AGENTS.md": "\ufeffcafé\r\nrules\r\n"}, "café\nrules"),
    ],
)
def test_instructions_come_from_the_first_file_that_exists(tmp_path, tree, instructions):
    project = read_project(plant(tmp_path, tree))
    assert (project.instructions, project.warnings) == (instructions, ())


@pytest.mark.parametrize(
    "content",
    [
        None,
        Path("../secret"),
        Path("gone"),
        b"caf\xe9",
        "a".encode("utf-16-le"),
        "x" * (MAX_INSTRUCTION_BYTES + 1),
    ],
    ids=["folder", "outside", "dangling", "latin-1", "utf-16", "large"],
)
def test_unreadable_instructions_have_a_cause_and_the_skills_still_load(tmp_path, content):
    (tmp_path / "secret").write_text("secret")
    tree = {"AGENTS.md": content, "CLAUDE.md": "second", ".agents/skills/one/SKILL.md": SKILL}
    project = read_project(plant(tmp_path / "project", tree))
    assert "AGENTS.md" in project.unreadable
    assert (project.instructions, len(project.skills)) == ("", 1)


def test_instructions_that_are_a_pipe_do_not_block(tmp_path):
    os.mkfifo(tmp_path / "CLAUDE.md")
    assert "CLAUDE.md" in read_project(plant(tmp_path, {})).unreadable


def test_a_skill_that_cannot_be_read_is_a_warning_and_a_plain_folder_is_none(tmp_path):
    tree = {
        ".agents/skills/latin/SKILL.md": (SKILL + "é").encode("latin-1"),
        ".agents/skills/dangling/SKILL.md": Path("gone"),
        ".agents/skills/moved": Path("gone"),
        ".agents/skills/shared/notes.md": "",
    }
    warnings = read_project(plant(tmp_path, tree)).warnings
    assert warnings == tuple({"code": "skill_unreadable", "name": n} for n in ("dangling", "latin", "moved"))


def test_a_vanished_project_is_a_warning(tmp_path):
    root = str(tmp_path / "gone")
    assert read_project(Folder(root, ())).warnings == ({"code": "project_missing", "name": root},)


def test_a_skill_path_inside_the_project_cannot_be_written_by_its_run(tmp_path):
    project = read_project(plant(tmp_path, {}, [tmp_path / "extra"]))
    with pytest.raises(FolderError, match="protected"):
        project.folder.write("extra/new/SKILL.md", b"x")


def test_the_users_home_is_listed_once_for_all_skills_and_afresh_for_the_tools(tmp_path, monkeypatch):
    tree = {f"{place}/{name}/SKILL.md": SKILL for place in (".agents/skills", "../shared") for name in "abc"}
    folder = plant(tmp_path / "project", tree | {"AGENTS.md": "Rules", "key": ""}, [tmp_path / "shared"])
    monkeypatch.setenv("HOME", str(tmp_path))
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    project = read_project(folder)
    assert (len(project.skills), listed.count(str(tmp_path))) == (3, 1)
    (tmp_path / ".key").symlink_to("project/key")
    with pytest.raises(FolderError, match="private"):
        project.folder.read_bytes("key")
