"""An app on `wisp.client` that may be killed at any moment. Run it in the Project, with a name.

Round after round it sends a message, steers it from inside its own function, and forks the Session. Its only
memory is the file of the rounds that it has finished, so after a kill it repeats the round under way.
"""

import json
import sys
from pathlib import Path

from wisp.client import Client, tool

NAME = sys.argv[1]
FINISHED, STOP = Path(f"../finished-{NAME}"), Path("../stop")
client = Client(patience=600)


def append(path, line):
    with open(path, "a") as file:
        file.write(f"{line}\n")


def session_of(number):
    """Every other round goes on in a fork of the last one's Session."""
    fields = {"projectRoot": str(Path.cwd()), "externalKey": f"{NAME}/{number // 2}"}
    if number // 2 % 3:
        fields["forkOf"] = {"sessionId": session_of(number - 2)}
    return client.call_patiently("POST", "/v1/sessions", fields)["id"]


def play_round(number):
    key, session = f"{NAME}/{number}", session_of(number)
    steer = {"input": f"steer {key}", "idempotencyKey": f"steer {key}", "whenBusy": "steer"}

    @tool(trusted=True, trusted_only=False)
    def note(text: str) -> str:
        """Write a note."""
        append("../effects", text)
        client.call_patiently("POST", f"/v1/sessions/{session}/runs", steer | {"wait": False})
        return "noted"

    def send(text, **fields):
        while (outcome := client.run(text, session_id=session, key=text, **fields)).status != "completed":
            assert outcome.document["failure"]["reason"] == "shutdown", outcome
        return outcome.document

    return [send(f"main {key}", tools=[note]), send(steer["input"], whenBusy="steer")]


first = len(FINISHED.read_text().splitlines()) if FINISHED.exists() else 0
for number in range(first, sys.maxsize):
    append(FINISHED, json.dumps(play_round(number)))
    if STOP.exists():
        break
