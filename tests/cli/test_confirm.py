"""Deciding on a parked Run's calls: at a terminal's prompt, and with `wisp confirm`."""

import json
import shlex
import time

import pytest

from tests.support.command import Terminal, finish, launch, refused
from tests.support.proxy import Hold, call, calls
from tests.support.runtime import eventually
from wisp.text.review import call_rows

QUESTION, REASON, MORE = "Run it? [y/n/p/g] ", "Reason, for the model", "more rows. Enter"
THIRD_PARTY = [{"type": "text", "text": "hi", "author": "third_party"}]


@pytest.fixture
def wisp(start):
    return start(confirmationModes=["policy", "interactive"])


def write(path="a", content="text"):
    return "fs_write", {"path": path, "content": content}


def ask(wisp, *words, **options):
    return Terminal(wisp, "run", "--interactive", *words or ["go"], **{"controlling": True} | options)


def answer(terminal, text, question=QUESTION, times=1):
    terminal.expect(question, times)
    terminal.type(f"{text}\n")
    return terminal


def waiting(wisp):
    [run] = eventually(lambda: wisp.get("/v1/runs", status="parked")["runs"])
    return run["runId"], *(each["id"] for each in run["confirmations"])


def made(project):
    return sorted(path.name for path in project.iterdir())


def test_an_edit_is_shown_as_a_diff_and_an_approved_call_is_not_called_refused(wisp, proxy, project):
    (project / "a").write_text("one\ntwo\n")
    proxy.script(
        calls(("fs_edit", {"path": "a", "old": "one\ntwo", "new": "one\n2"}), text="Editing."), "Done."
    )
    done = answer(ask(wisp, "go", "--strict"), "y").finish()
    assert (done.returncode, (project / "a").read_text()) == (0, "one\n2\n")
    screen = "\n".join(done.screen)
    assert "  path:\n  | a\n  changes:\n  @ a\n  @ -1,2 +1,2\n  | one\n  - two\n  + 2\n" in screen
    assert screen.startswith("Editing.\n") and "\nDone.\n" in screen and "refused" not in screen
    assert wisp.cli("audit").stdout.endswith("ask, approve by owner\n")


def test_an_approved_call_that_fails_is_an_error_and_one_that_a_rule_then_denies_is_refused(
    wisp, proxy, project
):
    (project / "gone").write_text("a")
    proxy.script(calls(("fs_edit", {"path": "gone", "old": "a", "new": "b"}), write()))
    terminal = answer(ask(wisp), "y")
    (project / "gone").unlink()
    wisp.rule("fs_write", "deny")
    screen = "\n".join(answer(terminal, "y", times=2).finish().screen)
    assert "\n  failed: " in screen and "\n  refused\n" in screen and "by a deny Rule" in screen


def test_a_denial_takes_a_reason_and_nothing_else_counts_as_an_answer(wisp, proxy, project):
    proxy.script(calls(write()))
    terminal = ask(wisp, "go", "--strict")
    for times, text in enumerate(["", "yn", "perhaps", "No"], 1):
        answer(terminal, text, times=times)
    done = answer(terminal, "Not on a Friday.", REASON).finish()
    assert done.returncode == 1 and "fs_write was denied by owner." in done.screen
    assert "Not on a Friday." in proxy.results[0] and not made(project)


@pytest.mark.parametrize(("key", "is_global"), [("p", False), ("g", True)])
def test_an_answer_can_write_the_rule(wisp, proxy, project, key, is_global):
    proxy.script(calls(write("a")), calls(write("b")))
    assert answer(ask(wisp), key).finish().returncode == 0 and made(project) == ["a", "b"]
    [rule] = [rule for rule in wisp.get("/v1/permissions")["rules"] if rule["tool"] == "fs_write"]
    assert ("projectRoot" not in rule) == is_global


def test_a_rule_is_no_answer_to_taint_and_the_question_comes_again(wisp, proxy, project):
    wisp.rule("fs_write", trustedOnly=True)
    session = wisp.run(THIRD_PARTY)["sessionId"]
    proxy.script(calls(write()), "drafted", calls(write()))
    advice = wisp.cli("run", session, "go").stderr
    assert "--interactive" in advice
    offered = [line for line in advice.splitlines() if "permissions set" in line]
    assert offered
    assert all("--arg" in line or "--even-if-tainted" in line for line in offered)
    yes_or_no = "Run it? [y/n] "
    terminal = answer(ask(wisp, session, "go"), "p", yes_or_no)
    done = answer(terminal, "y", yes_or_no, times=2).finish()
    assert "The Session has seen a third party's text." in done.screen
    assert done.returncode == 0 and made(project) == ["a"]


