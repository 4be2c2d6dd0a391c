"""Anthropic's Messages API.

A reply's native items are its content blocks, in order. A `tool_use` block among them keeps only its place,
and is filled in from the message's calls.
"""

import json
from collections import defaultdict
from collections.abc import Set
from typing import Any

from wisp.proxy.providers import NO_QUIRKS, Quirks
from wisp.proxy.wire import claude
from wisp.proxy.wire.calls import Draft
from wisp.proxy.wire.parser import AnswerParser, began_again, count, make_usage
from wisp.proxy.wire.request import Rendered, Workaround, encode, portable, positive, room_to_answer
from wisp.records.messages import Image, Message, Part, Role, ToolCall
from wisp.records.model import ModelRequest, ToolSpec, Usage
from wisp.text import jsontext
from wisp.text.jsontext import Json

NAME = "messages"
PATH = "/messages"
VERSION = "2023-06-01"

SAFE_OUTPUT = 8192  # for a model whose own limit the catalog does not state

_STREAMED_FIELDS = ("text", "thinking", "signature", "partial_json")
_THINKING = ("thinking", "redacted_thinking")


def headers(token: str | None) -> dict[str, str]:
    return {"anthropic-version": VERSION} | ({"x-api-key": token} if token else {})


def output_limit(params: Json, window: int, most: int | None, quirks: Quirks = NO_QUIRKS) -> int:
    """This API has no default. A budget for thinking counts toward the limit, so it is added."""
    usual = room_to_answer(window, most or SAFE_OUTPUT)
    usual += count(params, "thinking", "budget_tokens")
    return positive(params.get("max_tokens")) or min(usual, most or usual)


# Rendering a request.


def render(request: ModelRequest, workarounds: Set[str], quirks: Quirks = NO_QUIRKS) -> Rendered:
    messages = portable(request, NAME, workarounds)
    render_tool = _tool if Workaround.NO_EAGER_INPUT in workarounds else _eager_tool
    tools = [render_tool(tool) for tool in request.tools]
    system = [_part(request.system)] if request.system else []
    bound = claude.bind([*tools, *system], messages, _blocks)
    if mark := claude.cache_mark(request.params, workarounds):
        system = _marked(system, mark)
        for index in claude.places_to_mark(messages):
            bound.items[index] = _marked(bound.items[index], mark)

    # The results of one step go back together, as one message of the user's.
    turns: list[Json] = []
    for message, blocks in zip(messages, bound.items, strict=True):
        role = "assistant" if message.role == Role.ASSISTANT else "user"
        if not turns or turns[-1]["role"] != role:
            turns.append({"role": role, "content": []})
        turns[-1]["content"] += blocks
    fields = {"model": request.model, "stream": True} | request.params
    fields |= {"max_tokens": request.output_limit or SAFE_OUTPUT, "cache_control": None}
    return Rendered(encode(fields, request.tools, render_tool, system=system, messages=turns), bound.prefix)


def _marked(blocks: list[Json], mark: Json) -> list[Json]:
    return [*blocks[:-1], blocks[-1] | {"cache_control": mark}] if blocks else []


def _blocks(message: Message) -> list[Json]:
    if message.call_id:
        content = [*map(_part, [message.text, *message.parts])] if message.parts else message.text
        result: Json = {"type": "tool_result", "tool_use_id": message.call_id, "content": content}
        return [result | {"is_error": True} if message.failed else result]
    if message.native:
        calls = iter(message.calls)
        return [_call(next(calls)) if item["type"] == "tool_use" else item for item in message.native.items]
    parts = message.parts or ([message.text] if message.text else [])
    return [*map(_part, parts), *map(_call, message.calls)]


def _part(part: Part) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    head, inline, data = part.url.partition(";base64,") if part.url.startswith("data:") else ("", "", "")
    source = {"type": "url", "url": part.url}
    if inline:
        media_type = head.removeprefix("data:").partition(";")[0].lower().replace("/jpg", "/jpeg")
        source = {"type": "base64", "media_type": media_type, "data": data}
    if isinstance(part, Image):
        return {"type": "image", "source": source}
    return {"type": "document", "source": source, "title": part.name or "file"}


