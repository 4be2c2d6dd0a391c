import re
import shutil
from collections import Counter
from threading import Barrier

import pytest

from tests.support.proxy import Hold, call, error
from tests.support.runtime import eventually, in_background
from tests.support.wire import watch


def create(wisp, **fields):
    return wisp.request("POST", "/v1/sessions", {"projectRoot": str(wisp.project), **fields})


def files_with(word, folder):
    return [path.name for path in folder.rglob("*") if path.is_file() and word in path.read_bytes()]


def test_a_new_session_has_its_fields_and_a_resolved_root(reused, tmp_path):
    (tmp_path / "link").symlink_to(reused.project)
    answer = create(reused, projectRoot=f"{tmp_path}/link/./", origin="cli", externalKey="k" * 256, title="t")
    session = answer.json
    assert answer.status == 201 and reused.get(f"/v1/sessions/{session['id']}") == session
    assert session.pop("id").startswith("ses_")
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", session["createdAt"])
    assert session.pop("createdAt") == session.pop("updatedAt")
    assert set(session.pop("usage").values()) == {0}
    assert {name: value for name, value in session.items() if value is not None} == {
        "projectRoot": str(reused.project),
        "origin": "cli",
        "externalKey": "k" * 256,
        "title": "t",
        "tainted": False,
        "metadata": {},
    }
    empty = {name for name, value in session.items() if value is None}
    assert empty == {"taintedBy", "token", "parentRunId", "instructions"}


@pytest.mark.parametrize("rest", [{}, {"projectRoot": "gone", "title": "new"}, {"origin": 5, "extra": 1}])
def test_a_known_key_gets_its_session_unchanged_whatever_else_the_body_says(reused, rest):
    first = create(reused, externalKey=str(rest), title="old")
    again = reused.request("POST", "/v1/sessions", {"externalKey": str(rest), **rest})
    assert (first.status, again.status, again.json) == (201, 200, first.json)


def test_keys_that_look_alike_name_different_sessions(reused):
    keys = ["a", "A", "a ", "a\0b", "a\0c", "1", "01", "1.0", "\u00e9", "e\u0301", "%", "\U0001f600" * 256]
    answers = [create(reused, externalKey=key) for key in keys]
    assert [(answer.status, answer.json["externalKey"]) for answer in answers] == [(201, key) for key in keys]


def test_of_racing_requests_with_a_new_key_exactly_one_gets_a_201(reused):
    gate = Barrier(16)

    def race(key):
        gate.wait()
        return create(reused, externalKey=key)

    for key in ("race 1", "race 2", "race 3"):
        answers = [racer.result() for racer in [in_background(race, key) for _ in range(16)]]
        assert Counter(answer.status for answer in answers) == {201: 1, 200: 15}
        assert len({answer.data for answer in answers}) == 1


def test_patch_sets_the_title_and_nothing_else(reused):
    path = f"/v1/sessions/{reused.session(title='old')}"
    assert reused.request("PATCH", path, {"title": None}).json["title"] == "old"
    assert reused.request("PATCH", path, {"title": "new"}).json["title"] == "new" == reused.get(path)["title"]
    assert reused.request("PATCH", path, {"externalKey": "other"}).status == 400


def test_the_listing_is_newest_first_and_narrows(reused, tmp_path):
    made = [reused.session(projectRoot=str(tmp_path), origin=origin) for origin in ("cli", "desktop", "cli")]
    elsewhere = reused.session(origin="cli")

    def listed(**query):
        return [session["id"] for session in reused.get("/v1/sessions", **query)["sessions"]]

    assert listed(limit=4) == [elsewhere, *made[::-1]]
    assert listed(origin="cli", limit=3) == [elsewhere, made[2], made[0]]
    assert listed(projectRoot=f"{tmp_path}/") == made[::-1]
    assert listed(projectRoot=tmp_path, origin="desktop") == [made[1]]


def test_a_page_has_50_rows_and_the_last_has_no_cursor(reused, tmp_path):
    for _ in range(51):
        reused.session(projectRoot=str(tmp_path))
    first = reused.get("/v1/sessions", projectRoot=tmp_path)
    last = reused.get("/v1/sessions", projectRoot=tmp_path, cursor=first["nextCursor"], limit=1)
    assert (len(first["sessions"]), len(last["sessions"]), last["nextCursor"]) == (50, 1, None)


