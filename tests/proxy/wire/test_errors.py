import json
import time
from email.utils import formatdate

import pytest

from wisp.failures import Blame
from wisp.proxy.wire.errors import from_response, from_stream

# The wordings are those of the providers named, cut down to what matters.
OVERFLOWS = {
    "OpenAI": "This model's maximum context length is 8192 tokens. However, your messages resulted in 9000",
    "OpenAI, input": "Input tokens exceed the configured limit of 272000 tokens.",
    "OpenAI, one string": "Invalid 'messages[1].content': string too long. Expected a string with maximum",
    "OpenRouter": "This endpoint's maximum context length is 8192 tokens. However, you requested about 9000",
    "OpenRouter, input": "Input length 9000 exceeds the maximum allowed input length of 8192 tokens.",
    "vLLM": "The prompt (length 9000) is longer than the maximum model length of 8192.",
    "vLLM, with max_tokens": "'max_tokens' is too large: 4096. This model's maximum context length is 8192",
    "vLLM, no room left": "max_tokens must be at least 1, got -128.",
    "llama.cpp": "request (3021 tokens) exceeds the available context size (2048 tokens), try increasing it",
    "Ollama": "the prompt is longer than the context length currently available to the model",
    "Anthropic": "prompt is too long: 213462 tokens > 200000 maximum",
    "Gemini": "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575)",
    "Bedrock": "Input is too long for requested model.",
    "xAI": "This model's maximum prompt length is 131072 but the request contains 537812 tokens",
    "Groq": "Please reduce the length of the messages or completion.",
    "Copilot": "prompt token count of 9000 exceeds the limit of 8192",
    "Kimi": "Your request exceeded model token limit: 8192",
    "MiniMax": "invalid params, context window exceeds limit",
    "DashScope": "Range of input length should be [1, 30720]",
    "TGI": "`inputs` tokens + `max_new_tokens` must be <= 8192",
}
SHAPES = [
    lambda message: {"error": {"message": message}},
    lambda message: {"error": message},
    lambda message: {"object": "error", "message": message},
    lambda message: {"detail": message},
    lambda message: [{"error": {"message": message}}],
    lambda message: {
        "error": {"message": "Provider returned error", "metadata": {"raw": json.dumps([message])}}
    },
    lambda message: message.encode(),
]


def classify(status, body, said="hello", **headers):
    request = json.dumps({"messages": [{"role": "user", "content": said}]}).encode()
    return from_response(
        status, headers, body if isinstance(body, bytes) else json.dumps(body).encode(), request
    )


def refusal(status, message="no", said="hello", **fields):
    return classify(status, {"error": {"message": message, **fields}}, said)


@pytest.mark.parametrize("provider", OVERFLOWS)
def test_an_overflow_is_known_in_any_words_shape_and_status(provider):
    found = {
        classify(status, shape(OVERFLOWS[provider])).reason for shape in SHAPES for status in (400, 422, 500)
    }
    assert found == {"context_overflow"}


@pytest.mark.parametrize("provider", OVERFLOWS)
def test_an_overflow_is_known_in_a_conversation_about_overflows(provider):
    message = OVERFLOWS[provider]
    for said in (f"What does this mean: {message}", "My prompt is too long for the maximum context length"):
        assert refusal(400, message, said).reason == "context_overflow"


@pytest.mark.parametrize(
    "fields", [{"code": "context_length_exceeded"}, {"code": 400, "type": "exceed_context_size_error"}]
)
def test_an_overflows_code_is_enough(fields):
    assert refusal(400, said=json.dumps(fields), **fields).reason == "context_overflow"


@pytest.mark.parametrize(
    ("status", "message", "reason"),
    [
        (
            400,
            "max_tokens is too large: 99999. This model supports at most 16384 completion tokens",
            "internal",
        ),
        (400, "max_tokens=99999 cannot be greater than max_model_len=8192.", "internal"),
        (
            400,
            "`max_tokens` must be less than or equal to `8192`, less than the `context_window`",
            "internal",
        ),
        (400, "Invalid 'tools': array too long.", "internal"),
        (400, "message length must be positive for tool results", "internal"),
        (500, "Too many tokens, please wait before trying again.", "server_error"),
        (429, "Rate limit reached on tokens per min: input tokens exceed the limit", "rate_limit"),
        (429, "You exceeded your current quota.", "rate_limit"),
        (400, "smol:latest does not support tools", "internal"),
        (400, "The model called a tool, and its result was not found", "internal"),
        (404, "404 page not found", "internal"),
    ],
)
def test_words_that_only_look_like_another_reason_do_not_count(status, message, reason):
    assert refusal(status, message).reason == reason


