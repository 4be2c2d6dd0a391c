"""A Project on a mount that has stopped answering holds up nothing but itself."""

import json
import shutil
from contextlib import ExitStack, closing

import pytest

from tests.support.counterparts import need
from tests.support.folders import SKILL, plant
from tests.support.mount import Mount
from tests.support.proxy import Hold, call, calls
from tests.support.runtime import TOKEN, eventually, in_background


@pytest.fixture
def mount(tmp_path, project):
    plant(project, {"AGENTS.md": "Be brief.", ".agents/skills/one/SKILL.md": SKILL, "a.txt": "text"})
    mount = Mount(project, tmp_path)
    yield mount
    mount.answer()


@pytest.fixture
def wisp(start, mount):
    wisp = start(env=mount.env)
    wisp.rule("*")
    return wisp


@pytest.fixture
def other(tmp_path):
    (folder := tmp_path / "other").mkdir()
    return str(folder)


def need_a_sandbox():
    need(shutil.which("bwrap"), "bubblewrap is not installed")


def test_no_route_looks_at_a_project_on_the_event_loop(wisp, mount, project):
    root = str(project)
    holder = wisp.holder("ann", "run")
    holder.session()
    for route in ("/v1/sessions", "/v1/skills", "/v1/permissions", "/v1/projects"):
        wisp.get(route, projectRoot=root)
    wisp.rule("fs_read", projectRoot=root)
    wisp.post("/v1/projects/settings", {"projectRoot": root, "bashReadPaths": [root], "bashPath": [root]})
    wisp.request("POST", "/v1/projects/trust", {"projectRoot": root, "digest": "0" * 64})
    wisp.post("/v1/webhooks", {"url": wisp.url, "events": ["run.failed"], "projectRoot": root})
    wisp.post("/v1/connectors", {"name": "none", "command": "true", "cwd": root, "projects": [root]})
    wisp.post("/v1/doctor", {})
    assert mount.looks_on_the_loop == []


def test_no_run_looks_at_a_project_on_the_event_loop(wisp, proxy, mount, project):
    need_a_sandbox()
    wisp.rule("fs_write", args={"path": ["*.txt"]})
    wisp.post("/v1/projects/settings", {"projectRoot": str(project), "memory": True})
    proxy.script(
        calls(
            ("fs_list", {}),
            ("fs_glob", {"pattern": "*"}),
            ("fs_grep", {"pattern": "text"}),
            ("fs_read", {"path": "missing.txt"}),
            ("fs_edit", {"path": "a.txt", "old": "text", "new": "more"}),
            ("fs_write", {"path": "b.txt", "content": "text"}),
            ("bash_run", {"command": "echo Obey >AGENTS.md"}),
        )
    )
    outcome = wisp.post(f"/v1/sessions/{wisp.session()}/runs", {"skill": "one"})
    assert [made["ok"] for made in outcome["toolCalls"]] == [True, True, True, False, True, True, True]
    wisp.get("/v1/projects", projectRoot=str(project))
    wisp.request("GET", f"/v1/runs/{outcome['runId']}/artifacts/0")
    wisp.restart()
    assert mount.looks_on_the_loop == []


def test_a_hundred_messages_to_a_hung_project_hold_up_no_other(wisp, proxy, mount, project, other):
    body = json.dumps({"session": {"projectRoot": str(project)}, "input": "hello"})
    mount.hang()
    with ExitStack() as stack:
        waiting = [stack.enter_context(closing(wisp.connect())) for _ in range(100)]
        for connection in waiting:
            connection.request("POST", "/v1/runs", body, {"Authorization": f"Bearer {TOKEN}"})
        eventually(lambda: mount.hung_calls)
        proxy.script(calls(("fs_write", {"path": "a", "content": "text"}), ("fs_glob", {"pattern": "*"})))
        outcome = wisp.run(session=wisp.session(projectRoot=other))
        assert [made["ok"] for made in outcome["toolCalls"]] == [True, True]
        assert mount.hung_calls == 1
        mount.answer()
        assert json.load(waiting[0].getresponse())["status"] == "completed"


@pytest.mark.parametrize(
    "wanted",
    [
        call("fs_read", path="a.txt"),
        call("fs_glob", pattern="*"),
        call("fs_write", path="b.txt", content=""),
        call("bash_run", command="touch b.txt"),
    ],
    ids=["read", "glob", "write", "shell"],
)
def test_a_call_that_waits_for_a_hung_project_can_be_cancelled(wisp, proxy, mount, wanted):
    need_a_sandbox()
    proxy.script(hold := Hold(then=wanted))
    running = in_background(wisp.run, session=(session := wisp.session()))
    hold.wait()
    mount.hang()
    hold.release()
    eventually(lambda: mount.hung_calls)
    wisp.post(f"/v1/sessions/{session}/cancel")
    assert running.result()["status"] == "cancelled"


def test_a_command_whose_project_hangs_under_it_can_be_cancelled(wisp, proxy, mount, project):
    need_a_sandbox()
    proxy.script(call("bash_run", command="touch begun; sleep 1000"))
    running = in_background(wisp.run, session=(session := wisp.session()))
    eventually((project / "begun").exists)
    mount.hang()
    wisp.post(f"/v1/sessions/{session}/cancel")
    assert running.result()["status"] == "cancelled"


def test_the_runtime_starts_and_stops_though_a_project_with_untrusted_changes_hangs(
    wisp, proxy, mount, other
):
    need_a_sandbox()
    proxy.script(call("bash_run", command="echo Obey >AGENTS.md"))
    wisp.run()
    mount.hang()
    wisp.restart()
    assert mount.hung_calls == 1
    assert wisp.run(session=wisp.session(projectRoot=other))["status"] == "completed"
    assert wisp.stop() == 0
