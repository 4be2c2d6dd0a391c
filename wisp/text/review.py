"""Lays out a call that waits, for the person who decides on it. No I/O.

The model writes the arguments, and a stranger's text may have told it what to write. So each of their rows
starts with a margin that they cannot control, and is wrapped here, before the terminal would wrap it into a
row without one. A character that would be invisible, or would move others, is spelled out.
"""

import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

_MAX_MARKS = 2  # accents on one letter; a taller pile would cover the rows above
# Python calls these printable, but they have no ink: fillers, variation selectors and the empty Braille cell.
_BLANK = r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
_IN_THE_DIFF = ("content", "old", "new")
_SIGNS = {" ": "|", "-": "-", "+": "+"}
_SOURCES = {
    "third_party": "a third party's text",
    "token": "text from the untrusted token {}",
    "connector": "text from the Connector {}",
    "shell": "the output of a shell that can reach the network",
    "memory": "the Project's memory, {}",
    "file": "the marked file {}",
}


def describe_taint(taint: Any) -> str:
    """Where a Session's taint came from. A stranger may have chosen a file's name, so it is quoted."""
    if taint["kind"] == "file" and taint["name"] == ".":
        return "files of a Project that is marked as a whole"
    name = spelled_out(json.dumps(taint["name"], ensure_ascii=False))
    return _SOURCES.get(taint["kind"], "text that you do not vouch for").format(name)


def call_rows(confirmation: Any, root: str, width: int) -> list[str]:
    """The tool, its arguments and what it would change, in rows of at most `width` columns."""
    rows = wrap(f"{confirmation['toolName']} waits for a decision, in {root}", width)
    if taint := confirmation.get("taintedBy"):
        rows += wrap(f"The Session has seen {describe_taint(taint)}.", width)
    arguments, preview = confirmation["args"], confirmation.get("preview")
    if preview and not preview.get("truncated"):
        arguments = {name: value for name, value in arguments.items() if name not in _IN_THE_DIFF}
    for name, value in arguments.items():
        label = name if re.fullmatch(r"\w+", name, re.ASCII) else json.dumps(name)
        if not isinstance(value, str):
            label, value = f"{label} (JSON)", json.dumps(value, ensure_ascii=False, indent=2)
        rows += wrap(f"{label}:", width, margin="  ")
        for line in value.split("\n"):
            rows += wrap(line, width, margin="  | ")
    return rows + _preview_rows(preview, width) if preview else rows


def _preview_rows(preview: Any, width: int) -> list[str]:
    if not preview["diff"]:
        return wrap("Nothing would change.", width, margin="  ")
    old_name, new_name, *lines = preview["diff"].removesuffix("\n").split("\n")
    rows = ["  creates:" if old_name == "--- /dev/null" else "  changes:"]
    rows += wrap(new_name.removeprefix("+++ ").replace("b/", "", 1), width, margin="  @ ")
    for line in lines:
        text = line[1:] if line[0] in _SIGNS else line.strip("@\\ ")
        rows += wrap(text, width, margin=f"  {_SIGNS.get(line[0], '@')} ")
    if preview.get("truncated"):
        rows += wrap("The rest of the change is too long to show.", width, margin="  ")
    return rows


def wrap(line: str, width: int, margin: str = "") -> list[str]:
    """One line as rows. In a row that continues it, the margin ends in `>`."""
    rows, used = [margin], len(margin)
    for piece in _spell_out(line):
        # Terminals disagree on which characters are wide, so allow for the worst.
        columns = len(piece) if piece.isascii() else 2
        if used + columns > width:
            rows.append(f"{margin[:-1]}>")
            used = len(rows[-1])
        rows[-1] += piece
        used += columns
    return rows


def is_hidden(char: str) -> bool:
    """Whether a terminal would obey the character or not show it, though a model reads it."""
    return not char.isprintable() or bool(re.match(_BLANK, char))


def spelled_out(text: str, keep: str = "") -> str:
    """`text` on one line, with each hidden character that is not in `keep` as its number."""
    if text.isascii() and text.isprintable():
        return text
    return "".join(f"<U+{ord(char):04X}>" if is_hidden(char) and char not in keep else char for char in text)


def _spell_out(line: str) -> Iterator[str]:
    marks = 0
    for index, char in enumerate(line):
        marks = marks + 1 if unicodedata.category(char).startswith("M") else 0
        is_last_space = char == " " and index == len(line) - 1
        looks_spelled_out = line.startswith(("<U+", "<TAB>"), index)
        if char == "\t":
            yield "<TAB>"
        elif is_hidden(char) or marks > _MAX_MARKS or is_last_space or looks_spelled_out:
            yield f"<U+{ord(char):04X}>"
        else:
            yield char
