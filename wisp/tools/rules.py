"""What the Rules decide for a call. No I/O."""

import os
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from wisp.records.model import ToolSpec
from wisp.records.rules import Decision, Grant, Rule
from wisp.text import wildcards
from wisp.text.jsontext import Json


class ProjectPath(str):
    """A file tool's `path`, resolved and relative to the Project. A Rule's values are globs for it."""


class Ruling(NamedTuple):
    decision: Decision  # in a Session that is not tainted
    guarded: bool = False  # an `allow` that counts as `ask` in one that is


def rule_on(
    rules: Iterable[Rule], tool: ToolSpec, project_root: str | None, arguments: Json | None = None
) -> Ruling:
    """Any `deny` wins. Failing that the narrowest Rule does: by Project, then by name, then by `args`."""
    matching = [
        rule
        for rule in rules
        if rule.project_root in (None, project_root) and matches(rule, tool.name, arguments)
    ]
    matching.sort(key=_rank, reverse=True)
    if tool.own_rule:
        matching.append(tool.own_rule)
    if not matching or matching[0].decision is not Decision.ALLOW:
        return Ruling(matching[0].decision if matching else Decision.ASK)
    if tool.read_only and not tool.sends:
        return Ruling(
            Decision.ALLOW, bool(matching[0].trusted_only or (tool.own_rule and tool.own_rule.trusted_only))
        )
    # A plain `allow`, however narrow, says nothing about taint. The narrowest that says something decides.
    may_lift = True
    for rule in matching:
        if rule.trusted_only:
            return Ruling(Decision.ALLOW, guarded=True)
        if rule.decision is Decision.ASK:  # it has overruled what wider Rules allow, but not what they guard
            may_lift = False
        elif may_lift and (rule.args or rule.trusted_only is False):
            return Ruling(Decision.ALLOW)
    return Ruling(Decision.ALLOW, tool.sends)


def matches(rule: Rule | Grant, tool: str, arguments: Json | None) -> bool:
    return _covers(rule.tool, tool) and (not rule.args or _fits(rule.args, arguments or {}))


def has_trusted_only_rule(rules: Iterable[Rule], tool: str, project_root: str) -> bool:
    """Whether a `trustedOnly` Rule names the tool, whatever its `args`."""
    return any(
        r.trusted_only and r.project_root in (None, project_root) and _covers(r.tool, tool) for r in rules
    )


def _covers(pattern: str, tool: str) -> bool:
    return pattern == tool or (pattern[-1] == "*" and tool.startswith(pattern[:-1]))


def _rank(rule: Rule) -> tuple[int, ...]:
    by_name = rule.tool[-1] != "*", len(rule.tool)
    is_deny, is_ask = rule.decision is Decision.DENY, rule.decision is Decision.ASK
    return is_deny, rule.project_root is not None, *by_name, len(rule.args or ()), is_ask


def _fits(args: Json, arguments: Json) -> bool:
    # Some servers ignore the case of a name, so `Chat` could stand in for the `chat` that was checked.
    folded = {name.casefold() for name in args}
    has_twin = any(name not in args and name.casefold() in folded for name in arguments)
    return not has_twin and all(_allows(values, arguments.get(name)) for name, values in args.items())


def _allows(values: list[object], given: object) -> bool:
    if isinstance(given, ProjectPath):
        path = unicodedata.normalize("NFC", given)
        globs = [unicodedata.normalize("NFC", v.replace(os.sep, "/")) for v in values if isinstance(v, str)]
        return any(glob.removeprefix("./") == path or wildcards.matches(glob, path) for glob in globs)
    if None in values and given in (None, "", [], {}):
        return True
    items = given if isinstance(given, list) and given else [given]
    return all(item is not None and any(_equals(value, item) for value in values) for item in items)


def _equals(value: object, given: object) -> bool:
    """Python holds that True equals 1, and JSON does not."""
    return value == given and isinstance(value, bool) == isinstance(given, bool)
