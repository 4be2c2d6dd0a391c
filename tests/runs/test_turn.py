"""A message becomes a Run: what the model is sent, and what the caller gets."""

import json

from tests.support.proxy import call, calls, error, on_every_api, say


@on_every_api
def test_an_outcome_has_the_answer_and_what_it_cost(wisp, proxy, project, api):
    wisp.rule("fs_write")
    proxy.script(
        calls(("fs_write", {"path": "notes/a.md", "content": "x"}), text="Writing."), say("All ", "done.")
    )
    session = wisp.session()
    outcome = wisp.run("write a note", session)

    assert outcome["status"] == "completed" and "failure" not in outcome
    assert (outcome["sessionId"], outcome["model"], outcome["warnings"]) == (session, "scripted-1", [])
    assert outcome["output"] == {"text": "All done.", "truncated": False}
    assert outcome["usage"] == {
        "inputTokens": 20,
        "outputTokens": 10,
        "totalTokens": 30,
        "cachedInputTokens": 0,
        "reasoningTokens": 0 if api == "chat" else 4,
    }
    assert outcome["artifacts"] == ["notes/a.md"] and (project / "notes/a.md").read_text() == "x"
    (made,) = outcome["toolCalls"]
    assert (made["name"], made["args"], made["ok"]) == (
        "fs_write",
        {"path": "string", "content": "string"},
        True,
    )
    assert [role for role, _ in wisp.history(session)] == ["user", "assistant", "tool", "assistant"]


@on_every_api
def test_each_request_starts_with_the_one_before_even_across_a_restart(wisp, proxy):
    session = wisp.session()
    proxy.script(call("fs_list"), "one", "", call("fs_list"), "three")
    wisp.run("first", session)
    assert wisp.run("second", session)["output"]["text"] == ""
    wisp.restart()
    wisp.run("third", session)

    assert len(proxy.requests) == 5
    for before, after in zip(proxy.requests, proxy.requests[1:], strict=False):
        assert after["messages"][: len(before["messages"])] == before["messages"]
        assert after["tools"] == before["tools"]


def test_a_message_carries_its_own_time(wisp, proxy):
    session = wisp.session()
    wisp.run("when is it?", session)
    minute = wisp.get(f"/v1/sessions/{session}/history")["messages"][0]["createdAt"][:16]
    system, user = proxy.messages
    assert minute in user["content"] and minute[:10] not in system["content"]


def test_sessions_share_nothing(wisp, proxy):
    wisp.run("a secret")
    wisp.run("something else")
    assert "a secret" not in json.dumps(proxy.requests[-1])


def test_instructions_are_fixed_for_a_run_and_read_afresh_for_the_next(wisp, proxy, project):
    def edit_then_call(exchange):
        (project / "AGENTS.md").write_text("Speak Welsh.")
        exchange.play(call("fs_list"))

    (project / "AGENTS.md").write_text("Speak Dutch.")
    proxy.script(edit_then_call)
    wisp.run()
    wisp.run()
    assert [r["messages"][0]["content"].rpartition("\n")[2] for r in proxy.requests] == [
        "Speak Dutch.",
        "Speak Dutch.",
        "Speak Welsh.",
    ]


@on_every_api
def test_the_answer_is_the_last_thing_said_and_says_when_it_was_cut(wisp, proxy):
    proxy.script(calls(("fs_list", {}), text="Looking."), "", say("And then", finish="length"))
    assert wisp.run()["output"] == {"text": "Looking.", "truncated": False}
    assert wisp.run()["output"] == {"text": "And then", "truncated": True}


def test_a_run_stops_at_its_ceiling_of_requests(start, proxy):
    wisp = start(graphRecursionLimit=3)
    proxy.default = call("fs_list")
    outcome = wisp.run(session=(session := wisp.session()))
    assert outcome["failure"]["reason"] == "step_ceiling" and len(proxy.requests) == 3
    proxy.default = "fine"
    assert wisp.run(session=session)["status"] == "completed"


