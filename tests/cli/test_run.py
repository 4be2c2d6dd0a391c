import hashlib
import json
import os
import shlex
import signal
import subprocess

import pytest

from tests.support.command import Terminal, finish, launch, refused
from tests.support.proxy import Hold, call, calls, chunk, error, say, stream
from tests.support.runtime import eventually

ESCAPES = "a\x1b]0;title\x07b\x9b2Jc\rd\x08\te\n"


def sessions(wisp):
    return wisp.everything("/v1/sessions", "sessions")


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


def test_the_answer_alone_goes_to_a_pipe_from_a_new_session_on_the_folder(wisp, proxy):
    proxy.script(calls(("fs_list", {}), text="Looking."), say("Paris", " ☀"))
    done = wisp.cli("run", "Which city?", "--model", "other")
    assert (done.returncode, done.stdout, done.stderr) == (0, "Paris ☀\n", "")
    assert proxy.requests[0]["model"] == "other"
    [session] = sessions(wisp)
    assert (session["projectRoot"], session["origin"], session["externalKey"]) == (
        str(wisp.project),
        "cli",
        None,
    )


def test_options_may_stand_between_the_words_and_a_prompt_may_look_like_one(wisp):
    session = wisp.session()
    for words in (
        ["--json", "one"],
        ["--json", "- two things"],
        ["--json", "--", "--three"],
        ["--json", "-"],
    ):
        assert (
            json.loads(wisp.cli("run", session, *words, input="\ufefffour\r\n").stdout)["sessionId"]
            == session
        )
    said = [text.strip() for role, text in wisp.history(session) if role == "user"]
    assert said == ["one", "- two things", "--three", "four"]


def test_an_open_silent_stdin_is_read_only_for_a_dash(wisp):
    silent, held_open = os.pipe()
    assert finish(launch(wisp, "run", "hello", stdin=silent)).stdout == "ok\n"
    refused(finish(launch(wisp, "run", "-", "--timeout", "0.1", stdin=silent)), 1, "timed out before")
    os.close(silent)
    os.close(held_open)


def test_piped_input_that_is_not_asked_for_is_named_and_left_in_the_pipe(wisp, proxy):
    proxy.script(hold := Hold())
    reader, writer = os.pipe()
    waiting = launch(wisp, "run", "Review this.", stdin=reader)
    hold.wait()
    os.write(writer, b"a slow diff")
    hold.release()
    assert "--file -" in finish(waiting).stderr
    assert finish(launch(wisp, "run", "Review this.", stdin=reader)).stderr.count("--file -") == 1
    os.close(writer)
    assert finish(launch(wisp, "run", "Review this.", "--file", "-", stdin=reader)).stderr == ""
    assert "a slow diff" in str(proxy.messages[-1])
    os.close(reader)


def test_continue_says_when_it_is_not_the_last_session_that_goes_on(wisp, proxy):
    first = json.loads(wisp.cli("run", "task", "--json").stdout)
    assert f"wisp run {first['sessionId']} " in wisp.cli("run", "--continue", "go on").stderr
    assert wisp.cli("run", "--continue", "go on").stderr == ""


def test_steer_joins_the_live_run_and_says_so(wisp, proxy):
    proxy.script(hold := Hold(call("fs_list")), "Both done.")
    live = wisp.run("first", session := wisp.session(), wait=False)
    hold.wait()
    steering = launch(wisp, "run", session, "and second", "--steer")
    eventually(lambda: wisp.get("/v1/runs", status="queued")["runs"])
    hold.release()
    done = finish(steering)
    assert (done.returncode, done.stdout) == (0, "Both done.\n")
    assert f"joined {live['runId']}" in done.stderr


def test_an_argument_that_is_not_utf8_is_replaced_with_a_note(wisp, proxy):
    assert "not UTF-8" in finish(launch(wisp, "run", b"caf\xe9")).stderr
    assert "caf\ufffd" in json.dumps(proxy.messages[-1], ensure_ascii=False)


@pytest.mark.parametrize("codec", ["cp1252", "utf-16-le"])
def test_a_prompt_on_stdin_that_is_not_text_is_refused(wisp, tmp_path, codec):
    (tmp_path / "log").write_bytes("café".encode(codec))
    with (tmp_path / "log").open() as log:
        refused(finish(launch(wisp, "run", "-", stdin=log)), 2, "not UTF-8")
    assert wisp.get("/v1/sessions")["sessions"] == []


