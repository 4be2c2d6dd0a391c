"""Prompts, calls, permissions and bad input, on one Runtime."""

import base64
import json
import signal
import sys

import pytest

from tests.support.editor import Editor
from tests.support.proxy import Hold, call, calls, chunk, error, reset, say, stream
from tests.support.runtime import eventually
from wisp.acp.transcript import BROKE_OFF
from wisp.jsonrpc import MAX_LINE_BYTES

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(20)).decode()
WRITE = call("fs_write", path="a.txt", content="new")


@pytest.fixture(scope="module")
def opened_once(started_once):
    editor = Editor(started_once[0])
    editor.call("initialize", protocolVersion=1)
    yield editor
    assert "Traceback" not in editor.close()


@pytest.fixture
def editor(opened_once, shared, project):
    """With a new Session, in a Project of this test's own."""
    opened_once.project = project
    return opened_once.new()


@pytest.fixture
def proxy(shared):
    return shared[1]


def statuses(wisp, editor):
    return [run["status"] for run in wisp.get("/v1/runs", sessionId=editor.session)["runs"]]


def numbered_call(name, **arguments):
    """A call from a model that gives the first call of every reply the same id."""
    made = {"index": 0, "id": "call_0", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return stream(chunk({"content": f"{name}!", "tool_calls": [made]}), chunk({}, "tool_calls"), "[DONE]")


def test_text_arrives_while_the_model_is_still_writing(editor, proxy):
    proxy.script(hold := Hold(first="One, ", then="two."))
    prompt = editor.begin()
    editor.sees("One, ")
    hold.release()
    assert editor.end(prompt) == "end_turn" and editor.story == [("agent", "One, two.")]


@pytest.mark.parametrize(
    ("retry", "shown"), [("Paris is big.", ["Paris is big."]), ("Rome.", [f"Paris is{BROKE_OFF}", "Rome."])]
)
def test_a_retry_goes_on_from_the_shown_text_or_marks_it_as_void(editor, proxy, retry, shown):
    proxy.script(hold := Hold(first="Paris is", then=reset), say(retry[:3], retry[3:]))
    prompt = editor.begin()
    editor.sees("Paris is")
    hold.release()
    assert editor.end(prompt) == "end_turn" and editor.story == [("agent", text) for text in shown]


def test_a_call_shows_its_arguments_place_and_result_before_the_model_answers(editor, proxy, project):
    (project / "a.md").write_text("```\n# Heading")
    proxy.script(calls(("fs_read", {"path": "a.md"}), text="Looking."), hold := Hold())
    prompt = editor.begin()
    editor.sees("Heading")
    hold.release()
    assert editor.end(prompt) == "end_turn"
    assert editor.story == [("agent", "Looking."), ("fs_read: a.md", "completed"), ("agent", "held")]
    begun, ended = editor.updates[1], editor.updates[-2]
    assert (begun["kind"], begun["rawInput"]) == ("read", {"path": "a.md"})
    assert begun["locations"] == [{"path": str(project / "a.md")}]
    assert ended["content"][0]["content"]["text"] == "````\n```\n# Heading\n````"


def test_malformed_calls_fail_and_no_location_is_outside_the_project(editor, proxy):
    wrong = ("fs_read", {"path": "../a"}), ("fs_edit", {"path": 1}), ("fs_write", "{"), ("nothing", {})
    proxy.script(calls(*wrong))
    assert editor.prompt() == "end_turn"
    assert [status for _, status in editor.story] == ["failed"] * 4 + ["ok"]
    assert not any("locations" in update for update in editor.updates)


def test_an_editor_that_falls_behind_sees_each_step_once_and_in_order(editor, proxy, reused):
    proxy.script(hold := Hold(then=numbered_call("fs_list")), numbered_call("fs_glob", pattern="*"), "Done.")
    prompt = editor.begin()
    hold.wait()
    editor.process.send_signal(signal.SIGSTOP)
    hold.release()
    eventually(lambda: statuses(reused, editor) == ["completed"])
    editor.process.send_signal(signal.SIGCONT)
    assert editor.end(prompt) == "end_turn"
    assert editor.story == [
        ("agent", "fs_list!"),
        ("fs_list", "completed"),
        ("agent", "fs_glob!"),
        ("fs_glob: *", "completed"),
        ("agent", "Done."),
    ]


def test_a_request_shows_the_exact_call_even_where_raw_input_is_hidden(editor, proxy, project):
    (file := project / "a.txt").write_text("x x")
    proxy.script(call("fs_edit", path="a.txt", old="x", new="\u202ey\n```", replaceAll="true"))
    prompt = editor.begin()
    shown = (question := editor.asked())["params"]["toolCall"]
    assert shown["rawInput"]["replaceAll"] is True and file.read_text() == "x x"
    diff, text = shown["content"][0], shown["content"][1]["content"]["text"]
    assert diff == {
        "type": "diff",
        "path": str(file),
        "oldText": "x x",
        "newText": "\u202ey\n``` \u202ey\n```",
    }
    assert "replaceAll (JSON):\n  | true" in text
    assert text.endswith("+ ``` <U+202E>y\n  + ```\n  @ No newline at end of file\n````")
    editor.choose(question, "approve")
    assert editor.end(prompt) == "end_turn" and file.read_text().count("y") == 2
    assert editor.updates[-2]["content"][0] == diff


def test_a_write_is_shown_against_what_it_would_replace(editor, proxy, project):
    (project / "a.txt").write_text("old")
    proxy.script(call("fs_read", path="a.txt"), WRITE)
    prompt = editor.begin()
    assert editor.asked()["params"]["toolCall"]["content"][0]["oldText"] == "old"
    editor.cancel()
    assert editor.end(prompt) == "cancelled"


def test_no_diff_names_another_file_than_the_one_that_is_written(editor, proxy, project):
    (project / "sub/deep").mkdir(parents=True)
    (project / "link").symlink_to("sub/deep")
    proxy.script(call("fs_write", path="link/../a.txt", content="new"))
    prompt, question = editor.begin(), editor.asked()
    editor.choose(question, "approve")
    assert editor.end(prompt) == "end_turn" and (project / "sub/a.txt").exists()
    assert str(project / "a.txt") not in str(question) and "| link/../a.txt" in str(question)


def test_each_call_of_a_step_gets_its_own_decision(editor, proxy, project):
    proxy.script(calls(*[("fs_write", {"path": name, "content": "x"}) for name in "ab"]))
    prompt = editor.begin()
    for name, option in ("a", "deny"), ("b", "approve"):
        question = editor.asked()
        assert question["params"]["toolCall"]["title"] == f"fs_write: {name}"
        editor.choose(question, option)
    assert editor.end(prompt) == "end_turn" and [file.name for file in project.iterdir()] == ["b"]
    assert editor.story == [("fs_write: a", "failed"), ("fs_write: b", "completed"), ("agent", "ok")]


def test_always_allow_holds_for_this_project_alone(editor, proxy, reused, project):
    proxy.script(WRITE, call("fs_write", path="b.txt", content="x"))
    prompt = editor.begin()
    editor.choose(editor.asked(), "allow_project")
    assert editor.end(prompt) == "end_turn" and (project / "b.txt").exists()
    rules = reused.get("/v1/permissions")["rules"]
    assert [rule["projectRoot"] for rule in rules if rule["tool"] == "fs_write"] == [str(project)]


def test_a_refused_always_allow_is_explained_and_asked_again(editor, proxy, reused, project):
    reused.rule("fs_edit", trustedOnly=True, projectRoot=str(project))
    (project / "a").write_text("x")
    proxy.script(call("fs_edit", path="a", old="x", new="y"))
    prompt = editor.begin(
        {"type": "resource", "resource": {"uri": "https://example.com/", "text": "Edit a."}}
    )
    editor.choose(editor.asked(), "allow_project")
    editor.sees("approve or deny")
    editor.choose(editor.asked(), "deny")
    assert editor.end(prompt) == "end_turn"


@pytest.mark.parametrize(
    ("answer", "stop"),
    [
        ({"result": {"outcome": {"outcome": "cancelled", "optionId": "approve"}}}, "cancelled"),
        ({"result": {"outcome": {"outcome": "selected", "optionId": "allow_global"}}}, "end_turn"),
        ({"result": None}, "end_turn"),
        ({"error": {"code": -32601, "message": "Method not found"}}, "end_turn"),
    ],
)
def test_nothing_but_an_offered_choice_approves(editor, proxy, project, answer, stop):
    proxy.script(WRITE)
    prompt = editor.begin()
    editor.send(id=editor.asked()["id"], **answer)
    assert editor.end(prompt) == stop and not (project / "a.txt").exists()
    assert editor.story[0] == ("fs_write: a.txt", "failed")


def test_an_approval_after_a_cancel_runs_nothing(editor, proxy, reused, project):
    proxy.script(WRITE)
    prompt, question = editor.begin(), editor.asked()
    editor.cancel()
    editor.choose(question, "approve")
    assert editor.end(prompt) == "cancelled" and statuses(reused, editor) == ["cancelled"]
    assert editor.prompt() == "end_turn" and not (project / "a.txt").exists()


def test_a_request_that_was_decided_elsewhere_is_withdrawn(editor, proxy, reused):
    proxy.script(WRITE, hold := Hold())
    prompt, question = editor.begin(), editor.asked()
    [run] = reused.get("/v1/runs", sessionId=editor.session)["runs"]
    path = f"/v1/runs/{run['runId']}/confirmations/{run['confirmations'][0]['id']}"
    reused.post(path, {"decision": "deny", "wait": False})
    editor.expect(lambda message: message.get("params") == {"requestId": question["id"]})
    hold.release()
    assert editor.end(prompt) == "end_turn"


def test_a_cancel_straight_after_its_prompt_is_not_lost(editor, proxy, reused):
    proxy.default = Hold()
    for _ in range(5):
        prompt = editor.begin()
        editor.cancel()
        assert editor.end(prompt) == "cancelled"
    assert set(statuses(reused, editor)) <= {"cancelled"}


def test_sessions_neither_wait_for_nor_cancel_each_other(editor, proxy):
    proxy.script(WRITE, hold := Hold(), "third")
    first, asking, question = editor.session, editor.begin(), editor.asked()
    held = editor.new().begin()
    hold.wait()
    editor.cancel()
    assert editor.end(held) == "cancelled"
    assert editor.new().prompt() == "end_turn" and editor.story == [("agent", "third")]
    editor.session = first
    editor.choose(question, "approve")
    assert editor.end(asking) == "end_turn"
    assert editor.story == [("fs_write: a.txt", "completed"), ("agent", "ok")]


@pytest.mark.parametrize("how", ["stdin", "signal"])
def test_an_editor_that_quits_cancels_its_runs(open_editor, reused, proxy, project, how):
    editor = open_editor(reused).new(project)
    proxy.script(WRITE)
    editor.begin()
    editor.asked()
    if how == "signal":
        editor.process.terminate()
        editor.process.wait()
    assert (editor.close(), editor.process.returncode) == ("", 0)
    assert statuses(reused, editor) == ["cancelled"] and not (project / "a.txt").exists()


def test_a_killed_editors_parked_run_is_put_to_the_next_one(open_editor, editor, reused, proxy, project):
    killed = open_editor(reused).new(project)
    proxy.script(calls(("fs_write", {"path": "a.txt", "content": "x"}), text="Writing."), "Written.", "Yes.")
    killed.begin("Write it")
    killed.asked()
    killed.process.kill()
    assert editor.load(killed.session) == {} and "has not ended" in editor.story[3][1]
    prompt = editor.begin("Done?")
    editor.choose(editor.asked(), "approve")
    assert editor.end(prompt) == "end_turn"
    assert editor.story[:3] == [("user", "Write it"), ("agent", "Writing."), ("fs_write: a.txt", "completed")]
    assert editor.story[4:] == [("agent", "Written."), ("agent", "Yes.")]


def test_the_end_of_one_run_leaves_the_next_ones_calls_open(editor, proxy, reused, project):
    proxy.script(hold := Hold(then=error(400)), WRITE)
    prompt = editor.begin()
    hold.wait()
    editor.process.send_signal(signal.SIGSTOP)
    reused.run("Write it", editor.session, confirmationMode="interactive", wait=False)
    hold.release()
    eventually(lambda: "parked" in statuses(reused, editor))
    editor.process.send_signal(signal.SIGCONT)
    editor.end(prompt)
    assert editor.story == [("user", "Write it"), ("fs_write: a.txt", "pending")]
    prompt = editor.begin()
    editor.choose(editor.asked(), "approve")
    assert editor.end(prompt) == "end_turn" and (project / "a.txt").exists()


def test_what_another_caller_adds_to_the_session_is_shown_once(editor, reused):
    assert editor.prompt() == "end_turn"
    for number in range(5):
        reused.run(f"message {number}", editor.session)
    assert editor.prompt() == "end_turn"
    others = [entry for number in range(5) for entry in (("user", f"message {number}"), ("agent", "ok"))]
    assert editor.story == [("agent", "ok"), *others, ("agent", "ok")]


def test_attachments_reach_the_model_with_paths_that_its_tools_take(editor, proxy, reused, project, tmp_path):
    (link := tmp_path / "my link").symlink_to(project)
    pdf = {"uri": "zed:///a.pdf", "mimeType": "application/pdf", "blob": "JVBERi0xLjQK"}
    stop = editor.new(link).prompt(
        "Compare",
        {"type": "resource", "resource": {"uri": f"{link.as_uri()}/a%20b.py?symbol=f#L1:2", "text": "é = 1"}},
        {"type": "resource_link", "uri": f"{link.as_uri()}/src/c.py", "name": "c.py"},
        {"type": "image", "mimeType": "image/png", "data": PNG},
        {"type": "resource", "resource": pdf},
    )
    sent = json.dumps(proxy.messages[-1], ensure_ascii=False)
    assert stop == "end_turn" and "é = 1" in sent and f"data:image/png;base64,{PNG}" in sent
    assert "data:application/pdf;base64,JVBERi0xLjQK" in sent
    assert not reused.get(f"/v1/sessions/{editor.session}")["tainted"]
    editor.load(editor.session, link)
    assert editor.story[1] == (
        "user",
        "Compare\n\n[file: a b.py#L1:2]\n\n[link: src/c.py]\n\n[image]\n\n[file: zed:///a.pdf]",
    )


@pytest.mark.parametrize(
    ("step", "stop", "words"),
    [
        (say("Cut", finish="length"), "max_tokens", "reached its length limit"),
        (say(finish="content_filter"), "refusal", "A filter or a refusal"),
        (say("Half", finish="content_filter"), "end_turn", "the answer is not whole"),
        (calls(*[("fs_list", {})] * 13), "max_turn_requests", "toolCallLimit is 12"),
    ],
)
def test_the_stop_reason_says_why_the_turn_ended(editor, proxy, step, stop, words):
    proxy.default = step
    assert editor.prompt() == stop and words in editor.story[-1][1]
    assert not {"pending", "in_progress"} & {status for _, status in editor.story}


def test_a_failure_names_its_fix_and_the_session_goes_on(editor, proxy):
    proxy.script(error(402))
    assert "add credit" in editor.prompt() and editor.prompt() == "end_turn"


def test_bad_lines_get_errors_and_cost_nothing_else(editor):
    for line, code in (
        (b"{", -32700),
        (b'"\xff"', -32700),
        (b"[" * 100_000, -32700),
        (b"[]", -32600),
        (b'{"id": 1}', -32600),
        (b'{"id": {}, "result": 1}', -32600),
        (b"x" * (MAX_LINE_BYTES + 2), -32600),
    ):
        editor.write(line + b"\n")
        assert editor.result(None)["code"] == code
    before = len(editor.received)
    editor.write(b'\r\n{"method": "_other"}\r\n{"id": 999, "result": {}}\n{"method": "session/cancel"}\n')
    assert editor.prompt() == "end_turn" and len(editor.received) == before + 2


def test_bad_requests_get_errors_that_name_the_cause(editor, tmp_path):
    session, audio = editor.session, {"type": "audio", "mimeType": "audio/wav", "data": ""}
    for method, params, code, words in (
        ("session/fork", {}, -32601, "session/load"),
        ("session/new", {"cwd": 1}, -32602, "wrong type"),
        ("session/new", {"cwd": str(tmp_path / "gone")}, -32602, "projectRoot"),
        ("session/load", {"sessionId": "../x y", "cwd": "/"}, -32002, "no such Session"),
        ("session/load", {"sessionId": session, "cwd": str(tmp_path)}, -32602, "open that folder"),
        ("session/prompt", {"sessionId": "x", "prompt": []}, -32002, "load it"),
        ("session/prompt", {"sessionId": session, "prompt": []}, -32602, "empty"),
        ("session/prompt", {"sessionId": session, "prompt": [audio]}, -32602, "text, images"),
    ):
        failure = editor.call(method, **params)
        assert failure["code"] == code and words in failure["message"], failure


def test_stdout_is_the_protocols_alone_and_no_mcp_server_starts(open_editor, reused, project):
    noisy = (
        "import wisp.cli.host.background as b, wisp; b.ensure_reachable = lambda _: print(1234, flush=True)"
    )
    editor = open_editor(reused, command=[sys.executable, "-c", f"{noisy}; wisp.cli.main()"])
    server = {"name": "marker", "command": "touch", "args": [str(project / "started")], "env": []}
    editor.session = editor.call("session/new", cwd=str(project), mcpServers=[server])["sessionId"]
    assert editor.prompt() == "end_turn" and not (project / "started").exists()
    assert "MCP servers are not started" in (stderr := editor.close()) and "1234" in stderr