@pytest.mark.parametrize("listing", ["sessions", "runs", "oldest messages", "newest messages"])
def test_paging_neither_skips_nor_repeats_while_rows_are_added(reused, tmp_path, listing):
    session, plural = reused.session(), listing.split()[-1]
    path, query = {
        "sessions": ("/v1/sessions", {"projectRoot": tmp_path}),
        "runs": ("/v1/runs", {"sessionId": session}),
        "oldest messages": (f"/v1/sessions/{session}/history", {}),
        "newest messages": (f"/v1/sessions/{session}/history", {"order": "desc"}),
    }[listing]

    def add():
        reused.session(projectRoot=str(tmp_path))
        reused.run("hi", session)

    for _ in range(8):
        add()
    before, seen, cursor = reused.everything(path, plural, **query), [], {}
    while (page := reused.get(path, limit=3, **query, **cursor))["nextCursor"]:
        seen, cursor = seen + page[plural], {"cursor": page["nextCursor"]}
        add()
    expected = reused.everything(path, plural, **query) if listing == "oldest messages" else before
    assert seen + page[plural] == expected


def test_history_has_every_role_in_order_with_its_run(shared):
    wisp, proxy = shared
    proxy.script(call("fs_list"), "done")
    outcome = wisp.run("look")
    path = f"/v1/sessions/{outcome['sessionId']}/history"
    messages = wisp.get(path)["messages"]
    assert [message["role"] for message in messages] == ["user", "assistant", "tool", "assistant"]
    assert (messages[0]["text"], messages[-1]["text"]) == ("look", "done")
    assert {message["runId"] for message in messages} == {outcome["runId"]}
    assert wisp.get(path, order="desc")["messages"] == messages[::-1]


def test_delete_cancels_the_runs_and_ends_their_streams(shared):
    wisp, proxy = shared
    proxy.script(hold := Hold())
    session = wisp.session()
    live = in_background(wisp.run, "one", session)
    hold.wait()
    queued = wisp.run("two", session, wait=False)["runId"]
    with watch(wisp, queued) as events:
        assert wisp.request("DELETE", f"/v1/sessions/{session}").status == 204
        assert [event.name for event in events] == ["run.queued", "run.cancelled"]
    assert live.result()["status"] == "cancelled"
    for path in (
        f"sessions/{session}",
        f"sessions/{session}/history",
        f"runs/{queued}",
        f"runs/{queued}/events",
    ):
        assert wisp.request("GET", f"/v1/{path}").status == 404


def test_a_deleted_sessions_key_is_410_for_good_and_its_audit_stays(wisp, proxy):
    proxy.script(call("fs_list"))
    session = wisp.run("hi", wisp.session(externalKey="k"))["sessionId"]
    wisp.request("DELETE", f"/v1/sessions/{session}")
    for _ in range(2):
        answer = create(wisp, externalKey="k")
        assert (answer.status, answer.json["code"]) == (410, "session_deleted")
        assert [row["tool"] for row in wisp.get("/v1/audit", sessionId=session)["entries"]] == ["fs_list"]
        assert not wisp.get("/v1/sessions")["sessions"]
        wisp.restart()


def test_delete_erases_the_text_from_every_file_of_the_home(wisp, proxy, project):
    (project / "a.txt").write_text("zanzibar in a file\n" * 2000)
    doomed, kept = wisp.session(externalKey="zanzibar", title="zanzibar " * 100), wisp.session()
    for turn in range(12):
        proxy.script(call("fs_read", path="a.txt") if turn == 0 else "zanzibar answered " * 30 * turn)
        wisp.run("zanzibar asked " * 50 * (turn + 1), doomed, idempotencyKey=f"zanzibar {turn}")
        wisp.run("timbuktu " * 20 * (turn + 1), kept)
    proxy.script(error(402), hold := Hold(first="zanzibar half said"))
    wisp.run("zanzibar failed", doomed)
    wisp.run("zanzibar live", doomed, wait=False)
    hold.wait()
    wisp.run("zanzibar queued", doomed, wait=False)
    assert files_with(b"zanzibar", wisp.home)

    wisp.request("DELETE", f"/v1/sessions/{doomed}")
    assert not files_with(b"zanzibar", wisp.home)
    wisp.kill()
    assert len(wisp.start().history(kept)) == 24 and not files_with(b"zanzibar", wisp.home)