def test_an_attached_file_that_is_not_utf8_arrives_as_text(wisp, proxy, tmp_path):
    (tmp_path / "fix.diff").write_bytes("+Zoë".encode("cp1252"))
    finish(launch(wisp, "run", "Review", "--file", str(tmp_path / "fix.diff")))
    assert "+Zo\\xeb\n[The file is not UTF-8." in proxy.messages[-1]["content"]


def test_files_are_attached_and_a_skill_takes_the_prompt_as_arguments(wisp, proxy, project):
    (project / "a b.txt").write_text("first file")
    (project / "c.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(20))
    assert wisp.cli("run", "--file", "a b.txt", "Compare", "--file", "c.png").returncode == 0
    assert "first file" in str(proxy.messages[-1]) and "data:image/png" in str(proxy.messages[-1])
    assert wisp.cli("run", "--file", "a b.txt").returncode == 0

    (skill := project / ".agents/skills/greet").mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\nname: greet\ndescription: Greets.\n---\nGreet $ARGUMENTS warmly.")
    assert wisp.cli("run", "--skill", "greet", "the team").returncode == 0
    assert "Greet the team warmly." in str(proxy.messages[-1])
    assert wisp.cli("run", "--skill", "greet").returncode == 0
    refused(wisp.cli("run", "--skill", "other"), 1, "wisp skills list")
    assert len(sessions(wisp)) == 4


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "no prompt"),
        ([" "], "no prompt"),
        (["what", "is", "this"], "in quotes"),
        (["hello", "-v"], "unrecognized argument: -v"),
        (["ses_1", "hello", "--continue"], "not both"),
        (["hello", "--file", "missing"], "missing: No such file"),
        (["hello", "--file", "/dev/zero"], "over 23 MiB"),
        (["--skill", "a", "--file", "b"], "cannot go with"),
        (["hello", "--detach", "--strict"], "does not wait"),
        (["hello", "--steer"], "needs the Session"),
        (["hello", "--key", ""], "must not be empty"),
        (["hello", "--timeout", "nan"], "seconds above 0"),
    ],
)
def test_a_line_that_cannot_be_acted_on_is_exit_2_before_any_runtime_is_sought(user, words, cause):
    done = user.cli("run", *words)
    assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr


def test_a_failed_run_is_exit_1_with_its_reason_and_json_has_the_outcome(wisp, proxy):
    proxy.default = error(402)
    refused(wisp.cli("run", "hello"), 1, "quota_exhausted")
    done = wisp.cli("run", "hello", "--json")
    assert (done.returncode, json.loads(done.stdout)["failure"]["reason"]) == (1, "quota_exhausted")
    refused(wisp.cli("run", "ses_unknown", "hello"), 1, "no such Session")


def test_a_refused_tool_comes_with_a_fix_that_works_and_strict_makes_it_exit_1(wisp, proxy, project):
    write = call("fs_write", path="note", content="text")
    proxy.script(write, "drafted", write, "drafted", write, "written")
    done = wisp.cli("run", "Write.")
    assert (done.returncode, done.stdout) == (0, "drafted\n")
    assert wisp.cli("run", "Write.", "--strict").returncode == 1
    assert wisp.cli(*shlex.split(done.stderr.partition("To allow it: wisp ")[2])).returncode == 0
    assert wisp.cli("run", "Write.", "--strict").returncode == 0
    assert (project / "note").read_text() == "text"


def test_warnings_and_a_cut_answer_are_reported_on_stderr(wisp, proxy, project):
    (skill := project / ".agents/skills/broken").mkdir(parents=True)
    (skill / "SKILL.md").write_bytes(b"caf\xe9")
    proxy.script(say("half", finish="length"))
    done = wisp.cli("run", "hello", "--strict")
    assert (done.returncode, done.stdout) == (1, "half\n")
    assert "broken" in done.stderr and "not whole" in done.stderr