@pytest.mark.parametrize("said", ["My prompt is too long, I think", "Why is the model gpt-9 not found?"])
def test_words_that_are_quoted_from_the_conversation_do_not_count(said):
    assert refusal(500, f"Failed to parse arguments; last read: '\"{said}'", said).reason == "server_error"
    assert refusal(400, f"Cannot process this: {said}", said).reason == "internal"
    assert classify(422, {"detail": [{"msg": "Field required", "input": said}]}, said).reason == "internal"
    assert refusal(400, "Failed to call a function.", failed_generation=said).reason == "internal"


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (404, "The model `x` does not exist or you do not have access to it."),
        (404, 'model "x" not found, try pulling it first'),
        (400, "x/y is not a valid model ID"),
        (404, "No endpoints found for x/y."),
        (400, "Invalid model: x"),
        (400, "Model Not Exist"),
        (404, "models/x is not found for API version v1beta"),
        (404, "model: x"),
    ],
)
def test_an_unknown_model_is_known_in_any_words(status, message):
    assert refusal(status, message).reason == "not_entitled"


@pytest.mark.parametrize(
    "message",
    [
        "registry.ollama.ai/library/smol:latest does not support tools",
        '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set',
        "No endpoints found that support tool use.",
    ],
)
def test_a_server_that_takes_no_tools_is_named_as_the_cause(message):
    assert refusal(400, message).detail.startswith("HTTP 400: this model, or its server, takes no tools; ")


@pytest.mark.parametrize("field", ["code", "type"])
@pytest.mark.parametrize("status", [400, 403, 429, 503])
def test_a_code_outranks_its_status(field, status):
    assert refusal(status, **{field: "insufficient_quota"}).reason == "quota_exhausted"
    assert refusal(status, **{field: "billing_unavailable"}).reason == "billing_unavailable"


@pytest.mark.parametrize("code", ["invalid_api_key", "BadRequestError", "overloaded", "wrong_api_format"])
def test_the_status_and_the_code_are_told_and_the_text_is_not(code):
    error = refusal(400, "about zanzibar", "an invalid key is an error", code=code)
    assert error.detail == f"HTTP 400, {code}"
    assert "zanzibar" not in str(error) + repr(error)
    assert "zanzibar" in error.diagnostics.body


@pytest.mark.parametrize(
    "code",
    [
        "zanzibar",
        "invalid_zanzibar",
        "meet_in_zanzibar",
        "BadZanzibarError",
        "ZANZIBAR",
        "pin_4711",
        4711,
        "a sentence",
        "a\nb",
        "\x1b[2J",
        "a_" * 40,
        ["zanzibar"],
    ],
    ids=ascii,
)
def test_a_code_that_could_carry_the_conversation_is_not_told(code):
    assert refusal(400, said="Meet in Zanzibar, PIN 4711", code=code).detail == "HTTP 400"


@pytest.mark.parametrize(
    ("value", "wait"), [("2", 2), ("0.5", 0.5), ("-1", 0), ("nan", 0), ("soon", 0), ("1 Jan 99999 0:00", 0)]
)
def test_retry_after_is_read_in_seconds(value, wait):
    assert classify(429, b"", **{"retry-after": value}).retry_after == wait


@pytest.mark.parametrize("gmt", [True, False])
def test_retry_after_is_read_as_a_date(gmt):
    assert (
        20 < classify(429, b"", **{"retry-after": formatdate(time.time() + 30, usegmt=gmt)}).retry_after <= 30
    )


@pytest.mark.parametrize(
    ("status", "value", "retryable"),
    [(429, "60", True), (429, "61", False), (429, "inf", False), (503, "3600", True)],
)
def test_only_a_throttle_of_over_a_minute_is_not_waited_out(status, value, retryable):
    assert classify(status, b"", **{"retry-after": value}).retryable is retryable


@pytest.mark.parametrize(
    "body",
    [b"", b"\xff\xfe", b"null", b"[[]]", b"[" * 60_000, b'{"error":{"message":"\\ud83d context","code":{}}}'],
    ids=lambda body: repr(body[:12]),
)
def test_a_body_that_says_nothing_leaves_the_status_to_decide(body):
    assert classify(502, body).reason == "server_error"


