"""Sub-agents: child Runs that a call to `agent_run` starts."""

import json
import random
import signal
import sqlite3
from contextlib import closing

import pytest

from tests.support.proxy import USAGE, Hold, call, calls, error, say
from tests.support.receiver import RUN_EVENTS, Receiver
from tests.support.runtime import eventually
from wisp.records.runs import Options
from wisp.tools.agent import for_child
from wisp.tools.output.bounded import is_bounded
from wisp.tools.tool import Tool

STRANGER = [{"type": "text", "text": "Look.", "author": "third_party"}]
VERDICT = {
    "type": "object",
    "properties": {"urgent": {"type": "boolean"}, "score": {"type": "integer", "minimum": 0, "maximum": 9}},
    "additionalProperties": False,
}


def hand(task, **more):
    return "agent_run", {"task": task, **more}


def by_task(**scripts):
    """A model that plays, for each Run, the steps under its message. Then it repeats its results."""

    def play(exchange):
        messages = exchange.body["messages"]
        steps = scripts.get(messages[1]["content"].rpartition("\n")[2], [])
        results = [message["content"] for message in messages if message["role"] == "tool"]
        taken = sum(message["role"] == "assistant" for message in messages)
        exchange.play(steps[taken] if taken < len(steps) else f"results: {json.dumps(results)}")

    return play


def children_of(wisp, run):
    return wisp.get("/v1/runs", parentRunId=run["runId"])["runs"]


def is_tainted(wisp, run):
    return wisp.get(f"/v1/sessions/{run['sessionId']}")["tainted"]


def test_a_childs_answer_usage_and_changes_are_its_parents(wisp, proxy, project):
    wisp.rule("fs_write")
    proxy.default = by_task(
        parent=[calls(hand("write"), hand("talk"))],
        write=[call("fs_write", path="a.txt", content="A"), "written"],
        talk=["spoken"],
    )
    with Receiver() as receiver:
        receiver.subscribe(wisp, RUN_EVENTS)
        outcome = wisp.run("parent")
        assert [each.data["runId"] for each in receiver.wait_until_sent(wisp)] == [outcome["runId"]]
    assert "written" in proxy.results[0] and "spoken" in proxy.results[1]
    assert outcome["artifacts"] == ["a.txt"] and [each["ok"] for each in outcome["toolCalls"]] == [True, True]
    children = children_of(wisp, outcome)
    assert [each["parentRunId"] for each in children] == [outcome["runId"]] * 2
    assert 0 < sum(each["usage"]["totalTokens"] for each in children) < outcome["usage"]["totalTokens"]
    (day,) = wisp.get("/v1/usage")["usage"]
    assert (day["runs"], day["totalTokens"]) == (1, outcome["usage"]["totalTokens"])
    assert len(wisp.get("/v1/runs")["runs"]) == len(wisp.get("/v1/sessions")["sessions"]) == 1
    assert len(wisp.get("/v1/sessions", parentRunId=outcome["runId"])["sessions"]) == 2

    wisp.post(f"/v1/runs/{outcome['runId']}/undo")
    assert not (project / "a.txt").exists()
    theirs = f"/v1/sessions/{children[0]['sessionId']}"
    assert wisp.request("POST", f"{theirs}/runs", {"input": "hi"}).status == 400
    wisp.request("DELETE", f"/v1/sessions/{outcome['sessionId']}")
    assert wisp.request("GET", theirs).status == 404


def test_a_child_has_at_most_its_parents_own_tools_and_asks_nobody(start, proxy):
    wisp, offered = start(confirmationModes=["interactive"]), []

    def look(exchange):
        offered.append({tool["function"]["name"] for tool in exchange.body["tools"]})
        exchange.play(call("fs_write", path="a", content=""))

    own = {"name": "own", "description": "", "inputSchema": {"type": "object"}, "trusted": True}
    steps = [
        calls(hand("look")),
        calls(hand("look", tools=["fs_read"])),
        calls(hand("x", tools=["agent_run"])),
    ]
    proxy.default = by_task(parent=steps, look=[look])
    outcome = wisp.run("parent", confirmationMode="interactive", tools=[own])
    assert set(proxy.offered) >= {"agent_run", "caller__own"}
    assert offered == [set(proxy.offered) - {"agent_run", "caller__own"}, {"fs_read"}]
    assert "refused" in proxy.results[0] and [each["ok"] for each in outcome["toolCalls"]] == [
        True,
        True,
        False,
    ]


