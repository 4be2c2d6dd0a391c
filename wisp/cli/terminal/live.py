"""Shows a Run's events as they happen: the answer on stdout, and the work on stderr.

Rows are only ever added. The one thing that is redrawn is the spinner's line, so the screen survives a
resize, and what has scrolled away can be read back.
"""

import sys
from collections.abc import Sequence
from typing import Any

from wisp.cli.terminal import calls
from wisp.cli.terminal.output import print_text, screen_width
from wisp.cli.terminal.printout import Printout
from wisp.cli.terminal.spinner import Spinner

INCLUDE = "content", "reasoning"
_THOUGHT_CHARS = 2**10


class LiveView:
    def __init__(self, spinner: Spinner) -> None:
        self._spinner = spinner
        self._deltas: list[str] = []  # of the text under way
        self._answer = ""  # the last text that was shown whole
        self._last_shown: str | None = None  # "text" or "work"
        self._thought = ""  # its latest sentence
        self._running: dict[str, Any] = {}  # the `tool_call.started` of each call, by its id
        self._last_heading: str | None = None  # a call's id
        self._printout: Printout | None = None  # once the present command has printed

    def show(self, name: str, data: Any) -> None:
        if name == "text.delta":
            self._write(data["text"])
            return
        if name == "reasoning.delta":
            self._think(data["text"])
            return
        if name == "gap" and "only" in data:
            if data["only"] == "output" and self._printout:
                self._add_output("", after_gap=True)
            return
        self._end_text()
        if name == "text.reset":
            self._answer = ""
            self._add_rows(["[that answer broke off]"])
        elif name == "tool_call.started":
            self._start_call(data)
        elif name == "tool_call.output":
            self._add_output(data["text"], after_gap="skipped" in data)
        elif name == "tool_call":
            self._end_call(data)
        elif name == "run.completed" and data["output"]["text"].strip() not in ("", self._answer.strip()):
            self._write(data["output"]["text"])  # the stream did not replay this text as deltas
            self._end_text()

    def _turn_to(self, kind: str) -> None:
        """A blank line parts the model's words from its work."""
        self._spinner.hide()
        if self._last_shown not in (None, kind):
            print(file=sys.stderr, flush=True)
        self._last_shown = kind

    def _add_rows(self, rows: Sequence[str]) -> None:
        if rows:
            self._turn_to("work")
            print(*rows, sep="\n", file=sys.stderr, flush=True)
            self._spinner.show()

    # The model's words.

    def _write(self, text: str) -> None:
        self._turn_to("text")
        self._deltas.append(text)
        print_text(text, end="")

    def _end_text(self) -> None:
        if self._deltas:
            self._answer, self._deltas = "".join(self._deltas), []
            print_text("", end="" if self._answer.endswith("\n") else "\n")
            self._spinner.begin("working")
            self._spinner.show()
        self._thought = ""

    def _think(self, text: str) -> None:
        if not self._thought:
            self._spinner.begin("thinking")
        self._thought = (self._thought + text)[-_THOUGHT_CHARS:]
        self._spinner.detail = self._thought.rstrip().replace(". ", ".\n").rpartition("\n")[2]

    # Its work.

    def _start_call(self, started: Any) -> None:
        self._running[started["toolCallId"]], self._last_heading = started, started["toolCallId"]
        self._spinner.begin("running")
        self._add_rows(calls.heading(started, screen_width()))

    def _add_output(self, text: str, after_gap: bool) -> None:
        self._printout = self._printout or Printout()
        lines = self._printout.add(text, after_gap)
        self._spinner.detail = "" if text.endswith("\n") and lines else self._printout.latest
        self._add_rows(calls.output_rows(lines, screen_width()))

    def _end_call(self, call: Any) -> None:
        width, printout, self._printout = screen_width(), self._printout, None
        started = self._running.pop(call["toolCallId"], call)
        rows = []
        if printout:
            left_out, lines = printout.end()
            rows += [calls.remark(left_out, width)] if left_out else []
            rows += calls.output_rows(lines, width)
        rows += calls.ending(call, width, has_printed=bool(printout))
        if rows and self._last_heading != call["toolCallId"]:  # it ran together with others
            rows, self._last_heading = calls.heading(started, width) + rows, call["toolCallId"]
        self._spinner.begin("working")
        self._add_rows(rows)
