"""Finding out afterwards what ran, when and for whom."""

from types import SimpleNamespace

import pytest

from tests.support.proxy import Hold, call, error
from wisp.runs.outcome import for_monitor

SECRET = "zanzibar"


@pytest.fixture(scope="module")
def shared_settings():
    return {"confirmationModes": ["policy", "interactive"]}


@pytest.fixture(scope="module")
def night(started_once):
    """A Run in each state, with SECRET wherever a caller or the model can put a word."""
    wisp, proxy = started_once
    wisp.rule("fs_write", args={"path": [SECRET]})
    bot = wisp.holder("bot", "run", trusted=True)
    proxy.script(call("fs_write", path=SECRET, content=SECRET), SECRET, error(402))
    done = bot.run(SECRET, bot.session(externalKey=SECRET, title=SECRET), idempotencyKey=SECRET)
    failed = wisp.run(SECRET)
    proxy.script(call("fs_write", path="other", content=SECRET), hold := Hold())
    parked = bot.run(SECRET, done["sessionId"], confirmationMode="interactive")
    queued = bot.run(SECRET, done["sessionId"], wait=False)
    running = wisp.run(SECRET, wait=False)
    hold.wait()
    yield SimpleNamespace(
        wisp=wisp, bot=bot, done=done, failed=failed, parked=parked, queued=queued, running=running
    )
    hold.release()


def ids(caller, **query):
    return [run["runId"] for run in caller.everything("/v1/runs", "runs", limit=2, **query)]


def ids_of(*runs):
    return [run["runId"] for run in runs]


def test_a_run_shows_its_sender_its_sessions_key_and_its_end(night):
    shown = [
        (run["status"], run["token"], run["externalKey"], "endedAt" in run)
        for run in night.wisp.get("/v1/runs")["runs"]
    ]
    assert shown == [
        ("running", "owner", None, False),
        ("queued", "bot", SECRET, False),
        ("parked", "bot", SECRET, False),
        ("failed", "owner", None, True),
        ("completed", "bot", SECRET, True),
    ]
    assert night.done["createdAt"] < night.done["endedAt"] <= night.failed["createdAt"]


def test_runs_are_filtered_by_time_and_by_sender(night):
    wisp, at = night.wisp, night.failed["createdAt"]
    assert ids(wisp, since=at) == ids_of(night.running, night.queued, night.parked, night.failed)
    assert ids(wisp, until=at) == ids_of(night.done)
    assert night.failed["runId"] in ids(wisp, since=at[:10], until=at[:10])
    assert ids(wisp, until="1970-01-01T00:00:00Z") == []
    assert ids(wisp, token="bot") == ids_of(night.queued, night.parked, night.done)
    assert ids(wisp, token="owner", status="failed") == ids_of(night.failed)
    assert ids(wisp, token="bo") == []
    assert ids(night.bot, token="owner") == []


@pytest.mark.parametrize(
    "query",
    [
        {"since": "last night"},
        {"since": "2026-01-31T18:00:00"},
        {"until": "2026-02-30"},
        {"since": "2026-02-02", "until": "2026-01-31"},
    ],
)
def test_a_bad_time_is_refused(night, query):
    assert night.wisp.request("GET", "/v1/runs", **query).status == 400


def test_monitor_lists_every_run_without_its_content(night):
    monitor = night.wisp.holder("operator", "monitor")
    answer = monitor.request("GET", "/v1/runs")
    assert SECRET.encode() not in answer.data
    assert ids(monitor) == ids(night.wisp)
    *_, failed, done = answer.json["runs"]
    assert failed["failure"] == night.failed["failure"]
    assert done.items() <= night.done.items()
    assert done.keys() >= {"endedAt", "token", "usage", "model"}
    assert monitor.request("GET", f"/v1/runs/{done['runId']}").status == 403
    assert ids(night.wisp, changedIn=night.wisp.project) != []
    assert ids(monitor, changedIn=night.wisp.project) == []

    rows = monitor.cli("runs", "list", "--since", "12h", "--by", "owner", "--status", "failed").stdout
    run_id, _, _, status, took, *rest = rows.split()
    assert (run_id, status, rest) == (failed["runId"], "failed", ["owner", "-", "quota_exhausted"])
    assert float(took.removesuffix("s")) >= 0
    assert monitor.cli("confirm").stderr == "Nothing waits for a decision.\n"


def test_monitor_is_shown_no_field_that_it_was_not_given():
    view = {
        "new": SECRET,
        "failure": {"reason": "r", "new": SECRET},
        "warnings": [{"code": "c", "name": SECRET}],
    }
    assert for_monitor(view) == {"failure": {"reason": "r"}, "warnings": [{"code": "c", "name": ""}]}


def test_confirm_beside_monitor_sees_the_arguments_of_its_own_projects_alone(night, tmp_path):
    here = night.wisp.holder("here", "confirm", "monitor")
    elsewhere = night.wisp.holder("elsewhere", "confirm", "monitor", projects=[str(tmp_path)])
    [parked] = here.get("/v1/runs", status="parked")["runs"]
    assert parked["confirmations"] == night.parked["confirmations"]
    assert parked["externalKey"] is None
    assert SECRET.encode() not in elsewhere.request("GET", "/v1/runs").data


def test_a_caller_can_ask_who_it_is(night):
    listed = {token["name"]: token for token in night.wisp.get("/v1/tokens")["tokens"]}
    assert night.bot.get("/v1/tokens/self") == listed["bot"]
    assert night.wisp.get("/v1/tokens/self")["name"] == "owner"


def test_a_token_named_self_can_be_revoked(night):
    named = night.wisp.holder("self", "monitor")
    assert named.request("DELETE", "/v1/tokens/self").status == 403
    assert night.wisp.request("DELETE", "/v1/tokens/self").status == 204
    assert named.request("GET", "/v1/tokens/self").status == 401