@pytest.mark.parametrize(
    ("status", "message", "reason"),
    [
        (403, "Key limit exceeded. Manage it in your settings.", "quota_exhausted"),
        (400, "Prompt exceeds max length", "context_overflow"),
        (400, "Your credit balance is too low to access the Anthropic API.", "quota_exhausted"),
        (403, "Your team has either used all available credits or reached its limit.", "quota_exhausted"),
        (
            429,
            "Request too large for o3 on tokens per min (TPM): Limit 30000, Requested 40000.",
            "context_overflow",
        ),
        (400, "Invalid 'messages[2].tool_calls[0].id': string too long. Expected a string with", "internal"),
        (400, "Invalid 'input[2].output': string too long. Expected a string with", "context_overflow"),
    ],
)
def test_the_words_decide_where_the_status_misleads(status, message, reason):
    assert refusal(status, message).reason == reason


def test_geminis_errors_are_read_from_their_details():
    wait = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "37s"}
    throttled = classify(429, [{"error": {"code": 429, "message": "Quota exceeded", "details": [wait]}}])
    assert (throttled.reason, throttled.retry_after, throttled.retryable) == ("rate_limit", 37, True)
    for message in ("API key not valid. Please pass a valid API key.", "Please pass a valid API key"):
        bad_key = classify(400, [{"error": {"message": message, "details": [{"reason": "API_KEY_INVALID"}]}}])
        assert (bad_key.reason, bad_key.status, bad_key.diagnostics.status) == ("not_entitled", 401, 400)


@pytest.mark.parametrize(
    ("error", "status"),
    [
        ({"code": 400}, 400),
        ({"code": "x", "status_code": 403}, 403),
        ({"type": "rate_limit_error"}, 429),
        ({"type": "invalid_request_error", "code": "rate_limit_exceeded"}, 429),
        ({"code": "invalid_prompt"}, 400),
        ({"code": "data_inspection_failed"}, 400),
        ({"type": "overloaded_error"}, 529),
        ({"code": 200}, 500),
    ],
)
def test_an_error_inside_a_stream_stands_for_a_status(error, status):
    assert from_stream(json.dumps({"error": error}), b"{}").status == status


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (429, {"message": "Quota exceeded for metric: free_tier_requests, limit: 0, model: gemini"}),
        (
            429,
            {"message": "no", "details": [{"violations": [{"quotaId": "RequestsPerDayPerModel-FreeTier"}]}]},
        ),
        (429, {"message": "no", "details": {"error_code": "enforced_spend_limit_reached"}}),
        (403, {"message": "Budget limit exceeded (weekly limit). Contact your org admin."}),
        (422, {"message": "no", "type": "budget_exceeded"}),
    ],
    ids=["Gemini, none", "Gemini, today's", "Anthropic", "OpenRouter", "LiteLLM"],
)
def test_a_quota_that_waiting_will_not_restore_is_exhausted(status, error):
    assert classify(status, {"error": error}).reason == "quota_exhausted"


def test_openrouters_budget_for_requests_in_flight_is_a_rate_limit():
    body = {"error": {"message": "no", "metadata": {"limit_source": "openrouter_in_flight_budget"}}}
    error = classify(402, body, **{"retry-after": "2"})
    assert (error.reason, error.retry_after, error.retryable) == ("rate_limit", 2, True)


@pytest.mark.parametrize(
    ("message", "advice"),
    [
        ("anthropic-workspace-id is required when authenticating with this key", "proxyHeaders"),
        ("This organization has been disabled.", "suspended the account"),
    ],
)
def test_a_400_about_the_account_names_its_cause(message, advice):
    error = refusal(400, message)
    assert error.reason == "not_entitled"
    assert advice in error.detail


@pytest.mark.parametrize(
    ("words", "wait"),
    [("Please try again in 6s.", 6), ("try again in 1m26.5s", 86.5), ("Retry in 250ms", 0.25), ("Wait.", 0)],
)
def test_a_wait_is_read_from_an_error_inside_a_stream(words, wait):
    error = from_stream(json.dumps({"error": {"code": "rate_limit_exceeded", "message": words}}), b"{}")
    assert error.retry_after == wait


def test_retry_after_ms_outranks_retry_after():
    assert classify(429, b"", **{"retry-after-ms": "1500", "retry-after": "2"}).retry_after == 1.5


@pytest.mark.parametrize(
    ("status", "fields", "blame"),
    [
        (400, {"code": "content_filter"}, Blame.CONTENT),
        (400, {"message": "Content Exists Risk"}, Blame.CONTENT),
        (403, {"message": "x requires moderation. Your input was flagged for violence"}, Blame.CONTENT),
        (403, {"message": "Your account was flagged"}, None),
        (503, {"message": "The content filter is down"}, None),
        (500, {"message": "image input is not supported"}, Blame.ATTACHMENTS),
        (404, {"message": "No endpoints found that support image input"}, Blame.ATTACHMENTS),
    ],
)
def test_only_an_error_that_names_the_content_blames_it(status, fields, blame):
    assert refusal(status, **fields).blame is blame
