"""OpenAI's Responses API, used without state: every request carries the whole conversation.

A reply's native items are its output items, in order. A function call among them keeps only its place and its
item id, and the rest is filled in from the message's calls.
"""

from collections import defaultdict
from collections.abc import Iterator, Set
from typing import Any

from wisp.failures import ProxyError, Reason
from wisp.proxy.providers import NO_QUIRKS, Quirks
from wisp.proxy.wire.calls import Draft
from wisp.proxy.wire.chat import headers as headers
from wisp.proxy.wire.parser import AnswerParser, count, make_usage
from wisp.proxy.wire.request import Rendered, Workaround, encode, portable, positive
from wisp.records.messages import Image, Message, Part, Role, ToolCall
from wisp.records.model import ModelRequest, ToolSpec, Usage
from wisp.text.jsontext import Json

NAME = "responses"
PATH = "/responses"

_THOUGHT_DELTAS = ("reasoning_text.delta", "reasoning_summary_text.delta", "reasoning.delta")
_BETWEEN_MESSAGES = "\n\n"
_ENCRYPTED_REASONING = "reasoning.encrypted_content"


def output_limit(params: Json, window: int, most: int | None, quirks: Quirks = NO_QUIRKS) -> int | None:
    return positive(params.get("max_output_tokens"))


# Rendering a request.


def render(request: ModelRequest, workarounds: Set[str], quirks: Quirks = NO_QUIRKS) -> Rendered:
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
    """The final response decides what the reply is. Deltas only let its text be published early.

    Some servers end with an empty one, and then the items that were streamed stand in for it.
    """

    api = NAME

    def __init__(self, request: ModelRequest, rendered: Rendered) -> None:
        super().__init__(request, rendered)
        self._streamed = _StreamedItems(None)
        self._output: list[Json] = []
        self._last_place: int | None = None  # of the message that text was last published from

    def _take_event(self, event: Json) -> None:
        place = int(event.get("output_index") or 0)
        match kind := event.get("type", "").removeprefix("response."):
            case "created":
                response_id = (event.get("response") or {}).get("id")
                if response_id != self._streamed.response_id:  # the first try, or a gateway's next
                    self._streamed = _StreamedItems(response_id)
            case "output_item.added":
                item = self._streamed.begun[place] = event.get("item") or {}
                self._produced += len(str(item))
                self._unseen = item.get("type") != "message"
            case "output_text.delta" | "refusal.delta":
                self._streamed.deltas[place].append(event["delta"])
                if kind == "refusal.delta":
                    self._streamed.refusals.add(place)
                self._publish(place, self._streamed.begun.get(place, {}), event["delta"])
            case "output_item.done":
                self._finish_item(place, event["item"])
            case "completed" | "incomplete" | "failed":
                self._take_document({"status": kind} | event["response"])
                self.done = True
            case _ if kind in _THOUGHT_DELTAS and isinstance(event["delta"], str):
                self._count(event["delta"])
                self._thoughts.add(event["delta"], (place, event.get("summary_index")))
                self._streamed.thought_aloud.add(place)
            case _ if kind.endswith(".delta"):  # such as arguments
                self._count(event["delta"])

    def _finish_item(self, place: int, item: Json) -> None:
        self._streamed.finished[place, item["type"], item.get("call_id") or item.get("id")] = item
        self._produced += len(str(item))
        self._unseen = False
        if item["type"] == "message" and place not in self._streamed.deltas:  # some servers send none
            self._publish(place, item, _text_of(item))
        elif item["type"] == "reasoning" and place not in self._streamed.thought_aloud:
            self._thoughts.add(_thought_in(item), place)
            self._streamed.thought_aloud.add(place)

    def _publish(self, place: int, message: Json, piece: str) -> None:
        if _is_commentary(message):
            self._count(piece)
        elif piece:
            if self._last_place not in (None, place):
                self._add_text(_BETWEEN_MESSAGES)
            self._add_text(piece)
            self._last_place = place

    def _take_document(self, document: Json) -> None:
        status = document["status"]
        if document.get("error") or status not in ("completed", "incomplete"):
            raise self._error(document.get("error"))
        if output := document.get("output"):
            self._settle([self._streamed.with_reasoning(item) for item in output])
        elif status == "completed" and self._streamed.lacks_a_call():
            raise ProxyError(Reason.NETWORK, "a part of the answer was lost")
        else:
            self._settle(self._streamed.output())
        self._model, self._counts = document.get("model"), document.get("usage") or {}
        self.finish_reason = (document.get("incomplete_details") or {}).get("reason") or status

    def _end_at_window(self) -> None:
        super()._end_at_window()
        self._settle(self._streamed.output())

    def _settle(self, output: list[Json]) -> None:
        self._output = output
        if not self._thoughts.has_begun:
            for place, item in enumerate(output):
                self._thoughts.add(_thought_in(item) if item["type"] == "reasoning" else "", place)
        messages = [item for item in output if item["type"] == "message"]
        parts = [part for message in messages for part in message.get("content") or ()]
        self._refused = any(part.get("type") == "refusal" for part in parts)
        texts = [_text_of(message) for message in messages if not _is_commentary(message)]
        self._whole_text = _BETWEEN_MESSAGES.join(filter(None, texts))
        arguments = sum(len(str(item.get("arguments", ""))) for item in output)
        # There may have been no deltas.
        self._received = max(self._received, len(self._whole_text) + arguments)

    def _drafts_and_items(self) -> tuple[list[Draft], list[Any]]:
        drafts: list[Draft] = []
        items: list[Json] = []
        for item in self._output:
            if item["type"] == "function_call":
                draft = Draft.of(item.get("call_id"), item.get("name"), item.get("arguments"))
                if len(drafts) < self._request.max_calls and not draft.repeats(drafts):
                    drafts.append(draft)
                    items.append({key: item[key] for key in ("type", "id") if item.get(key)})
            elif item["type"] == "message" and item.get("content"):
                items.append(_without_logprobs(item))
            # Nothing is stored at the provider, so reasoning that comes as an id alone cannot go back.
            elif item["type"] == "reasoning" and _has_reasoning(item):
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


