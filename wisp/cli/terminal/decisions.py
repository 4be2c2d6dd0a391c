"""Asks the person at the terminal to decide on a parked Run's calls."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from wisp.client.api import Client
from wisp.client.errors import ApiError, Unreachable
from wisp.system.terminal import Terminal, Withdrawn
from wisp.text.review import call_rows, wrap

_TYPE_AHEAD_SECONDS = 0.3  # less than anyone needs to read a call
_DECISIONS = {"y": "approve", "n": "deny", "p": "allow_project", "g": "allow_global"}
_WORDS = {"yes": "y", "no": "n"}


def ask_decisions(client: Client, terminal: Terminal | None, parked: Any, root: str) -> Any:
    """Ask about each call of a `run.parked` event. Returns the Run if it is left parked, and else None."""
    path = f"/v1/runs/{parked['runId']}"

    def is_waiting(confirmation_id: str) -> bool:
        return any(
            each["id"] == confirmation_id for each in client.call("GET", path).get("confirmations", ())
        )

    for confirmation in parked["confirmations"]:
        still_waits = partial(is_waiting, confirmation["id"])
        if not still_waits():  # the event is a replay, or someone else was quicker
            continue
        if not terminal:
            break
        send = partial(client.call, "POST", f"{path}/confirmations/{confirmation['id']}")
        try:
            _decide(terminal, confirmation, root, still_waits, send)
        except Withdrawn:
            terminal.write("This call no longer waits: it was decided elsewhere, or its Run has ended.\n")
        except EOFError:
            break
        except Unreachable as error:
            raise Unreachable(f"{error}; once it is back, see `wisp confirm`") from None
    else:
        return None
    run = client.call("GET", path)
    return run if run["status"] == "parked" else None


def _decide(
    terminal: Terminal,
    confirmation: Any,
    root: str,
    still_waits: Callable[[], bool],
    send: Callable[[object], object],
) -> None:
    def ask(question: str) -> str:
        time.sleep(_TYPE_AHEAD_SECONDS)  # so that keys that were already on their way are discarded too
        answer = terminal.read_line(question, still_waits).lower()
        return _WORDS.get(answer, answer)

    keys = [key for key, decision in _DECISIONS.items() if decision in confirmation["decisions"]]
    answer = _show(terminal, confirmation, root, ask)
    while True:
        while answer not in keys:
            answer = ask(f"Run it? [{'/'.join(keys)}] ")
        reason = (
            terminal.read_line("Reason, for the model (optional): ", still_waits) if answer == "n" else ""
        )
        try:
            send({"decision": _DECISIONS[answer], "reason": reason or None, "wait": False})
            return
        except ApiError as error:
            if error.status == 410:
                raise Withdrawn from None
            if error.status != 400:
                raise
            terminal.write("\n".join(wrap(str(error), terminal.size()[0])) + "\n")
            answer = answer if answer == "n" else ""


def _show(terminal: Terminal, confirmation: Any, root: str, ask: Callable[[str], str]) -> str:
    """Show the call and the choices. Returns "n" if the person denies it before its end, and else "".

    A long call comes a screen at a time, so that padding cannot scroll any part of it past unseen.
    """
    (width, height), tool = terminal.size(), confirmation["toolName"]
    choices = wrap(f"y: run this {tool} call   n: deny it", width)
    if "allow_project" in confirmation["decisions"]:
        choices += wrap("p: also allow all its later calls in this Project   g: in every Project", width)
    rows, page = call_rows(confirmation, root, width), max(height - len(choices) - 2, 1)
    terminal.write("\n")
    for start in range(0, len(rows), page):
        terminal.write("\n".join(rows[start : start + page]) + "\n")
        left = len(rows) - start - page
        if left > 0 and ask(f"{left} more rows. Enter shows them, n denies: ") == "n":
            return "n"
    terminal.write("\n".join(choices) + "\n")
    return ""
