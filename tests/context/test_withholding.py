"""No Session stays refused."""

import json
import re

import pytest

from tests.support.mcp import scripted
from tests.support.proxy import call, calls, error, on_every_api, say, stream

WITHHELD = [{"code": "history_withheld", "name": "turns"}]


def filtering(word, status=400, then="fine"):
    refusal = error(status, "Your input was flagged.")
    return lambda exchange: exchange.play(refusal if word in json.dumps(exchange.body) else then)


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


def page(status):
    return lambda exchange: exchange.answer(status, b"<html>Blocked by our content filter.</html>")


@pytest.mark.parametrize(
    "step",
    [
        *map(error, (403, 404, 409, 429, 500, 529)),
        page(403),
        error(404, "The model `x` does not exist"),
        error(400, "This organization has been disabled."),
        error(400, "Parsing failed.", "output_parse_failed"),
        error(422, "Over the budget.", "budget_exceeded"),
        stream({"error": {"type": "overloaded_error"}}),
    ],
    ids=range(12),
)
def test_an_error_that_is_not_about_the_conversation_costs_none_of_it(shared, step):
    wisp, proxy = shared
    wisp.run(images(1), session := wisp.session())
    proxy.default = step
    outcome = wisp.run("b", session)
    assert (outcome["status"], outcome["warnings"]) == ("failed", [])
    assert all(shown(request) == [0] for request in proxy.requests)


@pytest.mark.parametrize("status", [400, 422])
def test_an_unexplained_refusal_costs_history_only_when_it_comes_twice(shared, status):
    wisp, proxy = shared
    wisp.run("a", session := wisp.session())
    proxy.script(error(status), "fine", error(status), error(status))
    assert wisp.run("b", session)["warnings"] == []
    assert wisp.run("c", session)["warnings"] == WITHHELD
    assert ["".join(asked(request)) for request in proxy.requests] == ["a", "ab", "ab", "abc", "abc", "c"]


WRITE = ("fs_write", {"path": "prod.cfg", "content": "new"})


@pytest.fixture
def refused(start, proxy):
    """A Runtime, and a Session whose first turn the provider now refuses."""
    wisp = start(confirmationModes=["policy", "interactive"])
    wisp.rule("fs_write")
    wisp.run("Never touch prod.cfg in zanzibar.", session := wisp.session())
    proxy.default = filtering("zanzibar")
    return wisp, session


def test_without_its_history_the_model_is_told_so_and_may_read_but_not_write(refused, proxy, project):
    wisp, session = refused
    proxy.script(proxy.default, calls(WRITE, ("fs_list", {})))
    outcome = wisp.run("Tidy up.", session)
    assert [each["ok"] for each in outcome["toolCalls"]] == [False, True]
    assert not (project / "prod.cfg").exists()
    assert "is withheld" in proxy.messages[0]["content"]
    assert "withheld from you" in proxy.results[0]


def test_a_write_that_was_made_without_history_stays_refused_over_a_park_and_a_restart(
    refused, proxy, project
):
    wisp, session = refused
    wisp.rule("fs_list", "ask")
    proxy.script(proxy.default, calls(("fs_list", {}), WRITE))
    parked = wisp.run("Tidy up.", session, confirmationMode="interactive")
    [asked_for] = parked["confirmations"]
    proxy.default = "ok"
    path = f"/v1/runs/{parked['runId']}/confirmations/{asked_for['id']}"
    assert wisp.restart().post(path, {"decision": "approve"})["status"] == "completed"
    assert not (project / "prod.cfg").exists()


def test_a_retry_by_key_acts_once_the_whole_history_is_taken(refused, proxy, project):
    wisp, session = refused
    proxy.script(proxy.default, calls(WRITE), error(402), calls(WRITE), "done")
    wisp.run("Tidy up.", session, idempotencyKey="k")
    outcome = wisp.run("Tidy up.", session, idempotencyKey="k")
    assert [each["ok"] for each in outcome["toolCalls"]] == [False, True]
    assert "zanzibar" in json.dumps(proxy.messages)


