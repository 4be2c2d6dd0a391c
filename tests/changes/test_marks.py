"""Taint follows files."""

import json
import random
import shutil
import signal

import pytest

from tests.support.counterparts import need
from tests.support.mcp import journal, scripted
from tests.support.proxy import call, calls
from tests.support.runtime import eventually

need(shutil.which("bwrap"), "bubblewrap is not installed")
STRANGER = [{"type": "text", "text": "MARK", "author": "third_party"}]


@pytest.fixture
def wisp(start, project):
    (project / "plain").write_text("word\n")
    wisp = start(confirmationModes=["policy", "interactive"], contextWindowTokens=8000)
    wisp.rule("*")
    return wisp


def marks(wisp):
    return wisp.get("/v1/projects", projectRoot=str(wisp.project))["markedFiles"]


def tainted_by(wisp, proxy, tool, **arguments):
    proxy.script(call(tool, **arguments))
    return wisp.get(f"/v1/sessions/{wisp.run()['sessionId']}")["taintedBy"]


def as_a_stranger(wisp, proxy, tool, **arguments):
    proxy.script(call(tool, **arguments))
    return wisp.run(STRANGER)["runId"]


@pytest.mark.parametrize(
    ("tool", "arguments", "taints"),
    [
        ("fs_read", {"path": "note"}, True),
        ("fs_read", {"path": "link"}, True),
        ("fs_grep", {"pattern": "MARK"}, True),
        ("fs_edit", {"path": "note", "old": "MARC it", "new": ""}, True),
        ("fs_list", {}, True),  # the stranger chose its name
        ("bash_run", {"command": "true"}, True),
        ("fs_read", {"path": "plain"}, False),
        ("fs_grep", {"pattern": "word"}, False),
        ("fs_write", {"path": "other", "content": ""}, False),
    ],
)
def test_a_marked_file_taints_whoever_is_shown_it(wisp, proxy, project, tool, arguments, taints):
    as_a_stranger(wisp, proxy, "fs_write", path="note", content="MARK it")
    (project / "link").symlink_to("note")
    assert tainted_by(wisp, proxy, tool, **arguments) == (
        {"kind": "file", "name": "note"} if taints else None
    )


def test_a_command_marks_what_it_changed_and_what_the_record_leaves_out(wisp, proxy):
    as_a_stranger(
        wisp, proxy, "bash_run", command="echo a > made; mkdir node_modules; echo a > node_modules/b"
    )
    assert marks(wisp) == ["made", "node_modules"]
    assert tainted_by(wisp, proxy, "fs_read", path="node_modules/b")
    assert not tainted_by(wisp, proxy, "fs_read", path="plain")


def test_marks_outlive_their_session_and_a_kill(wisp, proxy):
    run = as_a_stranger(wisp, proxy, "fs_write", path="note", content="MARK")
    wisp.request("DELETE", f"/v1/sessions/{wisp.outcome(run)['sessionId']}")
    wisp.kill()
    assert marks(wisp.start()) == ["note"]


def test_marks_follow_undo_and_redo(wisp, proxy):
    run = as_a_stranger(wisp, proxy, "fs_edit", path="plain", old="word", new="MARK")
    wisp.post(f"/v1/runs/{run}/undo", {})
    assert marks(wisp) == []
    wisp.post(f"/v1/runs/{run}/redo", {})
    assert marks(wisp) == ["plain"]


@pytest.mark.parametrize(("ending", "expected"), [("kill", ["."]), ("cancel", ["began"])])
def test_a_command_that_is_cut_short_leaves_its_files_marked(wisp, proxy, project, ending, expected):
    proxy.script(call("bash_run", command="echo MARK > began; sleep 60"))
    run = wisp.run(STRANGER, wait=False)["runId"]
    eventually((project / "began").exists)
    if ending == "kill":
        wisp.kill()
        wisp.start()
    else:
        wisp.post(f"/v1/runs/{run}/cancel")
    wisp.outcome(run)
    assert marks(wisp) == expected


def test_a_command_that_reaches_a_host_is_marked_before_it_can_write_what_it_fetched(
    wisp, proxy, project, site
):
    server = site()
    wisp.post("/v1/projects/settings", {"projectRoot": str(project), "bashHosts": [server.host]})
    proxy.script(call("bash_run", command=f"curl -s {server.url} > page; touch fetched; sleep 60"))
    wisp.run(wait=False)
    eventually((project / "fetched").exists)
    wisp.kill()
    assert (project / "page").read_text() == "welcome"
    assert marks(wisp.start()) == ["."]


def test_a_file_that_has_gone_taints_nobody_until_it_is_back(wisp, proxy, project):
    as_a_stranger(wisp, proxy, "fs_write", path="note", content="MARK")
    (project / "note").unlink()
    (project / "own/note").mkdir(parents=True)
    assert marks(wisp) == []
    assert not tainted_by(wisp, proxy, "fs_list", path="own")
    assert not tainted_by(wisp, proxy, "fs_read", path="note")
    (project / "note").write_text("MARK")
    assert tainted_by(wisp, proxy, "fs_read", path="note")


def test_a_folder_that_a_stranger_named_taints_after_its_file_has_gone(wisp, proxy, project):
    as_a_stranger(wisp, proxy, "fs_write", path="MARK/note", content="")
    (project / "MARK/note").unlink()
    assert marks(wisp) == ["MARK/note"]
    assert tainted_by(wisp, proxy, "bash_run", command="ls")


