"""Rules narrowed by `args` and by `trustedOnly`."""

import json
import random
import signal

import pytest

from tests.support.folders import SKILL, plant
from tests.support.mcp import scripted
from tests.support.proxy import calls, error
from tests.support.runtime import eventually
from wisp.records.rules import Decision, Rule
from wisp.tools.rules import ProjectPath, matches


def allowed(wisp, proxy, *wanted, session=None):
    proxy.script(calls(*wanted))
    return [each["decision"] == "allow" for each in wisp.run("go", session)["toolCalls"]]


def write(path):
    return "fs_write", {"path": path, "content": ""}


@pytest.mark.parametrize(
    ("values", "given", "expected"),
    [
        (["ops", "oncall"], "oncall", True),
        (["ops"], "ops2", False),
        (["op*"], "ops", False),
        (["ops", "oncall"], ["ops", "oncall"], True),
        (["ops"], ["ops", "eve"], False),
        (["ops"], [], False),
        (["ops", None], [], True),
        ([None], None, True),
        ([None], "eve", False),
        ([None], [None], False),
        (["app/[id]/page.tsx"], ProjectPath("app/[id]/page.tsx"), True),
        (["ops"], None, False),
        ([1], True, False),
        ([1], "1", False),
        (["notes/*.md"], ProjectPath("notes/a.md"), True),
        (["notes/*.md"], ProjectPath("notes/a/b.md"), False),
        (["./notes/**"], ProjectPath("notes/a/b.md"), True),
        (["notes/**"], ProjectPath("notes2/a"), False),
        (["**/*.md"], ProjectPath("a.md"), True),
        (["**/" * 500 + "b"], ProjectPath("a/" * 500), False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_argument_must_equal_a_value_and_a_path_match_a_glob(values, given, expected):
    rule = Rule("t", Decision.ALLOW, None, {"a": values})
    assert matches(rule, "t", {"a": given, "free": 1}) == expected


def test_a_path_is_matched_where_it_leads(wisp, proxy, project):
    (project / "notes").mkdir()
    (project / "notes/link").symlink_to("../secret")
    wisp.rule("fs_*", args={"path": ["notes/**"]}, projectRoot=str(project))
    paths = ["notes/a", f"{project}/notes/b", "notes/../c", "notes/link", "../notes/d"]
    assert allowed(wisp, proxy, *map(write, paths)) == [True, True, False, False, False]


def test_args_identify_a_rule_and_break_ties(wisp, proxy):
    def narrowed():
        return [rule["args"]["path"] for rule in wisp.get("/v1/permissions")["rules"] if "args" in rule]

    wisp.rule("fs_write", "ask")
    for paths in ["b", "a"], ["a", "b", "a"], ["c"]:
        wisp.rule("fs_write", args={"path": paths})
    assert narrowed() == [["a", "b"], ["c"]]
    assert allowed(wisp, proxy, write("a"), write("c"), write("d")) == [True, True, False]
    wisp.rule("fs_write", "default", args={"path": ["b", "a"]})
    assert narrowed() == [["c"]]
    wisp.rule("fs_write", "ask", projectRoot=str(wisp.project))
    assert allowed(wisp, proxy, write("c")) == [False]
    wisp.rule("fs_write", "default")
    assert narrowed() == []


@pytest.mark.parametrize(
    "rule",
    [
        {"decision": "deny", "args": {"path": ["a"]}},
        {"decision": "ask", "trustedOnly": True},
        *(
            {"decision": "allow", "args": args}
            for args in ({}, {"path": []}, {"path": "a"}, {"path": ["/a"]})
        ),
    ],
)
def test_a_narrowing_that_would_mislead_is_refused(reused, rule):
    assert reused.request("POST", "/v1/permissions/rule", {"tool": "fs_write", **rule}).status == 400


def test_a_call_made_before_the_model_saw_a_result_is_not_tainted_by_it(wisp, proxy, tmp_path):
    wisp.post("/v1/connectors", scripted(tmp_path, projects=[str(wisp.project)]))
    wisp.rule("mcp__*")
    wisp.rule("fs_write", trustedOnly=True)
    assert (
        allowed(wisp, proxy, ("mcp__demo__echo", {}), write("a"), session=(session := wisp.session()))
        == [True] * 2
    )
    assert allowed(wisp, proxy, write("b"), session=session) == [False]

    wisp.request("PATCH", "/v1/connectors/demo", {"trusted": True})
    allowed(wisp.restart(), proxy, ("mcp__demo__echo", {}), session=(session := wisp.session()))
    assert allowed(wisp, proxy, write("c"), session=session) == [True]


@pytest.mark.parametrize("args", [None, {"path": ["other"]}])
def test_taint_asks_and_cannot_be_answered_with_a_rule(start, proxy, args):
    wisp = start(confirmationModes=["interactive"])
    proxy.script(calls(write("a")))
    parked = wisp.run(
        [{"type": "text", "text": "hi", "author": "third_party"}], confirmationMode="interactive"
    )
    wisp.rule("fs_write", trustedOnly=True, args=args)  # one that is written during the park counts too
    path = f"/v1/runs/{parked['runId']}/confirmations/{parked['confirmations'][0]['id']}"
    answers = [
        wisp.request("POST", path, {"decision": each})
        for each in ("allow_global", "allow_project", "approve")
    ]
    assert [answer.status for answer in answers] == [400, 400, 200] and answers[2].json["artifacts"] == ["a"]


@pytest.mark.parametrize("seed", range(3))
def test_whatever_the_model_does_no_trusted_only_tool_runs_unasked_after_a_strangers_text(
    start, proxy, project, tmp_path, seed
):
    """Every untrusted source says MARK. So the model knows when it has been shown one."""
    rng, shown, sends = random.Random(seed), set(), {}
    wisp = start(bashSandbox="off", contextWindowTokens=6000, confirmationModes=["policy", "interactive"])
    plant(project, {".agents/skills/one/SKILL.md": SKILL, "MEMORY.md": "MARK", "plain": "word " * 900})
    wisp.post("/v1/connectors", scripted(tmp_path, projects=[str(project)]))
    wisp.rule("*")
    wisp.rule("fs_write", trustedOnly=True)

    def model(exchange):
        if "MARK" in json.dumps(exchange.body["messages"]).replace("echo MARK", ""):
            shown.add(session)
        if not exchange.body.get("tools") or rng.random() < 0.35:
            return exchange.play(error(402) if rng.random() < 0.2 else "Fine. " * 200)
        sends[name := f"sent{len(sends)}"] = session in shown
        others = [
            ("fs_read", {"path": "plain"}),
            ("mcp__demo__echo", {"a": "MARK"}),
            ("bash_run", {"command": "echo MARK"}),
        ]
        return exchange.play(calls(*rng.sample([write(name), *rng.choices(others, [14, 1, 1])], 2)))

    proxy.default = model
    sessions = []
    for turn in range(60):
        sessions += [wisp.session()] * (turn % 6 == 0)
        session = rng.choice(sessions[-2:])
        wisp.post("/v1/projects/settings", {"projectRoot": str(project), "memory": rng.random() < 0.04})
        message = rng.choices(
            [
                {"text": "hello"},
                {"text": [{"type": "text", "text": "MARK", "author": "third_party"}]},
                {"text": None, "skill": "one", "arguments": "MARK", "argumentsAuthor": "third_party"},
            ],
            [20, 1, 1],
        )[0]
        answer = wisp.run(session=session, confirmationMode=rng.choice(["policy", "interactive"]), **message)
        if rng.random() < 0.06:
            wisp.stop(rng.choice([signal.SIGKILL, signal.SIGTERM]))
            wisp.start()
        while answer["status"] == "parked":
            path = f"/v1/runs/{answer['runId']}/confirmations/{answer['confirmations'][0]['id']}"
            answer = wisp.post(path, {"decision": "deny"})
        assert wisp.get(f"/v1/sessions/{session}")["tainted"] or session not in shown
    assert {name for name in sends if (project / name).exists()} == {
        name for name, tainted in sends.items() if not tainted
    }
    assert set(sends.values()) == {True, False} and "run.compacted" in wisp.log


def test_a_name_in_another_case_cannot_stand_beside_the_one_that_was_checked():
    rule = Rule("t", Decision.ALLOW, None, {"chat": ["ops"]})
    assert not matches(rule, "t", {"chat": "ops", "Chat": "other"})


def test_a_homes_first_trusted_only_rule_holds_from_the_next_call(start, proxy, project):
    wisp = start(bashSandbox="off")
    wisp.rule("bash_run")
    proxy.script(
        calls(("bash_run", {"command": "touch began; until [ -e go ]; do sleep .02; done"}), write("sent"))
    )
    run = wisp.run([{"type": "text", "text": "hi", "author": "third_party"}], wait=False)
    eventually((project / "began").exists)
    wisp.rule("fs_write", trustedOnly=True)
    (project / "go").touch()
    assert [each["ok"] for each in wisp.outcome(run["runId"])["toolCalls"]] == [True, False]
