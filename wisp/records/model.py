"""A model, what it is asked and what it answers, in no provider's format."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from functools import cached_property
from operator import add
from typing import NamedTuple

from wisp.records.messages import Message, Native, ToolCall
from wisp.records.rules import Rule
from wisp.text.jsontext import Json, dumps


@dataclass(frozen=True, eq=False)
class ToolSpec:
    """What a model or an owner is told about a tool. It gives no way to run it."""

    name: str
    description: str
    parameters: Json  # a JSON Schema
    connector: str | None = field(default=None, kw_only=True)  # if set, schema and results are not trusted
    read_only: bool = field(default=False, kw_only=True)
    sends: bool = field(default=False, kw_only=True)  # it may act on, or tell things to, the world outside
    own_rule: Rule | None = field(default=None, kw_only=True)  # it ranks below all of the owner's

    @cached_property
    def size(self) -> int:
        """About how many characters it takes in a request, with the fields that an API wraps it in."""
        return len(dumps([self.name, self.description, self.parameters])) + 66

    @cached_property
    def encodings(self) -> dict[object, str]:
        """Where a request's renderer keeps the tool's JSON, by the function that rendered it."""
        return {}


class Limits(NamedTuple):
    """What a catalog states about a model, in tokens."""

    window: int | None = None
    output: int | None = None


class Model(NamedTuple):
    id: str
    context_window: int  # in tokens
    window_guessed: bool
    supports_tools: bool
    output_limit: int | None  # in tokens, if requests set one
    cuts_input: bool = False  # its server is known to cut a request that is too long, and give no error


class ModelRequest(NamedTuple):
    """What the channel is asked to send, in no provider's format."""

    model: str
    system: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec]
    params: Json  # the owner's modelParams, passed on unread
    max_calls: int = 1000  # any more tool calls in the reply are dropped
    output_limit: int | None = None  # the Model's
    window: int | None = None  # the Model's, unless that is a guess


class Usage(NamedTuple):
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0  # a part of the input
    reasoning_tokens: int = 0  # a part of the output
    cost: float | None = None  # in US dollars, if the provider states it or the model has a Price
    estimated: bool = False  # in part, since the provider did not state it all

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def plus(self, other: "Usage") -> "Usage":
        inputs, outputs, cached, reasoning = map(add, self[:4], other[:4])
        cost = self.cost if other.cost is None else round((self.cost or 0) + other.cost, 10)
        return Usage(inputs, outputs, cached, reasoning, cost, self.estimated or other.estimated)


class Price(NamedTuple):
    """In US dollars, for a million tokens."""

    input: float
    cached_input: float
    output: float

    def of(self, usage: Usage) -> float:
        fresh_tokens = usage.input_tokens - usage.cached_tokens
        inputs = fresh_tokens * self.input + usage.cached_tokens * self.cached_input
        return (inputs + usage.output_tokens * self.output) / 1e6


class Finish(StrEnum):
    """How a reply ended."""

    COMPLETE = auto()
    LENGTH = auto()  # at a limit on tokens
    FILTERED = auto()  # by a filter, a refusal, or anything else that is not a normal end
    BAD_CALL = auto()  # with a tool call that the provider could not parse


class Reply(NamedTuple):
    """The model's answer to one request."""

    text: str
    calls: Sequence[ToolCall]
    native: Native | None
    finish: Finish
    model: str  # the one that answered, by the provider's account
    usage: Usage

    @property
    def is_refusal(self) -> bool:
        """Some filters refuse a request with status 200 and an empty answer."""
        return self.finish is Finish.FILTERED and not self.text
