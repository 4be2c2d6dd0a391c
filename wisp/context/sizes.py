"""A request's size in bytes. Wisp has no model's tokeniser, so its estimates err on the large side."""

from wisp.records.messages import FROM_USER, Message, Part
from wisp.records.model import ModelRequest
from wisp.text.jsontext import dumps

BYTES_PER_TOKEN = 3  # English prose has about four; code, digits and other scripts have fewer

# What surrounds the text in a request: an API's fields, a time stamp, a frame.
MESSAGE_BYTES = 24
_STAMP_BYTES = 45
_RESULT_BYTES = 33
_CALL_BYTES = 52
_ATTACHMENT_BYTES = 1000 * BYTES_PER_TOKEN


def size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def message_size(message: Message, model: str) -> int:
    if message.call_id:
        attachments = len(message.parts) * _ATTACHMENT_BYTES
        return MESSAGE_BYTES + _RESULT_BYTES + len(message.call_id) + size(message.text) + attachments
    total = MESSAGE_BYTES + (sum(map(_part_size, message.parts)) if message.parts else size(message.text))
    if message.role in FROM_USER:
        return total + _STAMP_BYTES
    for call in message.calls:
        total += _CALL_BYTES + len(call.id) + len(call.name) + size(call.arguments or "")
    if message.native and message.native.model == model:
        total += size(dumps(message.native.items))
    return total


def _part_size(part: Part) -> int:
    return MESSAGE_BYTES + size(part) if isinstance(part, str) else _ATTACHMENT_BYTES


def estimate_tokens(request: ModelRequest) -> int:
    """For a request that broke off, or a server that reports no usage. A limit must hold there too."""
    texts = [request.system, *(each.text for each in request.messages)]
    texts += [call.arguments or "" for each in request.messages for call in each.calls]
    return (sum(map(size, texts)) + sum(tool.size for tool in request.tools)) // BYTES_PER_TOKEN