def test_a_key_fired_twice_at_once_and_again_after_a_restart_is_one_run(wisp, proxy):
    proxy.script(hold := Hold("once"))
    fires = [launch(wisp, "run", "check", "--key", "job:1") for _ in range(2)]
    hold.wait().release()
    assert [finish(fire).stdout for fire in fires] == ["once\n"] * 2
    refused(wisp.cli("run", "another", "--key", "job:1"), 1, "job:1")
    assert wisp.restart().cli("run", "check", "--key", "job:1").stdout == "once\n"
    [session] = sessions(wisp)
    assert session["externalKey"] == f"wisp-run:{digest(f'{wisp.project}{chr(0)}job:1')}"
    wisp.cli("sessions", "delete", session["id"])
    refused(wisp.cli("run", "check", "--key", "job:1"), 1, "deleted")
    assert len(proxy.requests) == 1


def test_a_key_fired_after_a_failure_continues_the_turn(wisp, proxy):
    proxy.script(call("fs_list"), error(402), "done")
    assert [wisp.cli("run", "check", "--key", "k").returncode for _ in range(2)] == [1, 0]
    assert len(wisp.get("/v1/audit")["entries"]) == 1


def test_continue_keeps_the_folders_session_and_numbers_a_new_one_after_a_delete(wisp, proxy, tmp_path):
    (tmp_path / "link").symlink_to(wisp.project)
    key = f"wisp-cli:{digest(str(wisp.project))}"
    for expected in (key, f"{key}:2", f"{key}:3"):
        wisp.cli("run", "--continue", "first")
        wisp.cli("run", "--continue", "second", cwd=tmp_path / "link")
        assert [message["role"] for message in proxy.messages] == ["system", "user", "assistant", "user"]
        [session] = sessions(wisp)
        assert session["externalKey"] == expected
        wisp.request("DELETE", f"/v1/sessions/{session['id']}")


def test_detach_prints_the_id_of_a_run_that_goes_on(wisp, proxy):
    proxy.script(hold := Hold("later"))
    run_id = wisp.cli("run", "--detach", "hello").stdout.strip()
    hold.wait().release()
    assert wisp.outcome(run_id)["output"]["text"] == "later"


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGINT, "interrupted"), (signal.SIGALRM, "timed out")])
def test_an_interruption_cancels_the_run(wisp, proxy, number, cause):
    proxy.script(own := Hold())
    waiting = launch(wisp, "run", "hello", "--json")
    own.wait()
    waiting.send_signal(number)
    done = finish(waiting)
    assert (done.returncode, json.loads(done.stdout)["status"]) == (1, "cancelled") and cause in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGALRM])
@pytest.mark.parametrize("by_id", [False, True])
def test_an_interruption_of_a_queued_command_cancels_its_run_alone(wisp, proxy, number, by_id):
    proxy.script(hold := Hold())
    where = wisp.session() if by_id else "--continue"
    live = launch(wisp, "run", where, "first")
    hold.wait()
    queued = launch(wisp, "run", where, "second", "--json")
    eventually(lambda: wisp.get("/v1/runs", status="queued")["runs"])
    queued.send_signal(number)
    assert json.loads(finish(queued).stdout)["status"] == "cancelled"
    hold.release()
    assert finish(live).stdout == "held\n"


def test_a_key_that_was_bound_in_a_session_named_by_id_replays(wisp, proxy):
    """Homes hold such keys from earlier releases' `wisp run --key`."""
    proxy.script("once")
    session = wisp.session(externalKey=f"wisp-run:{digest(f'{wisp.project}{chr(0)}k')}")
    wisp.request("POST", f"/v1/sessions/{session}/runs", {"input": "check", "idempotencyKey": "k"})
    assert wisp.cli("run", "check", "--key", "k").stdout == "once\n"
    assert len(proxy.requests) == 1


def test_no_run_outlives_a_timeout_whenever_it_falls(wisp, proxy):
    proxy.default = Hold()
    for seconds in ("0.001", "0.004", "0.008", "0.016", "0.03", "0.3"):
        refused(wisp.cli("run", "hello", "--timeout", seconds), 1, "timed out")
    assert {run["status"] for run in wisp.everything("/v1/runs", "runs")} <= {"cancelled"}


