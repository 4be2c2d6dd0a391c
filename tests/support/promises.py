"""The promises of docs/runs.md and docs/webhooks.md, as checks on a Runtime that has been through crashes.

Each turn's message is its key. `completed` maps a key to the outcome that its caller was given, and `runs`
maps an id to the Run as it reads now.
"""

from collections import Counter

from tests.support.receiver import RUN_EVENTS


def check_outcomes(wisp, given):
    """No outcome that anyone was given is lost or changed. Returns `runs`."""
    runs = {run["runId"]: run for run in wisp.everything("/v1/runs", "runs")}
    for outcome in given:
        assert runs.get(outcome["runId"]) == outcome
    return runs


def messages(wisp):
    sessions = wisp.everything("/v1/sessions", "sessions")
    return [m for each in sessions for m in wisp.everything(f"/v1/sessions/{each['id']}/history", "messages")]


def check_history(said, completed):
    """Each turn's message and its answer are there once."""
    assert sorted(m["text"] for m in said if m["role"] == "user") == sorted(completed)
    answers = sorted(m["text"] for m in said if m["role"] == "assistant" and m["text"])
    assert answers == sorted(outcome["output"]["text"] for outcome in completed.values())


def check_deliveries(deliveries, runs):
    """Each Run's end has arrived, and every delivery under one id. Returns the parks that were announced."""
    ended = [each.data for each in deliveries if each.type in RUN_EVENTS]
    assert {data["runId"] for data in ended} == runs.keys()
    for data in ended:
        assert data == runs[data["runId"]]
    parks = {
        each.data["confirmations"][0]["id"]: each.data
        for each in deliveries
        if each.type == "confirmation.required"
    }
    assert len({each.id for each in deliveries}) == len(runs) + len(parks)
    return list(parks.values())


def check_calls(effects, rows, said, runs, completed):
    """No call has acted twice or without an audit row, and none that is said to have succeeded has not.

    `effects` has the key and the call's own number for each time that a call has acted.
    """
    assert len(set(effects)) == len(effects)
    key_of = {}
    for key, outcome in completed.items():
        while outcome:
            key_of[outcome["runId"]] = key
            outcome = runs.get(outcome.get("retryOf"))
    acted, audited = Counter(key for key, _ in effects), Counter(key_of[row["runId"]] for row in rows)
    succeeded = Counter(key_of[row["runId"]] for row in rows if row["ok"])
    for key, outcome in completed.items():
        assert succeeded[key] <= acted[key] <= audited[key] == len(outcome["toolCalls"]), key
    assert len(rows) == sum(m["role"] == "tool" for m in said)


def check_audit(wisp):
    """The audit verifies. Returns its rows."""
    rows, verified = wisp.everything("/v1/audit", "entries"), wisp.get("/v1/audit/verify")
    assert verified["ok"] and verified["rows"] == len(rows), verified
    return rows
