"""Anthropic's Messages API, for a model that binds its thinking to all that came before it."""

import hashlib
import json
import re
from contextlib import suppress

from tests.support.dialect import (
    THINK,
    Tokens,
    chat_call,
    chat_content,
    chat_request,
    check_fields,
    check_tools,
    digest,
    encoded,
    halves,
    is_name,
    named_frames,
    require,
    serial,
    think,
    unmarked,
)

PATH = "/messages"
THINKS = True
REDACTED = object()  # a part of a reply: thinking that comes encrypted
OMITTED = object()  # another: thinking with a signature and no text, the default of the newer models
OPTIONS = """
    cache_control inference_geo metadata output_config service_tier speed stop_sequences stream system
    temperature thinking tool_choice tools top_k top_p
"""
BLOCKS = {  # who may send it, the required fields, the optional ones
    "text": ("system user assistant result", "type text", "cache_control citations"),
    "image": ("user result", "type source", "cache_control"),
    "document": ("user result", "type source", "cache_control citations context title"),
    "tool_result": ("user", "type tool_use_id", "cache_control content is_error"),
    "tool_use": ("assistant", "type id name input", "cache_control caller"),
    "thinking": ("assistant", "type thinking signature", ""),
    "redacted_thinking": ("assistant", "type data", ""),
}
MEDIA = {
    ("image", "base64"): ("image/jpeg", "image/png", "image/gif", "image/webp"),
    ("document", "base64"): ("application/pdf",),
    ("document", "text"): ("text/plain",),
}
THINKING = "thinking", "redacted_thinking"
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "content_filter": "refusal"}
ERRORS = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


def login(headers):
    return headers["x-api-key"]


def catalog(models):
    usual = {"type": "model", "display_name": "Scripted", "created_at": "2026-01-01T00:00:00Z"}
    ids = [model["id"] for model in models] or [None]
    return {"data": [usual | m for m in models], "has_more": False, "first_id": ids[0], "last_id": ids[-1]}


def error(status, message, code):
    if code == "context_length_exceeded":  # this API has no codes
        message = "prompt is too long"
    kind = ERRORS.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}, "request_id": f"req_{serial()}"}