def test_a_second_ctrl_c_leaves_a_runtime_that_does_not_answer(wisp, proxy):
    proxy.script(hold := Hold())
    waiting = launch(wisp, "run", "hello")
    hold.wait()
    wisp.process.send_signal(signal.SIGSTOP)
    eventually(lambda: waiting.send_signal(signal.SIGINT) or _ended(waiting))
    refused(finish(waiting), 1, "may go on")


def _ended(process):
    try:
        return process.wait(1) is not None
    except subprocess.TimeoutExpired:
        return False


@pytest.mark.parametrize(
    ("how", "code", "cause"), [(signal.SIGTERM, 1, "shutdown"), (signal.SIGKILL, 4, "no Runtime")]
)
def test_a_runtime_that_stops_under_a_run_is_reported(start, proxy, how, code, cause):
    wisp = start(shutdownDrainTimeoutMs=0)
    proxy.script(hold := Hold())
    waiting = launch(wisp, "run", "hello")
    hold.wait()
    wisp.stop(how)
    refused(finish(waiting), code, cause)


def test_no_command_passes_on_an_escape_sequence(wisp, proxy):
    proxy.default, proxy.models = ESCAPES, [{"id": ESCAPES}]
    session = wisp.session(title=ESCAPES)
    assert wisp.cli("run", session, "hello").stdout.startswith("a]0;titleb2Jcd\te\n")
    outcome = json.loads((done := wisp.cli("run", session, "hello", "--json")).stdout)
    assert outcome["output"]["text"].strip() == ESCAPES.strip()
    lines = (
        "sessions list",
        f"sessions show {session}",
        "runs show {runId}",
        "runs events {runId}",
        "models",
    )
    shown = [done.stdout, *(wisp.cli(*line.format(**outcome).split()).stdout for line in lines)]
    shown.append("".join(Terminal(wisp, "run", "hello").finish().screen))
    for text in shown:
        assert "title" in text and text.replace("\n", "").replace("\t", "").isprintable()


def test_a_terminal_gets_a_spinner_then_the_tool_calls_and_the_answer_as_it_arrives(wisp, proxy):
    step = calls(("fs_list", {}), ("fs_write", {"path": "a", "content": "b"}), text="Looking.")
    proxy.script(thinking := Hold(step), writing := Hold(" and the rest.", first="The start"))
    terminal = Terminal(wisp, "run", "hello")
    terminal.expect("working")
    thinking.release()
    terminal.expect("The start")
    writing.release()
    done = terminal.finish()
    assert done.returncode == 0
    assert done.screen[:7] == [
        "Looking.",
        "",
        "list .",
        "write a",
        "  refused",
        "",
        "The start and the rest.",
    ]
    assert done.screen[7].startswith("fs_write was refused")
    assert done.screen[8].startswith("To allow it: wisp permissions set")


def test_a_terminal_is_told_when_an_answer_starts_over(wisp, proxy):
    proxy.script(stream(chunk({"content": "Half"})), say("\n", "Whole.", "\n"))
    assert [*filter(None, Terminal(wisp, "run", "hello").finish().screen)][:3] == [
        "Half",
        "[that answer broke off]",
        "Whole.",
    ]


def test_a_terminal_gets_a_replayed_answer_whose_events_are_gone(wisp):
    wisp.cli("run", "hello", "--key", "k")
    assert Terminal(wisp.restart(), "run", "hello", "--key", "k").finish().screen[:2] == ["ok", ""]


def test_ctrl_c_at_a_terminal_ends_the_line_and_cancels(wisp, proxy):
    proxy.script(hold := Hold(first="Once upon"))
    terminal = Terminal(wisp, "run", "hello")
    terminal.expect("Once upon")
    terminal.process.send_signal(signal.SIGINT)
    done = terminal.finish()
    assert (done.returncode, done.screen[0]) == (1, "Once upon")
    assert done.screen[-2] == "wisp: interrupted; the Run was cancelled"
    assert hold.hung_up.wait(10)


def test_the_spinner_stays_out_of_a_piped_answer_and_is_wiped(wisp, proxy):
    proxy.script(hold := Hold())
    terminal = Terminal(wisp, "run", "hello", streams=["stderr"])
    terminal.expect("working")
    hold.release()
    done = terminal.finish()
    assert (done.stdout, done.screen) == ("held\n", [""])
