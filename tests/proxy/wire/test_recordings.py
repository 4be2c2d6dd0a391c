"""Real providers' answers, read by Wisp and by the providers' own packages.

The recordings belong to other projects, so they are kept beside the checkout, in shared/recordings.
"""

import json
import random
from importlib.util import find_spec
from threading import Thread
from wsgiref.simple_server import WSGIRequestHandler, make_server

import pytest

from tests.support.counterparts import need
from tests.support.recordings import FOLDER, recordings
from wisp.failures import Blame, ProxyError
from wisp.proxy.wire import api as wire
from wisp.proxy.wire import errors
from wisp.records.model import Finish, ModelRequest, Usage

if not FOLDER.is_dir():
    pytest.skip("the recordings are not beside the checkout", allow_module_level=True)
need(find_spec("openai") and find_spec("anthropic"), "the packages openai and anthropic are not installed")

import anthropic  # noqa: E402
import openai  # noqa: E402
from openai.lib.streaming.chat import ChatCompletionStreamState  # noqa: E402

# By a recording's source, the failure that it must give. Any other error status is `internal`.
FAILURES = {
    "name_suggestion": "not_entitled",
    "test_tool_regular_error": "not_entitled",
    "test_openrouter_errors_raised": "rate_limit",
    "openai-error": "quota_exhausted",
    "test_openrouter_stream_error": "internal",
    "test_tool_use_failed_error_streaming.yaml#0": "internal",
    "test_tool_use_failed_error_streaming_with_text.yaml#0": "internal",
    "test_text_response": "server_error",  # not an answer at all
    "test_snowflake": "network",  # no finish reason
    "spliced-message-start": "network",
}


def read(api, status, body):
    if status != 200:
        raise errors.from_response(status, {}, body, b"{}")
    parser = wire.load(api).parser(ModelRequest("asked", "", [], [], {}), wire.Rendered(b"{}"))
    rng, start, streamed = random.Random(len(body)), 0, ""
    while not parser.done:
        end = start + rng.choice([1, 40, 5000])
        text, start = parser.feed(body[start:end]), end
        streamed = text if parser.text_replaced else streamed + text
    assert parser.reply().text == streamed
    return parser.reply()


class Quiet(WSGIRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def replay():
    """Gives the URL at which a body is served."""
    bodies = []

    def app(request, start):
        request["wsgi.input"].read(int(request["CONTENT_LENGTH"]))
        start("200 OK", [("Content-Type", "text/event-stream")])
        return [bodies.pop()]

    with make_server("127.0.0.1", 0, app, handler_class=Quiet) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield lambda body: bodies.append(body) or f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def chat_oracle(url):
    state, text, usage = ChatCompletionStreamState(), "", None
    for chunk in openai.OpenAI(base_url=url, api_key="k").chat.completions.create(
        model="m", messages=[], stream=True
    ):
        for delta in (choice.delta for choice in chunk.choices):
            text += delta.content if isinstance(delta.content, str) else ""  # Mistral's reasoning is a list
            delta.content = None
        state.handle_chunk(chunk)
        usage = chunk.usage or usage
    calls = state.current_completion_snapshot.choices[0].message.tool_calls or ()
    cached = getattr(usage.prompt_tokens_details, "cached_tokens", 0)
    reasoning = getattr(usage.completion_tokens_details, "reasoning_tokens", 0)
    counts = usage.prompt_tokens, usage.completion_tokens, cached, reasoning, getattr(usage, "cost", None)
    return text, [(c.id, c.function.name, json.loads(c.function.arguments)) for c in calls], counts


def responses_oracle(url):
    items = []
    for event in openai.OpenAI(base_url=url, api_key="k").responses.create(model="m", input="", stream=True):
        items += [event.item] if event.type == "response.output_item.done" else []
        if event.type == "response.completed":  # a few recordings go on with the next request's answer
            break
    usage, items = event.response.usage, event.response.output or items
    text = "\n\n".join(
        "".join(part.text for part in item.content)
        for item in items
        if item.type == "message" and item.phase != "commentary"
    )
    calls = [(i.call_id, i.name, json.loads(i.arguments)) for i in items if i.type == "function_call"]
    cached, reasoning = usage.input_tokens_details.cached_tokens, usage.output_tokens_details.reasoning_tokens
    return (
        text,
        calls,
        (usage.input_tokens, usage.output_tokens, cached, reasoning, getattr(usage, "cost", None)),
    )


def messages_oracle(url):
    with anthropic.Anthropic(base_url=url, api_key="k").messages.stream(
        model="m", messages=[], max_tokens=1
    ) as stream:
        message = stream.get_final_message()
    usage, cached = message.usage, message.usage.cache_read_input_tokens or 0
    total = usage.input_tokens + cached + (usage.cache_creation_input_tokens or 0)
    text = "".join(block.text for block in message.content if block.type == "text")
    calls = [(block.id, block.name, block.input) for block in message.content if block.type == "tool_use"]
    reasoning = getattr(usage.output_tokens_details, "thinking_tokens", 0)
    thinking = [block.to_dict() for block in message.content if "thinking" in block.type]
    return text, calls, (total, usage.output_tokens, cached, reasoning, None), thinking


ORACLES = {"chat": chat_oracle, "responses": responses_oracle, "messages": messages_oracle}


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@pytest.mark.parametrize(("api", "recording"), list(recordings()))
def test_a_recording_is_read_as_the_providers_package_reads_it(replay, api, recording):
    source, status, body = recording["source"], recording["status"], recording["response"]
    body = (body if isinstance(body, str) else json.dumps(body)).encode()
    failure = next((reason for name, reason in FAILURES.items() if name in source), None)
    if failure or status != 200:
        with pytest.raises(ProxyError) as caught:
            read(api, status, body)
        assert caught.value.reason == (failure or "internal")
        assert (caught.value.blame is Blame.CALL) == (b"tool_use_failed" in body)
        return
    reply = read(api, status, body)
    text, calls, usage, *thinking = ORACLES[api](replay(body))
    assert reply.text == text.lstrip()
    assert [(call.id, call.name, json.loads(call.arguments)) for call in reply.calls] == calls
    assert reply.usage == Usage(*usage)
    assert reply.finish is (Finish.FILTERED if "anthropic-refusal" in source else Finish.COMPLETE)
    if thinking:
        assert [
            item for item in (reply.native.items if reply.native else ()) if "thinking" in item["type"]
        ] == thinking[0]
