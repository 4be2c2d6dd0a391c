"""No Session stays refused."""

import json

import pytest

from tests.support.mcp import scripted
from tests.support.proxy import call, calls, error, on_every_api, say

WITHHELD = [{"code": "history_withheld", "name": "turns"}]


def filtering(word, status=400):
    return lambda exchange: exchange.play(error(status) if word in json.dumps(exchange.body) else "fine")


def asked(request):
    return [m["content"].rpartition("\n")[2] for m in request["messages"] if m["role"] == "user"]


@pytest.mark.parametrize("status", [400, 403])
def test_a_run_tries_all_history_then_what_last_worked_then_none(wisp, proxy, status):
    def tries(text):
        proxy.requests.clear()
        return wisp.run(text, session)["warnings"], list(map(asked, proxy.requests))

    proxy.script("zanzibar")
    wisp.run("a", session := wisp.session())
    proxy.default = filtering("zanzibar", status)
    assert tries("b") == (WITHHELD, [["a", "b"], ["b"]])
    wisp.restart()
    proxy.script(proxy.default, "zanzibar again")
    assert tries("c") == (WITHHELD, [["a", "b", "c"], ["b", "c"]])
    assert tries("d") == (WITHHELD, [["a", "b", "c", "d"], ["b", "c", "d"], ["d"]])
    proxy.default = "ok"
    assert tries("e") == ([], [["a", "b", "c", "d", "e"]])
    assert len(wisp.history(session)) == 10


def test_a_refused_message_fails_without_moving_the_point_that_last_worked(wisp, proxy):
    proxy.script("zanzibar")
    wisp.run("a", session := wisp.session())
    proxy.default = filtering("zanzibar")
    wisp.run("b", session)
    outcome = wisp.run("zanzibar", session)
    assert (outcome["failure"]["reason"], outcome["warnings"]) == ("internal", [])
    wisp.run("c", session)
    assert asked(proxy.requests[-1]) == ["b", "c"]


def test_a_refused_summary_is_withheld_and_kept(start, proxy):
    wisp = start(contextWindowTokens=4000)
    session, proxy.default = wisp.session(), "zanzibar"
    while "wisp:summary" not in json.dumps(proxy.requests):
        wisp.run("word " * 300, session)
    proxy.default = filtering("zanzibar")
    assert wisp.run("b", session)["warnings"] == WITHHELD
    proxy.default = "ok"
    wisp.run("c", session)
    assert "wisp:summary" in proxy.messages[1]["content"]


def test_a_continued_turn_keeps_the_calls_that_it_has_made(wisp, proxy):
    proxy.script("zanzibar", call("fs_list"), error(402), "in between")
    wisp.run("a", session := wisp.session())
    wisp.run("b", session, idempotencyKey="k")
    wisp.run("c", session)
    proxy.default = filtering("zanzibar")
    assert wisp.run("b", session, idempotencyKey="k")["status"] == "completed"
    assert len(proxy.results) == 1 and asked(proxy.requests[-1])[0] == "b"


@pytest.mark.parametrize("step", [error(500), error(404, "The model `x` does not exist")])
def test_an_outage_or_a_wrong_model_costs_no_history(start, proxy, step):
    wisp = start(llmMaxRetries=0)
    wisp.run("a", session := wisp.session())
    proxy.script(step)
    assert wisp.run("b", session)["status"] == "failed"


@pytest.mark.parametrize(
    ("message", "others_stay"),
    [
        ("Invalid schema for function 'mcp__demo__echo'", True),
        ("tools.{}.custom.input_schema: JSON schema is invalid", True),
        ("GenerateContentRequest.tools[0].function_declarations[{}].parameters: unknown name", True),
        ("failed to parse grammar", False),
    ],
)
def test_a_connectors_tool_whose_schema_is_refused_is_left_out(wisp, proxy, tmp_path, message, others_stay):
    def step(exchange):
        refused = "mcp__demo__echo" in proxy.offered
        exchange.play(
            error(400, message.format(proxy.offered.index("mcp__demo__echo"))) if refused else "fine"
        )

    wisp.post("/v1/connectors", scripted(tmp_path, projects=[str(wisp.project)]))
    proxy.default = step
    outcome = wisp.run()
    assert (outcome["status"], outcome["warnings"]) == (
        "completed",
        [{"code": "tools_omitted", "name": "demo"}],
    )
    assert "fs_read" in proxy.offered and ("mcp__demo__whoami" in proxy.offered) == others_stay


@on_every_api
def test_a_filter_that_answers_with_status_200_does_not_keep_a_session_refused(wisp, proxy, project):
    def model(exchange):
        exchange.play(say(finish="content_filter") if "zanzibar" in json.dumps(exchange.body) else "fine")

    (project / "a").write_text("zanzibar")
    proxy.script(call("fs_read", path="a"))
    proxy.default = model
    session = wisp.session()
    assert wisp.run("read", session)["output"] == {"text": "", "truncated": True}
    outcome = wisp.run("hi", session)
    assert (outcome["output"]["text"], outcome["warnings"][0]["code"]) == ("fine", "history_withheld")


def test_a_filtered_summary_is_not_taken_for_one(start, proxy):
    wisp = start(contextWindowTokens=4000)
    refusal = say("I cannot.", finish="content_filter")
    proxy.default = lambda exchange: exchange.play("An answer." if proxy.offered else refusal)
    session = wisp.session()
    while "run.compacted" not in wisp.log:
        wisp.run("word " * 300, session)
    assert "An answer." in proxy.messages[1]["content"] and "I cannot." not in json.dumps(proxy.messages)


def test_a_summary_of_the_part_that_was_accepted_does_not_replace_the_sessions(start, proxy):
    wisp = start(contextWindowTokens=4000)
    session, proxy.default = wisp.session(), "zanzibar"
    while "wisp:summary" not in json.dumps(proxy.requests):
        wisp.run("word " * 300, session)
    proxy.default = filtering("zanzibar")
    for _ in range(8):
        assert wisp.run("word " * 300, session)["warnings"][-1:] == WITHHELD
    assert "wisp:summary" in proxy.messages[1]["content"]


PNG = b"\x89PNG\r\n\x1a\n" + bytes(40)


def shows_an_image(body):
    return "iVBORw0KGgo" in json.dumps(body)


@on_every_api
def test_a_tools_image_is_shown_again_later_and_a_model_that_refuses_it_is_told(wisp, proxy, project):
    (project / "a.png").write_bytes(PNG)
    proxy.script(calls(("fs_read", {"path": "a.png"}), ("fs_list", {})))
    session = wisp.session()
    assert wisp.run("look", session)["warnings"] == [] and shows_an_image(proxy.bodies[-1])
    wisp.restart().run("again", session)
    assert shows_an_image(proxy.bodies[-1])

    proxy.default = lambda exchange: exchange.play(error(400) if shows_an_image(exchange.raw) else "fine")
    proxy.script(call("fs_read", path="a.png"))
    outcome = wisp.run()
    assert (outcome["output"]["text"], outcome["warnings"][0]["name"]) == ("fine", "attachments")
    assert "cannot be shown" in proxy.results[0]


def test_mistral_gets_a_reply_between_a_result_and_its_image(wisp, proxy, project):
    (project / "a.png").write_bytes(PNG)
    proxy.script(call("fs_read", path="a.png"), error(400, "Unexpected role 'user' after role 'tool'"))
    assert wisp.run()["warnings"] == [] and shows_an_image(proxy.bodies[-1])
    assert [message["role"] for message in proxy.messages[-3:]] == ["tool", "assistant", "user"]
