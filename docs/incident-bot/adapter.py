"""An alert on stdin, a draft on stdout. It keeps no state: the Runtime finds everything by the two keys.

With --ask, a call that no Rule allows waits for a person, and stdout has the ids that `wisp confirm` takes.
"""

import json
import os
import sys
from http.client import HTTPConnection, HTTPException
from pathlib import Path

PROJECT = Path(__file__).resolve().with_name("project")
LOCK = Path(os.environ.get("WISP_HOME") or "~/.wisp").expanduser() / "runtime.lock"
TOKEN = os.environ.get("WISP_TOKEN", "").strip() or sys.exit("Set WISP_TOKEN to a Service Token.")


def post(path, body):
    try:
        url = json.loads(LOCK.read_bytes())["url"]
        connection = HTTPConnection(url.removeprefix("http://"))
        connection.request("POST", path, json.dumps(body), {"Authorization": f"Bearer {TOKEN}"})
        response = connection.getresponse()
        answer = json.load(response)
    except (OSError, HTTPException) as error:
        sys.exit(f"No Runtime answered ({error}). It is safe to send this alert again.")
    if response.status >= 400:
        sys.exit(answer["error"])
    return answer


def handle(incident, event, text):
    # An incident is a Session: made by its first alert, and found again by every later one.
    where = {"projectRoot": str(PROJECT), "origin": "cli", "title": f"incident {incident}"}
    session = post("/v1/sessions", {"externalKey": f"incident:{incident}", **where})

    # An alert is a Run. Delivered twice, it meets the Run that it started the first time.
    blocks = [
        {"type": "text", "text": f"Triage this alert for incident {incident}."},
        {"type": "text", "text": text, "author": "third_party"},
    ]
    run = {"input": blocks, "idempotencyKey": f"incident-{incident}:{event}"}
    run["confirmationMode"] = "interactive" if "--ask" in sys.argv[1:] else "policy"
    outcome = post(f"/v1/sessions/{session['id']}/runs", run)
    if outcome["status"] == "parked":  # yours would show the call to whoever is on call
        print(outcome["runId"], outcome["confirmations"][0]["id"])
        return
    if outcome["status"] != "completed":
        sys.exit(outcome["failure"]["message"] if outcome["status"] == "failed" else "The Run was cancelled.")

    # The Runtime drafts and the adapter sends. Yours would post this.
    print("".join(char for char in outcome["output"]["text"] if char.isprintable() or char in "\n\t"))


try:
    alert = json.load(sys.stdin.buffer)
    fields = int(alert["incident"]), alert["event"], alert["text"]
except (ValueError, KeyError, TypeError):
    sys.exit('The alert must be JSON with "incident" (a number), "event" and "text".')
handle(*fields)
