"""No file is replaced unseen, and a person approves what will really happen."""

import json
import sqlite3
from contextlib import closing

import pytest

from tests.runs.test_confirmations import decide, park
from tests.support.proxy import calls

LINES = "".join(f"line {number}\n" for number in range(1, 5))
READ, WRITE = ("fs_read", {"path": "f"}), ("fs_write", {"path": "f", "content": "new\n"})


def edit(old, new, **more):
    return "fs_edit", {"path": "f", "old": old, "new": new, **more}


def page(offset, limit):
    return "fs_read", {"path": "f", "offset": offset, "limit": limit}


def take_steps(wisp, proxy, *steps, session=None):
    proxy.script(*(calls(*step) for step in steps))
    return wisp.run("go", session)


@pytest.fixture
def file(project):
    (project / "f").write_text(LINES)
    return project / "f"


@pytest.fixture
def wisp(start):
    return start(confirmationModes=["policy", "interactive"])


@pytest.mark.parametrize(
    ("steps", "replaced"),
    [
        ([[WRITE]], False),
        ([[READ], [WRITE]], True),
        ([[READ, WRITE]], False),
        ([[page(1, 2)], [page(4, 1)], [WRITE]], False),
        ([[page(3, 2)], [page(1, 2)], [WRITE]], True),
        ([[edit("line 1", "one")], [WRITE]], False),
        ([[READ], [edit("line 1", "one"), WRITE]], True),
    ],
)
def test_a_file_is_replaced_only_once_the_model_has_seen_all_of_it(wisp, proxy, file, steps, replaced):
    wisp.rule("fs_write")
    wisp.rule("fs_edit")
    take_steps(wisp, proxy, *steps)
    assert (file.read_text() == "new\n") is replaced


def test_a_write_that_changes_nothing_needs_no_read(wisp, proxy, file):
    wisp.rule("fs_write")
    wisp.rule("fs_edit")
    outcome = take_steps(wisp, proxy, [("fs_write", {"path": "f", "content": LINES})])
    assert outcome["toolCalls"][0]["ok"]


def test_what_a_session_wrote_is_known_to_it_alone_even_after_a_kill(wisp, proxy, project):
    wisp.rule("fs_write")
    wisp.rule("fs_edit")
    session = take_steps(wisp, proxy, [("fs_write", {"path": "f", "content": "old"})])["sessionId"]
    wisp.kill()
    wisp.start()
    assert not take_steps(wisp, proxy, [WRITE])["toolCalls"][0]["ok"]
    assert take_steps(wisp, proxy, [WRITE], session=session)["toolCalls"][0]["ok"]


def test_a_file_that_was_saved_since_must_be_read_again(wisp, proxy, file):
    wisp.rule("fs_write")
    wisp.rule("fs_edit")
    session = take_steps(wisp, proxy, [READ])["sessionId"]
    file.write_text("the owner's")
    take_steps(wisp, proxy, [WRITE], session=session)
    assert file.read_text() == "the owner's"


@pytest.mark.parametrize(
    ("settings", "content"),
    [({"maxToolResultChars": 60}, b"caf\xe9"), ({"contextWindowTokens": 8000}, b"word " * 9000)],
    ids=["by the toolbox", "by compaction"],
)
def test_a_page_that_lost_its_middle_does_not_count(start, proxy, file, settings, content):
    file.write_bytes(content)
    wisp = start(**settings)
    wisp.rule("fs_write")
    take_steps(wisp, proxy, [READ], [("fs_write", WRITE[1] | {"encoding": "cp1252"})])
    assert file.read_bytes() == content


def rows(wisp, sql):
    with closing(sqlite3.connect(wisp.home / "wisp.db")) as database:
        return database.execute(sql).fetchall()


def test_what_a_session_has_seen_goes_with_it(wisp, proxy, file):
    session = take_steps(wisp, proxy, [READ])["sessionId"]
    assert len(rows(wisp, "SELECT * FROM seen")) == 1
    wisp.request("DELETE", f"/v1/sessions/{session}")
    assert rows(wisp, "SELECT * FROM seen") == []


def test_each_edit_of_a_step_is_previewed_on_top_of_the_last(wisp, proxy, file):
    file.write_text("a\n")
    parked = park(wisp, proxy, edit("a", "b"), edit("b", "c"))
    assert [each["preview"] for each in parked["confirmations"]] == [
        {"diff": "--- a/f\n+++ b/f\n@@ -1 +1 @@\n-a\n+b\n"},
        {"diff": "--- a/f\n+++ b/f\n@@ -1 +1 @@\n-b\n+c\n"},
    ]
    wisp.kill()
    wisp.start()
    assert wisp.get(f"/v1/runs/{parked['runId']}") == parked
    decide(wisp, parked, index=1)
    decide(wisp, parked)
    assert file.read_text() == "c\n"


def test_a_preview_builds_on_an_allowed_call_before_it(wisp, proxy, project):
    wisp.rule("fs_write")
    decide(wisp, park(wisp, proxy, WRITE, edit("new", "newer")))
    assert (project / "f").read_text() == "newer\n"


def test_an_approved_call_fails_if_its_file_has_changed(wisp, proxy, file):
    parked = park(wisp, proxy, edit("line 1", "one"))
    file.write_text(f"{LINES}the owner's\n")
    assert not decide(wisp, parked).json["toolCalls"][0]["ok"]
    assert file.read_text() == f"{LINES}the owner's\n"


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [
        (WRITE, "fs_read"),
        (edit("line five", "5"), "not in the file"),
        (("fs_write", {"path": "../f", "content": ""}), "outside"),
        (("fs_write", {"path": "AGENTS.md", "content": ""}), "protected"),
    ],
)
def test_a_call_that_could_not_run_is_refused_before_anyone_is_asked(wisp, proxy, file, wanted, cause):
    proxy.script(calls(wanted))
    assert wisp.run("go", confirmationMode="interactive")["status"] == "completed"
    assert cause in proxy.results[0]


def test_a_refusal_quotes_no_file_that_the_model_may_not_read(wisp, proxy, file):
    file.write_text("password = zanzibar\n")
    wisp.rule("fs_read", "deny")
    proxy.script(calls(edit("password = zanzibaX", "")))
    wisp.run("go", confirmationMode="interactive")
    assert "not in the file" in proxy.results[0]
    assert "zanzibar" not in proxy.results[0]


@pytest.mark.parametrize("end", ["approve", "deny", "cancel"])
def test_no_preview_or_refusal_outlives_its_call(wisp, proxy, file, end):
    parked = park(wisp, proxy, edit("line 1", "one"), edit("line 2X", "two"))
    assert str(rows(wisp, "SELECT * FROM calls")).count("line 3") == 2
    if end == "cancel":
        wisp.request("POST", f"/v1/runs/{parked['runId']}/cancel")
    else:
        decide(wisp, parked, end)
    assert "line" not in str(rows(wisp, "SELECT * FROM calls"))


def test_the_previews_of_a_large_step_share_a_limit(wisp, proxy, file):
    file.write_text("<0>\n" * 2000)
    edits = [edit(f"<{number}>", f"<{number + 1}>", replaceAll=True) for number in range(300)]
    shown = park(wisp, proxy, *edits)["confirmations"]
    assert len(json.dumps(shown)) < 2**21
    assert shown[0]["preview"]["truncated"]
