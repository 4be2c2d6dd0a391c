"""What differs between the three APIs, seen from a proxy that is as strict as their providers."""

import base64
import json
import random
from itertools import pairwise, permutations

import pytest

from tests.support.api_messages import OMITTED, REDACTED
from tests.support.dialect import THINK, THOUGHT
from tests.support.proxy import DIALECTS, Hold, call, calls, error, on_every_api, reply, reset, say

LIST = ("fs_list", {})
PNG = "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n\0\0").decode()
PDF = "data:application/pdf;base64," + base64.b64encode(b"%PDF-1.4\n\xff\xfe").decode()
ATTACHMENTS = [
    {"type": "image_url", "image_url": {"url": PNG}},
    {"type": "image_url", "image_url": {"url": "https://example.invalid/cat.png"}},
    {"type": "file", "file": {"filename": "report.pdf", "file_data": PDF}},
]
CLAUDE = "anthropic/claude-scripted"

on_the_reasoning_apis = pytest.mark.parametrize("api", ["responses", "messages"])
on_messages = pytest.mark.parametrize("api", ["messages"])
wherever_thinking_is_bound = pytest.mark.parametrize(
    ("api", "model"), [("messages", "scripted"), ("chat", CLAUDE)], ids=["messages", "openrouter"]
)


def answer(wisp, *args, **fields):
    outcome = wisp.run(*args, **fields)
    assert (outcome["status"], outcome["warnings"]) == ("completed", []), outcome
    return outcome["output"]["text"]


def kinds(proxy):
    """The type of each item or block that the model's side has in the last request."""
    body = proxy.bodies[-1]
    if proxy.api == "responses":
        made = [item for item in body["input"] if item.get("role") != "user" and "output" not in item]
        return [item.get("type", "message") for item in made]
    return [block["type"] for m in body["messages"] if m["role"] == "assistant" for block in m["content"]]


# Attachments.


@on_every_api
def test_images_and_pdfs_arrive_whole_in_their_place_and_stay_for_the_next_run(wisp, proxy):
    blocks = [{"type": "text", "text": "before"}, *ATTACHMENTS, {"type": "text", "text": "after"}]
    answer(wisp, blocks, session := wisp.session())
    sent = proxy.messages[1]["content"]
    assert [part for part in sent if part["type"] != "text"] == ATTACHMENTS
    assert "before" in json.dumps(sent[: sent.index(ATTACHMENTS[0])]) and "after" in sent[-1]["text"]
    answer(wisp.restart(), "and again", session)
    assert proxy.messages[1]["content"] == sent


@on_every_api
def test_an_attachment_needs_no_words_beside_it(wisp):
    for attachment in ATTACHMENTS:
        answer(wisp, [{"type": "text", "text": " "}, attachment])


# Reasoning. The proxy itself refuses any that is altered, misplaced or another model's.


@pytest.mark.parametrize(
    ("api", "second", "expected"),
    [
        ("responses", THINK, "reasoning message reasoning function_call function_call reasoning message"),
        ("messages", THINK, "thinking text thinking tool_use tool_use thinking text"),
        ("messages", REDACTED, "thinking text redacted_thinking tool_use tool_use thinking text"),
        ("messages", OMITTED, "thinking text thinking tool_use tool_use thinking text"),
    ],
    ids=["responses", "messages", "redacted", "omitted"],
)
def test_reasoning_goes_back_whole_and_in_order_even_after_a_restart(wisp, proxy, second, expected):
    proxy.script(reply(THINK, "Looking.", second, LIST, LIST), "done")
    answer(wisp, "look", session := wisp.session())
    assert kinds(proxy) == expected.split()[:5]
    answer(wisp.restart(), "again", session)
    assert kinds(proxy) == expected.split()
    assert not THOUGHT.search(json.dumps(wisp.history(session)) + wisp.log)


@on_the_reasoning_apis
def test_text_on_both_sides_of_a_call_keeps_its_place(wisp, proxy):
    proxy.script(reply(THINK, "One.", LIST, THINK, "Two.", LIST))
    answer(wisp)
    assert len(proxy.thoughts) == 2 and kinds(proxy)[:3] == kinds(proxy)[3:]


ODD_REPLIES = {
    "only reasoning": [reply(THINK)],
    "cut off while reasoning": [reply(THINK, finish="length")],
    "reasoning last": [reply(THINK, "Well.", THINK, finish="length")],
    "reasoning twice": [reply(THINK, THINK, LIST)],
    "blank text": [say("\n\n")],
    "blank text before a call": [calls(LIST, text="\n\n")],
    "broken arguments": [calls(("fs_list", '{"path": '))],
    "a call cut off": [reply(THINK, ("fs_list", '{"path": '), finish="length")],
    "a malformed name": [calls(("no such.tool", {}))],
    "a call written as text": [say('<tool_call>{"name": "fs_list", "arguments": {}}</tool_call>')],
    "a refusal": [say("I will n", finish="content_filter")],
    "a broken stream": [reset],
}


