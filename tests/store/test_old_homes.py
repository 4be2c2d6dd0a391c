"""A home of every released format opens whole. tests/support/old_homes.py says where each came from."""

import sqlite3
from contextlib import closing
from itertools import islice

import pytest

from tests.support.old_homes import FOR_EVER, kill_while_migrating, told_by_release, unpack
from tests.support.proxy import call
from tests.support.receiver import Receiver
from tests.support.wire import watch

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
LOOK = [{"type": "text", "text": "look"}, IMAGE]
SETTINGS = {
    "idempotencyTtlMs": FOR_EVER,
    "confirmationModes": ["policy", "interactive"],
    "bashSandbox": "off",
}

in_every_home = pytest.mark.parametrize("home", ["1", "1-2", "2"])
with_rows_of_format_1 = pytest.mark.parametrize("home", ["1", "1-2"])
also_after_kills = pytest.mark.parametrize("killed", [False, True], ids=["at once", "after kills"])


@pytest.fixture
def home():
    return "2"


@pytest.fixture
def killed():
    return False


@pytest.fixture
def told(project):
    return told_by_release("2", project)


@pytest.fixture
def receiver(told):
    with Receiver() as receiver:
        receiver.id, receiver.secret = told["webhook"]["id"], told["webhook"]["secret"]
        yield receiver


@pytest.fixture
def unopened(prepare, proxy, project, home, receiver):
    wisp = prepare(**SETTINGS)
    unpack(home, wisp.home, project, proxy, receiver.url)
    return wisp


@pytest.fixture
def wisp(unopened, killed):
    if killed:
        kill_while_migrating(unopened)
    return unopened.start()


def sessions(wisp):
    return {session["externalKey"]: session["id"] for session in wisp.get("/v1/sessions")["sessions"]}


def audited(wisp, session):
    rows = wisp.everything("/v1/audit", "entries", sessionId=session)
    return [(row["tool"], row["ok"]) for row in reversed(rows)]


def calls_of(outcome):
    return [(each["name"], each["ok"]) for each in outcome["toolCalls"]]


def files(project):
    return {str(path.relative_to(project)): path.read_text() for path in project.rglob("*") if path.is_file()}


def as_far_as(known, answer):
    """`answer` without the fields that have been added since `known` was given."""
    if isinstance(known, dict) and isinstance(answer, dict):
        return {name: as_far_as(known[name], value) for name, value in answer.items() if name in known}
    if isinstance(known, list) and isinstance(answer, list) and len(known) == len(answer):
        return list(map(as_far_as, known, answer))
    return answer


# What every home holds.


@in_every_home
def test_a_deleted_sessions_key_stays_retired(wisp):
    assert wisp.request("POST", "/v1/sessions", {"externalKey": "gone"}).status == 410


@in_every_home
def test_a_connector_keeps_its_environment(wisp):
    assert wisp.get("/v1/connectors/notes")["envNames"] == ["NOTES_KEY"]


@also_after_kills
@in_every_home
def test_a_key_replays_its_outcome(wisp, proxy):
    replayed = wisp.run(LOOK, sessions(wisp)["done"], idempotencyKey="answered")
    assert replayed["output"]["text"] == "Nothing here."
    assert calls_of(replayed)[0] == ("fs_list", True)
    assert not proxy.requests


@in_every_home
def test_the_model_is_sent_the_old_image_and_result(wisp, proxy):
    wisp.run("again", sessions(wisp)["done"])
    assert IMAGE in proxy.messages[1]["content"]
    assert "The folder is empty." in proxy.results[0]


@in_every_home
def test_a_sessions_usage_and_rank_come_from_what_the_home_held(wisp):
    listed = wisp.get("/v1/sessions", order="updated")["sessions"]
    times = [session["updatedAt"] for session in listed]
    assert times == sorted(times, reverse=True)
    for session in listed:
        runs = wisp.everything("/v1/runs", "runs", sessionId=session["id"])
        assert session["usage"]["totalTokens"] == sum(
            run["usage"]["totalTokens"] for run in runs if "usage" in run
        )


