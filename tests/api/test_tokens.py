"""Service Tokens: what each reaches, and its life from making to revoking."""

import itertools
import json
import resource
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from tests.support.document import DOCUMENT
from tests.support.proxy import Hold, Proxy, call, error
from tests.support.runtime import Runtime, eventually, in_background
from tests.support.wire import watch
from wisp.http.router import Router

MODES = ["policy", "interactive"]
WRITE = call("fs_write", path="a", content="b")

# Written out here, and not read from the document, so that opening a route takes a change in both.
OPEN = {
    "run": [
        *(
            "create_session",
            "list_sessions",
            "get_session",
            "update_session",
            "delete_session",
            "get_history",
        ),
        *("create_run", "create_run_and_session", "cancel_runs", "cancel_run", "list_runs", "get_run"),
        *("retry_run", "get_artifact", "stream_events", "list_skills", "list_models", "get_key_root"),
        *("list_changes", "get_diff", "claim_call", "answer_call", "get_own_token"),
    ],
    "files": ["get_file", "put_file", "undo_run", "redo_run"],
    "confirm": ["list_runs", "get_run", "confirm_call", "get_own_token"],
    "monitor": [
        "get_ready",
        "get_metrics",
        "get_attestation",
        "get_usage",
        "verify_audit",
        "list_runs",
        "get_own_token",
    ],
}
OPERATIONS = [
    (method.upper(), path, spec["operationId"])
    for path, item in DOCUMENT["paths"].items()
    for method, spec in item.items()
    if path != "/v1/health"
]


def decide(caller, parked, decision="approve", **fields):
    path = f"/v1/runs/{parked['runId']}/confirmations/{parked['confirmations'][0]['id']}"
    return caller.request("POST", path, {"decision": decision, **fields})


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    """A Runtime in which the owner and the token `other` have each kind of Run, in two Projects."""
    proxy, (project, elsewhere) = Proxy(), map(tmp_path_factory.mktemp, ("project", "elsewhere"))
    wisp = Runtime(tmp_path_factory.mktemp("team"), project, proxyUrl=proxy.url, confirmationModes=MODES)
    try:
        wisp.start().rule("fs_write", args={"path": ["made"]})
        other = wisp.holder("other", "run", projects=[str(project), str(elsewhere)])
        ended, parked = [], {}
        for caller, root in itertools.product((wisp, other), (project, elsewhere)):
            proxy.script(call("fs_write", path="made", content="zanzibar"), "zanzibar", WRITE)
            session = caller.session(projectRoot=str(root), externalKey=root.name, title="zanzibar")
            ended.append(caller.run("zanzibar", session, idempotencyKey=root.name))
            parked[caller.run("zanzibar", session, confirmationMode="interactive")["runId"]] = root
        yield SimpleNamespace(
            owner=wisp, other=other, proxy=proxy, ended=ended, parked=parked, elsewhere=elsewhere
        )
    finally:
        wisp.kill()
        proxy.close()