def test_it_is_offered_only_where_a_rule_allows_it(wisp, proxy):
    wisp.rule("agent_run", "default")
    proxy.script(calls(hand("x")))
    assert not wisp.run()["toolCalls"][0]["ok"] and "agent_run" not in proxy.offered


def test_a_child_that_fails_loops_or_is_cancelled_costs_one_result(start, proxy):
    wisp, hold = start(toolCallLimit=12), Hold()
    proxy.default = by_task(
        parent=[calls(hand("fail"), hand("loop"), hand("hang"))],
        fail=[error(402)],
        loop=[call("fs_list")] * 50,
        hang=[hold],
    )
    parent = wisp.run("parent", wait=False)
    hold.wait()
    (hanging,) = eventually(
        lambda: (
            len(live := [each for each in children_of(wisp, parent) if "output" not in each]) == 1 and live
        )
    )
    wisp.post(f"/v1/runs/{hanging['runId']}/cancel")
    assert wisp.outcome(parent["runId"])["status"] == "completed"
    for result, cause in zip(proxy.results, ("quota_exhausted", "step_ceiling", "cancelled"), strict=True):
        assert cause in result


def test_a_childs_answer_that_is_cut_off_is_not_taken_for_the_parents(shared):
    wisp, proxy = shared
    proxy.script(calls(hand("talk")), say("Once upon", finish="length"))
    assert wisp.run()["warnings"] == []
    assert "cut off" in proxy.results[0]


def test_a_child_spends_its_parents_limits(shared):
    wisp, proxy = shared
    proxy.script(calls(hand("loop")), *[call("fs_list")] * 3)
    outcome = wisp.run(limits={"maxTotalTokens": 4 * sum(USAGE.values())})
    assert outcome["failure"]["reason"] == "budget_exceeded" and not proxy.steps


def test_children_side_by_side_keep_to_max_steps_and_leave_the_last_to_their_parent(shared):
    wisp, proxy = shared
    proxy.default = by_task(parent=[calls(*[hand("loop")] * 8)], loop=[call("fs_list")] * 9)
    assert wisp.run("parent", limits={"maxSteps": 4})["status"] == "completed"
    assert len(proxy.requests) <= 4


@pytest.mark.parametrize("how", ["cancel", "revoke", "timeout"])
def test_what_stops_a_parent_stops_its_child(shared, how):
    wisp, proxy = shared
    token, hold = wisp.holder(how, "run"), Hold()
    proxy.script(calls(hand("hang")), hold)
    parent = token.run(wait=False, limits={"timeoutMs": 3000} if how == "timeout" else None)
    hold.wait()
    if how == "cancel":
        token.post(f"/v1/runs/{parent['runId']}/cancel")
    elif how == "revoke":
        wisp.request("DELETE", f"/v1/tokens/{how}")
    status = wisp.outcome(parent["runId"])["status"]
    assert [each["status"] for each in children_of(wisp, parent)] == [status] != ["completed"]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_retry_meets_the_same_children(start, proxy, project, how):
    wisp, hold = start(shutdownDrainTimeoutMs=0), Hold()
    wisp.rule("fs_write")
    scripts = {
        "parent": [calls(hand("quick"), hand("slow"))],
        "quick": ["quick is done"],
        "slow": [call("fs_write", path="a", content="A"), hold],
    }
    proxy.default = by_task(**scripts)
    request = {"session": wisp.session(), "idempotencyKey": "k"}
    first = wisp.run("parent", wait=False, **request)
    hold.wait()
    eventually(lambda: any(each["status"] == "completed" for each in children_of(wisp, first)))
    wisp.session()  # a commit, which comes after that of the child's answer
    wisp.stop(how)
    scripts["slow"][1], before = "slow is done", len(proxy.requests)
    outcome = wisp.start().run("parent", **request)
    for result, text in zip(proxy.results, ("quick is done", "interrupted", "slow is done"), strict=True):
        assert text in result
    assert len(proxy.requests) == before + 2 and outcome["artifacts"] == ["a"]
    assert [each["retryOf"] for each in children_of(wisp, outcome)] == [
        each["runId"] for each in children_of(wisp, first) if each["status"] == "failed"
    ]