def _call(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": json.loads(call.arguments or "{}")}


def _tool(tool: ToolSpec) -> Json:
    return {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}


def _eager_tool(tool: ToolSpec) -> Json:
    """Otherwise each argument is held back until it is whole, and a long file looks like a stall."""
    return _tool(tool) | {"eager_input_streaming": True}


# Parsing the answer.


class MessagesParser(AnswerParser):
    api = NAME

    def __init__(self, request: ModelRequest, rendered: Rendered) -> None:
        super().__init__(request, rendered)
        self._blocks: dict[int, Json] = {}  # as each started, by index
        self._pieces: dict[int, dict[str, list[str]]] = {}  # what has been streamed into its fields since

    def _take_event(self, event: Json) -> None:
        match event.get("type"):
            case "message_start":
                if self._blocks:
                    raise began_again()
                self._take_message(event["message"])
            case "content_block_start":
                self._start_block(event["index"], event["content_block"])
            case "content_block_delta":
                self._extend_block(event["index"], event["delta"])
            case "content_block_stop":
                self._unseen = False
            case "message_delta":
                self._take_message(event["delta"] | {"usage": event.get("usage")})
            case "message_stop":
                self.done = True

    def _take_document(self, document: Json) -> None:
        for index, block in enumerate(document["content"]):
            self._start_block(index, block)
        self._take_message(document)

    def _take_message(self, message: Json) -> None:
        self._model = message.get("model") or self._model
        self.finish_reason = message.get("stop_reason") or self.finish_reason
        self._counts |= jsontext.without_nulls(message.get("usage") or {})  # each count is the total so far

    def _start_block(self, index: int, block: Json) -> None:
        self._produced += len(str(block))
        if earlier := self._blocks.get(index):
            if earlier == block:  # the event was repeated
                return
            if earlier["type"] == "tool_use":
                raise began_again()
        self._blocks[index], self._pieces[index] = block, defaultdict(list)
        self._unseen = block["type"] != "text"
        self._received += len(str(block.get("input") or block.get("thinking") or ""))
        if block["type"] == "text":
            self._add_text(block.get("text") or "")
        elif block["type"] == "thinking":
            self._thoughts.add(block.get("thinking") or "", index)
        elif block["type"] == "fallback":  # another model has taken over
            self._model = block["to"]["model"]

    def _extend_block(self, index: int, delta: Json) -> None:
        for field in delta.keys() & _STREAMED_FIELDS:
            self._pieces[index][field].append(delta[field])
            if field == "text":
                self._add_text(delta[field])
            elif field == "signature":
                self._produced += len(delta[field])
            else:
                self._count(delta[field])
            if field == "thinking":
                self._thoughts.add(delta[field], index)

    def _drafts_and_items(self) -> tuple[list[Draft], list[Any]]:
        drafts: list[Draft] = []
        items: list[Json] = []
        intact, has_gap = True, False
        for index, start in self._blocks.items():
            streamed = self._pieces[index].items()
            block = start | {field: (start.get(field) or "") + "".join(pieces) for field, pieces in streamed}
            if block["type"] == "tool_use":
                arguments = block.get("partial_json") or block.get("input") or None
                draft = Draft.of(block.get("id"), block.get("name"), arguments)
                if len(drafts) < self._request.max_calls and not draft.repeats(drafts):
                    drafts.append(draft)
                    items.append({"type": "tool_use"})
            elif block["type"] != "text":
                items.append(block)
                intact = intact and not has_gap
            elif block.get("text", "").strip():
                items.append(_part(block["text"]))
            else:  # blank text is refused, and without it so is any thinking that follows
                has_gap = True
        while items and items[-1]["type"] in _THINKING:  # a message may not end with thinking
            items.pop()
        needed = intact and any(item["type"] in _THINKING for item in items)
        return drafts, items if needed else []

    def _usage(self) -> Usage:
        stated = self._counts
        cached = count(stated, "cache_read_input_tokens")
        return make_usage(
            stated,
            count(stated, "input_tokens") + count(stated, "cache_creation_input_tokens") + cached,
            count(stated, "output_tokens"),
            cached,
            count(stated, "output_tokens_details", "thinking_tokens"),
        )


parser = MessagesParser
