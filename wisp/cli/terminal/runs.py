"""A Run's answer, its outcome and the calls that it waits on, as text."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from wisp.cli.exits import FAILED, Exit
from wisp.cli.terminal.output import format_time, note, screen_width
from wisp.cli.terminal.refusals import explain_refusals
from wisp.client.api import Client
from wisp.text.review import call_rows, spelled_out
from wisp.text.run_warnings import describe_warning


def answer_of(outcome: Any) -> str:
    output = outcome["output"]
    return json.dumps(output["structured"]) if "structured" in output else str(output["text"])


def project_of(client: Client, run: Any) -> str:
    holder = run if "projectRoot" in run else client.call("GET", f"/v1/sessions/{run['sessionId']}")
    return str(holder["projectRoot"])


def describe_waiting(client: Client, run: Any) -> str:
    """Each call that waits, with the command that answers it or ends the wait."""
    root, calls = project_of(client, run), []
    for each in run["confirmations"]:
        rows = call_rows(each, root, screen_width())
        # The count tells the reader when the start has scrolled off the screen.
        size = f"{len(rows)} rows above are this {each['toolName']} call."
        command = f"wisp confirm {run['runId']} {each['id']} approve|deny"
        calls.append("\n".join([*rows, f"{size} Answer by {format_time(each['expiresAt'])}:", command]))
    for each in run.get("calls", ()):
        state = "is running" if each["claimed"] else "has yet to run"
        calls.append(
            f"{run['runId']} waits until {format_time(each['expiresAt'])} for the program that sent it,"
            f" which {state} its own tool {each['name']}.\nTo stop waiting: wisp cancel {run['runId']}"
        )
    return "\n\n".join(calls)


def describe_decision(call: Any) -> str:
    """What the Rules said of a call, and what a person then decided."""
    decided = ", {decision} by {by}".format(**call["confirmation"]) if "confirmation" in call else ""
    if person := call.get("confirmation", {}).get("onBehalfOf"):
        decided += f" for {spelled_out(person)}"
    return f"{call['decision']}{decided}"


def report_outcome(
    client: Client,
    outcome: Any,
    root: str,
    strict: bool = False,
    interrupted: str | None = None,
    summary: Sequence[str] = (),
) -> int:
    """Print refusals, warnings, the rows of `summary` and any failure on stderr. Returns the exit code."""
    warnings = explain_refusals(client, outcome, root)
    warnings += [describe_warning(each) for each in outcome["warnings"] if each["code"] != "taint_refused"]
    for warning in warnings:
        note(warning)
    for row in summary:
        print(row, file=sys.stderr, flush=True)
    if outcome["status"] == "failed":
        raise Exit(FAILED, "the Run failed: {reason}. {message}".format(**outcome["failure"]))
    if outcome["status"] == "cancelled":
        cause = f"{interrupted}; " if interrupted else ""
        raise Exit(FAILED, f"{cause}the Run was cancelled")
    return FAILED if outcome["output"]["truncated"] or (strict and warnings) else 0
