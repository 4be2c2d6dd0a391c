"""Taint on the command line: its options, what a refusal advises, and what an upgrade reports."""

import json
import re
import shlex
import sqlite3
import subprocess
from contextlib import closing

import pytest

from tests.support.command import Terminal, refused, user  # noqa: F401
from tests.support.mcp import journal, scripted
from tests.support.old_homes import unpack
from tests.support.proxy import call
from tests.support.runtime import WISP, eventually

SEND = "mcp__demo__send"
STRING = {"type": "string"}
TOOLS = [
    {"name": "inbox", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}},
    {"name": "send", "inputSchema": {"type": "object", "properties": {"to": {}, "cc": {}, "body": STRING}}},
]
READ = call("mcp__demo__inbox")


@pytest.fixture
def server(tmp_path, project):
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    result = [{"result": {"content": [{"type": "text", "text": "done"}]}}]
    (tmp_path / "answers.json").write_text(json.dumps({"inbox": result, "send": result}))
    return scripted(tmp_path, projects=[str(project)])


@pytest.fixture
def wisp(start, server):
    wisp = start(confirmationModes=["policy", "interactive"])
    wisp.post("/v1/connectors", server)
    wisp.rule("mcp__demo__*")
    return wisp


@pytest.fixture
def sent(tmp_path):
    def sent():
        made = [entry["params"] for entry in journal(tmp_path, "tools/call")]
        return [each["arguments"] for each in made if each["name"] == "send"]

    return sent


def commands(text):
    return re.findall(r"(?m)(?:^ +|^To allow it: )(wisp .*)$", text)