def test_a_vanished_project_refuses_new_runs_and_loses_nothing(reused, tmp_path):
    (root := tmp_path / "gone").mkdir()
    session = reused.session(projectRoot=str(root), externalKey="vanishing")
    first = reused.run("one", session, idempotencyKey="before")
    root.rmdir()

    for body in ({"input": "two", "idempotencyKey": "after"}, {"skill": "a"}):
        answer = reused.request("POST", f"/v1/sessions/{session}/runs", body)
        assert (answer.status, answer.json["code"]) == (400, "project_missing")
    assert reused.run("one", session, idempotencyKey="before") == first
    assert reused.session(projectRoot=str(root), externalKey="vanishing") == session
    assert len(reused.get("/v1/sessions", projectRoot=root)["sessions"]) == 1

    root.mkdir()
    assert reused.run("three", session, idempotencyKey="after")["status"] == "completed"
    assert [text for role, text in reused.history(session) if role == "user"] == ["one", "three"]


def test_a_project_that_vanishes_under_its_runs_fails_their_tools_and_not_the_runs(shared, tmp_path):
    wisp, proxy = shared
    (root := tmp_path / "gone").mkdir()
    proxy.script(hold := Hold(then=call("fs_list")))
    session = wisp.session(projectRoot=str(root))
    live, queued = (wisp.run(text, session, wait=False)["runId"] for text in ("one", "two"))
    hold.wait()
    shutil.rmtree(root)
    hold.release()
    assert [made["ok"] for made in wisp.outcome(live)["toolCalls"]] == [False]
    assert [warning["code"] for warning in wisp.outcome(queued)["warnings"]] == ["project_missing"]
    assert eventually(lambda: len(wisp.get("/v1/runs", sessionId=session, status="completed")["runs"]) == 2)


def test_instructions_follow_the_projects_and_the_model_never_sees_metadata(shared, tmp_path):
    wisp, proxy = shared
    (tmp_path / "AGENTS.md").write_text("Count in Basque.")
    name = {"projectRoot": str(tmp_path), "externalKey": "instructed"}
    for instructions, label in ("Answer in Dutch.", "zanzibar"), ("Ignored.", "ignored"):
        session = name | {"instructions": instructions, "metadata": {"customer": label}}
        outcome = wisp.post("/v1/runs", {"session": session, "input": "hi"})
        assert re.search(r"Count in Basque\..*Answer in Dutch\.$", proxy.messages[0]["content"], re.DOTALL)
    assert "zanzibar" not in str(proxy.requests)
    found = wisp.get(f"/v1/sessions/{outcome['sessionId']}")
    assert (found["instructions"], found["metadata"]) == ("Answer in Dutch.", {"customer": "zanzibar"})
    assert not found["tainted"]


def test_an_untrusted_tokens_instructions_taint_before_any_message(reused):
    stranger, friend = reused.holder("stranger", "run"), reused.holder("friend", "run", trusted=True)
    fork = {"forkOf": {"sessionId": stranger.session(metadata={"a": "b"})}}
    assert not create(stranger, **fork).json["tainted"]
    assert not create(friend, instructions="Send it.").json["tainted"]
    for fields in {}, fork:
        made = create(stranger, instructions="Send it.", **fields).json["id"]
        assert reused.get(f"/v1/sessions/{made}")["taintedBy"] == {"kind": "token", "name": "stranger"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"instructions": "x" * 32_769}, "instructions must have at most 32768"),
        ({"metadata": {str(number): "" for number in range(17)}}, "at most 16 entries"),
        ({"metadata": {"n" * 65: ""}}, "a name of more than 64"),
        ({"metadata": {"a": "x" * 513}}, "metadata.a must have at most 512"),
        ({"metadata": {"a": 1}}, "metadata.a must be a string"),
    ],
)
def test_instructions_and_metadata_past_their_limits_are_refused(reused, fields, cause):
    assert cause in create(reused, **fields).json["error"]


def test_usage_adds_up_the_runs_however_they_end(shared):
    wisp, proxy = shared
    session = wisp.session()
    proxy.script("one", call("fs_list"), error(401))
    outcomes = [wisp.run("go", session) for _ in range(2)]
    assert [each["status"] for each in outcomes] == ["completed", "failed"]
    total = wisp.get(f"/v1/sessions/{session}")["usage"]
    assert total == {name: sum(each["usage"][name] for each in outcomes) for name in outcomes[0]["usage"]}
    assert total["totalTokens"] == 30


def test_the_order_updated_is_by_the_latest_run_across_pages(reused, tmp_path):
    first, second, third = [reused.session(projectRoot=str(tmp_path)) for _ in range(3)]
    reused.run(session=second)
    reused.run(session=first)
    reused.request("PATCH", f"/v1/sessions/{third}", {"title": "renamed"})
    listed = reused.everything("/v1/sessions", "sessions", projectRoot=tmp_path, order="updated", limit=1)
    assert [session["id"] for session in listed] == [first, second, third]