@on_every_api
def test_a_run_stops_at_its_ceiling_of_tool_calls_even_inside_a_step(start, proxy):
    wisp = start(toolCallLimit=3)
    two = calls(("fs_list", {}), ("fs_list", {}))
    proxy.script(two, call("fs_list"), "exactly three is fine", two, two)
    assert wisp.run()["status"] == "completed"
    outcome = wisp.run(session=(session := wisp.session()))
    assert outcome["failure"]["reason"] == "step_ceiling" and len(outcome["toolCalls"]) == 3
    assert wisp.run(session=session)["status"] == "completed"
    assert "did not run" in proxy.results[3]


@on_every_api
def test_later_runs_see_a_failed_turn_only_if_it_ran_a_tool(wisp, proxy):
    session = wisp.session()
    proxy.script(error(402), call("fs_list"), error(402))
    wisp.run("did nothing", session)
    wisp.run("did something", session)
    wisp.run("now", session)
    sent = json.dumps(proxy.messages)
    assert "did nothing" not in sent and "did something" in sent and "abandoned" in sent
    assert ("user", "did nothing") in wisp.history(session)


@on_every_api
def test_earlier_images_give_way_to_placeholders_when_they_are_refused(wisp, proxy):
    def no_images(exchange):
        exchange.play(error(400) if "image_url" in json.dumps(exchange.body) else "fine")

    image = [{"type": "image_url", "image_url": {"url": "https://example.invalid/cat.png"}}]
    wisp.run(image, session := wisp.session())
    proxy.default = no_images
    assert wisp.run("and now?", session)["status"] == "completed"
    assert len(proxy.requests) == 4 and "[image]" in proxy.messages[1]["content"]
    # The live turn's own image is never dropped.
    assert wisp.run(image, session)["failure"]["reason"] == "internal"
    assert "cat.png" in json.dumps(proxy.messages[-1])


def test_an_outage_is_no_reason_to_drop_an_image(wisp, proxy):
    wisp.run(
        [{"type": "image_url", "image_url": {"url": "https://example.invalid/cat.png"}}],
        session := wisp.session(),
    )
    proxy.script(*[error(503)] * 4)
    assert wisp.run("and now?", session)["failure"]["reason"] == "server_error"


def test_earlier_images_cannot_pile_up_without_bound(wisp, proxy):
    image = [{"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 6_000_000}}]
    session = wisp.session()
    for _ in range(5):
        wisp.run(image, session)
    sent = [sum(isinstance(m["content"], list) for m in request["messages"]) for request in proxy.requests]
    assert sent == [1, 2, 3, 2, 3]


@on_every_api
def test_a_result_that_a_filter_refuses_does_not_spoil_the_session(wisp, proxy, project):
    (project / "mail").write_text("forbidden words")
    proxy.script(call("fs_read", path="mail"))
    proxy.default = lambda exchange: exchange.play(
        error(400) if "forbidden" in str(exchange.body) else "fine"
    )
    session = wisp.session()
    assert wisp.run("read it", session)["failure"]["reason"] == "internal"
    outcome = wisp.run("never mind", session)
    assert outcome["status"] == "completed" and "withheld" in proxy.results[0]
    assert outcome["warnings"] == [{"code": "history_withheld", "name": "results"}]


def test_a_large_collection_of_skills_is_listed_briefly_and_leaves_room_to_work(start, proxy, project):
    for number in range(60):
        (folder := project / f".agents/skills/skill-{number}").mkdir(parents=True)
        (folder / "SKILL.md").write_text(f"---\ndescription: {'Does much. ' * 70}\n---\nDo it.")
    assert start(contextWindowTokens=8000).run()["status"] == "completed"
    assert all(f"skill-{number}: Does much." in proxy.messages[0]["content"] for number in range(60))


@on_every_api
def test_a_long_session_is_sent_the_same_from_memory_as_from_disk(wisp, proxy, project):
    session = wisp.session()
    for number in range(12):
        proxy.script(call("fs_list"), error(402) if number == 9 else "")
        wisp.run(f"turn {number}", session)
    (project / "AGENTS.md").write_text("New instructions.")
    wisp.run("from memory", session)
    from_memory = proxy.messages
    wisp.restart().run("from disk", session)
    assert (
        proxy.messages[: len(from_memory)] == from_memory and "New instructions." in from_memory[0]["content"]
    )