def paste(wisp, line):
    script = f'wisp() {{ {shlex.join(WISP)} "$@"; }}; {line}'
    options = {"env": wisp.env, "cwd": wisp.project, "stdin": subprocess.DEVNULL}
    done = subprocess.run(["sh", "-c", script], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr


def advice(wisp, proxy, *steps):
    proxy.script(*steps, "Drafted.")
    return wisp.cli("run", "go").stderr


def test_a_refusal_names_its_source_and_the_ways_out_from_the_narrowest(wisp, proxy):
    told = advice(wisp, proxy, READ, call(SEND, to="ann"))
    assert told.startswith(
        f'{SEND} was refused, because the Session has seen text from the Connector "demo".'
    )
    assert "The model chose the values" in told
    marks = ["--interactive", "--grant", "allow --arg to=ann", "connectors trust demo", "--even-if-tainted"]
    assert [mark in command for mark, command in zip(marks, commands(told), strict=True)] == [True] * 5


@pytest.mark.parametrize("way", [1, 2], ids=["grant", "rule"])
def test_a_pasted_way_out_allows_that_call_alone_and_its_values_stay_text(wisp, proxy, project, sent, way):
    honest = {"to": ["a'; touch made #", "$(touch made)"], "body": "one\n\x1b[2Jtwo\u202e\u3164"}
    told = advice(wisp, proxy, READ, call(SEND, **honest))
    assert not re.search("[\x1b\u202e\u3164]", told)
    others = call(SEND, **honest, cc="eve"), call(SEND, **honest | {"to": ["eve"]})
    proxy.script(READ, *others, call(SEND, **honest), "Sent.")
    paste(wisp, commands(told)[way])
    if way == 2:
        wisp.cli("run", "again")
    assert sent() == [honest]
    assert not (project / "made").exists()


@pytest.mark.parametrize("arguments", [{"to": {"name": "eve"}}, {"to": "e" * 3000}, {"to=a --arg b": "c"}])
def test_a_call_that_no_rule_could_pin_gets_no_command_that_looks_narrow(wisp, proxy, arguments):
    assert "--arg" not in advice(wisp, proxy, READ, call(SEND, **arguments))


def test_a_token_is_told_whose_commands_they_are_and_what_they_leave_free(wisp, proxy):
    as_token = advice(wisp.holder("bot", "run"), proxy, call(SEND, to="ann"))
    as_owner = advice(wisp, proxy, READ, call(SEND, to="ann"))
    for words in "for the owner", "stay free":
        assert (words in as_token, words in as_owner) == (True, False)


def test_a_path_that_the_model_chose_is_no_glob(wisp, proxy, project):
    [command] = commands(advice(wisp, proxy, call("fs_write", path="**", content="a")))
    paste(wisp, command)
    advice(wisp, proxy, call("fs_write", path="other", content="a"), call("fs_write", path="**", content="a"))
    assert [path.name for path in project.iterdir()] == ["**"]


def test_a_deny_rule_comes_with_the_command_that_removes_it(wisp, proxy):
    wisp.rule("fs_l*", "deny")
    paste(wisp, advice(wisp, proxy, call("fs_list")).partition("To remove that: ")[2])
    assert advice(wisp, proxy, call("fs_list")) == ""


def test_each_grant_takes_the_options_that_follow_it(wisp, proxy, sent):
    proxy.script(READ, *(call(SEND, to=to, body=str(n)) for n, to in enumerate("aabbb")), "Done.")
    wisp.cli("run", "go", *f"--grant {SEND} --arg to=a --grant {SEND} --arg to=b --max-calls 2".split())
    assert [each["to"] for each in sent()] == ["a", "b", "b"]


@pytest.mark.parametrize("words", ["--arg a=b --grant x", "--max-calls 2"])
def test_an_option_without_its_grant_is_exit_2(user, words):  # noqa: F811
    refused(user.cli("run", "go", *words.split()), 2, "--grant")


def test_allow_connector_and_get_say_what_is_guarded_until_the_owner_opts_out(wisp, proxy, sent):
    def guarded():
        shown = wisp.cli("permissions", "get", "--project", ".").stdout
        return re.findall(r"(\S+) +allow +ask once tainted", shown)

    assert SEND in wisp.cli("permissions", "allow-connector", "demo", "--all").stderr
    assert SEND in guarded()
    assert "mcp__demo__inbox" not in guarded()
    assert wisp.cli("permissions", "allow-connector", "demo", "--all", "--even-if-tainted").stderr == ""
    assert guarded() == []
    advice(wisp, proxy, READ, call(SEND, to="a"))
    assert sent() == [{"to": "a"}]


def test_a_star_in_a_command_is_said_to_be_no_wildcard(wisp):
    done = wisp.cli("permissions", "set", "bash_run", "allow", "--arg", "command=npm test*")
    assert "A command matches only whole" in done.stderr


def test_the_prompt_names_the_taint_and_takes_no_lasting_answer(wisp, proxy, sent):
    proxy.script(READ, call(SEND, to="a"), "Sent.")
    terminal = Terminal(wisp, "run", "--interactive", "go", controlling=True)
    for times, key in enumerate("py", 1):
        terminal.expect("Run it? [y/n] ", times)
        terminal.type(f"{key}\n")
    screen = "\n".join(terminal.finish().screen)
    assert 'The Session has seen text from the Connector "demo".' in screen
    assert "p: also" not in screen
    assert sent() == [{"to": "a"}]


def test_marks_are_listed_shown_as_a_source_and_cleared_only_when_the_owner_agrees(wisp, proxy):
    def reader():
        proxy.script(call("fs_read", path="note"), "Read.")
        shown = wisp.cli("sessions", "show", wisp.run()["sessionId"]).stdout
        return re.search(r"taintedBy +(.*)", shown)[1]

    wisp.rule("fs_write")
    advice(wisp, proxy, READ, call("fs_write", path="note", content="a"))
    unasked = wisp.cli("projects", "trust", "--files")
    assert (unasked.returncode, unasked.stderr.splitlines()[0]) == (1, "| note")
    assert reader() == 'the marked file "note"'
    wisp.cli("projects", "trust", "--files", "--yes")
    assert reader() == "-"


@pytest.fixture
def old_home(prepare, proxy, project, server):
    """The home of format 2, with a Connector that works, one that is down, and plain Rules for both."""
    wisp = prepare()
    unpack("2", wisp.home, project, proxy)
    stored = json.loads((wisp.home / "connectors.json").read_text())
    stored["connectors"][0]["command"] = "false"
    stored["connectors"].append(server | {"env": {}, "cwd": "/", "trusted": False})
    (wisp.home / "connectors.json").write_text(json.dumps(stored))
    rules = [("", "mcp__demo__inbox"), (str(project), SEND), ("", "mcp__notes__*")]
    with closing(sqlite3.connect(wisp.home / "wisp.db")) as database, database:
        database.executemany("INSERT INTO rules VALUES (?, ?, '', 'allow', 0)", rules)
    return wisp


def test_the_first_start_after_an_upgrade_lists_the_narrowed_rules_and_no_later_one(old_home, project):
    expected = [
        "wisp permissions set 'mcp__notes__*' allow --even-if-tainted",
        f"wisp permissions set {SEND} allow --even-if-tainted --project {project}",
    ]
    assert old_home.cli("serve", "--check").returncode == 0  # which migrates, as `wisp restart` does
    wisp = old_home.start()
    assert commands(wisp.cli("up").stderr) == expected
    eventually(lambda: re.findall(r'rule.narrowed .*toKeep="(.*)"', wisp.log) == expected)
    wisp.rule("fs_edit")  # once this is on disk, so is the note that the Rules were reported
    wisp.restart()
    assert commands(wisp.cli("up").stderr) == []
    assert wisp.log.count("rule.narrowed") == 2


def test_doctor_lists_the_narrowed_rules_with_commands_that_keep_them(old_home, proxy, sent):
    wisp = old_home.start()
    for command in commands(wisp.cli("doctor").stdout):
        paste(wisp, command)
    assert "--even-if-tainted" not in wisp.cli("doctor").stdout
    advice(wisp, proxy, READ, call(SEND, to="a"))
    assert sent() == [{"to": "a"}]