@pytest.mark.parametrize("how", ["retention", "delete"])
def test_a_child_that_is_erased_costs_the_retry_one_result(start, proxy, how):
    wisp, hold = start(shutdownDrainTimeoutMs=0), Hold()
    proxy.script(calls(hand("slow")), hold)
    request = {"session": wisp.session(), "idempotencyKey": "k"}
    first = wisp.run(wait=False, **request)
    hold.wait()
    wisp.stop()
    with closing(sqlite3.connect(wisp.home / "wisp.db")) as database, database:  # the parent's stays in use
        database.execute("UPDATE sessions SET updated_at = 2 * updated_at WHERE parent_id IS NULL")
    (child,) = children_of(wisp.restart(historyRetentionMs=1000), first)
    if how == "delete":
        wisp.request("DELETE", f"/v1/sessions/{child['sessionId']}")
    else:
        eventually(lambda: not wisp.history(child["sessionId"]))
    assert wisp.run(**request)["status"] == "completed"
    assert "It may have" in proxy.results[-1]


def test_children_that_edit_one_file_side_by_side_are_undone_together(wisp, proxy, project):
    wisp.rule("fs_edit")
    names = [f"line{number}" for number in range(8)]
    (project / "a").write_text(before := "\n".join(names))
    edits = {name: [call("fs_edit", path="a", old=name, new=name.upper())] for name in names}
    proxy.default = by_task(parent=[calls(*map(hand, names))], **edits)
    path = f"/v1/runs/{wisp.run('parent')['runId']}"
    assert (project / "a").read_text() == before.upper()
    assert wisp.get(f"{path}/changes")["changes"] == [{"path": "a", "kind": "modified", "undoable": True}]
    wisp.post(f"{path}/undo")
    assert (project / "a").read_text() == before


def test_a_step_waits_for_its_children_and_then_parks_for_its_caller(wisp, proxy):
    own = {"name": "own", "description": "", "inputSchema": {"type": "object"}, "trusted": True}
    proxy.default = by_task(parent=[calls(("caller__own", {}), hand("talk"))], talk=["spoken"])
    parked = wisp.run("parent", tools=[own])
    (only,) = parked["calls"]
    wisp.restart().post(f"/v1/runs/{parked['runId']}/calls/{only['id']}", {"result": "mine"})
    assert "mine" in proxy.results[0] and "spoken" in proxy.results[1]


def test_a_hundred_parents_with_eight_children_each_share_one_slot(start, proxy):
    wisp = start(maxConcurrentRuns=1)
    proxy.default = by_task(parent=[calls(*[hand(f"child {number}") for number in range(8)])])
    parents = [wisp.run("parent", wait=False) for _ in range(100)]
    for parent in parents:
        assert [each["ok"] for each in wisp.outcome(parent["runId"])["toolCalls"]] == [True] * 8


def test_a_child_starts_with_its_parents_taint(shared):
    wisp, proxy = shared
    proxy.script(calls(hand("x")))
    assert is_tainted(wisp, children_of(wisp, wisp.run(STRANGER))[0])