def blocks(content):
    """A string is short for one text block."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def prompt(request):
    """Every block with its role, in the order that the model reads them."""
    return [
        *(("tools", tool) for tool in request.get("tools", ())),
        *(("system", block) for block in blocks(request.get("system") or [])),
        *((m["role"], block) for m in request["messages"] for block in blocks(m["content"])),
    ]


class Prefix:
    """A running hash of a prompt, in which cache marks count for nothing."""

    def __init__(self, model):
        self._hash = hashlib.sha256(model.encode())

    def add(self, role, block):
        block = unmarked(block)
        if block.get("type") == "tool_result":
            block["content"] = [*map(unmarked, blocks(block.get("content", [])))]
        self._hash.update(json.dumps([role, block], sort_keys=True).encode())
        return self._hash.hexdigest()

    def sign(self, thinking):
        return digest(self._hash.hexdigest(), thinking)


def check_headers(headers):
    require(headers["anthropic-version"] == "2023-06-01", "anthropic-version: header is required")


def check_limit(request, models):
    for model in models:
        if model["id"] == request["model"] and (most := model.get("max_tokens")):
            require(
                request["max_tokens"] <= most,
                f"max_tokens: {request['max_tokens']} > {most}, which is the maximum allowed number of "
                f"output tokens for {model['id']}",
            )


def check(request):
    check_fields(request, "request", "model messages max_tokens", OPTIONS)
    limit = request["max_tokens"]
    require(type(limit) is int and limit > 0, "max_tokens: Input should be a positive integer")
    require(
        limit > request.get("thinking", {}).get("budget_tokens", 0),
        "`max_tokens` must be greater than `thinking.budget_tokens`.",
    )
    for tool in (tools := request.get("tools", ())):
        check_fields(
            tool, "tools", "name input_schema", "type description cache_control strict eager_input_streaming"
        )
    check_tools([(tool["name"], tool["input_schema"]) for tool in tools])
    require(tools or "tool_choice" not in request, "tool_choice may only be specified while providing tools")
    for block in blocks(request.get("system") or []):
        _check_block(block, "system", "system")
    _check_messages(request["messages"])
    everything = prompt(request)
    inner = [b for _, outer in everything for b in blocks(outer.get("content", []))]
    marks = sum("cache_control" in block for block in (request, *inner, *(b for _, b in everything)))
    require(marks <= 4, f"A maximum of 4 blocks with cache_control may be provided. Found {marks}.")
    _check_signatures(request["model"], everything)


def _check_messages(messages):
    used, unanswered = set(), []
    for index, message in enumerate(messages):
        check_fields(message, where := f"messages.{index}", "role content")
        role, content = message["role"], blocks(message["content"])
        require(role == ("user", "assistant")[index % 2], f"{where}: roles must alternate, from user")
        require(content, f"{where}: all messages must have non-empty content")
        for block in content:
            _check_block(block, role, f"{where}.content")
        require(content[-1]["type"] not in THINKING, f"{where}: The final block cannot be `thinking`.")
        first, rest = content[: len(unanswered)], content[len(unanswered) :]
        require(
            sorted(block.get("tool_use_id", "") for block in first) == sorted(unanswered),
            f"{where}: `tool_use` ids were found without `tool_result` blocks immediately after",
        )
        require(not any("tool_use_id" in block for block in rest), f"{where}: unexpected `tool_use_id`")
        unanswered = [block["id"] for block in content if block["type"] == "tool_use"]
        for call_id in unanswered:
            require(call_id not in used, f"{where}: `tool_use` ids must be unique")
            used.add(call_id)
    require(len(messages) % 2, "The conversation must end with a user message.")


def _check_block(block, role, where):
    kind = block.get("type")
    require(kind in BLOCKS and role in BLOCKS[kind][0].split(), f"{where}: `{kind}` is not allowed here")
    check_fields(block, f"{where}.{kind}", *BLOCKS[kind][1:])
    if "cache_control" in block:
        check_fields(block["cache_control"], f"{where}.cache_control", "type", "ttl")
        require(block["cache_control"]["type"] == "ephemeral", f"{where}: Input should be 'ephemeral'")
    if kind == "text":
        require(block["text"].strip(), f"{where}: text content blocks must contain non-whitespace text")
    elif kind == "tool_use":
        require(re.fullmatch(r"[A-Za-z0-9_-]+", block["id"]), f"{where}.id: String should match pattern")
        require(is_name(block["name"]), f"{where}.name: String should match pattern")
        require(isinstance(block["input"], dict), f"{where}.input: Input should be a valid dictionary")
    elif kind == "tool_result":
        require(block.get("content") or not block.get("is_error"), f"{where}: an error cannot be empty")
        for inner in [] if isinstance(content := block.get("content", ""), str) else content:
            _check_block(inner, "result", f"{where}.content")
    elif source := block.get("source"):
        if source["type"] == "url":
            check_fields(source, f"{where}.source", "type url")
            require(source["url"].startswith("https://"), f"{where}: Only HTTPS URLs are supported.")
        else:
            check_fields(source, f"{where}.source", "type media_type data")
            require(source["media_type"] in MEDIA.get((kind, source["type"]), ()), f"{where}: bad media_type")
            require(source["type"] == "text" or not re.search(r"[^A-Za-z0-9+/=]", source["data"]), "base64")


def _check_signatures(model, everything):
    prefix = Prefix(model)
    for role, block in everything:
        if block.get("type") in THINKING:
            require(
                block.get("signature", block.get("data")) == prefix.sign(block.get("thinking")),
                "Invalid `signature` in `thinking` block. The block is bound to a different conversation.",
            )
        prefix.add(role, block)


def as_chat(request):
    messages = []
    for message in request["messages"]:
        parts, calls = [], []
        for block in blocks(message["content"]):
            if block["type"] == "tool_result":
                result = _content(block.get("content", ""))
                messages.append({"role": "tool", "tool_call_id": block["tool_use_id"], "content": result})
            elif block["type"] == "tool_use":
                calls.append(chat_call(block["id"], block["name"], json.dumps(block["input"])))
            elif block["type"] not in THINKING:
                parts.append(block)
        if parts or calls:
            said = {"role": message["role"], "content": _content(parts) or None}
            messages.append(said | {"tool_calls": calls} if calls else said)
    tools = [(t["name"], t.get("description"), t["input_schema"]) for t in request.get("tools", ())]
    return chat_request(request, _content(request.get("system", "")), messages, tools)


def _content(content):
    return chat_content([*map(_chat_part, blocks(content))])


def _chat_part(block):
    if block["type"] == "text":
        return {"type": "text", "text": block["text"]}
    source = block["source"]
    url = source.get("url") or f"data:{source['media_type']};base64,{source['data']}"
    if block["type"] == "image":
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "file", "file": {"filename": block.get("title"), "file_data": url}}


class Writer:
    def __init__(self, request, tokens=None):
        self.started = False
        self._request, self._tokens = request, tokens or Tokens()
        self._events, self._index, self._text, self._called = [], 0, None, False

    def write(self, parts):
        if not self.started:
            self._start()
        for part in parts:
            if isinstance(part, str):
                self._say(part)
                continue
            self._end_text()
            if part in (THINK, OMITTED):
                self._think(think() if part is THINK else "")
            elif part is REDACTED:
                self._open(block := {"type": "redacted_thinking", "data": self._prefix.sign(None)})
                self._close(block)
            else:
                self._call(*part)
        return self._flush()

    def end(self, finish):
        self._end_text()
        reason = "tool_use" if self._called and finish == "stop" else STOP_REASONS[finish]
        usage = {"output_tokens": 5, "output_tokens_details": {"thinking_tokens": 2}}
        self._emit("message_delta", delta={"stop_reason": reason, "stop_sequence": None}, usage=usage)
        self._emit("message_stop")
        return self._flush()

    def _start(self):
        self.started, self._prefix = True, Prefix(self._request["model"])
        for role, block in prompt(self._request):
            self._prefix.add(role, block)
        names = "input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"
        usage = dict(zip(names, self._tokens, strict=True), output_tokens=1)
        message = {"id": f"msg_{serial()}", "type": "message", "role": "assistant", "model": "scripted-1"}
        self._emit("message_start", message=message | {"content": [], "stop_reason": None, "usage": usage})
        self._emit("ping")

    def _think(self, text):
        signature = self._prefix.sign(text)
        self._open({"type": "thinking", "thinking": "", "signature": ""})
        for piece in filter(None, halves(text)):
            self._delta("thinking_delta", thinking=piece)
        self._delta("signature_delta", signature=signature)
        self._close({"type": "thinking", "thinking": text, "signature": signature})

    def _say(self, piece):
        if self._text is None:
            self._text = ""
            self._open({"type": "text", "text": ""})
        self._text += piece
        self._delta("text_delta", text=piece)

    def _end_text(self):
        if self._text is not None:
            self._close({"type": "text", "text": self._text})
            self._text = None

    def _call(self, name, arguments):
        self._called, text = True, encoded(arguments)
        self._open(block := {"type": "tool_use", "id": f"toolu_{serial()}", "name": name, "input": {}})
        for piece in ["", *([] if text == "{}" else halves(text))]:
            self._delta("input_json_delta", partial_json=piece)
        with suppress(ValueError):
            block = block | {"input": json.loads(text)}
        self._close(block)

    def _open(self, block):
        self._emit("content_block_start", index=self._index, content_block=block)

    def _delta(self, kind, **fields):
        self._emit("content_block_delta", index=self._index, delta={"type": kind, **fields})

    def _close(self, block):
        self._emit("content_block_stop", index=self._index)
        self._prefix.add("assistant", block)
        self._index += 1

    def _emit(self, kind, **fields):
        self._events.append({"type": kind, **fields})

    def _flush(self):
        events, self._events = self._events, []
        return named_frames(events)
