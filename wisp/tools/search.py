"""Finds Connectors' tools by keywords, and says in few words what there is to find. No I/O.

Tools are ranked by BM25: a word counts for more the fewer tools have it, and for less in a long description.
A word in a tool's name counts most.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from wisp.text.jsontext import dumps
from wisp.tools.tool import Tool

INDEX_CHARS = 290  # it is in every request
MAX_DESCRIBED = 5
DESCRIBED_CHARS = 6000  # the best match is described whatever its size
MAX_RUNNERS_UP = 12
SUMMARY_CHARS = 100
MAX_QUERY_CHARS = 1000

_NAME_WEIGHT = 1.5  # a description can give a word at most 1
_WORD = re.compile(r"[A-Z]{2,}s?(?![a-z])|[^\W_][^\W_A-Z]*")  # splits both snake_case and camelCase
_ENDING = re.compile(r"(?<=\w{3})(?:ies|ied|ing|ed|es|(?<!s)s|e|y)$")
_FILLER = {
    "a", "an", "and", "by", "for", "from", "in", "is", "it", "my", "of", "on", "or", "the", "to", "with",
}  # fmt: skip
_COMMON_VERBS = {"add", "create", "delete", "get", "list", "set", "update"}
# Servers differ in what they call the same thing. Each group counts as its first word.
_SYNONYMS = (
    ("get", "read", "retrieve", "fetch", "show"),
    ("search", "find", "query"),
    ("create", "new", "make"),
    ("update", "edit", "modify", "change"),
    ("delete", "remove"),
    ("mail", "email", "gmail", "inbox"),
    ("issue", "ticket"),
    ("folder", "directory"),
    ("repo", "repository"),
    ("doc", "document"),
    ("sheet", "spreadsheet"),
)
_MEANINGS = {_ENDING.sub("", word): group[0] for group in _SYNONYMS for word in group}


class Found(NamedTuple):
    described: Sequence[Tool]
    runners_up: Sequence[Tool] = ()  # the model is shown how their descriptions begin
    listed: Sequence[Tool] = ()  # and of these, only the names


def index(tools: Sequence[Tool]) -> str:
    """A line for each Connector: its tools' names, or if those are too long, the commonest words in them."""
    names: dict[str, list[str]] = {}
    for tool in tools:
        names.setdefault(str(tool.connector), []).append(_short_name(tool))
    lines: dict[str, str] = {}
    room = INDEX_CHARS
    for connector in sorted(names, key=lambda each: len(", ".join(names[each]))):
        share = room // (len(names) - len(lines))  # what a short line leaves goes to the longer ones
        lines[connector] = _index_line(connector, names[connector], share)
        room -= len(lines[connector]) + 1
    return "\n".join(lines[connector] for connector in sorted(lines))


def _index_line(connector: str, names: Sequence[str], max_chars: int) -> str:
    line = f"{connector}: {', '.join(names)}"
    if len(line) <= max_chars:
        return line
    line = f"{connector} ({len(names)})"
    counts = Counter(word for name in names for word in _words(name) if word not in _COMMON_VERBS)
    separator, used = ": ", {*_stems(connector)}
    for word, _ in counts.most_common():
        if len(line + separator + word) > max_chars:
            break
        if _stem(word) not in used:
            line, separator = line + separator + word, " "
            used.add(_stem(word))
    return line


def find(tools: Sequence[Tool], query: str) -> Found:
    query = query[:MAX_QUERY_CHARS]
    prefix = f"mcp__{query.strip().lower().removeprefix('mcp__').rstrip('_*')}__"
    if listed := [tool for tool in tools if tool.name.startswith(prefix)]:
        return Found((), listed=listed)
    # A short name such as `search` is also a plain word, so only a whole name ends the search.
    asked = set(re.findall(r"[\w-]+", query))
    matches = [tool for tool in tools if tool.name in asked] or _rank(tools, query)
    described, room = matches[:1], DESCRIBED_CHARS - sum(tool.size for tool in matches[:1])
    for tool in matches[1:MAX_DESCRIBED]:
        if (room := room - tool.size) >= 0:
            described.append(tool)
    return Found(described, matches[len(described) :][:MAX_RUNNERS_UP])


def render(found: Found) -> str:
    parts = [
        f"## {tool.name}\n{tool.description.strip()}\nArguments: {dumps(tool.parameters)}"
        for tool in found.described
    ]
    instructions = {tool.connector: tool.instructions for tool in found.described if tool.instructions}
    parts += [f"## What the server of {name} says\n{text}" for name, text in instructions.items()]
    if found.described:
        parts.append(
            "These are called with tool_call. They run outside your folder, and need absolute paths."
        )
    lines = [
        f"{tool.name}: {' '.join(tool.description.split())[:SUMMARY_CHARS]}" for tool in found.runners_up
    ]
    lines += [tool.name for tool in found.listed]
    if lines:
        parts.append("\n".join(["To see the arguments of any of these, search for its whole name:", *lines]))
    return "\n\n".join(parts) or "No tool matches. Try other words, or a Connector's name alone."


def _rank(tools: Sequence[Tool], query: str) -> list[Tool]:
    """Those that have a word of the query, the best first."""
    wanted = set(_stems(query))
    names = [set(_stems(_short_name(tool))) for tool in tools]
    texts = [Counter(_stems(" ".join([tool.description, *tool.parameters["properties"]]))) for tool in tools]
    labels = [name.union(_stems(str(tool.connector))) for tool, name in zip(tools, names, strict=True)]
    having = Counter(
        word for label, text in zip(labels, texts, strict=True) for word in wanted & {*label, *text}
    )
    rarity = {word: math.log(1 + len(tools) / count) for word, count in sorted(having.items())}
    usual_length = 1 + sum(text.total() for text in texts) / max(len(texts), 1)
    scores = {}
    for tool, name, label, text in zip(tools, names, labels, texts, strict=True):
        damping = 0.3 + 0.9 * text.total() / usual_length
        score = sum(
            weight * (_NAME_WEIGHT * (word in label) + text[word] / (text[word] + damping))
            for word, weight in rarity.items()
        )
        # "Create an issue" means `create_issue`, rather than `create_issue_link`.
        scores[tool] = score * (1 + len(name & wanted) / max(len(name), 1) / 2)
    return sorted((tool for tool in tools if scores[tool]), key=lambda tool: -scores[tool])


def _short_name(tool: Tool) -> str:
    return tool.name.removeprefix(f"mcp__{tool.connector}__")


def _words(text: str) -> list[str]:
    return [word for word in map(str.lower, _WORD.findall(text)) if word not in _FILLER]


def _stems(text: str) -> list[str]:
    return [*map(_stem, _words(text))]


def _stem(word: str) -> str:
    """The same for "create", "creates", "creating" and "new"."""
    stem = _ENDING.sub("", word)
    return _MEANINGS.get(stem, stem)
