"""A Run's answer, and the calls that it waits on, as text."""

import json
from typing import Any

from wisp.cli.terminal.output import format_time, screen_width
from wisp.client.api import Client
from wisp.text.review import call_rows


def answer_of(outcome: Any) -> str:
    output = outcome["output"]
    return json.dumps(output["structured"]) if "structured" in output else str(output["text"])


def project_of(client: Client, run: Any) -> str:
    holder = run if "projectRoot" in run else client.call("GET", f"/v1/sessions/{run['sessionId']}")
    return str(holder["projectRoot"])


def describe_waiting(client: Client, run: Any) -> str:
    """Each call that waits, with the command that answers it."""
    root, calls = project_of(client, run), []
    for each in run["confirmations"]:
        rows = call_rows(each, root, screen_width())
        # The count tells the reader when the start has scrolled off the screen.
        size = f"{len(rows)} rows above are this {each['toolName']} call."
        command = f"wisp confirm {run['runId']} {each['id']} approve|deny"
        calls.append("\n".join([*rows, f"{size} Answer by {format_time(each['expiresAt'])}:", command]))
    return "\n\n".join(calls)


def describe_decision(call: Any) -> str:
    """What the Rules said of a call, and what a person then decided."""
    decided = ", {decision} by {by}".format(**call["confirmation"]) if "confirmation" in call else ""
    return f"{call['decision']}{decided}"