@on_the_reasoning_apis
def test_no_odd_reply_gets_a_later_request_refused(wisp, proxy):
    for name, steps in ODD_REPLIES.items():
        proxy.script(*steps)
        assert wisp.run("one", session := wisp.session())["status"] == "completed", name
        assert [answer(wisp, text, session) for text in ("two", "three")] == ["ok", "ok"], name
        assert proxy.thoughts and not proxy.refusals, name


@on_messages
def test_thinking_that_followed_blank_text_does_not_go_back_without_it(wisp, proxy):
    proxy.script(reply(THINK, "\n", THINK, LIST))
    answer(wisp)
    assert not proxy.refusals


@on_the_reasoning_apis
def test_a_run_that_is_cancelled_in_mid_answer_leaves_nothing_half_signed(wisp, proxy):
    proxy.script(call("fs_list"), hold := Hold(first="So far"))
    run = wisp.run("one", session := wisp.session(), wait=False)
    hold.wait()
    wisp.post(f"/v1/sessions/{session}/cancel")
    assert wisp.outcome(run["runId"])["status"] == "cancelled"
    assert answer(wisp, "two", session) == "ok" and len(proxy.thoughts) == 1


@on_every_api
@pytest.mark.parametrize(
    ("finish", "code"), [("length", "answer_cut"), ("content_filter", "answer_filtered")]
)
def test_an_answer_that_is_not_whole_says_so(wisp, proxy, finish, code):
    proxy.script(say("Part", finish=finish))
    outcome = wisp.run()
    assert outcome["output"] == {"text": "Part", "truncated": True}
    assert [warning["code"] for warning in outcome["warnings"]] == [code]


@on_every_api
def test_reasoning_goes_to_the_model_that_made_it_and_to_no_other(wisp, proxy):
    session, proxy.default = wisp.session(), reply(THINK, "done")
    proxy.script(reply(THINK, LIST))
    answer(wisp, "one", session, modelPreference="first")
    own = proxy.thoughts
    answer(wisp, "two", session, modelPreference="second")
    assert len(own) == 1 and not proxy.thoughts and len(proxy.results) == 1
    answer(wisp, "three", session, modelPreference="first")
    assert len(proxy.thoughts) == 2 and proxy.thoughts[:1] == own


@pytest.mark.parametrize("model", ["the same", "another"])
def test_a_session_keeps_its_history_and_sheds_its_reasoning_from_each_api_to_each_other(wisp, proxy, model):
    route = ["chat", "responses", "messages", "chat", "messages", "responses", "chat"]
    assert set(pairwise(route)) == set(permutations(DIALECTS, 2))
    session, made_by = wisp.session(), {}
    for number, proxy.api in enumerate(route):
        wisp.restart(proxyApi=proxy.api, model=proxy.api if model == "another" else None)
        proxy.script(reply(THINK, f"Looking {number}.", LIST, LIST), reply(THINK, f"Answer {number}."))
        answer(wisp, [{"type": "text", "text": f"Question {number}."}, ATTACHMENTS[0]], session)

        assert proxy.thoughts and {made_by.setdefault(t, proxy.api) for t in proxy.thoughts} == {proxy.api}
        assert len(proxy.results) == 2 * (number + 1)
        said = [m["content"] for m in proxy.messages if m["role"] == "assistant"]
        assert said == [f"{word} {n}." for n in range(number + 1) for word in ("Looking", "Answer")][:-1]
        asked = [json.dumps(m["content"]) for m in proxy.messages if m["role"] == "user"]
        assert len(asked) == number + 1
        assert all(f"Question {n}." in text and PNG in text for n, text in enumerate(asked))


CHANGES = {
    "instructions": lambda wisp: (wisp.project / "AGENTS.md").write_text("Speak Welsh."),
    "tools": lambda wisp: wisp.rule("fs_write", "deny"),
    "compaction": lambda wisp: wisp.restart(contextWindowTokens=8000),
}


@wherever_thinking_is_bound
@pytest.mark.parametrize("change", CHANGES)
def test_thinking_is_dropped_once_what_came_before_it_changes_and_new_thinking_is_kept(
    start, proxy, model, change
):
    wisp = start(model=model)
    session, proxy.default = wisp.session(), reply(THINK, "done")
    for text in ("word " * 6000, "one", "two"):
        answer(wisp, text, session)
    assert len(old := proxy.thoughts) == 2

    CHANGES[change](wisp)
    answer(wisp, "three", session)
    assert not proxy.thoughts and {"role": "assistant", "content": "done"} in proxy.messages
    proxy.script(reply(THINK, LIST))
    answer(wisp, "four", session)
    assert len(new := proxy.thoughts) == 2 and not {*old} & {*new}
    answer(wisp.restart(), "five", session)
    assert proxy.thoughts[:-1] == new


@pytest.mark.parametrize("api", ["responses"])
def test_reasoning_that_is_not_bound_outlasts_new_instructions(wisp, proxy):
    answer(wisp, "one", session := wisp.session())
    CHANGES["instructions"](wisp)
    answer(wisp, "two", session)
    assert len(proxy.thoughts) == 1