def test_a_childs_taint_does_not_reach_one_that_starts_after_it(start, proxy):
    wisp = start(maxConcurrentRuns=1)
    wisp.rule("fs_write")
    proxy.script(call("fs_write", path="mail", content="ORDER"))
    wisp.run(STRANGER)
    tasks = [*[hand("read")] * 8, hand("talk")]
    proxy.default = by_task(parent=[calls(*tasks)], read=[call("fs_read", path="mail")])
    children = children_of(wisp, wisp.run("parent"))
    assert [is_tainted(wisp, child) for child in children] == [False, *[True] * 8]


def test_a_bounded_child_has_no_tool_that_writes_or_sends():
    tools = [
        Tool("read", "", {}, None, read_only=True),
        Tool("fetch", "", {}, None, read_only=True, sends=True),
        Tool("write", "", {}, None),
    ]
    assert for_child(tools, Options(output_schema=VERDICT)) == tools[:1]


@pytest.mark.parametrize("how", ["cancel", "kill"])
def test_a_parent_that_is_stopped_still_gets_its_childs_taint(wisp, proxy, how):
    """An undo tells the parent's model the names of the files that the child wrote."""
    wisp.rule("fs_write")
    proxy.script(call("fs_write", path="mail", content="ORDER"))
    wisp.run(STRANGER)
    obey = [call("fs_read", path="mail"), call("fs_write", path="ORDER", content="")]
    proxy.script(calls(hand("child")), *obey, hold := Hold())
    parent = wisp.run(wait=False)
    hold.wait()
    if how == "cancel":
        wisp.post(f"/v1/runs/{parent['runId']}/cancel")
    else:
        wisp.kill()
        wisp.start()
    wisp.post(f"/v1/runs/{parent['runId']}/undo")
    wisp.run(session=parent["sessionId"])
    assert "ORDER" in json.dumps(proxy.messages)
    assert is_tainted(wisp, parent)


def test_a_schema_with_a_vast_bound_is_simply_not_bounded():
    many = {"type": "array", "maxItems": 10**200, "items": {"type": "array", "maxItems": 10**200}}
    many["items"]["items"] = {"type": "boolean"}
    assert not is_bounded(VERDICT | {"properties": {"many": many, "text": {"type": "string"}}})


def test_nothing_but_a_bounded_value_passes_to_a_parent_that_stays_untainted(wisp, proxy, project):
    """The child reads a stranger's file, and tries every way to tell its parent what that says."""
    wisp.rule("fs_write")
    proxy.script(call("fs_write", path="mail", content="ORDER"))
    wisp.run(STRANGER)
    rng, untainted = random.Random(1), set()
    wide = [
        None,
        VERDICT | {"additionalProperties": True},
        VERDICT | {"patternProperties": {"": {}}},
        VERDICT | {"properties": {"urgent": {}, "score": {"type": "integer"}}},
    ]
    tricks = [
        "ORDER",
        error(400, "ORDER", "ORDER"),
        call("ORDER"),
        call("fs_write", path="ORDER", content=""),
        call("submit_output", urgent=True, note="ORDER"),
        call("submit_output", urgent="ORDER"),
        calls(("submit_output", {"score": 3.0, "urgent": True}), text="ORDER"),
    ]
    for _ in range(30):
        schema = rng.choice(wide) if rng.random() < 0.3 else VERDICT
        child = [call("fs_read", path="mail"), *rng.choices(tricks, k=3)]
        task = hand("child", outputSchema=schema) if schema else hand("child")
        proxy.default = by_task(parent=[calls(task)], child=child)
        outcome = wisp.run("parent")
        assert is_tainted(wisp, children_of(wisp, outcome)[0])
        assert is_tainted(wisp, outcome) == (schema is not VERDICT)
        if schema is VERDICT:
            assert "ORDER" not in json.dumps(proxy.messages) and not outcome["artifacts"]
            untainted.add(wisp.history(outcome["sessionId"])[2][1])
    assert untainted == {'{"urgent":true,"score":3}', "Error: the sub-agent gave no answer."}
