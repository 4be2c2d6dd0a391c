"""OpenAI's Responses API, used without state: every request carries the whole conversation.

A reply's native items are its output items, in order. A function call among them keeps only its place and its
item id, and the rest is filled in from the message's calls.
"""

from collections.abc import Iterator, Set
from typing import Any

from wisp.proxy.wire.calls import Draft
from wisp.proxy.wire.chat import headers as headers
from wisp.proxy.wire.parser import AnswerParser, count, make_usage
from wisp.proxy.wire.request import Rendered, Workaround, encode, portable, positive
from wisp.records.messages import Image, Message, Part, Role, ToolCall
from wisp.records.model import ModelRequest, ToolSpec, Usage
from wisp.text.jsontext import Json

NAME = "responses"
PATH = "/responses"

_ENCRYPTED_REASONING = "reasoning.encrypted_content"


def output_limit(params: Json, window: int, most: int | None) -> int | None:
    return positive(params.get("max_output_tokens"))


# Rendering a request.


def render(request: ModelRequest, workarounds: Set[str]) -> Rendered:
    include = request.params.get("include", [])
    if isinstance(include, list) and Workaround.NO_REASONING not in workarounds:
        include = include if _ENCRYPTED_REASONING in include else [*include, _ENCRYPTED_REASONING]
    fields = {"model": request.model, "stream": True, "store": False, "instructions": request.system or None}
    fields |= request.params | {"include": include or None}
    items = [item for message in portable(request, NAME, workarounds) for item in _items(message)]
    return Rendered(encode(fields, request.tools, _tool, input=items))


def _items(message: Message) -> Iterator[Json]:
    if message.call_id:
        output = [*map(_part, [message.text, *message.parts])] if message.parts else message.text
        yield {"type": "function_call_output", "call_id": message.call_id, "output": output}
    elif message.role != Role.ASSISTANT:
        yield {"role": "user", "content": [*map(_part, message.parts)] if message.parts else message.text}
    elif message.native:
        calls = iter(message.calls)
        for item in message.native.items:
            yield item | _call(next(calls)) if item["type"] == "function_call" else item
    else:
        if message.text:
            yield {"type": "message", "role": "assistant", "content": message.text}
        yield from map(_call, message.calls)


def _part(part: Part) -> Json:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if isinstance(part, Image):
        return {"type": "input_image", "image_url": part.url, "detail": part.detail or "auto"}
    return {"type": "input_file", "filename": part.name, "file_data": part.url}


def _call(call: ToolCall) -> Json:
    return {
        "type": "function_call",
        "call_id": call.id,
        "name": call.name,
        "arguments": call.arguments or "{}",
    }


def _tool(tool: ToolSpec) -> Json:
    # A strict tool, which is the default here, makes the model fill in every optional argument.
    described = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", **described, "strict": False}


# Parsing the answer.


class ResponsesParser(AnswerParser):
    """Text is taken from the deltas, to be streamed. All else is taken from the finished items."""

    api = NAME

    def __init__(self, request: ModelRequest, rendered: Rendered) -> None:
        super().__init__(request, rendered)
        self._items: list[tuple[int, Json]] = []  # each with its place, since they may finish out of order
        self._streamed_chars = 0  # of the message under way
        self._has_text = False

    def _take_event(self, event: Json) -> None:
        match kind := event.get("type", "").removeprefix("response."):
            case "output_text.delta" | "refusal.delta":
                self._refused = self._refused or kind == "refusal.delta"
                self._add_to_message(event["delta"])
            case "output_item.added":
                self._produced += 1
            case "output_item.done":
                self._take_item(event.get("output_index", len(self._items)), event["item"])
            case "completed" | "incomplete" | "failed":
                self._take_document({"status": kind} | event["response"])
                self.done = True
            case _ if kind.endswith(".delta"):  # reasoning or arguments
                self._produced += len(event["delta"])

    def _take_document(self, document: Json) -> None:
        status = document["status"]
        if document.get("error") or status not in ("completed", "incomplete"):
            raise self._error(document.get("error"))
        if not self._items:
            for place, item in enumerate(document.get("output") or ()):
                self._take_item(place, item)
        self._model, self._counts = document.get("model"), document.get("usage") or {}
        self.finish_reason = (document.get("incomplete_details") or {}).get("reason") or status

    def _take_item(self, place: int, item: Json) -> None:
        self._items.append((int(place), item))
        self._produced += len(str(item))
        if item["type"] != "message":
            return
        parts = item.get("content") or ()
        self._refused = self._refused or any(part.get("type") == "refusal" for part in parts)
        text = "".join(part.get("text") or part.get("refusal") or "" for part in parts)
        self._add_to_message(text[self._streamed_chars :])  # for a server that sends no deltas
        self._streamed_chars = 0

    def _add_to_message(self, piece: str) -> None:
        if piece:
            if self._has_text and not self._streamed_chars:  # such as a remark, and then the answer
                self._add_text("\n\n")
            self._add_text(piece)
            self._streamed_chars, self._has_text = self._streamed_chars + len(piece), True

    def _drafts_and_items(self) -> tuple[list[Draft], list[Any]]:
        drafts: list[Draft] = []
        items: list[Json] = []
        for _, item in sorted(self._items, key=lambda placed: placed[0]):
            if item["type"] == "function_call" and len(drafts) < self._request.max_calls:
                drafts.append(Draft.of(item.get("call_id"), item.get("name"), item.get("arguments")))
                items.append({key: item[key] for key in ("type", "id") if item.get(key)})
            elif item["type"] == "message" and item.get("content"):
                items.append(_without_logprobs(item))
            # Nothing is stored at the provider, so reasoning that comes as an id alone cannot go back.
            elif item["type"] == "reasoning" and (item.get("encrypted_content") or item.get("content")):
                items.append({key: value for key, value in item.items() if value is not None})
        while items and items[-1]["type"] == "reasoning":  # refused without the item that it led to
            items.pop()
        needed = any(item["type"] == "reasoning" or item.get("phase") for item in items)
        return drafts, items if needed else []

    def _usage(self) -> Usage:
        stated = self._counts
        return make_usage(
            stated,
            count(stated, "input_tokens"),
            count(stated, "output_tokens"),
            count(stated, "input_tokens_details", "cached_tokens"),
            count(stated, "output_tokens_details", "reasoning_tokens"),
        )


parser = ResponsesParser


def _without_logprobs(message: Json) -> Json:
    """They can be a hundred times the size of the text."""
    return message | {
        "content": [{k: v for k, v in part.items() if k != "logprobs"} for part in message["content"]]
    }