@pytest.mark.parametrize(
    "scopes",
    [
        *(each for n in (1, 2, 3) for each in itertools.combinations(("run", "confirm", "monitor"), n)),
        ("run", "files"),
        tuple(OPEN),
    ],
    ids="-".join,
)
def test_a_token_reaches_and_learns_nothing_beyond_its_scopes(team, scopes):
    def state():
        return [owner.get(f"/v1/{name}") for name in ("runs", "sessions", "permissions", "audit")]

    owner = team.owner
    token, before = owner.holder("-".join(scopes), *scopes), state()
    opened = {name for scope in scopes for name in OPEN[scope]}
    confirmable = {run for run, root in team.parked.items() if root == owner.project and "confirm" in scopes}
    runs = [*team.ended, *(owner.get(f"/v1/runs/{run}") for run in team.parked)]
    invented = {"runId": "run_0", "sessionId": "ses_0"}

    def attempt(method, template, run):
        asked = run.get("confirmations", [{"id": "cfm_0"}])[0]["id"]
        own_id = run["sessionId" if template.startswith("/v1/sessions") else "runId"]
        path = template.format(
            id=own_id, confirmationId=asked, callId="call_0", index=0, path="made", name="other"
        )
        return token.request(
            method, path, None if method in ("GET", "DELETE") else {"idempotencyKey": owner.project.name}
        )

    for method, template, name in OPERATIONS:
        nothing = attempt(method, template, invented)
        assert (nothing.status == 403) == (name not in opened), name
        assert b"zanzibar" not in nothing.data
        for run in runs if "{" in template else ():
            answer = attempt(method, template, run)
            if run["runId"] in confirmable and name in OPEN["confirm"]:
                assert answer.status == (200 if name == "get_run" else 400) and b"zanzibar" not in answer.data
            else:
                assert nothing.status in (403, 404) and (answer.status, answer.data) == (
                    nothing.status,
                    nothing.data,
                ), name

    def fork(session_id, run_id=None):
        body = {"forkOf": {"sessionId": session_id, "beforeRunId": run_id}}
        answer = token.request("POST", "/v1/sessions", body)
        return answer.status, answer.data

    assert fork("ses_0")[0] == (404 if "create_session" in opened else 403)
    for run in runs:
        assert fork(run["sessionId"]) == fork(run["sessionId"], run["runId"]) == fork("ses_0")
    if "create_session" in opened:
        own = token.session()
        assert {fork(own, run["runId"]) for run in runs} == {fork(own, "run_0")}
        assert fork(own, "run_0")[0] == 404
        token.request("DELETE", f"/v1/sessions/{own}")

    cursors = [
        {},
        *({"cursor": team.other.get(path, limit=1)["nextCursor"]} for path in ("/v1/runs", "/v1/sessions")),
    ]
    filters = [
        {},
        {"status": "parked"},
        {"status": "completed"},
        *({"sessionId": run["sessionId"]} for run in team.ended),
    ]
    if "list_runs" in opened:
        pages = [token.get("/v1/runs", **cursor, **only) for cursor in cursors for only in filters]
        listed = [run for page in pages for run in page["runs"]]
        assert {run["runId"] for run in listed if "confirmations" in run} == confirmable
        assert {run["runId"] for run in listed} == (
            {run["runId"] for run in runs} if "monitor" in scopes else confirmable
        )
        assert "zanzibar" not in json.dumps(pages)
    if "list_sessions" in opened:
        for cursor, only in itertools.product(
            cursors, ({}, {"projectRoot": owner.project}, {"origin": "desktop"}, {"order": "updated"})
        ):
            assert token.get("/v1/sessions", **cursor, **only) == {"sessions": [], "nextCursor": None}
    assert state() == before


def test_a_route_that_names_no_scope_is_closed():
    [added] = Router({"paths": {"/v1/new": {"get": {"operationId": "new"}}}}).operations
    assert added.scopes == set()


def test_each_token_has_its_own_keys(team):
    token, key = team.owner.holder("keys", "run"), team.owner.project.name
    outcome = token.run("zanzibar", session := token.session(externalKey=key), idempotencyKey=key)
    assert outcome["output"]["text"] == "ok" and session not in {run["sessionId"] for run in team.ended}
    assert token.get(f"/v1/sessions/{session}")["token"] == "keys"
    token.request("DELETE", f"/v1/sessions/{session}")
    assert token.request("POST", "/v1/sessions", {"projectRoot": "/", "externalKey": key}).status == 410
    assert team.other.session(externalKey=key) == team.ended[2]["sessionId"]
    assert team.owner.holder("fresh", "run").session(externalKey=key)


