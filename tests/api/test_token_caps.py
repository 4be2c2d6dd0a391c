"""A Service Token at one of its caps is refused at once, and nobody else notices."""

import json
from contextlib import ExitStack

import pytest

from tests.support.proxy import Hold, call
from tests.support.runtime import eventually
from tests.support.wire import Wire, head, post

MIB = 2**20
WRITE = call("fs_write", path="a", content="b")
TOOLS = [
    {
        "name": "ask",
        "description": "Ask.",
        "inputSchema": {"type": "object"},
        "trusted": True,
        "readOnly": True,
    }
]
MODES = ["policy", "interactive"]


def send(caller, text="hello", **fields):
    return caller.request("POST", f"/v1/sessions/{caller.session()}/runs", {"input": text, **fields})


def refusal(answer):
    assert answer.status == 429, answer
    assert int(answer.headers["retry-after"]) >= 1
    return answer.json["code"]


def call_path(parked):
    return f"/v1/runs/{parked['runId']}/calls/{parked['calls'][0]['id']}"


def begin(stack, caller, method, path, length):
    """A request whose body is yet to come. Its first answer is 100 once there is room for that."""
    fields = f"Content-Length: {length}", "Expect: 100-continue"
    wire = stack.enter_context(Wire(caller.url)).send(head(method, path, *fields, token=caller.token))
    return wire, wire.answer()


def test_runs_count_until_they_end_and_through_a_kill(start, proxy):
    wisp = start(maxRunsPerToken=3)
    token, other = wisp.holder("bot", "run"), wisp.holder("other", "run")
    proxy.script(call("caller__ask"), call("caller__ask"))
    session = token.session()
    parked = token.run("first", session, tools=TOOLS, idempotencyKey="k")
    token.run(tools=TOOLS)
    assert token.run("queued", session, wait=False)["status"] == "queued"

    assert refusal(send(token)) == "too_many_runs"
    assert token.run("first", session, tools=TOOLS, idempotencyKey="k") == parked
    assert other.run()["status"] == wisp.run()["status"] == "completed"

    wisp.kill()  # which ends the queued one
    token = wisp.start().seen_with(token.token)
    proxy.script(call("caller__ask"))
    third = token.run(tools=TOOLS)
    assert refusal(send(token, idempotencyKey="new")) == "too_many_runs"
    assert token.post(call_path(parked), {"result": "yes"})["status"] == "completed"
    proxy.script(call("caller__ask"))
    assert send(token, tools=TOOLS, idempotencyKey="new").json["status"] == "parked"
    token.post(f"/v1/runs/{third['runId']}/cancel")
    assert token.run()["status"] == "completed"


def test_neither_children_nor_the_owners_runs_count(start, proxy):
    wisp = start(maxRunsPerToken=1)
    wisp.rule("agent_run")
    proxy.script(call("caller__ask"), call("caller__ask"))
    assert [wisp.run(tools=TOOLS)["status"] for _ in range(2)] == ["parked", "parked"]
    proxy.script(call("agent_run", task="Look."), "seen", "done")
    outcome = wisp.holder("bot", "run", trusted=True).run()
    assert outcome["toolCalls"][0]["ok"]
    assert outcome["output"]["text"] == "done"


def test_at_the_cap_on_connections_all_that_is_urgent_is_answered(start, proxy):
    wisp = start(maxConnectionsPerToken=3, confirmationModes=MODES)
    token, other = wisp.holder("bot", "run", "confirm"), wisp.holder("other", "run")
    proxy.script(WRITE, call("caller__ask"), first := Hold(), second := Hold())
    asking, calling = token.run(confirmationMode="interactive"), token.run(tools=TOOLS)
    watched = token.run(wait=False)["runId"]
    first.wait()
    live = token.run(wait=False)["runId"]
    second.wait()
    watch = head("GET", f"/v1/runs/{watched}/events", token=token.token)
    with ExitStack() as stack:
        idle = stack.enter_context(Wire(wisp.url)).send(head("GET", "/v1/runs", token=token.token))
        assert idle.answer().status == 200
        for _ in range(3):
            assert stack.enter_context(Wire(wisp.url)).send(watch).answer(with_body=False).status == 200
        assert idle.is_closed()

        assert refusal(token.request("GET", "/v1/runs")) == "too_many_connections"
        assert other.run()["status"] == "completed"
        decision = f"/v1/runs/{asking['runId']}/confirmations/{asking['confirmations'][0]['id']}"
        assert token.post(decision, {"decision": "deny"})["status"] == "completed"
        assert token.request("POST", f"{call_path(calling)}/claim").status == 204
        assert token.post(call_path(calling), {"result": "yes"})["status"] == "completed"
        assert token.post(f"/v1/runs/{live}/cancel") == {"runIds": [live]}
    eventually(lambda: token.request("GET", "/v1/runs").status == 200)


@pytest.fixture
def small(start):
    """A Runtime, and a token of it that may have 5 MiB in flight."""
    wisp = start(maxBytesPerToken=5 * MIB, contextWindowTokens=10**8)
    return wisp, wisp.holder("bot", "run", "files")


