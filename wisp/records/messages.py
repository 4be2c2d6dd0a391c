"""A conversation, in no provider's format."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from wisp.records.taint import Taint


class Role(StrEnum):
    USER = "user"
    ASSISTANT = "assistant"
    TOOL = "tool"
    STEER = "steer"  # a further message of the user's, inside a turn
    NOTE = "note"  # reopens a turn after other turns; for the model, and not shown in history


FROM_USER = frozenset({Role.USER, Role.STEER, Role.NOTE})
NO_REPLY = "(no reply)"  # providers refuse an empty message, and some refuse two from the user in a row


class Image(NamedTuple):
    url: str  # data: or https:
    detail: str | None = None


class File(NamedTuple):
    url: str  # data:
    name: str


Part = str | Image | File


class Content(NamedTuple):
    """What a user said. With images or files, `parts` is all of it, and `text` has placeholders for them."""

    text: str
    parts: Sequence[Part] = ()
    taint: Taint | None = None  # if some of it is not the owner's


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str | None  # a JSON object, or None if the model wrote anything else


class Native(NamedTuple):
    """What only one API understands in a reply, such as signed reasoning. Only that API's module reads it.

    The items go back in their order, to the API and the model that made them and to no other.
    """

    api: str
    model: str
    items: Sequence[Any]
    prefix: str = ""  # a digest of the request that they answered, for a model that binds them to it


class Message(NamedTuple):
    position: int  # within its Session
    role: str
    text: str
    created_at: int
    parts: Sequence[Part] = ()  # as in Content; of a tool's result, only its images and files
    calls: Sequence[ToolCall] = ()
    call_id: str | None = None  # the call that a tool message answers
    native: Native | None = None
    failed: bool = False  # that call did not succeed, or this answer was stopped before its end
    turn_id: str = ""
    parts_bytes: int = 0  # the size of its parts on disk, where they stay until they are to be sent
    stands_in: bool = False  # it was made up for one request, in place of something missing or withheld


class Kept(NamedTuple):
    """The owner's words, or a skill, that compaction has carried over whole."""

    position: int
    role: str
    text: str


class Compaction(NamedTuple):
    """How a Session's history is shortened for the model. History itself is never changed.

    The numbers, except the last, are message positions.
    """

    summary: str = ""
    messages_from: int = 0  # the summary replaces the messages before this one
    pinned: int = -1  # except this one, which opens the turn that the summary ends inside
    whole_results_from: int = 0  # tool results before this one are clipped short
    attachments_from: int = 0  # images and files before this one are replaced by placeholders
    kept: tuple[Kept, ...] = ()
    max_result_chars: int | None = None  # for the other results and the summary; lasts for one request
