"""The rows that tell of a tool call as it starts and as it ends. No I/O.

A call's heading starts at the left edge. All else has a margin, which no argument, file or result can undo.
"""

import json
import re
import textwrap
from typing import Any

from wisp.cli.terminal.refusals import was_refused
from wisp.cli.terminal.rows import Style, counted, fit, paint
from wisp.text.review import wrap
from wisp.text.tool_words import TOOL_WORDS

_MAX_COMMAND_ROWS = 12
_MAX_DIFF_LINES = 24
_MAX_ROWS_PER_LINE = 3  # of a heading or a diff
_MAX_ERROR_ROWS = 4
_SLOW_MS = 1000
_DIFF_STYLES = {"+": Style.GREEN, "-": Style.RED}
_COMMAND_ENDING = re.compile(r"^(?:Error: )?\[((?:exit status|timed out) .*)\]$", re.MULTILINE)


def heading(started: Any, width: int) -> list[str]:
    name, arguments = started["name"], started.get("arguments", {})
    if name == "bash_run" and isinstance(command := arguments.get("command"), str):
        return _command_rows(command, width)
    if name in TOOL_WORDS and name != "bash_run" and "arguments" in started:
        verb, subject, _ = TOOL_WORDS[name]
        words = [verb, str(arguments.get(subject) or ".")]
        if name == "fs_grep" and (where := arguments.get("path") or arguments.get("glob")):
            words.append(f"in {where}")
    elif name == "unknown":
        words = ["a tool that does not exist"]
    else:
        words = [
            name,
            *(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items()),
        ]
    return [paint(row, Style.BOLD) for row in _wrapped(" ".join(words), width)]


def _wrapped(line: str, width: int, margin: str = "") -> list[str]:
    rows = wrap(line[: _MAX_ROWS_PER_LINE * width + 1].expandtabs(4).rstrip(), width, margin)
    if len(rows) > _MAX_ROWS_PER_LINE:
        rows[_MAX_ROWS_PER_LINE - 1 :] = [fit(f"{rows[_MAX_ROWS_PER_LINE - 1]}...", width)]
    return [row.rstrip() for row in rows]


def _command_rows(command: str, width: int) -> list[str]:
    shown = command.strip()[: _MAX_COMMAND_ROWS * width]
    rows = [
        row for line in shown.split("\n") for row in wrap(line.expandtabs(4).rstrip(), width, margin="  ")
    ]
    rows[0] = f"$ {rows[0][2:]}"
    is_cut = len(rows) > _MAX_COMMAND_ROWS or shown != command.strip()
    rest = [remark(f"{counted(len(command), 'character')} in all", width)] if is_cut else []
    return [paint(row, Style.BOLD) for row in rows[:_MAX_COMMAND_ROWS]] + rest


def output_rows(lines: list[str], width: int) -> list[str]:
    return [paint(fit(f"  | {line}".rstrip(), width), Style.DIM) for line in lines]


def remark(text: str, width: int) -> str:
    """Stands for what is left out."""
    return paint(fit(f"  ... {text}", width), Style.DIM)


def ending(call: Any, width: int, has_printed: bool) -> list[str]:
    """Nothing, for a quick call that went well and changed no file."""
    took = f"{call['durationMs'] / 1000:.1f} s" if call["durationMs"] >= _SLOW_MS else ""
    if was_refused(call):
        return [paint("  refused", Style.YELLOW)]
    if not call["ok"]:
        return [paint(row, Style.RED) for row in _failure_rows(call, took, width, has_printed)]
    rows = _diff_rows(call, width) if "diff" in call and "confirmation" not in call else []  # or it was shown
    return [*rows, paint(f"  took {took}", Style.DIM)] if took else rows


def _failure_rows(call: Any, took: str, width: int, has_printed: bool) -> list[str]:
    result = call.get("result", "")
    if call["name"] == "bash_run" and (endings := _COMMAND_ENDING.findall(result)):
        why = endings[-1]
    else:  # the result of a command that has printed starts with its output
        why = "" if has_printed else result.removeprefix("Error: ").partition("\n")[0]
    text = ("failed" + (f" after {took}" if took else "") + (f": {why}" if why else ""))[: 8 * width]
    rows = textwrap.wrap(text, max(width - 2, 1))
    if len(rows) > _MAX_ERROR_ROWS:
        rows[_MAX_ERROR_ROWS - 1 :] = [" ".join(rows[_MAX_ERROR_ROWS - 1 :])]
    return [fit(f"  {row}", width) for row in rows]


def _diff_rows(call: Any, width: int) -> list[str]:
    lines = [line for line in call["diff"].split("\n")[2:-1] if not line.startswith("\\")]
    rows = []
    for line in lines[:_MAX_DIFF_LINES]:
        sign, text = line[0], line[1:].rstrip()
        if hunk := re.match(r"@@ \S+ \+(\d+)", line):
            rows += [paint(f"  @ line {hunk[1]}", Style.DIM)] if int(hunk[1]) > 1 else []
        elif sign in _DIFF_STYLES:
            rows += [paint(row, _DIFF_STYLES[sign]) for row in _wrapped(text, width, f"  {sign} ")]
        else:
            rows += output_rows([text], width)
    if call["diffTruncated"]:
        rows.append(remark("too large to show whole", width))
    elif len(lines) > _MAX_DIFF_LINES:
        rows.append(remark(counted(len(lines) - _MAX_DIFF_LINES, "more line"), width))
    return rows
