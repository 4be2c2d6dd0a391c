"""OpenAI's Chat Completions API, with the variations of the servers that copy it.

A reply's native items are its reasoning fields, as one object, and then each tool call's `extra_content`.
Mistral's reasoning is a part of the content, so its field is `content`, and holds the thinking chunks.
"""

from collections.abc import Iterator, Set
from io import StringIO
from itertools import chain, zip_longest
from operator import attrgetter
from typing import Any

from wisp.proxy.providers import NO_QUIRKS, Quirks
from wisp.proxy.wire import claude
from wisp.proxy.wire.calls import ChatCalls, Draft
from wisp.proxy.wire.parser import MALFORMED, AnswerParser, began_again, count, make_usage
from wisp.proxy.wire.request import Rendered, Workaround, encode, portable, positive, room_to_answer
from wisp.records.media import PDF
from wisp.records.messages import Image, Message, Native, Part, Role, ToolCall
from wisp.records.model import ModelRequest, ToolSpec, Usage
from wisp.text.jsontext import Json

NAME = "chat"
PATH = "/chat/completions"

_ABORTED = ("error", "abort", "aborted", "network_error", "insufficient_system_resource")
_LIMIT_FIELDS = frozenset({"max_tokens", "max_completion_tokens"})
_CLAUDE_AT_OPENROUTER = ("anthropic/", "~anthropic/")
_DUMMY_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}  # from Google's docs


def headers(token: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {token}"} if token else {}


def output_limit(params: Json, window: int, most: int | None, quirks: Quirks = NO_QUIRKS) -> int | None:
    """A limit above the model's own is refused, so none is set where that is not known."""
    if params.keys() & _LIMIT_FIELDS:
        return positive(params.get("max_completion_tokens") or params.get("max_tokens"))
    most = most or quirks.output_tokens
    return room_to_answer(window, most) if most else None


# Rendering a request.


def render(request: ModelRequest, workarounds: Set[str], quirks: Quirks = NO_QUIRKS) -> Rendered:
    messages = portable(request, NAME, workarounds)
    if any(map(attrgetter("parts"), messages)):
        messages = list(_with_attachments_apart(messages, Workaround.REPLY_AFTER_RESULTS in workarounds))
    if workarounds:
        messages = [_with_stand_ins(message, workarounds) for message in messages]
    if request.system:
        messages.insert(0, Message(-1, "system", request.system, 0))
    usage = None if Workaround.NO_STREAM_OPTIONS in workarounds else {"include_usage": True}
    fields = {"model": request.model, "stream": True, "stream_options": usage} | request.params
    if not fields.keys() & _LIMIT_FIELDS:
        fields[quirks.limit_field] = request.output_limit
    if not request.model.startswith(_CLAUDE_AT_OPENROUTER):
        rendered = [_message(message, quirks) for message in messages]
        return Rendered(encode(fields, request.tools, _tool, messages=rendered))

    bound = claude.bind(
        list(map(_tool, request.tools)), messages, lambda message: [_message(message, quirks)]
    )
    rendered = list(chain.from_iterable(bound.items))
    if mark := claude.cache_mark(request.params, workarounds):
        for index in {0, *claude.places_to_mark(messages)}:
            rendered[index] = _marked(messages[index], mark, quirks)
    return Rendered(
        encode(fields | {"cache_control": None}, request.tools, _tool, messages=rendered), bound.prefix
    )


def _with_attachments_apart(messages: list[Message], reply_first: bool) -> Iterator[Message]:
    """A result can hold only text here, so its images and files follow the step's last result."""
    parts: list[Part] = []
    for message, following in zip_longest(messages, messages[1:]):
        if message.call_id and message.parts:
            parts += [f'<wisp:attached to="{message.call_id}" by="the tool, not the owner"/>', *message.parts]
            message = message._replace(parts=())
        yield message
        if parts and not (following and following.call_id):
            if reply_first:
                yield Message(message.position, Role.ASSISTANT, "Let me see it.", 0)
            yield Message(message.position, Role.USER, "", 0, parts)
            parts = []


def _with_stand_ins(message: Message, workarounds: Set[str]) -> Message:
    """Give another model's reply the fields that this one insists on."""
    if message.role != Role.ASSISTANT or message.native:
        return message
    reasoning = {"reasoning_content": ""} if Workaround.EMPTY_REASONING in workarounds else {}
    extras = [_DUMMY_SIGNATURE] if message.calls and Workaround.DUMMY_SIGNATURES in workarounds else []
    return message._replace(native=Native(NAME, "", [reasoning, *extras]))


def _message(message: Message, quirks: Quirks) -> Json:
    if message.call_id:
        return {"role": "tool", "tool_call_id": message.call_id, "content": message.text}
    if not (message.calls or message.native):
        content = [_part(part, quirks) for part in message.parts] if message.parts else message.text
        return {"role": message.role, "content": content}
    reasoning, *extras = message.native.items if message.native else [None]
    reply: Json = {"role": "assistant", "content": message.text or None}
    if message.calls:
        reply["tool_calls"] = [_call(call, extra) for call, extra in zip_longest(message.calls, extras)]
    reply |= reasoning or {}
    if isinstance(reply["content"], list) and message.text:
        reply["content"] = [*reply["content"], _part(message.text, quirks)]
    return reply


def _marked(message: Message, mark: Json, quirks: Quirks) -> Json:
    *parts, last = (_part(part, quirks) for part in message.parts or [message.text])
    return _message(message, quirks) | {"content": [*parts, last | {"cache_control": mark}]}


def _part(part: Part, quirks: Quirks) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Image):
        detail = {"detail": part.detail} if part.detail else {}
        return {"type": "image_url", "image_url": {"url": part.url, **detail}}
    kind = quirks.pdf_part if part.url.startswith(f"data:{PDF}") else "file"
    forms: dict[str, Json] = {
        "file": {"file": {"filename": part.name, "file_data": part.url}},
        "image_url": {"image_url": {"url": part.url}},
        "document_url": {"document_url": part.url, "document_name": part.name},
    }
    return {"type": kind, **forms[kind]}


