"""What `wisp run` shows of the work on a terminal."""

import random
import re
import shlex

import pytest

from tests.support.command import Terminal
from tests.support.proxy import Hold, call, calls
from wisp.cli.terminal import calls as call_rows
from wisp.cli.terminal.printout import Printout
from wisp.cli.terminal.rows import columns

ESCAPES = "a\x1b]0;title\x07\x1b[2J\x9b\u202e\x08b"


@pytest.fixture(scope="module")
def shared_settings():
    return {"bashSandbox": "off", "modelPrices": {"scripted": {"input": 1000, "output": 2000}}}


@pytest.fixture
def wisp_and_proxy(shared):
    for tool in ("fs_edit", "fs_write", "bash_run"):
        shared[0].rule(tool)
    return shared


def test_the_work_is_shown_as_it_happens_and_the_last_lines_can_be_pasted(wisp_and_proxy):
    wisp, proxy = wisp_and_proxy
    (wisp.project / "list").write_text("milk\neggs\n")
    command = "echo $((6*7)); printf half%s way; until [ -e go ]; do sleep .01; done; rm go; false"
    edit = call("fs_edit", path="list", old="eggs", new="rye")
    proxy.script(edit, call("bash_run", command=command), "Done.")
    terminal = Terminal(wisp, "run", "go", size=(24, 100))
    terminal.expect("halfway")
    (wisp.project / "go").touch()
    *work, to_continue, to_review, to_undo, _ = terminal.finish().screen
    assert [re.sub(r" after \S+ s", "", row) for row in work] == [
        *("edit list", "  | milk", "  - eggs", "  + rye"),
        *(f"$ {command}", "  | 42", "  | halfway", "  failed: exit status 1"),
        *("", "Done.", "", "1 file changed:", "  modified list", "30 tokens in, 15 out, $0.0600"),
    ]
    assert "+rye" in wisp.cli(*shlex.split(to_review)[2:]).stdout
    assert wisp.cli(*shlex.split(to_undo)[2:]).returncode == 0
    assert (wisp.project / "list").read_text() == "milk\neggs\n"
    assert wisp.cli(*shlex.split(to_continue)[2:]).stdout == "ok\n"
    assert "Done." in [message["content"] for message in proxy.messages]


def test_a_thought_is_shown_while_it_lasts_and_then_wiped(shared):
    wisp, proxy = shared
    proxy.script(hold := Hold("</think>Yes.", first="<think>Let me see what is asked here"))
    terminal = Terminal(wisp, "run", "go")
    terminal.expect("Let me see")
    hold.release()
    assert terminal.finish().screen[:2] == ["Yes.", ""]


def test_no_command_file_or_name_can_drive_the_terminal(wisp_and_proxy):
    wisp, proxy = wisp_and_proxy
    write = "fs_write", {"path": "odd", "content": f"{ESCAPES}\n"}
    command = "bash_run", {"command": f"cat odd; touch '{ESCAPES}'"}
    proxy.script(calls(write, command, ("fs_read", {"path": f"no{ESCAPES}"})))
    screen = (
        Terminal(wisp, "run", "go", size=(24, 200), env={"TERM": "xterm", "NO_COLOR": ""}).finish().screen
    )
    assert "\x1b[32m  + a<U+001B>]0;title" in "".join(screen)
    assert re.sub(r"\x1b\[(1|2|31|32|33|)m", "", "".join(screen)).isprintable()


def test_a_pipe_gets_the_answer_alone(wisp_and_proxy):
    wisp, proxy = wisp_and_proxy
    proxy.script(call("bash_run", command="echo printed | tee piped"), "Done.")
    done = wisp.cli("run", "go")
    assert (done.stdout, done.stderr) == ("Done.\n", "")


@pytest.mark.parametrize("seed", range(20))
def test_where_output_is_split_makes_no_difference(seed):
    chance, printout = random.Random(seed), Printout()
    lines = [f"line {number}" for number in range(chance.randrange(1, 40))]
    forms = "{}\n", "{}\r\n", "10%\r20%\r{}\n", "\x1b[31m{}\x1b[0m\n"
    text = "".join(chance.choice(forms).format(line) for line in lines)[: chance.choice([None, -1])]
    first = []
    while text:
        size = chance.randrange(1, 30)
        first, text = first + printout.add(text[:size]), text[size:]
    left_out, last = printout.end()
    assert first + last == (lines if len(lines) <= 20 else lines[:10] + lines[-10:])
    assert left_out.partition(" ")[0] == (str(len(lines) - 20) if len(lines) > 20 else "")


@pytest.mark.parametrize("width", [20, 41, 120])
def test_no_row_is_wider_than_the_screen_or_loses_its_margin(width, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    chance = random.Random(width)
    for _ in range(30):
        text = "".join(chance.choices(["x" * 30, "語", "\t", "\n", "\r", " ", "\u0301", ESCAPES], k=40))
        diff = "--- a\n+++ b\n" + "".join(f"+{line}\n" for line in text.split("\n"))
        ended = {"name": "fs_edit", "decision": "allow", "durationMs": 0, "result": text}
        rows = call_rows.heading({"name": "bash_run", "arguments": {"command": text}}, width)[1:]
        rows += call_rows.output_rows(text.split("\n"), width)
        rows += call_rows.ending(ended | {"ok": False}, width, has_printed=False)
        rows += call_rows.ending(ended | {"ok": True, "diff": diff, "diffTruncated": False}, width, False)
        assert all(row.isprintable() and row.startswith(" ") and columns(row) <= width for row in rows)
