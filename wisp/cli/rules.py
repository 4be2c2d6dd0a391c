"""What the Rules, as the API lists them, say of a tool."""

from fnmatch import fnmatchcase
from typing import Any

from wisp.records.rules import Decision, Rule
from wisp.tools.rules import decide


def decision_for(tool: str, listed: list[Any], root: str | None, tainted: bool = False) -> str:
    """The Decision for a call whose arguments no Rule names."""
    rules = [
        Rule(r["tool"], Decision(r["decision"]), r.get("projectRoot"), r.get("args"), "trustedOnly" in r)
        for r in listed
    ]
    return decide(rules, tool, root, tainted=tainted)


def is_narrowed(tool: str, listed: list[Any], root: str | None) -> bool:
    """Whether a Rule with `args` or `trustedOnly` covers the tool in this Project, or with None in any."""
    return any(
        fnmatchcase(tool, rule["tool"]) and (not root or rule.get("projectRoot", root) == root)
        for rule in listed
        if "args" in rule or "trustedOnly" in rule
    )