def _call(call: ToolCall, extra: object) -> Json:
    function = {"name": call.name, "arguments": call.arguments or "{}"}
    rendered: Json = {"id": call.id, "type": "function", "function": function}
    return rendered | {"extra_content": extra} if extra else rendered


def _tool(tool: ToolSpec) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


# Parsing the answer.


class ChatParser(AnswerParser):
    api = NAME

    def __init__(self, request: ModelRequest, rendered: Rendered) -> None:
        super().__init__(request, rendered)
        self._calls = ChatCalls(request.max_calls)
        self._reasoning: dict[str, StringIO] = {}
        self._details: list[list[Json]] = []
        self._thinking: list[list[Json]] = []  # Mistral's chunks, each as its fragments
        self._tries = _Tries()

    def _take_event(self, event: Json) -> None:
        for choice in self._choices(event):
            delta = choice.get("delta") or {}
            if self._tries.are_joined(event, delta):
                raise began_again()
            if len(delta) == 1 and type(text := delta.get("content")) is str:  # as nearly every one is
                self._add_text(text)
            else:
                self._take_delta(delta)

    def _take_document(self, document: Json) -> None:
        message = self._choices(document)[0]["message"]
        calls = [call | {"index": index} for index, call in enumerate(message.get("tool_calls") or ())]
        self._take_delta(message | {"tool_calls": calls})
        self.finish_reason = self.finish_reason or "stop"

    def _choices(self, chunk: Json) -> list[Json]:
        """Read the fields that chunks and whole completions share, and return the choices with index 0."""
        self._model = chunk.get("model") or self._model
        if isinstance(counts := chunk.get("usage") or (chunk.get("x_groq") or {}).get("usage"), dict):
            self._counts = counts
        choices = []
        for choice in chunk.get("choices") or ():
            if choice.get("index"):
                continue
            choices.append(choice)
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            if (native := choice.get("native_finish_reason")) and MALFORMED in str(native).lower():
                self.finish_reason = MALFORMED  # Gemini at OpenRouter
            elif choice.get("error") or self.finish_reason in _ABORTED:
                raise self._error(choice.get("error"))
        return choices

    def _take_delta(self, delta: Json) -> None:
        self._refused = self._refused or bool(delta.get("refusal"))
        content = delta.get("content") or delta.get("refusal") or ""
        if isinstance(content, list):  # Mistral's
            for part in content:
                if part.get("type") == "thinking":
                    self._take_thinking(part)
            content = "".join(part["text"] for part in content if part.get("type") == "text")
        self._add_text(content)
        self._thoughts.add(_thought_aloud(delta))
        for field in ("reasoning_content", "reasoning"):
            thought = delta.get(field)
            # DeepSeek refuses a call sent back with no `reasoning_content`, so an empty one is kept.
            if isinstance(thought, str) and (thought or field == "reasoning_content"):
                self._reasoning.setdefault(field, StringIO()).write(thought)
                self._count(thought)
        for detail in delta.get("reasoning_details") or ():
            self._produced += len(str(detail))
            if self._details and _continues(self._details[-1][0], detail):
                self._details[-1].append(detail)
            else:
                self._details.append([{**detail}])
        for fragment in delta.get("tool_calls") or ():
            self._produced += len(str(fragment))
            self._calls.feed(fragment)
            self._unseen = True
            if isinstance(arguments := (fragment.get("function") or {}).get("arguments"), str):
                self._received += len(arguments)

    def _take_thinking(self, fragment: Json) -> None:
        if not self._thinking or self._thinking[-1][-1].get("signature"):  # a signature ends a chunk
            self._thinking.append([])
        self._thinking[-1].append(fragment)
        self._produced += len(str(fragment))
        self._received += len(thought := _thought_in(fragment))
        self._thoughts.add(thought)

    def _drafts_and_items(self) -> tuple[list[Draft], list[Any]]:
        reasoning: Json = {field: thought.getvalue() for field, thought in self._reasoning.items()}
        if self._details:  # OpenRouter repeats their text in `reasoning`
            reasoning.pop("reasoning", None)
            reasoning["reasoning_details"] = [_join_details(fragments) for fragments in self._details]
        if chunks := list(filter(None, map(_join_thinking, self._thinking))):
            reasoning["content"] = chunks
        drafts = self._calls.drafts
        extras = [draft.extra for draft in drafts]
        return drafts, [reasoning, *extras] if reasoning or any(extras) else []

    def _usage(self) -> Usage:
        stated = self._counts
        return make_usage(
            stated,
            count(stated, "prompt_tokens"),
            count(stated, "completion_tokens"),
            count(stated, "prompt_tokens_details", "cached_tokens")
            or count(stated, "prompt_cache_hit_tokens"),
            count(stated, "completion_tokens_details", "reasoning_tokens"),
        )


