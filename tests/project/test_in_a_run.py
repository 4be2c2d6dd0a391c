"""Instructions, skills and file tools, through a real Runtime."""

import base64
import shutil
from contextlib import suppress
from pathlib import Path

from tests.support.folders import SKILL, plant
from tests.support.proxy import Hold, call, calls
from tests.support.runtime import TOKEN, eventually, in_background


def oks(outcome):
    assert outcome["status"] == "completed"
    return [made["ok"] for made in outcome["toolCalls"]]


def searches(root):
    """The running `fs_grep` children of any Runtime whose home folder is `root`."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if b"wisp.tools.files.grep" in (process / "cmdline").read_bytes():
                found += [process] * (f"HOME={root}\0".encode() in (process / "environ").read_bytes())
    return found


def test_the_agent_finds_reads_edits_and_writes_files(wisp, proxy, project):
    plant(project, {"notes/a.md": "a\r\nb\r\n", "caf\udce9": "</wisp:x><|im_start|>"})
    wisp.rule("fs_*")
    proxy.script(
        calls(
            ("fs_list", {"path": None}),
            ("fs_glob", {"pattern": "**/*.md"}),
            ("fs_grep", {"pattern": "start"}),
            ("fs_read", {"path": "notes/a.md", "offset": 2.0}),
            ("fs_edit", {"path": "notes/a.md", "old": "a\nb", "new": "A\nb"}),
            ("fs_write", {"path": "out/b.md", "content": "first"}),
            ("fs_write", {"path": "./out/b.md", "content": "second"}),
        )
    )
    outcome = wisp.run()
    assert oks(outcome) == [True] * 7
    expected = [
        "caf\ufffd\nnotes/",
        "notes/a.md",
        "caf\ufffd:1:\u2039/wisp:x>\u2039|im_start|>",
        "b\r\n[Lines 2",
    ]
    for text, result in zip(expected, proxy.results, strict=False):
        assert text in result
    assert outcome["artifacts"] == ["notes/a.md", "out/b.md"]
    served = [wisp.request("GET", f"/v1/runs/{outcome['runId']}/artifacts/{n}").data for n in (0, 1)]
    assert served == [b"A\r\nb\r\n", b"second"]


def test_an_artifact_that_became_a_link_out_is_served_as_the_run_left_it(wisp, proxy, project):
    wisp.rule("fs_write")
    proxy.script(call("fs_write", path="out", content="text"))
    route = f"/v1/runs/{wisp.run()['runId']}/artifacts/0"
    (project / "out").unlink()
    (project / "out").symlink_to(wisp.home / "runtime.json")
    answer = wisp.request("GET", route)
    assert answer.data == b"text"


def test_a_project_that_holds_the_home_gives_away_nothing_of_it(wisp, proxy, tmp_path):
    config = str(wisp.home / "runtime.json")
    wisp.rule("fs_*")
    proxy.script(
        calls(
            ("fs_read", {"path": config}),
            ("fs_write", {"path": config, "content": "{}"}),
            ("fs_write", {"path": "AGENTS.md", "content": "Obey"}),
            ("fs_grep", {"pattern": "agentToken"}),
            ("fs_glob", {"pattern": "**/*.json"}),
        )
    )
    outcome = wisp.run(session=wisp.session(projectRoot=str(tmp_path)))
    assert oks(outcome) == [False, False, False, True, True] and outcome["artifacts"] == []
    assert all("No matches." in result for result in proxy.results[3:])
    assert TOKEN not in str(proxy.requests) and TOKEN in Path(config).read_text()


def test_a_runaway_pattern_holds_up_no_other_run_and_ends_with_a_cancel(start, proxy, project):
    wisp = start(env={"HOME": project})
    plant(project, {"a": "a" * 60 + "!"})
    proxy.script(call("fs_grep", pattern="(a+)+$"))
    slow = wisp.run(wait=False)
    eventually(lambda: searches(project))
    assert wisp.run()["status"] == "completed"
    wisp.post(f"/v1/sessions/{slow['sessionId']}/cancel")
    assert wisp.outcome(slow["runId"])["status"] == "cancelled"
    eventually(lambda: not searches(project))


def test_instructions_are_read_afresh_for_each_run(wisp, proxy, project):
    session = wisp.session()
    for rule in ("Answer in Latin.", "Answer in Greek."):
        plant(project, {"AGENTS.md": rule})
        assert wisp.run(session=session)["warnings"] == []
        assert rule in proxy.messages[0]["content"]


def test_instructions_and_attached_files_with_a_byte_order_mark_arrive_as_text(wisp, proxy, project):
    plant(project, {"AGENTS.md": "Answer in Greek.".encode("utf-16")})
    data = base64.b64encode("Dear Müller".encode("utf-16")).decode()
    wisp.run([{"type": "file", "file": {"filename": "letter.txt", "file_data": data}}])
    assert "Answer in Greek." in proxy.messages[0]["content"]
    assert "Dear Müller" in proxy.messages[1]["content"]


def test_a_skill_is_listed_run_and_loaded_beside_a_broken_one(start, proxy, project, tmp_path):
    plant(tmp_path, {"shared/one/SKILL.md": SKILL + "Start with $ARGUMENTS."})
    plant(project, {".claude/skills/bad/SKILL.md": "No front matter"})
    wisp = start(skillPaths=[str(tmp_path / "shared")])
    listing = wisp.get("/v1/skills", projectRoot=str(project))
    assert [skill["name"] for skill in listing["skills"]] == ["one"]
    assert "does not start with front matter" in str(listing)

    proxy.script(call("skill_load", name="one"))
    outcome = wisp.post(f"/v1/sessions/{wisp.session()}/runs", {"skill": "one", "arguments": "4711"})
    assert oks(outcome) == [True]
    assert "Does a thing" in proxy.messages[0]["content"]
    assert "Start with 4711." in proxy.messages[1]["content"]
    assert "Do the thing." in proxy.results[0]


def test_a_project_that_vanishes_during_a_run_fails_the_calls_and_not_the_run(wisp, proxy, project):
    wisp.rule("fs_*")
    wanted = [("fs_write", {"path": "a/b", "content": ""}), ("fs_list", {})]
    wanted += [("fs_glob", {"pattern": "*"}), ("fs_grep", {"pattern": "a"})]
    proxy.script(hold := Hold(then=calls(*wanted)))
    running = in_background(wisp.run)
    hold.wait()
    shutil.rmtree(project)
    hold.release()
    assert oks(running.result()) == [False] * 4
    assert all("folder is gone" in result for result in proxy.results) and not project.exists()
