"""The front matter of a Markdown file, read as its author meant it: much of it is not valid YAML."""

import json
import re
from contextlib import suppress

_FIELD = r"""["']?([\w-]++)["']?[ \t]*+:(.*)"""
_BLOCK_HEADER = r"[|>][-+\d]{0,2}(?:\s++#.*)?"
_QUOTED = r"""("(?:[^"\\]|\\.)*+"|'(?:[^']|'')*+')(?:\s++#.*)?"""


def split(text: str) -> tuple[dict[str, str], str]:
    """The top-level fields, each as one line, and the body. A ValueError says what is wrong."""
    first, *lines = text.strip().split("\n")
    if first.rstrip() != "---":
        raise ValueError("does not start with front matter (a line of ---)")
    end = next((index for index, line in enumerate(lines) if line.rstrip() == "---"), None)
    if end is None:
        raise ValueError("has front matter that is never closed (by a line of ---)")
    return _fields(lines[:end]), "\n".join(lines[end + 1 :]).strip()


def _fields(lines: list[str]) -> dict[str, str]:
    fields: dict[str, list[str]] = {}
    value: list[str] = []
    margin = None
    for line in lines:
        content = line.lstrip()
        indent = len(line) - len(content)
        outermost = margin is None or indent <= margin
        if outermost and (field := re.match(_FIELD, content)):
            margin = indent
            value = fields[field[1].lower()] = [field[2].strip()]
        elif not (outermost and content.startswith("#")):
            value.append(content)
    return {name: _scalar(value) for name, value in fields.items()}


def _scalar(lines: list[str]) -> str:
    if re.fullmatch(_BLOCK_HEADER, lines[0]):
        return " ".join(" ".join(lines[1:]).split())
    text = " ".join(lines).strip()
    if quoted := re.fullmatch(_QUOTED, text):
        text = _unquote(quoted[1])
    return " ".join(text.split())


def _unquote(literal: str) -> str:
    if literal[0] == "'":
        return literal[1:-1].replace("''", "'")
    with suppress(ValueError):  # YAML's common escapes are JSON's
        return str(json.loads(literal, strict=False))
    return literal[1:-1]
