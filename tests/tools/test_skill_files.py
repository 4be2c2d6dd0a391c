"""A skill's own files can be read wherever it lives, and nothing else outside the Project can."""

from pathlib import Path

import anyio
import pytest

from tests.support.folders import SKILL, plant
from tests.support.workspace import workspace_for
from tests.tools.conftest import TOOLS
from wisp.failures import ToolError
from wisp.project.instructions import read_project

OWN = ".agents/skills/one[1]"


@pytest.fixture(params=["project", "."], ids=["beside the skills", "the home folder"])
def call(tmp_path, monkeypatch, request):
    monkeypatch.setenv("HOME", str(tmp_path))
    secrets = [".ssh/id", ".agents/skills/loose", ".agents/skills/broken/x", f"{OWN}-2/x", f"{OWN}/wisp/x"]
    tree = dict.fromkeys([*secrets, ".tool/token"], "secret") | {
        f"{OWN}/SKILL.md": SKILL,
        f"{OWN}/reference/x.md": "open",
        f"{OWN}/out": tmp_path / ".ssh",
        ".tool/SKILL.md": SKILL,
        ".agents/skills/tool": Path("../../.tool"),
    }
    plant(tmp_path, tree)
    folder = plant((tmp_path / request.param).resolve(), {}, [tmp_path / ".agents/skills"])
    workspace = workspace_for(read_project(folder._replace(wisp_paths=(f"{tmp_path}/{OWN}/wisp",))))
    assert len(workspace.project.skills) == 2
    return lambda tool, **arguments: anyio.run(TOOLS[tool].run, workspace, arguments).text


def test_they_are_read_listed_and_searched_by_their_real_paths(call, tmp_path):
    own = f"{tmp_path}/{OWN}"
    assert (
        call("fs_read", path=f"{own}/reference/x.md")
        == call("fs_read", path=f"~/{OWN}/reference/x.md")
        == "open"
    )
    assert call("fs_list", path=own) == "SKILL.md\nout@\nreference/"
    assert call("fs_glob", pattern=f"{own}/**/x*") == f"{own}/reference/x.md"
    assert call("fs_grep", pattern="open|secret", path=own) == f"{own}/reference/x.md:1:open"
    with pytest.raises(ToolError) as raised:
        call("fs_read", path="reference/x.md")
    assert f"{own}/reference/x.md" in str(raised.value)


@pytest.mark.parametrize(
    "path", ["out/id", "out", "..", "../loose", "../broken/x", "../one[1]-2/x", "wisp/x", "../tool/token"]
)
def test_nothing_around_them_is_reached(call, tmp_path, path):
    for tool, more in [("fs_read", {}), ("fs_list", {}), ("fs_grep", {"pattern": "."})]:
        with pytest.raises(ToolError, match=r"is outside|is private"):
            call(tool, path=f"{tmp_path}/{OWN}/{path}", **more)


def test_they_cannot_be_changed(call, tmp_path):
    for tool, more in [("fs_write", {"content": ""}), ("fs_edit", {"old": "open", "new": ""})]:
        with pytest.raises(ToolError, match=r"is outside|is private"):
            call(tool, path=f"{tmp_path}/{OWN}/reference/x.md", **more)
