"""An alert on stdin, a draft on stdout. It keeps no state: the Runtime finds everything by the two keys.

With --ask, a call that no Rule allows waits for a person, and stdout has the ids that `wisp confirm` takes.
"""

import json
import os
import sys
from pathlib import Path

from wisp.client import Client, ClientError

PROJECT = Path(__file__).resolve().with_name("project")
TOKEN = os.environ.get("WISP_TOKEN") or sys.exit("Set WISP_TOKEN to a Service Token.")


def handle(incident, event, text):
    outcome = Client(token=TOKEN).run(
        [
            {"type": "text", "text": f"Triage this alert for incident {incident}."},
            {"type": "text", "text": text, "author": "third_party"},
        ],
        project=PROJECT,
        # An incident is a Session: made by its first alert, and found again by every later one.
        session=f"incident:{incident}",
        # An alert is a Run. Delivered twice, it meets the Run that it started the first time.
        key=f"incident-{incident}:{event}",
        confirmationMode="interactive" if "--ask" in sys.argv[1:] else "policy",
    )
    if outcome.status == "parked":  # yours would show the call to whoever is on call
        print(outcome.run_id, outcome.document["confirmations"][0]["id"])
    else:  # the Runtime drafts and the adapter sends, so yours would post this
        print("".join(char for char in outcome.text if char.isprintable() or char in "\n\t"))


try:
    alert = json.load(sys.stdin.buffer)
    fields = int(alert["incident"]), alert["event"], alert["text"]
except (ValueError, KeyError, TypeError):
    sys.exit('The alert must be JSON with "incident" (a number), "event" and "text".')
try:
    handle(*fields)
except ClientError as error:
    sys.exit(str(error))