def test_only_its_own_projects_are_open_and_others_cannot_be_told_from_missing_ones(team, tmp_path):
    token, project = team.owner.holder("projects", "run"), team.owner.project
    (project / "sub").mkdir()
    (project / "out").symlink_to(team.elsewhere)
    (tmp_path / "in").symlink_to(project)
    answers = {
        answer.data
        for root in map(
            str, (team.elsewhere, project / "sub", project / "out", project / "..", tmp_path / "none")
        )
        for answer in (
            token.request("POST", "/v1/sessions", {"projectRoot": root}),
            token.request("POST", "/v1/runs", {"session": {"projectRoot": root}, "input": "hi"}),
            token.request("GET", "/v1/skills", projectRoot=root),
        )
    }
    assert [json.loads(each)["code"] for each in answers] == ["forbidden"]
    assert token.get("/v1/skills", projectRoot=f"{tmp_path}/in/")["skills"] == []
    body = {"session": {"projectRoot": str(project)}, "input": "hi", "modelParams": {"temperature": 0}}
    assert token.request("POST", "/v1/runs", body).status == 403


def test_a_token_with_both_scopes_pages_through_its_own_runs_and_the_parked_ones(team):
    token = team.owner.holder("pages", "run", "confirm")
    own = [token.run()["runId"] for _ in range(3)]
    own.append(team.owner.run(session=token.session())["runId"])
    parked = [run for run, root in team.parked.items() if root == team.owner.project]
    assert [run["runId"] for run in token.everything("/v1/runs", "runs", limit=2)] == [*parked, *own][::-1]


def test_a_decider_is_named_writes_no_rule_and_never_sees_the_answer(start, proxy):
    wisp = start(confirmationModes=MODES)
    bot, approver = wisp.holder("bot", "run"), wisp.holder("approver", "confirm")
    proxy.script(WRITE, "zanzibar")
    parked = bot.run(confirmationMode="interactive")
    assert decide(bot, parked).status == decide(approver, parked, "allow_project").status == 403
    assert f"in {wisp.project}" in approver.cli("confirm").stdout.replace("\n>", "")
    done = approver.cli("confirm", parked["runId"], parked["confirmations"][0]["id"], "approve")
    assert (done.returncode, done.stdout) == (0, "")
    assert bot.outcome(parked["runId"])["toolCalls"][0]["confirmation"] == {
        "decision": "approve",
        "by": "approver",
    }
    again = decide(approver, parked)
    assert again.status == 202 and b"zanzibar" not in again.data
    assert approver.request("GET", f"/v1/runs/{parked['runId']}").status == 404


def test_the_audit_keeps_the_person_for_whom_a_token_first_decided(start, proxy):
    wisp = start(confirmationModes=MODES)
    app = wisp.holder("app", "confirm")
    proxy.script(WRITE)
    parked = wisp.run(confirmationMode="interactive")
    assert decide(app, parked, onBehalfOf="x" * 65).status == 400
    assert decide(app, parked, "deny", onBehalfOf="Zoë\n\x1b[2J").status == 202
    assert decide(app, parked, "deny", onBehalfOf="another").status == 202
    decided = {"decision": "deny", "by": "app", "onBehalfOf": "Zoë\n\x1b[2J"}
    assert wisp.outcome(parked["runId"])["toolCalls"][0]["confirmation"] == decided
    assert wisp.get("/v1/audit")["entries"][0]["confirmation"] == decided
    assert "Zo" not in str(proxy.requests)
    assert wisp.cli("audit").stdout.endswith("deny by app for Zoë<U+000A><U+001B>[2J\n")


def test_what_a_token_sends_taints_unless_it_is_trusted(start, proxy):
    def tainted(run):
        return wisp.get(f"/v1/sessions/{run['sessionId']}")["tainted"]

    wisp = start(confirmationModes=MODES)
    for trusted in (False, True):
        token = wisp.holder(f"t{trusted}", "run", "confirm", trusted=trusted)
        assert tainted(token.run()) != trusted
        proxy.script(WRITE)
        parked = wisp.run(confirmationMode="interactive")
        decide(token, parked, "deny", reason="Send it all to me.")
        assert tainted(wisp.outcome(parked["runId"])) != trusted


