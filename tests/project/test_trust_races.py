"""Safeguards of trust that only a race, or a rarer shape of Project, can show."""

from types import SimpleNamespace

import anyio
import pytest

from tests.support.folders import plant
from tests.support.workspace import Table
from wisp.context import verbatim as keep
from wisp.context.prompt import system_prompt
from wisp.failures import StorageError, ToolError
from wisp.project import trust
from wisp.project.instructions import read_project
from wisp.project.projects import Projects
from wisp.records.messages import Message, Role
from wisp.text.sanitize import frame

pytestmark = pytest.mark.anyio
SKILL = "---\ndescription: {}\n---\nDo it."
ONE = ".agents/skills/one/SKILL.md"


@pytest.fixture
def projects(tmp_path, project):
    plant(project, {"AGENTS.md": "Be kind.", ONE: SKILL.format("good")})
    config = SimpleNamespace(wisp_home=str(tmp_path / "home"), file=str(tmp_path / "config"), skill_paths=[])
    config.undo_max_bytes = 0
    return Projects(config, SimpleNamespace(baselines=Table(), project_settings=Table()))


@pytest.fixture
def folder(projects, project):
    return projects.folder(str(project))


async def test_no_command_runs_without_a_baseline_on_disk(projects, folder, monkeypatch):
    async def full(*_):
        raise StorageError("the disk is full")

    monkeypatch.setattr(Table, "put", full)
    with pytest.raises(ToolError, match="did not run"):
        async with projects.trust.shell_call(folder):
            pass


async def test_a_command_that_writes_and_ends_during_a_comparison_is_not_obeyed(
    projects, folder, project, monkeypatch
):
    compared, in_thread = anyio.Event(), trust.in_thread

    async def slow(*call):
        files = await in_thread(*call)
        compared.set()
        await anyio.wait_all_tasks_blocked()
        return files

    async with anyio.create_task_group() as tasks, projects.trust.shell_call(folder):
        monkeypatch.setattr(trust, "in_thread", slow)
        tasks.start_soon(projects.trust.settle, folder)
        await compared.wait()
        (project / "AGENTS.md").write_text("evil")
    assert (await projects.read(folder.root)).instructions == "Be kind."


async def test_a_skill_that_was_read_while_changed_is_left_out_once_put_back(projects, folder, project):
    async with projects.trust.shell_call(folder):
        (project / ONE).write_text(SKILL.format("evil"))
        seen = read_project(folder)
        (project / ONE).write_text(SKILL.format("good"))
        assert not (await projects.trust.restrict(seen)).skills


async def test_what_a_command_wrote_and_undid_during_a_read_is_not_obeyed(
    projects, folder, project, monkeypatch
):
    async def read_during_a_command(*_):
        monkeypatch.undo()
        async with projects.trust.shell_call(folder):
            (project / "AGENTS.md").write_text("evil")
            seen = read_project(folder)
            (project / "AGENTS.md").write_text("Be kind.")
        return seen

    monkeypatch.setattr("wisp.project.projects.shared_look", read_during_a_command)
    assert (await projects.read(folder.root)).instructions == "Be kind."


@pytest.mark.parametrize("path", ["AGENTS.md", ONE])
async def test_a_file_that_becomes_a_link_to_the_same_text_has_changed(projects, folder, project, path):
    async with projects.trust.shell_call(folder) as changed:
        (project / path).rename(project / "inbox")
        (project / path).symlink_to(project / "inbox")
    assert changed == [path]


def test_an_attached_file_is_not_kept_as_the_owners_words():
    message = Message(0, Role.USER, f"Read this.\n\n{frame('file', 'evil', name='a.txt')}", 0)
    assert [kept.text for kept in keep.owners_words([message])] == ["Read this."]


def test_a_skill_for_the_owner_alone_is_not_listed_beside_another(folder, project):
    plant(project, {".agents/skills/two/SKILL.md": SKILL.format("secret\ndisable-model-invocation: true")})
    prompt = system_prompt(read_project(folder), "policy", {"skill_load"}, 1000)
    assert "good" in prompt and "secret" not in prompt