def test_without_an_abandoned_turns_results_nothing_is_written(wisp, proxy, project):
    wisp.rule("fs_write")
    (project / "mail").write_text("zanzibar")
    proxy.script(call("fs_read", path="mail"))
    proxy.default = filtering("zanzibar")
    wisp.run("Read it.", session := wisp.session())
    proxy.script(proxy.default, calls(WRITE))
    assert wisp.run("Go on.", session)["warnings"] == [{"code": "history_withheld", "name": "results"}]
    assert not (project / "prod.cfg").exists()


@pytest.mark.parametrize("refusal", [error(400), say(finish="content_filter")], ids=["400", "filtered"])
def test_an_excerpt_in_place_of_a_refused_summary_is_not_enough_to_act_on(start, proxy, project, refusal):
    wisp = start(contextWindowTokens=4000)
    wisp.rule("fs_write")
    session = wisp.session()
    proxy.default = lambda exchange: exchange.play("ok" if proxy.offered else refusal)
    while all("tools" in request for request in proxy.requests):
        wisp.run("word " * 300, session)
    steps = iter([calls(WRITE), "ok"])
    proxy.default = lambda exchange: exchange.play(next(steps) if proxy.offered else refusal)
    assert WITHHELD[0] in wisp.run("Tidy up.", session)["warnings"]
    assert not (project / "prod.cfg").exists()


SAFETY_STOP = {
    "type": "invalid_request_error",
    "code": "misalignment_policy_violation",
    "message": "Blocked.",
}


@pytest.mark.parametrize("api", ["responses"])
@pytest.mark.parametrize(
    "stop",
    [
        lambda exchange: exchange.answer(403, {"error": SAFETY_STOP}),
        stream({"type": "response.failed", "response": {"status": "failed", "error": SAFETY_STOP}}),
    ],
    ids=["403", "stream"],
)
def test_a_safety_stop_fails_the_run_at_once_and_its_key_does_not_continue_it(wisp, proxy, stop):
    wisp.run("a", session := wisp.session())
    proxy.script(call("fs_list"), stop)
    outcome = wisp.run("b", session, idempotencyKey="k")
    assert outcome["failure"]["reason"] == "not_entitled"
    assert wisp.restart().run("b", session, idempotencyKey="k") == outcome
    assert wisp.post(f"/v1/runs/{outcome['runId']}/retry", {}) == outcome
    assert len(proxy.requests) == 3


def images(count, first=0):
    urls = (f"https://example.invalid/{number}.png" for number in range(first, first + count))
    return [{"type": "image_url", "image_url": {"url": url}} for url in urls]


def shown(request):
    return [*map(int, re.findall(r"invalid/(\d+)\.png", json.dumps(request)))]


@pytest.mark.parametrize(
    ("most", "refusal", "kept"),
    [
        (3, error(400, "Too many images provided. This model supports up to 3 images"), range(18, 21)),
        (20, error(400, "image dimensions exceed max allowed size for many-image requests"), range(10, 21)),
        (8, error(413), range(15, 21)),
    ],
    ids=["Groq", "Anthropic", "too large"],
)
def test_the_oldest_images_go_first(shared, most, refusal, kept):
    wisp, proxy = shared
    session = wisp.session()
    for first in range(0, 20, 4):
        wisp.run(images(4, first), session)
    proxy.default = lambda exchange: exchange.play(refusal if len(shown(exchange.body)) > most else "fine")
    outcome = wisp.run(images(1, 20), session)
    assert outcome["warnings"] == [{"code": "history_withheld", "name": "attachments"}]
    assert shown(proxy.requests[-1]) == [*kept]


def test_one_steps_images_are_bounded_and_the_model_is_told_which_it_lacks(wisp, proxy, project):
    (project / "a.png").write_bytes(PNG + bytes(3_500_000))
    proxy.script(calls(*[("fs_read", {"path": "a.png"})] * 6))
    wisp.run()
    assert json.dumps(proxy.bodies[-1]).count("iVBORw0KGgo") == 3
    assert ["made way" in result for result in proxy.results] == [True] * 3 + [False] * 3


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
