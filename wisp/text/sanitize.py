"""Keeps outside text from passing as the kernel's framing or as a turn of the conversation.

A tag or token is defused by swapping its first character for a look-alike. No pattern here holds a
look-alike, so a swap cannot form another match, and the text keeps its length. Each pattern starts at a
character that the rest of it cannot run across, so the time is linear.
"""

import re
from collections import deque
from collections.abc import Iterator
from typing import Any

_INVISIBLE = (
    r"\x00-\x08\x0b-\x1f\x7f-\x9f"  # controls, except tab and newline
    r"\u061c\u200e\u200f\u202a-\u202e\u2066-\u206f"  # bidirectional and shaping controls
    r"\u00ad\u034f\u180e\u200b-\u200d\u2060-\u2065\ufeff\ufff9-\ufffb"  # zero width
    r"\u115f\u1160\u3164\uffa0\U0001bca0-\U0001bca3\U0001d173-\U0001d17a"  # fillers and format marks
    r"\ufe00-\ufe0d\U000e0000-\U000e0fff"  # tags and variation selectors, except the two that emoji need
)
# In these places one joiner is a part of the spelling. No tag or token has such characters.
_JOINING = r"[\u0620-\u0dff\u1000-\u109f\u1780-\u17ff\ufb50-\ufdff\ufe70-\ufefc]"  # Arabic to Khmer
_VIRAMA = r"[\u094d\u09cd\u0a4d\u0acd\u0b4d\u0bcd\u0c4d\u0ccd\u0d4d\u0dca]"  # it may end a word
_EMOJI = r"[\u2190-\u2bff\ufe0f\U0001f300-\U0001faff]"
_SPELLINGS = (
    rf"{_JOINING}[\u200c\u200d](?={_JOINING})",
    rf"{_VIRAMA}[\u200c\u200d]",
    rf"{_EMOJI}\u200d(?={_EMOJI})",
)
# `re` searches fastest for a pattern that starts with a plain class.
_INVISIBLE_RUN = f"[{_INVISIBLE}](?<!{'|'.join(_SPELLINGS)})[{_INVISIBLE}]*"
_BLANK = rf"\s{_INVISIBLE}\ufe0e\ufe0f"
_TAG = rf"[{_BLANK}/\\]*+" + rf"[{_BLANK}]*+".join(["[wW]", r"[iI\u0130\u0131]", r"[sS\u017f]", "[pP]", ":"])

# What follows "<". `<s>` is left alone: it is HTML too, and it opens no turn.
_ANGLE_TOKENS = (
    r'\|[\w\u2581"/:.=-]++\|?>',  # ChatML, Llama 3, Phi, Harmony, Cohere, Granite, Kimi, Gemma 4
    r"\w++\|>",  # Gemma 4's closing tokens
    r"/?\uff5c[\w\u2581\uff5c]",  # DeepSeek, Hunyuan
    r"(?:(?:start|end)_of_(?:turn|image|audio)|(?:start|end)_function_\w++|bos|eos)>",  # Gemma
    r"/?(?:tool_calls?|tool_response|think|arg_key|arg_value|sop)>",  # Qwen, Hermes, GLM
    r"/?(?:(?:seed|minimax):\w++|extra_id_\d++|SPECIAL_\d++|[BE]OS_TOKEN|TOOLCALL|TOOL_RESPONSE)>",
)
# What follows "[".
_SQUARE_TOKENS = (
    r"/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_(?:CALLS|RESULTS|CONTENT)|THINK|gMASK)\]",  # Mistral, GLM
    r"\|(?:system|user|assistant|tool|endofturn)\|\]",  # EXAONE
    r"e~\[",  # MiniMax
)
# Trying all of those is slow, so a glance at the next characters first rules out brackets in a crowd.
_ANGLE = rf"<(?=[^<>][^<>][^<>]|[|\uff5c]|[^<>][|\uff5c])(?={'|'.join([_TAG, *_ANGLE_TOKENS])})"
_SQUARE = rf"\[(?=[\w/|][\w~])(?={'|'.join(_SQUARE_TOKENS)})"
# A first character, its look-alike, the pattern, and strings of which every match holds one.
_SWAPS = (
    ("<", "\u2039", _ANGLE, (">", ":", "\uff5c")),
    ("<", "\u2039", "<(?=</?SYS>>)", ("SYS>>",)),  # Llama 2
    ("[", "\u27e6", _SQUARE, ("]", "~")),
    ("]", "\u27e7", r"\](?=~b\]|~!b\[)", ("~",)),  # MiniMax
)
# `re` holds the interpreter's lock until it returns, so even in a thread a long text is done in chunks. Each
# ends before a first character, and no pattern looks further than _OVERLAP past one.
_CHUNK, _OVERLAP = 2**16, 16
_LOOK_ALIKES = "\u2039\u27e6\u27e7"
_DEFUSED = rf"[{_LOOK_ALIKES}][^\s>\]{_LOOK_ALIKES}]{{0,40}}"  # with enough after it to tell tokens apart
_ATTRIBUTE_ESCAPES = str.maketrans(
    {"&": "&amp;", '"': "&quot;", "<": "&lt;", ">": "&gt;", **dict.fromkeys("\t\n\u2028\u2029", " ")}
)