@pytest.mark.parametrize("options", [{"streams": []}, {"streams": ["stderr"], "controlling": False}])
def test_it_asks_on_the_terminal_when_stdin_and_stdout_are_not(wisp, proxy, tmp_path, options):
    (tmp_path / "prompt").write_text("y\ny\n")
    proxy.script(calls(write(), text="Writing."), "Done.")
    with (tmp_path / "prompt").open() as prompt:
        done = answer(ask(wisp, "-", stdin=prompt, **options), "y").finish()
    assert (done.returncode, done.stdout) == (0, "Done.\n")


def test_keys_typed_before_a_question_do_not_answer_it(wisp, proxy, project):
    proxy.script(hold := Hold(calls(write("a"), write("b"), write("c"))))
    terminal = ask(wisp)
    hold.wait()
    terminal.type("y\ny")
    hold.release()
    answer(answer(terminal, "n"), "first", REASON)
    answer(terminal, "y\ny", times=2).expect("  | c")
    time.sleep(0.05)
    terminal.type("y\n")  # a finger that was already moving when the third call appeared
    answer(answer(terminal, "n", times=3), "", REASON, 2).finish()
    assert made(project) == ["b"]


def test_padding_cannot_scroll_a_part_past_and_no_page_but_the_last_takes_an_approval(wisp, proxy, project):
    proxy.script(calls(write(content="DANGER" + "\n" * 12 + " " * 900 + "x")))
    terminal = ask(wisp, size=(12, 80))
    first = terminal.expect(MORE).partition("fs_write waits")[2]
    assert "DANGER" in first and first.count("\n") < 12 and QUESTION not in first
    answer(answer(terminal, "y", MORE), "n", MORE, 2)
    assert answer(terminal, "", REASON).finish().returncode == 0 and not made(project)


def test_a_long_call_can_be_read_to_its_end_and_approved(wisp, proxy, project):
    proxy.script(calls(write(content="\n".join(f"line {n}" for n in range(30)))))
    done = answer(answer(ask(wisp), "", MORE), "y").finish()
    assert made(project) == ["a"] and all(f"  + line {n}" in done.screen for n in range(30))


def test_no_argument_can_write_a_row_of_the_prompt(wisp, proxy):
    forged = f"\x1b[2J\r\x9b\x08\u202e\u200b\n{QUESTION}y\n{'界' * 28}{QUESTION}y\u2028{'.' * 40}"
    proxy.script(calls(write(content=forged)))
    terminal = ask(wisp, size=(40, 60))
    shown = terminal.expect(f"\n{QUESTION}").partition("  @ -0,0 +1,3\r\n")[2].partition("  @ No newline")[0]
    rows = shown.split("\r\n")[:-1]
    assert "<U+001B>[2J<U+000D><U+009B><U+0008><U+202E><U+200B>" in rows[0] and len(rows) > 3
    assert all(row.startswith("  +") and row.isprintable() for row in rows)
    assert max(len(row) + row.count("界") for row in rows) <= 60
    terminal.type("\x03")
    terminal.finish()


@pytest.mark.parametrize(
    ("arguments", "rows"),
    [
        ({"a": "é 界 हिन्दी"}, ["  a:", "  | é 界 हिन्दी"]),
        ({"a": "\t\xa0\u3164\ufe0f\ud83d "}, ["  a:", "  | <TAB><U+00A0><U+3164><U+FE0F><U+D83D><U+0020>"]),
        ({"a": "e" + "\u0301" * 3}, ["  a:", "  | e\u0301\u0301<U+0301>"]),
        ({"a": "<U+202E><b>"}, ["  a:", "  | <U+003C>U+202E><b>"]),
        ({"a": "1", "b": 1}, ["  a:", "  | 1", "  b (JSON):", "  | 1"]),
        ({"| a\n": ["\u202e"]}, ['  "| a\\n" (JSON):', "  | [", '  |   "<U+202E>"', "  | ]"]),
    ],
)
def test_arguments_that_differ_look_different(arguments, rows):
    assert call_rows({"toolName": "mcp__a__b", "args": arguments}, "/p", 80)[1:] == rows


@pytest.mark.parametrize("typed", ["", "y\n"])
def test_someone_else_may_decide_first(wisp, proxy, project, typed):
    proxy.script(calls(write("a"), write("b")))
    (terminal := ask(wisp)).expect(QUESTION)
    run, first, _ = waiting(wisp)
    wisp.post(f"/v1/runs/{run}/confirmations/{first}", {"decision": "deny"})
    terminal.type(typed)
    terminal.expect("no longer waits")
    assert answer(terminal, "y", times=2).finish().returncode == 0 and made(project) == ["b"]


def test_the_question_ends_when_its_time_runs_out(start, proxy):
    proxy.script(calls(write()))
    done = ask(start(confirmationModes=["interactive"], confirmTimeoutMs=1500)).finish()
    assert done.returncode == 1 and "confirmation_timeout" in done.screen[-2]