def test_bodies_and_files_count_while_they_are_under_way(small, proxy):
    wisp, token = small
    proxy.script(call("caller__ask"))
    parked, session = token.run(tools=TOOLS), token.session()
    runs, file = f"/v1/sessions/{session}/runs", f"/v1/sessions/{session}/files/a"
    large = json.dumps({"input": "word " * 30_000}).encode()
    with ExitStack() as stack:
        assert begin(stack, token, "PUT", file, 100 * MIB)[1].status == 100
        assert begin(stack, token, "POST", runs, 3 * MIB)[1].status == 100

        assert refusal(token.request("POST", runs, large)) == "too_many_bytes"
        assert refusal(token.request("PUT", file, b"a")) == "too_many_bytes"
        assert begin(stack, token, "POST", runs, 33 * MIB)[1].status == 413
        chunked = head("POST", runs, "Transfer-Encoding: chunked", token=token.token)
        wire = stack.enter_context(Wire(wisp.url)).send(chunked, b"%x\r\n%s\r\n" % (len(large), large))
        assert refusal(wire.answer()) == "too_many_bytes"

        assert token.run()["status"] == "completed"
        assert token.post(call_path(parked), {"result": "word " * 30_000})["status"] == "completed"
        assert wisp.holder("other", "run").run("word " * 30_000)["status"] == "completed"
    eventually(lambda: token.request("PUT", file, b"a").status == 201)
    with ExitStack() as stack:  # all has been given back, and one alone may be over the cap
        eventually(lambda: begin(stack, token, "POST", runs, 20 * MIB)[1].status == 100)


def test_large_results_are_read_one_at_a_time(small, proxy):
    wisp, token = small
    proxy.script(call("caller__ask"), call("caller__ask"))
    first, second = token.run(tools=TOOLS), token.run(tools=TOOLS)
    body = json.dumps({"result": "word " * 30_000}).encode()
    with ExitStack() as stack:
        slow, _ = begin(stack, token, "POST", call_path(first), len(body))
        behind = stack.enter_context(Wire(wisp.url)).send(post(call_path(second), body, token=token.token))
        assert token.run()["status"] == "completed"
        assert token.get(f"/v1/runs/{second['runId']}")["status"] == "parked"
        assert slow.send(body).answer().json["status"] == behind.answer().json["status"] == "completed"


def test_a_message_counts_until_its_run_ends_and_an_answer_until_it_is_read(small, proxy):
    wisp, token = small
    proxy.script(hold := Hold())
    session, text = token.session(), "word " * (2 * MIB)
    run = token.run(text, session, wait=False)["runId"]
    hold.wait()
    assert refusal(send(token)) == "too_many_bytes"
    hold.release()
    token.outcome(run)

    history = f"/v1/sessions/{session}/history"
    with Wire(wisp.url, window=4096) as slow:
        assert slow.send(head("GET", history, token=token.token)).answer(with_body=False).status == 200
        assert refusal(token.request("GET", history)) == "too_many_bytes"
        assert wisp.request("GET", history).status == 200
    eventually(lambda: token.request("GET", history).status == 200)


def test_a_message_counts_by_its_bytes_and_not_its_characters(small, proxy):
    _, token = small
    proxy.script(hold := Hold())
    token.run("語" * (2 * MIB), wait=False)
    hold.wait()
    assert refusal(send(token)) == "too_many_bytes"
    hold.release()


def test_a_token_has_two_reads_of_a_route_under_way_at_most(small):
    wisp, token = small
    with ExitStack() as stack:
        first, _ = begin(stack, token, "GET", "/v1/runs", 2)
        begin(stack, token, "GET", "/v1/runs", 2)
        third = stack.enter_context(Wire(wisp.url)).send(head("GET", "/v1/runs", token=token.token))
        run = token.run()["runId"]
        assert first.send(b"{}").answer().status == 200
        assert [each["runId"] for each in third.answer().json["runs"]] == [run]


def test_a_tokens_forks_are_bounded_in_size_and_by_the_hour(start):
    wisp = start(maxForkBytesPerToken=50_000)
    token = wisp.holder("bot", "run")
    session = token.session()
    token.run("word " * 4000, session)
    second = token.run("word " * 7000, session)["runId"]

    def fork(caller, **fields):
        return caller.request("POST", "/v1/sessions", {"forkOf": {"sessionId": session, **fields}})

    assert fork(token).json["code"] == "fork_too_large"
    assert [fork(token, beforeRunId=second).status for _ in range(2)] == [201, 201]
    assert refusal(refused := fork(token, beforeRunId=second)) == "too_many_forks"
    assert 600 < int(refused.headers["retry-after"]) < 900
    assert fork(wisp).status == 201
    assert len(token.get("/v1/sessions")["sessions"]) == 3


def test_revoking_a_token_with_a_backlog_ends_all_of_it_and_starts_none(start, proxy):
    wisp = start(maxConcurrentRuns=2)
    token = wisp.holder("bot", "run")
    proxy.script(call("caller__ask"), hold := Hold())
    token.run(tools=TOOLS)
    for _ in range(40):
        token.run(wait=False)
    hold.wait()
    assert wisp.request("DELETE", "/v1/tokens/bot").status == 204
    eventually(lambda: len(wisp.everything("/v1/runs", "runs", status="cancelled")) == 41)
    assert len(proxy.requests) == 2