def defuse(text: str) -> str:
    """Disarm framing tags and chat-template tokens, and change nothing else."""
    for first, look_alike, pattern, signs in _SWAPS:
        if first in text and any(sign in text for sign in signs):  # else it is not even compiled
            text = "".join(_swap(text, first, look_alike, pattern))
    return text


def _swap(text: str, first: str, look_alike: str, pattern: str) -> Iterator[str]:
    start = 0
    while (end := text.find(first, start + _CHUNK)) >= 0:
        yield re.sub(pattern, look_alike, text[start : end + _OVERLAP])[: end - start]
        start = end
    yield re.sub(pattern, look_alike, text[start:])


def has_look_alike(text: str) -> bool:
    return any(char in text for char in _LOOK_ALIKES)


def restore(text: str, *sources: str) -> str:
    """Undo `defuse` in text that the model writes back. `sources` are the real texts that it may have copied.

    A source may have a look-alike of its own, which the model cannot tell from a defused token. So each
    token is spelt as it is on the same line of a source, or else as at its same turn there, and a later
    source counts over an earlier one. Only a token that no source has is simply taken to be defused.
    """
    if not has_look_alike(text):
        return text
    found = [*_defused_tokens(text)]
    wanted = {key for _, keys in found for key in keys}
    spellings: dict[object, deque[str]] = {}
    for source in sources:
        own: dict[object, deque[str]] = {}
        for index, keys in _defused_tokens(defuse(source)):
            for key in wanted.intersection(keys):
                own.setdefault(key, deque()).append(source[index])
        spellings |= own
    swapped = text.replace("\u2039", "<").replace("\u27e6", "[").replace("\u27e7~", "]~")
    shown, real = defuse(swapped), {}
    for index, keys in found:
        queues = [spellings[key] for key in keys if key in spellings]
        known = [queue.popleft() if len(queue) > 1 else queue[0] for queue in queues]
        if shown[index] == text[index]:  # else `defuse` would not have put it here
            real[index] = known[0] if known else swapped[index]
    return re.sub(f"[{_LOOK_ALIKES}]", lambda match: real.get(match.start(), match[0]), text)


def _defused_tokens(text: str) -> Iterator[tuple[int, tuple[object, object]]]:
    """The index of each look-alike, and two keys: for its token on its line, and for its token anywhere."""
    for line in re.finditer(".+", text):
        line_key = hash(line[0].strip())
        for token in re.finditer(_DEFUSED, line[0]):
            yield line.start() + token.start(), ((line_key, token[0]), token[0])


def drop_invisible(text: str) -> str:
    return "".join([_drop_from_chunk(text, start, start + _CHUNK) for start in range(0, len(text), _CHUNK)])


def _drop_from_chunk(text: str, start: int, end: int) -> str:
    """A joiner at the chunk's edge is judged with its neighbour, if that is visible."""
    before, after = (
        re.sub(_INVISIBLE_RUN, "", char) for char in (text[start - 1 : start], text[end : end + 1])
    )
    kept = re.sub(_INVISIBLE_RUN, "", before + text[start:end] + after)
    return kept[len(before) : len(kept) - len(after)]


def sanitize(text: str) -> str:
    """Drop invisible characters, then defuse: in the other order, a drop could complete a token."""
    return defuse(drop_invisible(text))


def sanitize_json(value: Any) -> Any:
    """Sanitise every string of a JSON value, keys included."""
    if isinstance(value, str):
        return sanitize(value)
    if isinstance(value, list):
        return [sanitize_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    clean = {}
    for key, item in value.items():
        name = sanitize(key)
        if name == key or name not in value:  # a disguised key never takes the place of the real one
            clean[name] = sanitize_json(item)
    return clean


def frame(name: str, text: str, /, **attributes: str) -> str:
    """Wrap `text` in the kernel's tag `name`. Neither the text nor an attribute can close it."""
    pairs = [f' {key}="{sanitize(value).translate(_ATTRIBUTE_ESCAPES)}"' for key, value in attributes.items()]
    return f"<wisp:{name}{''.join(pairs)}>\n{defuse(text)}\n</wisp:{name}>"


def clip(text: str, limit: int) -> str:
    """Cut the middle out, down to `limit` characters with the mark. The mark stays even if it is longer."""
    mark_size = len(cut_mark(len(text)))
    if len(text) <= max(limit, mark_size):
        return text
    room = max(limit - mark_size, 0)
    tail = room // 2
    return text[: room - tail] + cut_mark(len(text) - room) + text[len(text) - tail :]


def cut_mark(count: int) -> str:
    # No tag or token can run across this, so the two ends cannot join into one.
    return f"\n[... {count} characters cut ...]\n"
