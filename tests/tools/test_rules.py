import random

import pytest

from wisp.records.rules import Decision, Rule
from wisp.tools.rules import decide

ALLOW, ASK, DENY = Decision.ALLOW, Decision.ASK, Decision.DENY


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
