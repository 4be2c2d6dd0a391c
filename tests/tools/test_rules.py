import random

import pytest

from wisp.records.model import ToolSpec
from wisp.records.rules import Decision, Rule
from wisp.tools.rules import rule_on

ALLOW, ASK, DENY = Decision.ALLOW, Decision.ASK, Decision.DENY


def decide(rules, tool, root):
    return rule_on(rules, ToolSpec(tool, "", {}), root).decision


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ([], ASK),
        ([Rule("fs", ALLOW), Rule("fs_write_", ALLOW), Rule("fs_write", ALLOW, "/other")], ASK),
        ([Rule("*", ALLOW)], ALLOW),
        ([Rule("*", DENY), Rule("fs_write", ALLOW, "/p")], DENY),
        ([Rule("*", ALLOW, "/p"), Rule("fs_write", ASK)], ALLOW),
        ([Rule("fs_write*", ALLOW), Rule("fs_write", ASK)], ASK),
        ([Rule("fs_*", ASK), Rule("fs_w*", ALLOW)], ALLOW),
        ([Rule("*", DENY, "/other"), Rule("fs_write", ALLOW)], ALLOW),
    ],
)
def test_the_most_particular_rule_decides_unless_any_denies(rules, expected):
    assert decide(rules, "fs_write", "/p") is expected


def test_order_never_matters_and_nothing_is_allowed_without_an_allow():
    rng = random.Random(0)
    scopes = [(tool, root) for tool in ("*", "a*", "ab*", "ab", "b") for root in (None, "/p", "/q")]
    for _ in range(2000):
        rules = [
            Rule(tool, rng.choice([ALLOW, ALLOW, ASK, DENY]), root) for tool, root in rng.sample(scopes, 4)
        ]
        applying = {rule.decision for rule in rules if rule.tool != "b" and rule.project_root != "/q"}
        decision = decide(rules, "ab", "/p")
        assert decision is decide(rules[::-1], "ab", "/p")
        assert decision in (applying or {ASK}) and (decision is DENY) == (DENY in applying)


SENDS, WRITES = ToolSpec("t", "", {}, sends=True), ToolSpec("t", "", {})
READS, SEARCHES = ToolSpec("t", "", {}, read_only=True), ToolSpec("t", "", {}, read_only=True, sends=True)
GUARD_ALL = Rule("*", ALLOW, trusted_only=True)


@pytest.mark.parametrize(
    ("tool", "rules", "guarded"),
    [
        (SENDS, [Rule("t", ALLOW, "/p")], True),
        (SEARCHES, [Rule("*", ALLOW)], True),
        (WRITES, [Rule("*", ALLOW)], False),
        (SENDS, [Rule("t", ALLOW, args={"to": ["ops"]})], False),
        (SENDS, [Rule("t", ALLOW, args={"to": ["ops"]}, trusted_only=True)], True),
        (SENDS, [Rule("*", ALLOW, trusted_only=False), Rule("t", ALLOW)], False),
        (WRITES, [GUARD_ALL, Rule("t", ALLOW, "/p")], True),
        (WRITES, [GUARD_ALL, Rule("t", ALLOW, trusted_only=False)], False),
        (WRITES, [GUARD_ALL, Rule("t*", ASK), Rule("t", ALLOW)], True),
        (SENDS, [Rule("*", ALLOW, trusted_only=False), Rule("t*", ASK), Rule("t", ALLOW)], True),
        (READS, [GUARD_ALL, Rule("t", ALLOW)], False),
    ],
)
def test_taint_guards_what_sends_unless_the_owner_has_said_otherwise(tool, rules, guarded):
    assert rule_on(rules, tool, "/p", {"to": "ops"}) == (ALLOW, guarded)