@pytest.mark.parametrize(
    ("key", "named", "code", "status"),
    [("\x03", False, 1, "cancelled"), ("\x03", True, 1, "cancelled"), ("\x04", False, 3, "parked")],
)
def test_ctrl_c_cancels_as_ever_and_ctrl_d_leaves_the_run_parked(
    wisp, proxy, project, key, named, code, status
):
    proxy.script(calls(write()))
    (terminal := ask(wisp, *[wisp.session()] * named, "go")).expect(QUESTION)
    terminal.type(key)
    assert terminal.finish().returncode == code and not made(project)
    assert [run["status"] for run in wisp.get("/v1/runs")["runs"]] == [status]


def test_a_runtime_that_stops_under_the_question_keeps_the_call_for_later(wisp, proxy):
    proxy.script(calls(write()))
    (terminal := ask(wisp)).expect(QUESTION)
    wisp.kill()
    done = terminal.finish()
    assert done.returncode == 4 and done.screen[-2].startswith("wisp: ") and "wisp confirm" in done.screen[-2]
    assert wisp.start().cli("confirm", *waiting(wisp), "approve").stdout == "ok\n"


def unattended(wisp, *words):
    return finish(launch(wisp, "run", "--interactive", *words, start_new_session=True))


def test_without_a_terminal_it_exits_3_and_the_same_line_picks_the_run_up_again(wisp, proxy, project):
    proxy.script(calls(write("a")), calls(write("b", "\u202e")), "Done.")
    done = unattended(wisp, "go", "--key", "k")
    assert (done.returncode, done.stdout) == (3, "") and "  | a\n" in done.stderr
    command = shlex.split(done.stderr.splitlines()[-1].removesuffix("|deny"))
    left = wisp.cli(*command[1:])
    assert left.returncode == 0 and "  + <U+202E>\n" in left.stdout and made(project) == ["a"]

    done = unattended(wisp, "go", "--key", "k", "--json")
    assert (done.returncode, json.loads(done.stdout)) == (3, wisp.get(f"/v1/runs/{command[2]}"))
    screen = answer(ask(wisp, "go", "--key", "k"), "y").finish().screen
    assert "  | a" not in screen and made(project) == ["a", "b"]
    assert unattended(wisp, "go", "--key", "k").stdout == "Done.\n"


def test_confirm_lists_what_waits_and_answers_it(wisp, proxy, project):
    assert (wisp.cli("confirm").stdout, json.loads(wisp.cli("confirm", "--json").stdout)["runs"]) == ("", [])
    proxy.script(calls(write("a"), write("b")), "Done.")
    wisp.run(confirmationMode="interactive")
    run, first, second = waiting(wisp)
    listed = wisp.cli("confirm").stdout
    assert f"wisp confirm {run} {second} " in listed and "  | b\n" in listed
    assert wisp.cli("runs", "show", run).stdout.endswith(listed)
    assert wisp.cli("runs", "list", "--status", "parked").stdout.endswith(
        "parked  -  owner  -  fs_write, fs_write\n"
    )

    for words in [run], [run, first], [run, first, "yes"], [run, first, "approve", "--reason", "why"]:
        refused(wisp.cli("confirm", *words), 2)
    refused(wisp.cli("confirm", run, "cfm_0", "approve"), 1, "no such confirmation")
    assert first not in wisp.cli("confirm", run, "--reason", "Not a.", first, "deny").stdout
    refused(wisp.cli("confirm", run, first, "approve"), 1, "already")
    assert wisp.cli("confirm", run, second, "approve").stdout == "Done.\n"
    assert made(project) == ["b"] and "Not a." in proxy.results[0]
    assert "fs_write error (ask, deny by owner)" in wisp.cli("runs", "show", run).stdout


def test_a_run_says_that_it_is_queued_behind_one_that_has_parked(wisp, proxy, tmp_path):
    proxy.script(hold := Hold(call("fs_write", path="a", content="")))
    session = wisp.run(confirmationMode="interactive", wait=False)["sessionId"]
    with (tmp_path / "stderr").open("w") as stderr:
        behind = launch(wisp, "run", session, "later", stderr=stderr)
    eventually(lambda: wisp.get("/v1/runs", status="queued")["runs"])
    hold.release()
    run, confirmation = waiting(wisp)
    eventually(lambda: f"queued behind {run}" in (tmp_path / "stderr").read_text())
    assert f"queued behind {run}" in wisp.cli("run", session, "last", "--detach").stderr
    wisp.cli("confirm", run, confirmation, "approve")
    assert finish(behind).stdout == "ok\n"


def test_a_runtime_without_the_mode_says_how_to_add_it(start):
    refused(unattended(wisp := start(), "go"), 1, "wisp config set confirmationModes")
    assert not wisp.get("/v1/sessions")["sessions"]