parser = ChatParser


class _Tries:
    """Notices that a stream holds two completions, each of which opens with its role and has its own id.

    Some servers make up an id for each chunk, or use the time as one. Their ids prove nothing.
    """

    def __init__(self) -> None:
        self._last_id: object = None
        self._keeps_ids = False
        self._opened: set[object] = set()

    def are_joined(self, chunk: Json, delta: Json) -> bool:
        if chunk_id := chunk.get("id"):
            self._keeps_ids = self._keeps_ids or chunk_id == self._last_id
            self._last_id = chunk_id
            if delta.get("role") and len(self._opened) < 2 and not _is_the_time(chunk_id, chunk):
                self._opened.add(chunk_id)
        return self._keeps_ids and len(self._opened) > 1


def _is_the_time(chunk_id: object, chunk: Json) -> bool:
    return str(chunk_id).endswith(f"-{chunk.get('created')}")


def _thought_aloud(delta: Json) -> str:
    """Servers that fill more than one of these fields put the same text in each."""
    for field in ("reasoning_content", "reasoning"):
        if isinstance(thought := delta.get(field), str) and thought:
            return thought
    texts = (detail.get("text") or detail.get("summary") for detail in delta.get("reasoning_details") or ())
    return "".join(text for text in texts if isinstance(text, str))


def _thought_in(fragment: Json) -> str:
    return "".join(part.get("text") or "" for part in fragment.get("thinking") or ())


def _join_thinking(fragments: list[Json]) -> Json | None:
    text, signature = "".join(map(_thought_in, fragments)), fragments[-1].get("signature")
    chunk = {"type": "thinking", "thinking": [{"type": "text", "text": text}]}
    if signature:
        return chunk | {"signature": signature}
    return chunk if text else None


def _continues(first: Json, detail: Json) -> bool:
    same = all(first.get(key) == detail.get(key) for key in ("type", "index"))
    return same and detail.get("type") in ("reasoning.text", "reasoning.summary")


def _join_details(fragments: list[Json]) -> Json:
    """A signature covers a block's whole text, so the block must go back in one piece."""
    whole = dict(fragments[0])
    for fragment in fragments[1:]:
        whole |= {key: value for key, value in fragment.items() if value}
    for key in ("text", "summary"):
        if isinstance(whole.get(key), str):
            whole[key] = "".join(str(fragment.get(key) or "") for fragment in fragments)
    return whole