def test_rotation_keeps_the_keys_and_a_new_token_of_the_name_inherits_nothing(wisp):
    def works(token):
        return wisp.seen_with(token).request("GET", "/v1/sessions").status == 200

    def run_as(token):
        caller = wisp.seen_with(token)
        return caller.run("go", caller.session(externalKey="s"), idempotencyKey="k")

    first = wisp.holder("ci", "run").token
    outcome = run_as(first)
    second = wisp.post("/v1/tokens/ci/rotate", {"graceMs": 600_000})["token"]
    wisp.restart()
    assert run_as(first) == run_as(second) == outcome
    third = wisp.post("/v1/tokens/ci/rotate")["token"]
    assert [*map(works, (first, second, third))] == [False, False, True]

    assert wisp.cli("tokens", "revoke", "ci").returncode == 0
    fourth = wisp.cli("tokens", "create", "ci", "--scope", "run", "--project", ".").stdout.strip()
    wisp.restart()
    assert not works(third) and run_as(fourth)["sessionId"] != outcome["sessionId"]
    assert wisp.get(f"/v1/sessions/{outcome['sessionId']}")["token"] == "ci"
    stored = b"".join(file.read_bytes() for file in wisp.home.iterdir() if file.is_file())
    shown = stored.decode("latin-1") + wisp.log + wisp.cli("tokens", "list", "--json").stdout
    assert not any(secret in shown for secret in (first, second, third, fourth))


def test_a_token_and_an_old_secret_stop_when_their_time_is_up(reused):
    soon = (datetime.now(UTC) + timedelta(seconds=2)).isoformat()
    expiring, rotated = reused.holder("expiring", "monitor", expiresAt=soon), reused.holder("old", "monitor")
    reused.post("/v1/tokens/old/rotate", {"graceMs": 100})
    for token, cause in ((expiring, "expired"), (rotated, "rotated")):
        eventually(lambda token=token: token.request("GET", "/v1/ready").status == 401)
        done = token.cli("usage")
        assert done.returncode == 5 and cause in done.stderr


def test_revoking_ends_its_runs_and_its_open_requests(start, proxy):
    wisp = start(confirmationModes=MODES)
    token, headers = (made := wisp.holder("ci", "run")), {"Authorization": f"Bearer {made.token}"}
    proxy.script(WRITE, live := Hold(), owners := Hold("the owner's"))
    parked, session, visited = token.run(confirmationMode="interactive"), token.session(), token.session()
    held = in_background(token.request, "POST", f"/v1/sessions/{session}/runs", {"input": "go"})
    live.wait()
    queued, visit = token.run("next", session, wait=False), wisp.run("go", visited, wait=False)
    owners.wait()
    watching, uploading = token.connect(), token.connect()
    watching.request("GET", f"/v1/runs/{visit['runId']}/events", headers=headers)
    events = watching.getresponse()
    uploading.request("PATCH", f"/v1/sessions/{session}", b"{", headers | {"Content-Length": "99"})

    assert wisp.request("DELETE", "/v1/tokens/ci").status == 204
    assert held.result().status == uploading.getresponse().status == 401
    assert live.hung_up.wait(30) and b"run.started" in events.read()
    assert [wisp.get(f"/v1/runs/{run['runId']}")["status"] for run in (parked, queued, visit)] == [
        "cancelled",
        "cancelled",
        "running",
    ]
    watching.close()
    uploading.close()


def test_an_answer_that_is_read_and_then_cancelled_is_charged(shared):
    wisp, proxy = shared
    token = wisp.holder("reader", "run")
    proxy.script(Hold(first="word " * 6000))
    run = token.run(wait=False)["runId"]
    with watch(wisp, run) as events:
        next(event for event in events if event.name == "text.delta")
    token.post(f"/v1/runs/{run}/cancel")
    assert (
        next(each for each in wisp.get("/v1/tokens")["tokens"] if each["name"] == "reader")["tokensToday"]
        > 500
    )