@in_every_home
def test_old_runs_show_their_end_their_sender_and_their_sessions_key(wisp, home):
    runs = wisp.everything("/v1/runs", "runs")
    keys = {session["id"]: session["externalKey"] for session in wisp.get("/v1/sessions")["sessions"]}
    assert [run["externalKey"] for run in runs] == [keys[run["sessionId"]] for run in runs]
    assert all(run["endedAt"] >= run["createdAt"] for run in runs if "output" in run)
    assert {run["token"] for run in runs} == ({"owner", "bot"} if home == "2" else {"owner"})


def test_a_compacted_session_goes_on_from_its_summary(wisp, proxy):
    wisp.run("and now?", sessions(wisp)["long"])
    assert "The owner likes plums." in proxy.messages[1]["content"]
    assert "note 0:" not in str(proxy.messages)


@in_every_home
def test_a_compacted_session_keeps_its_whole_history(wisp, home, told):
    assert len(wisp.history(sessions(wisp)["long"])) == (told["longHistory"] if home == "2" else 8)


# Rows that format 1 wrote.


@also_after_kills
@with_rows_of_format_1
def test_format_1_keeps_its_sessions_rules_and_audit(wisp):
    assert list(sessions(wisp)) == ["crashed", "done", "long"]
    assert {"tool": "fs_grep", "decision": "deny"} in wisp.get("/v1/permissions")["rules"]
    verified = wisp.get("/v1/audit/verify")
    assert (verified["ok"], verified["rows"]) == (True, 2)


@with_rows_of_format_1
def test_the_turns_that_format_1_left_unfinished_are_continued_by_their_keys(wisp, proxy):
    live, queued = (
        wisp.run(key, sessions(wisp)["crashed"], idempotencyKey=key) for key in ("live", "queued")
    )
    assert "retryOf" in live
    assert "retryOf" in queued
    assert calls_of(live) == [("bash_run", False)]
    assert "may have acted" in proxy.results[0]
    assert proxy.messages[-1]["content"].endswith("queued")


def edit(wisp, sql):
    """Add to a home that is yet to be opened what its release could have stored too."""
    with closing(sqlite3.connect(wisp.home / "wisp.db")) as database, database:
        assert database.execute(sql).rowcount == 1


@with_rows_of_format_1
def test_reasoning_that_format_1_stored_goes_back_to_its_model(unopened, proxy):
    edit(
        unopened,
        """UPDATE messages SET rest = json_set(rest, '$.model', 'scripted', '$.calls[0].extra', 'sig',
        '$.reasoning', json_object('reasoning_content', 'hm')) WHERE rest LIKE '%fs_list%'""",
    )
    wisp = unopened.start()
    wisp.run("again", sessions(wisp)["done"])
    assert proxy.messages[2]["reasoning_content"] == "hm"
    assert proxy.messages[2]["tool_calls"][0]["extra_content"] == "sig"


@with_rows_of_format_1
@pytest.mark.parametrize(("result", "ok"), [("Nothing.", True), ("Error: no such folder.", False)])
def test_how_a_call_of_format_1_ended_is_known_from_its_result(unopened, result, ok):
    edit(unopened, f"UPDATE messages SET text = '{result}' WHERE text = 'The folder is empty.'")
    wisp = unopened.start()
    messages = wisp.get(f"/v1/sessions/{sessions(wisp)['done']}/history")["messages"]
    assert messages[2]["ok"] is ok


# What format 2 added.


@also_after_kills
def test_runs_and_histories_read_as_their_release_gave_them(wisp, told):
    known = {path: answer for path, answer in told["answers"].items() if "/run_" in path or "/ses_" in path}
    assert as_far_as(known, {path: wisp.get(path) for path in known}) == known


@pytest.mark.parametrize(
    ("path", "plural", "changing"),
    [
        ("/v1/sessions", "sessions", "updatedAt"),
        ("/v1/tokens", "tokens", "tokensToday"),
        ("/v1/permissions", "rules", None),
    ],
)
def test_a_list_holds_what_its_release_gave(wisp, told, path, plural, changing):
    listed = wisp.get(path)[plural]
    for known in told["answers"][path][plural]:
        known.pop(changing, None)
        assert known in [as_far_as(known, each) for each in listed]