class _StreamedItems:
    """What the events of one response have said of its items. Hearing of an item again changes nothing."""

    def __init__(self, response_id: object) -> None:
        self.response_id = response_id
        self.begun: dict[int, Json] = {}  # by place
        self.deltas = defaultdict[int, list[str]](list)  # of each message, by place
        self.refusals: set[int] = set()  # the places of messages whose deltas are a refusal
        self.thought_aloud: set[int] = set()  # the places of reasoning that has been published
        self.finished: dict[tuple[int, str, object], Json] = {}  # by place, type and id

    def output(self) -> list[Json]:
        """The finished items in order, and what there is of any message that was not finished."""
        placed = [(place, item) for (place, _, _), item in self.finished.items()]
        whole = {place for place, item in placed if item["type"] == "message"}
        placed += [(place, self._unfinished(place)) for place in self.deltas.keys() - whole]
        return [item for _, item in sorted(placed, key=lambda pair: pair[0])]

    def _unfinished(self, place: int) -> Json:
        text = "".join(self.deltas[place])
        part: Json = {"type": "output_text", "text": text, "annotations": []}
        if place in self.refusals:
            part = {"type": "refusal", "refusal": text}
        message = {"type": "message", "role": "assistant", "status": "incomplete", "content": [part]}
        return self.begun.get(place, {}) | message

    def lacks_a_call(self) -> bool:
        begun = {place for place, item in self.begun.items() if item.get("type") == "function_call"}
        return bool(begun - {place for place, _, _ in self.finished})

    def with_reasoning(self, item: Json) -> Json:
        """An item of the final response, which may leave out reasoning that has been streamed."""
        if item["type"] != "reasoning" or _has_reasoning(item):
            return item
        same = (each for key, each in self.finished.items() if key[1:] == ("reasoning", item.get("id")))
        return next(same, item)


def _has_reasoning(item: Json) -> bool:
    return bool(item.get("encrypted_content") or item.get("content"))


def _thought_in(item: Json) -> str:
    """It is only shown, so a shape that is not known must not fail the answer."""
    parts = item.get("content") or item.get("summary")
    texts = [part.get("text") for part in parts if isinstance(part, dict)] if isinstance(parts, list) else []
    return "\n\n".join(text for text in texts if isinstance(text, str))


def _is_commentary(message: Json) -> bool:
    """A remark on the work under way. It goes back to the model, and is no part of the answer."""
    return message.get("phase") == "commentary"


def _text_of(message: Json) -> str:
    return "".join(part.get("text") or part.get("refusal") or "" for part in message.get("content") or ())


def _without_logprobs(message: Json) -> Json:
    """They can be a hundred times the size of the text."""
    content = [{k: v for k, v in part.items() if k != "logprobs"} for part in message["content"]]
    return message | {"content": content}
