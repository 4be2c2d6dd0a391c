"""What `include` adds to a Run's events."""

import json
from itertools import takewhile

import pytest

from tests.support.dialect import THINK, THOUGHT
from tests.support.proxy import DIALECTS, call, calls, reply, say
from tests.support.wire import all_events, watch

BOTH = "content,reasoning"
WAIT_FOR_GO = "until [ -e go ]; do sleep 0.01; done; rm go"


@pytest.fixture(scope="module")
def shared_settings():
    return {"bashSandbox": "off", "confirmationModes": ["policy", "interactive"]}


@pytest.fixture
def wisp_and_proxy(shared):
    for tool in ("fs_edit", "fs_write", "bash_run"):
        shared[0].rule(tool)
    return shared


def data_of(events, name):
    return [event.data for event in events if event.name == name]


def joined(events, name):
    return "".join(data["text"] for data in data_of(events, name))


def until(name, stream):
    return list(takewhile(lambda event: event.name != name, stream))


def test_content_has_a_calls_arguments_result_and_diff(wisp_and_proxy):
    wisp, proxy = wisp_and_proxy
    (wisp.project / "list.txt").write_text("milk\neggs\n")
    proxy.script(calls(("fs_edit", edit := {"path": "list.txt", "old": "eggs", "new": "rye"})))
    events = all_events(wisp, wisp.run()["runId"], include="content")
    (started,), (ended,) = data_of(events, "tool_call.started"), data_of(events, "tool_call")
    assert started["arguments"] == edit
    assert ended["result"] == "Edited list.txt."
    assert ended["diff"] == "--- a/list.txt\n+++ b/list.txt\n@@ -1,2 +1,2 @@\n milk\n-eggs\n+rye\n"


@pytest.mark.parametrize(("lines", "is_empty"), [(40_000, False), (300_000, True)])
def test_a_large_diff_is_cut_and_says_so(wisp_and_proxy, lines, is_empty):
    wisp, proxy = wisp_and_proxy
    proxy.script(call("fs_write", path=f"{lines}.txt", content="x\n" * lines))
    (ended,) = data_of(all_events(wisp, wisp.run()["runId"], include="content"), "tool_call")
    assert ended["diffTruncated"]
    assert ended["diff"] == "" if is_empty else ended["diff"].endswith("+x\n") and len(ended["diff"]) <= 2**16


def test_each_reader_gets_what_it_asked_for_and_can_resume_from_any_id(wisp_and_proxy):
    wisp, proxy = wisp_and_proxy
    proxy.script(say("<think>ponder</think>", ("bash_run", {"command": "echo printed"})), "Done.")
    run = wisp.run()["runId"]
    everything = all_events(wisp, run, include=BOTH)
    assert [event.id for event in everything] == list(range(1, len(everything) + 1))
    for include, words in {None: [], "content": ["printed"], "reasoning": ["ponder"]}.items():
        events = all_events(wisp, run, include=include)
        assert [word for word in ("printed", "ponder") if word in json.dumps(events)] == words
        for last in everything:
            assert all_events(wisp, run, last.id, include) == [each for each in events if each.id > last.id]


def test_output_comes_while_the_command_runs_and_a_cancel_ends_it(wisp_and_proxy):
    wisp, proxy = wisp_and_proxy
    proxy.script(call("bash_run", command=f"echo first; {WAIT_FOR_GO}; echo second; sleep 60"))
    run = wisp.run(wait=False)["runId"]
    with watch(wisp, run, include="content") as stream:
        until("tool_call.started", stream)
        assert next(stream).data["text"] == "first\n"
        (wisp.project / "go").touch()
        assert next(stream).data["text"] == "second\n"
        wisp.post(f"/v1/runs/{run}/cancel")
        ended, final = stream
    assert "interrupted" in ended.data["result"]
    assert final.name == "run.cancelled"


def test_of_a_flood_the_end_is_kept_and_the_rest_is_counted(wisp_and_proxy):
    wisp, proxy = wisp_and_proxy
    proxy.script(call("bash_run", command="head -c 5000000 /dev/zero | tr '\\0' x; printf end"))
    pieces = data_of(all_events(wisp, wisp.run()["runId"], include="content"), "tool_call.output")
    assert sum(len(piece["text"]) + piece.get("skipped", 0) for piece in pieces) == 5_000_003
    assert max(len(piece["text"]) for piece in pieces) == 2**14
    assert "".join(piece["text"] for piece in pieces).endswith("xend")


@pytest.mark.parametrize("api", DIALECTS)
def test_reasoning_comes_once_on_every_api(wisp, proxy):
    proxy.script(reply(THINK, ("fs_list", {})), reply("<think>In ", "tags.</th", "ink>", "Done."))
    events = all_events(wisp, wisp.run()["runId"], include="reasoning")
    (thought,) = set(THOUGHT.findall(json.dumps(proxy.bodies[-1])))
    assert joined(events, "reasoning.delta") == f"{thought}In tags."
    assert joined(events, "text.delta") == "Done."


def test_a_park_keeps_its_ids_through_a_kill_after_reasoning(start, proxy):
    wisp = start(confirmationModes=["interactive"])
    proxy.script(reply(THINK, ("fs_write", {"path": "a", "content": "b\n"})))
    parked = wisp.run(confirmationMode="interactive")
    with watch(wisp, parked["runId"], include=BOTH) as stream:
        *_, thought, asked = until("run.parked", stream)
    wisp.kill()
    path = f"/v1/runs/{parked['runId']}/confirmations/{asked.data['id']}"
    wisp.start().post(path, {"decision": "approve"})
    events = all_events(wisp, parked["runId"], thought.id, BOTH)
    assert events[0] == asked
    assert data_of(events, "tool_call")[0]["diff"].endswith("+b\n")


def test_only_a_token_that_may_read_the_run_gets_content(wisp_and_proxy):
    wisp, proxy = wisp_and_proxy
    sender = wisp.holder("sender", "run")
    wisp.rule("fs_list", "ask")
    proxy.script(call("fs_list"))
    parked = sender.run(confirmationMode="interactive")
    path = f"/v1/runs/{parked['runId']}"
    for scopes, status in {("confirm",): 403, ("confirm", "run"): 404}.items():
        decider = wisp.holder("-".join(scopes), *scopes)
        assert decider.get(path)["status"] == "parked"
        assert decider.request("GET", f"{path}/events", include=BOTH).status == status
    wisp.post(f"{path}/confirmations/{parked['confirmations'][0]['id']}", {"decision": "approve"})
    assert "result" in data_of(all_events(sender, parked["runId"], include=BOTH), "tool_call")[0]


@pytest.mark.parametrize("include", ["all", "content,", "Content"])
def test_an_unknown_word_is_a_400(reused, include):
    assert reused.request("GET", f"/v1/runs/{reused.run()['runId']}/events", include=include).status == 400