def test_a_key_of_the_one_request_form_replays(wisp, proxy, told):
    session = {"projectRoot": "/nowhere", "externalKey": "one-request"}
    replayed = wisp.post("/v1/runs", {"session": session, "input": "hello", "idempotencyKey": "one-request"})
    assert replayed["runId"] == told["runs"]["one-request"]
    assert not proxy.requests


def test_a_service_token_sees_its_own_runs_alone(wisp, told):
    listed = wisp.seen_with(told["token"]).get("/v1/runs")["runs"]
    assert [run["runId"] for run in listed] == [told["runs"]["bot"]]


def test_a_service_tokens_key_replays(wisp, told):
    replayed = wisp.seen_with(told["token"]).run("bot", told["sessions"]["bot"], idempotencyKey="bot")
    assert replayed["runId"] == told["runs"]["bot"]


@pytest.mark.parametrize(
    ("session", "path", "allowed"),
    [
        ("done", "notes/a", True),
        ("done", "a", False),
        ("done", "trusted/a", True),
        ("tainted", "trusted/a", False),
    ],
)
def test_narrowed_rules_and_taint_still_decide(wisp, proxy, told, session, path, allowed):
    proxy.script(call("fs_write", path=path, content="text"))
    assert calls_of(wisp.run("write", told["sessions"][session])) == [("fs_write", allowed)]


def test_native_reasoning_goes_back_to_its_model(wisp, proxy, told):
    wisp.run("again", told["sessions"]["done"])
    assert proxy.thoughts == told["thoughts"]


def test_a_failed_turn_is_continued_by_its_key_and_lists_its_earlier_calls(wisp, proxy, project, told):
    proxy.script(call("fs_read", path="missing"))
    outcome = wisp.run("failed", told["sessions"]["failed"], idempotencyKey="failed")
    assert outcome["retryOf"] == told["runs"]["failed-again"]
    assert calls_of(outcome) == [("fs_list", True), ("fs_write", True), ("fs_glob", True), ("fs_read", False)]
    assert outcome["artifacts"] == ["notes/failed"]
    assert not files(project)


@also_after_kills
def test_the_call_that_was_open_at_the_crash_is_reported_and_audited_once(wisp, told):
    outcome = wisp.get(f"/v1/runs/{told['runs']['live']}")
    assert outcome["failure"]["reason"] == "shutdown"
    assert calls_of(outcome) == [("fs_write", True), ("bash_run", False)]
    assert audited(wisp, told["sessions"]["crashed"]) == calls_of(outcome)
    assert wisp.get("/v1/audit/verify")["ok"]


def test_the_crashed_turn_is_continued_with_each_calls_fate_and_none_is_run(wisp, proxy, project, told):
    outcome = wisp.run("live", told["sessions"]["crashed"], idempotencyKey="live")
    finished, interrupted, never_begun = proxy.results
    assert "Wrote" in finished
    assert "may have acted" in interrupted
    assert "not run" in never_begun
    assert calls_of(outcome) == [("fs_write", True), ("bash_run", False)]
    assert not files(project)


def test_a_message_that_was_queued_keeps_its_image(wisp, proxy, told):
    assert wisp.post(f"/v1/runs/{told['runs']['queued']}/retry")["status"] == "completed"
    assert IMAGE in proxy.messages[-1]["content"]


@also_after_kills
def test_a_pending_delivery_arrives_once_as_it_was_stored(wisp, receiver, told):
    (delivery,) = receiver.wait_until_sent(wisp)
    assert delivery.id == told["webhook"]["deliveryId"]
    assert delivery.body.decode() == told["webhook"]["body"]


# Parked Runs. That of the Session "parked" has left one park, and waits in a second on a step of four writes.


def decide(wisp, told, path, decision, run="parked"):
    """Decide the call that writes `path`."""
    target = f"/v1/runs/{told['runs'][run]}/confirmations/{told['confirmations'][path]}"
    return wisp.request("POST", target, {"decision": decision})


def approve(wisp, run_id):
    (waiting,) = wisp.get(f"/v1/runs/{run_id}")["confirmations"]
    return wisp.post(f"/v1/runs/{run_id}/confirmations/{waiting['id']}", {"decision": "approve"})