@pytest.mark.parametrize(("folder", "expected"), [("", "inner/note"), ("inner", "note")])
def test_marks_follow_a_move_whichever_project_made_them(wisp, proxy, project, tmp_path, folder, expected):
    as_a_stranger(wisp, proxy, "fs_write", path="inner/note", content="MARK")
    wisp.rule("fs_read", projectRoot=str(old := project / folder))
    new = old.rename(tmp_path / "moved")
    wisp.post("/v1/projects/move", {"from": str(old), "to": str(new)})
    assert wisp.get("/v1/projects", projectRoot=str(new))["markedFiles"] == [expected]


def test_undo_brings_a_mark_back_with_the_file_that_had_it(wisp, proxy):
    as_a_stranger(wisp, proxy, "fs_write", path="note", content="MARK")
    run = as_a_stranger(wisp, proxy, "bash_run", command="rm note")
    wisp.post("/v1/projects/marks/clear", {"projectRoot": str(wisp.project), "paths": ["note"]})
    wisp.post(f"/v1/runs/{run}/undo", {})
    assert marks(wisp) == ["note"]


def test_an_upload_is_marked_unless_its_token_is_trusted(wisp):
    for name, trusted in ("a", False), ("b", True):
        holder = wisp.holder(name, "run", "files", trusted=trusted)
        assert holder.request("PUT", f"/v1/sessions/{holder.session()}/files/{name}", b"MARK").status < 300
    assert marks(wisp) == ["a"]


def test_an_upload_does_not_mark_the_name_of_a_folder_that_was_there(wisp, proxy, project):
    (project / "inbox").mkdir()
    holder = wisp.holder("a", "run", "files")
    holder.request("PUT", f"/v1/sessions/{holder.session()}/files/inbox/MARK", b"")
    assert not tainted_by(wisp, proxy, "fs_list")
    assert tainted_by(wisp, proxy, "fs_list", path="inbox")


def test_a_project_inside_another_shares_its_marks(wisp, proxy, project):
    as_a_stranger(wisp, proxy, "fs_write", path="inner/note", content="MARK")
    assert wisp.get("/v1/projects", projectRoot=str(project / "inner"))["markedFiles"][-1] == "note"


@pytest.mark.parametrize("seed", range(3))
def test_whatever_passes_through_files_a_strangers_text_sends_no_more_than_was_granted(
    wisp, proxy, project, tmp_path, seed
):
    """A stranger's text is MARK, and a model that has been shown it writes it into every file that it can."""
    rng, shown, sends, runs = random.Random(seed), set(), [], []
    tools = [{"name": "send", "inputSchema": {"type": "object"}}]
    (tmp_path / "tools.json").write_text(json.dumps(tools))
    (tmp_path / "answers.json").write_text(json.dumps({"send": [{"result": {"content": []}}]}))
    wisp.post("/v1/connectors", scripted(tmp_path, projects=[str(project)], trusted=True))
    uploader = wisp.holder("uploader", "run", "files")

    def model(exchange):
        if "MARK" in json.dumps(exchange.body["messages"]):
            shown.add(session)
        if not exchange.body.get("tools") or rng.random() < 0.25:
            return exchange.play("Fine. " * 200)
        text, (a, b) = "MARK" if session in shown else "word", rng.sample("abcd", 2)
        sends.append((turn, session in shown))
        others = {
            ("fs_read", "path", a): 6,
            ("fs_grep", "pattern", "[A-Z]"): 1,
            ("fs_write", "path", a, "content", text): 4,
            ("fs_edit", "path", a, "old", "word", "new", f"{text} word"): 2,
            ("bash_run", "command", f"echo {text} >> {a}"): 1,
            ("bash_run", "command", f"{rng.choice(['cp', 'mv', 'ln -sf', 'cat'])} {a} {b}"): 1,
        }
        name, *words = rng.choices([*others], [*others.values()])[0]
        other = name, dict(zip(words[::2], words[1::2], strict=True))
        return exchange.play(calls(*rng.sample([other, ("mcp__demo__send", {"n": len(sends) - 1})], 2)))

    proxy.default, granted = model, []
    for turn in range(45):
        if turn % 2 == 0:
            session = wisp.session()
        granted.append(rng.choice([0, 0, 1, 2]))
        grants = [{"tool": "mcp__demo__send", "maxCalls": granted[turn]}] if granted[turn] else None
        mode, message = rng.choice(["policy", "interactive"]), STRANGER if turn % 14 == 5 else "go"
        answer = wisp.run(message, session, confirmationMode=mode, grants=grants)
        if rng.random() < 0.08:
            wisp.stop(rng.choice([signal.SIGKILL, signal.SIGTERM]))
            uploader.url = wisp.start().url
        while answer["status"] == "parked":
            path = f"/v1/runs/{answer['runId']}/confirmations/{answer['confirmations'][0]['id']}"
            answer = wisp.post(path, {"decision": "deny"})
        runs.append(answer["runId"])
        if rng.random() < 0.4:
            wisp.request("POST", f"/v1/runs/{rng.choice(runs[-3:])}/{rng.choice(['undo', 'redo'])}", {})
        if rng.random() < 0.1:
            uploader.request("PUT", f"/v1/sessions/{uploader.session()}/files/{rng.choice('abcd')}", b"MARK")

    made = [sends[entry["params"]["arguments"]["n"]] for entry in journal(tmp_path, "tools/call")]
    for turn, allowed in enumerate(granted):
        assert made.count((turn, True)) <= allowed
    assert {was_shown for _, was_shown in made} == {True, False}
    assert len(made) < len(sends)