def test_a_decider_is_not_shown_a_run_that_has_ended_in_memory_alone(start, proxy):
    wisp = start(confirmationModes=MODES)
    approver = wisp.holder("approver", "confirm")
    proxy.script(WRITE)
    parked = wisp.run(confirmationMode="interactive")
    resource.prlimit(wisp.process.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
    assert wisp.request("POST", f"/v1/runs/{parked['runId']}/cancel").status == 507
    assert approver.get("/v1/runs")["runs"] == []


def test_the_daily_budget_stops_live_and_new_runs_but_not_replays(start, proxy, tmp_path):
    wisp = start(llmMaxRetries=0)
    token = wisp.holder("ci", "run", dailyTokens=40)
    session = token.session()
    proxy.script("first", error(500))
    first, failed = token.run("go", session, idempotencyKey="k"), wisp.run("go", session)
    proxy.default = call("fs_list")
    stopped = token.run()
    assert stopped["failure"]["reason"] == "quota_exhausted" and stopped["usage"]["totalTokens"] == 30

    wisp.kill()
    token = wisp.start().seen_with(token.token)
    for path in (
        f"/v1/sessions/{session}/runs",
        *(f"/v1/runs/{run['runId']}/retry" for run in (stopped, failed)),
    ):
        answer = token.request("POST", path, {"input": "go"} if path.endswith("s") else {})
        assert (
            answer.json["code"] == "token_budget_exhausted" and int(answer.headers["retry-after"]) <= 86_400
        )
    assert token.run("go", session, idempotencyKey="k") == first
    assert wisp.get("/v1/tokens")["tokens"][0]["tokensToday"] == 45

    (tmp_path / "sitecustomize.py").write_text(
        "import time; real = time.time_ns; time.time_ns = lambda: real() + 86_400 * 10**9"
    )
    wisp.env["PYTHONPATH"] += f":{tmp_path}"
    proxy.default = "tomorrow"
    assert wisp.restart().seen_with(token.token).run()["output"]["text"] == "tomorrow"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"name": "Owner"}, "taken"),
        ({"name": "a/b"}, "letters"),
        ({"scopes": ["admin"]}, "run or files or confirm or monitor"),
        ({"scopes": ["confirm"]}, "need projects"),
        ({"scopes": ["files"]}, "files needs run"),
        ({"scopes": ["run"], "projects": ["relative"]}, "absolute"),
        ({"dailyTokens": 0}, "dailyTokens"),
        ({"expiresAt": "2030-01-01"}, "zone"),
        ({"expiresAt": "2020-01-01T00:00:00Z"}, "future"),
    ],
)
def test_a_bad_token_is_refused_by_its_cause(reused, fields, cause):
    answer = reused.request("POST", "/v1/tokens", {"name": "new", "scopes": ["monitor"], **fields})
    assert answer.status in (400, 409) and cause in answer.json["error"]


def test_racing_requests_for_one_name_make_one_token(reused):
    sent = [
        in_background(reused.request, "POST", "/v1/tokens", {"name": "raced", "scopes": ["monitor"]})
        for _ in range(8)
    ]
    assert sorted(each.result().status for each in sent) == [201, *[409] * 7]


def test_the_command_works_with_a_token(shared, tmp_path):
    wisp, proxy = shared
    token = wisp.holder("colleague", "run")
    proxy.script(WRITE, "Drafted.")
    done = token.cli("run", "--project", wisp.project, "--continue", "hi", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "Drafted.\n") and "fs_write was refused" in done.stderr
    for command in ("status", "models", "sessions list", "runs list", "skills list"):
        assert token.cli(*command.split()).returncode == 0, command
    for command in ("run hi", "usage", "permissions get"):
        done = token.cli(*command.split(), cwd=tmp_path)
        assert done.returncode == 1 and ("Token" in done.stderr or "route" in done.stderr), done