@also_after_kills
def test_a_parked_run_goes_on_from_its_decisions_and_runs_each_call_once(wisp, project, told):
    assert not files(project)
    outcome = decide(wisp, told, "waiting", "approve").json
    assert outcome["status"] == "completed"
    assert files(project) == {path: f"text of {path}" for path in ("approved", "waiting", "notes/ruled")}
    assert calls_of(outcome) == [("fs_write", ok) for ok in (True, False, True, False, True, True)]
    assert audited(wisp, told["sessions"]["parked"]) == calls_of(outcome)
    assert wisp.get("/v1/audit/verify")["ok"]


def test_a_parked_runs_outcome_covers_what_came_before_the_upgrade(wisp, told):
    outcome = decide(wisp, told, "waiting", "approve").json
    decisions = [each.get("confirmation", {}).get("decision") for each in outcome["toolCalls"]]
    assert decisions == ["approve", "deny", "approve", "deny", "approve", None]
    assert outcome["artifacts"] == ["earlier-approved", "approved", "waiting", "notes/ruled"]
    assert outcome["usage"]["totalTokens"] == 45


def test_the_model_is_told_the_reason_of_a_denial_from_before_the_upgrade(wisp, proxy, told):
    decide(wisp, told, "waiting", "approve")
    assert ["Not on a Friday." in result for result in proxy.results] == [
        False,
        False,
        False,
        True,
        False,
        False,
    ]


def test_a_parked_runs_events_are_replayed_with_their_ids(wisp, told):
    known = told["events"]
    with watch(wisp, told["runs"]["parked"], after=known[0]["id"] - 1) as events:
        replayed = [event._asdict() for event in islice(events, len(known))]
        decide(wisp, told, "waiting", "approve")
        later = list(events)
    assert as_far_as(known, replayed) == known
    assert [event.id for event in later] == list(range(known[-1]["id"] + 1, later[-1].id + 1))
    assert [event.name for event in later[:2]] == ["confirmation.resolved", "run.resumed"]


def test_a_parked_runs_key_finds_it(wisp, told):
    found = wisp.run(
        "parked", told["sessions"]["parked"], confirmationMode="interactive", idempotencyKey="parked"
    )
    assert (found["runId"], found["status"]) == (told["runs"]["parked"], "parked")


DECIDED = {"earlier-approved": "approve", "earlier-denied": "deny", "approved": "approve", "denied": "deny"}


def test_a_decision_of_either_park_can_be_repeated(wisp, project, told):
    answers = [decide(wisp, told, path, decision).json for path, decision in DECIDED.items()]
    assert [answer.get("status") for answer in answers] == ["parked"] * 4
    assert not files(project)


def test_a_decision_of_either_park_cannot_be_changed(wisp, told):
    opposite = {"approve": "deny", "deny": "approve"}
    answers = [decide(wisp, told, path, opposite[decision]) for path, decision in DECIDED.items()]
    assert [answer.status for answer in answers] == [410] * 4


def test_a_park_that_was_cancelled_takes_no_decision(wisp, told):
    assert decide(wisp, told, "cancelled", "approve", run="cancelled").status == 410


def test_a_parked_run_keeps_its_limit_and_the_steps_that_it_has_spent(wisp, proxy, told):
    proxy.default = call("fs_list")
    outcome = approve(wisp, told["runs"]["limited"])
    assert "maxSteps is 4" in outcome["failure"]["message"]
    assert len(proxy.requests) == 2


def test_a_parked_run_keeps_its_output_schema_and_model_params(wisp, proxy, told):
    proxy.script(call("submit_output", count="three"), call("submit_output", count=3))
    assert approve(wisp, told["runs"]["limited"])["output"]["structured"] == {"count": 3}
    assert proxy.requests[-1]["temperature"] == 0.25


def test_a_run_that_parked_beside_its_output_completes(wisp, proxy, project, told):
    proxy.default = call("submit_output", count=7)
    assert approve(wisp, told["runs"]["beside"])["output"]["structured"] == {"count": 7}
    assert files(project) == {"beside": "text of beside"}
