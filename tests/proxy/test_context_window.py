"""A server that cuts its input without an error never yields a clean answer from what is left."""

import json

import pytest

from tests.support.proxy import Exchange, Proxy, chunk, stream
from wisp.proxy.wire import ollama

PROSE = "The ferry leaves the north pier at dawn and is back by the evening tide. "


def counting(prompt_tokens, text="ok", **more):
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 5, **more}
    return stream(chunk({"content": text}), chunk(finish="stop"), {"choices": [], "usage": usage}, "[DONE]")


def cutting_at(window):
    def step(exchange):
        tokens = len(json.dumps(exchange.body["messages"])) // 4
        exchange.play(counting(min(tokens, window), "cut" if tokens > window else "whole"))

    return step


def test_a_message_that_was_cut_under_a_guessed_window_is_an_overflow(wisp, proxy):
    proxy.default = cutting_at(4096)
    outcome = wisp.run(PROSE * 900)
    assert outcome["failure"]["reason"] == "context_overflow"
    assert not outcome["output"]["text"]
    assert outcome["usage"]["inputTokens"] == 4096


def test_a_history_that_was_cut_is_compacted_and_sent_again(wisp, proxy):
    session = wisp.session()
    for _ in range(10):
        wisp.run(PROSE * 60, session)
    proxy.default = cutting_at(4096)
    assert wisp.run("And then?", session)["output"]["text"] == "whole"


@pytest.mark.parametrize(
    ("text", "step"),
    [
        (PROSE * 900, counting(14_500)),
        (PROSE * 900, counting(500, prompt_tokens_details={"cached_tokens": 14_000})),
        (PROSE * 900, counting(100)),
        (("-" * 80 + " " * 80) * 400, counting(1000)),
    ],
    ids=["a frugal tokeniser", "the cache is left out", "a placeholder", "long tokens"],
)
def test_a_low_count_with_another_cause_is_no_overflow(shared, text, step):
    wisp, proxy = shared
    proxy.script(step)
    assert wisp.run(text)["status"] == "completed"


class OllamaExchange(Exchange):
    def do_GET(self):
        if self.path == "/api/ps":
            self.answer(200, {"models": self.server.loaded})
        else:
            self.answer(200, {"data": [{"id": "small:latest", "owned_by": "library"}]})

    def do_POST(self):
        if self.path != "/api/generate":
            return super().do_POST()
        assert json.loads(self.rfile.read(int(self.headers["content-length"]))).keys() == {"model"}
        self.server.loaded = [{"name": "small:latest", "context_length": self.server.context_length}]
        return self.answer(self.server.load_status, {})


@pytest.fixture
def server():
    server = Proxy(handler=OllamaExchange)
    server.loaded, server.context_length, server.load_status = [], 4096, 200
    yield server
    server.close()


def window(wisp):
    (model,) = wisp.get("/v1/models")["models"]
    return None if model["contextWindowGuessed"] else model["contextWindowTokens"]


def test_ollama_is_asked_for_its_window_at_each_run(start, server):
    wisp = start(proxyUrl=server.url, model="small")
    assert "asked at each Run" in wisp.cli("models").stdout
    assert wisp.run(PROSE * 400)["failure"]["reason"] == "context_overflow"
    assert not server.requests
    server.context_length = 16_384
    assert wisp.run(PROSE * 400)["status"] == "completed"
    assert window(wisp) == 16_384


@pytest.mark.parametrize(("setting", "expected"), [(32_768, 4096), (3000, 3000)])
def test_a_setting_can_lower_ollamas_window_but_not_raise_it(start, server, setting, expected):
    wisp = start(proxyUrl=server.url, contextWindowTokens=setting)
    wisp.run()
    assert window(wisp) == expected


@pytest.mark.parametrize("status", [401, 404])
def test_behind_a_gateway_that_passes_only_v1_the_window_is_a_guess(start, server, status):
    server.load_status = status
    wisp = start(proxyUrl=server.url)
    assert wisp.run()["status"] == "completed"
    assert window(wisp) is None


def test_digits_that_would_pass_ollamas_window_are_not_sent(start, server):
    assert start(proxyUrl=server.url).run("1234567890" * 450)["failure"]["reason"] == "context_overflow"
    assert not server.requests


def test_a_count_that_fills_ollamas_window_is_an_overflow(start, server):
    server.default = counting(4096)
    assert start(proxyUrl=server.url).run()["failure"]["reason"] == "context_overflow"


def dropping_old_messages(bytes_per_token):
    """As Ollama does, so that the count is always less than the window."""

    def step(exchange):
        tokens = [len(each["content"].encode()) // bytes_per_token for each in exchange.body["messages"]]
        while sum(tokens) > 4096:
            del tokens[1]
        exchange.play(
            counting(sum(tokens), "whole" if len(tokens) == len(exchange.body["messages"]) else "cut")
        )

    return step


@pytest.mark.parametrize(
    ("answer", "bytes_per_token", "is_cut"),
    [("ሰላም" * 130, 1, True), (PROSE * 16, 4, False)],
    ids=["rare", "usual"],
)
def test_a_count_shows_whether_ollama_has_dropped_messages(start, server, answer, bytes_per_token, is_cut):
    wisp = start(proxyUrl=server.url)
    wisp.rule("*", "deny")
    session, server.default = wisp.session(), counting(100, answer)
    for _ in range(6):
        wisp.run("More.", session)
    server.default = dropping_old_messages(bytes_per_token)
    assert wisp.run("And then?", session)["output"]["text"] == "whole"
    assert (len(server.requests) > 7) is is_cut


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        (None, True),
        ([{"id": "qwen3:latest", "owned_by": "library"}], True),
        ([{"id": "hf.co/someone/model:Q8_0", "owned_by": "someone"}], True),
        ([{"id": "openai/gpt-oss-20b", "owned_by": "openai"}], False),
        (
            [{"id": "ft:gpt-4o:acme::1", "owned_by": "acme"}, {"id": "local:q8", "owned_by": "llamacpp"}],
            False,
        ),
    ],
)
def test_ollama_is_known_by_its_catalog(entries, expected):
    assert ollama.wrote(entries) is expected
