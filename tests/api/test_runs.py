"""Starting a Run without waiting, and reading it back."""

from tests.support.proxy import Hold, calls, error


def test_wait_false_answers_202_and_the_run_can_be_read_at_every_stage(shared):
    wisp, proxy = shared
    proxy.script(hold := Hold(then="first"), "second")
    session = wisp.session()
    answers = [
        wisp.request("POST", f"/v1/sessions/{session}/runs", {"input": "hi", "wait": False}) for _ in range(2)
    ]
    assert [(a.status, a.json["status"], a.json["sessionId"]) for a in answers] == [
        (202, "running", session),
        (202, "queued", session),
    ]
    live, queued = (answer.json["runId"] for answer in answers)
    assert live.startswith("run_") and "output" not in wisp.get(f"/v1/runs/{live}")

    def listed(**query):
        return [run["runId"] for run in wisp.get("/v1/runs", sessionId=session, **query)["runs"]]

    assert (listed(), listed(status="running"), listed(status="queued")) == ([queued, live], [live], [queued])
    hold.release()
    assert [wisp.outcome(run)["output"]["text"] for run in (live, queued)] == ["first", "second"]
    assert (listed(status="completed"), listed(status="failed")) == ([queued, live], [])


def test_a_202_means_that_the_run_is_on_disk(wisp, proxy):
    proxy.default = Hold()
    session = wisp.session()
    accepted = [wisp.run(text, session, wait=False)["runId"] for text in ("live", "queued")]
    wisp.kill()
    wisp.start()
    assert [wisp.get(f"/v1/runs/{run}")["failure"]["reason"] for run in accepted] == ["shutdown"] * 2


def test_a_run_reads_back_as_its_outcome_and_waiting_is_no_part_of_the_request(reused):
    outcome = reused.run("hi", idempotencyKey="read back")
    assert reused.get(f"/v1/runs/{outcome['runId']}") == outcome == reused.get("/v1/runs", limit=1)["runs"][0]
    body = {"input": "hi", "idempotencyKey": "read back", "wait": False}
    again = reused.request("POST", f"/v1/sessions/{outcome['sessionId']}/runs", body)
    assert (again.status, again.headers["idempotent-replayed"]) == (202, "true")
    assert again.json == {name: outcome[name] for name in ("runId", "sessionId", "status")}


def test_retry_continues_a_failed_turn_once_without_its_body_or_a_key(shared):
    wisp, proxy = shared
    proxy.script(error(402), hold := Hold(then="at last"))
    failed = wisp.run("hi")
    path = f"/v1/runs/{failed['runId']}/retry"
    accepted = wisp.post(path, {"wait": False})
    assert wisp.get(f"/v1/runs/{accepted['runId']}")["retryOf"] == failed["runId"]
    assert wisp.post(path, {"wait": False})["runId"] == accepted["runId"]
    hold.release()
    answer = wisp.request("POST", path)
    assert (answer.json["runId"], answer.headers["idempotent-replayed"]) == (accepted["runId"], "true")
    assert wisp.history(failed["sessionId"]) == [("user", "hi"), ("assistant", "at last")]
    assert wisp.get(f"/v1/runs/{failed['runId']}") == failed


def test_an_artifact_is_the_files_bytes_as_its_run_left_them(wisp, proxy, project):
    wisp.rule("fs_write")
    proxy.script(
        calls(*(("fs_write", {"path": path, "content": path}) for path in ("a.html", "b/\u00e9.txt")))
    )
    path = f"/v1/runs/{wisp.run()['runId']}/artifacts"
    (project / "a.html").write_bytes(b"\xff\0\r\n")
    first, second = (wisp.request("GET", f"{path}/{index}") for index in (0, 1))
    assert (first.data, second.data) == (b"a.html", "b/\u00e9.txt".encode())
    assert first.headers["x-content-type-options"] == "nosniff"
    for index in ("2", "-1", "x", "9" * 30, "..%2Fa.html"):
        assert wisp.request("GET", f"{path}/{index}").status == 404