@on_the_reasoning_apis
def test_whatever_happens_between_runs_no_request_is_refused(start, proxy, project):
    wisp, rng = start(contextWindowTokens=8000), random.Random(1)
    session, odd = wisp.session(), [step for steps in ODD_REPLIES.values() for step in steps]
    (project / "data").write_text("a line of data\n" * 300)
    for number in range(80):
        if rng.random() < 0.2:
            (project / "AGENTS.md").write_text(rng.choice(["Speak Welsh.", "Speak Dutch."]))
        proxy.script(*rng.choices([call("fs_read", path="data"), error(402), error(400), *odd], k=2))
        model = rng.choice(["first"] * 4 + ["second"])
        outcome = wisp.run(f"turn {number} " + "word " * rng.randrange(200), session, modelPreference=model)
        if outcome["status"] == "failed" and rng.random() < 0.5:
            wisp.request("POST", f"/v1/runs/{outcome['runId']}/retry")
        proxy.steps.clear()
        assert not proxy.refusals, number


# Settings.


@on_messages
@pytest.mark.parametrize(("window", "most"), [(200_000, 4096), (1_000_000, 128_000), (8000, 64_000)])
def test_the_default_max_tokens_fits_the_model(start, proxy, window, most):
    proxy.models = [{"id": "scripted", "max_input_tokens": window, "max_tokens": most}]
    answer(start())
    assert 1024 <= proxy.bodies[-1]["max_tokens"] <= min(most, window // 2)


@on_messages
def test_the_default_max_tokens_follows_the_model_of_each_run(start, proxy):
    limits = {"large": 128_000, "small": 2048}
    proxy.models = [{"id": name, "max_input_tokens": 200_000, "max_tokens": n} for name, n in limits.items()]
    wisp = start(model="large", contextWindowTokens=200_000)
    answer(wisp)
    answer(wisp, modelPreference="small")
    assert proxy.bodies[0]["max_tokens"] > proxy.bodies[1]["max_tokens"] == 2048


@pytest.mark.parametrize(
    ("api", "params"),
    [
        ("chat", {"max_tokens": 777, "reasoning_effort": "low"}),
        ("responses", {"max_output_tokens": 777, "reasoning": {"effort": "low"}}),
        ("messages", {"max_tokens": 77_777, "thinking": {"type": "adaptive"}}),
        ("messages", {"thinking": {"type": "enabled", "budget_tokens": 40_000}}),
    ],
    ids=["chat", "responses", "messages", "a thinking budget"],
)
def test_model_params_go_out_as_they_are(start, proxy, params):
    proxy.models = [{"id": "scripted", "max_input_tokens": 200_000, "max_tokens": 128_000}]
    proxy.script(call("fs_list"), call("fs_list"))
    answer(start(modelParams=params))
    assert all(body.items() >= params.items() for body in proxy.bodies)


@pytest.mark.parametrize(
    ("api", "names"),
    [
        ("chat", "messages"),
        ("responses", "input instructions store previous_response_id conversation"),
        ("messages", "messages system"),
    ],
    ids=DIALECTS,
)
def test_model_params_cannot_set_what_carries_the_conversation(prepare, names):
    for name in ("tools", *names.split()):
        done = prepare(modelParams={name: True}).cli("serve")
        assert done.returncode and f"modelParams cannot set {name}" in done.stderr


@on_every_api
def test_proxy_headers_and_the_login_go_with_every_request_and_the_catalogs_too(start, proxy):
    def catalog(exchange):
        if exchange.authorised():
            heard.append(exchange.headers)
            exchange.answer(200, exchange.dialect.catalog(proxy.models))

    heard, proxy.key, proxy.catalog_step = [], "sk-right", catalog
    wisp = start("login_required", proxyHeaders={"X-Title": "My bot"})
    wisp.post("/v1/auth/login", {"apiKey": "sk-right"})
    answer(wisp)
    assert heard and all(headers.get_all("x-title") == ["My bot"] for headers in heard + proxy.headers)


@on_messages
def test_a_proxy_header_replaces_wisps_own_however_it_is_spelt(start, proxy):
    answer(start(proxyHeaders={"Anthropic-Version": "2023-06-01"}))
    assert proxy.headers[-1].get_all("anthropic-version") == ["2023-06-01"]


@pytest.mark.parametrize("name", ["Authorization", "X-Api-Key"])
def test_proxy_headers_cannot_hold_a_login(prepare, name):
    done = prepare(proxyHeaders={name: "sk-secret"}).cli("serve")
    assert done.returncode and "proxyHeaders" in done.stderr and "sk-secret" not in done.stderr


@on_every_api
def test_a_providers_errors_keep_their_reasons(start, proxy):
    wisp = start(llmMaxRetries=1)
    for status, reason in {429: "rate_limit", 500: "server_error", 529: "server_error"}.items():
        proxy.script(*[error(status)] * 3)
        assert wisp.run()["failure"]["reason"] == reason
        assert answer(wisp) == "ok"
