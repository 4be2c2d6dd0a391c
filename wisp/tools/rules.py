"""What the Rules decide for a call. No I/O."""

import os
from collections.abc import Iterable
from unicodedata import normalize

from wisp.records.rules import Decision, Rule
from wisp.text import wildcards
from wisp.text.jsontext import Json


class ProjectPath(str):
    """A file tool's `path`, resolved and relative to the Project. A Rule's values are globs for it."""


def decide(
    rules: Iterable[Rule],
    tool: str,
    project_root: str | None,
    arguments: Json | None = None,
    tainted: bool = False,
) -> Decision:
    """Any `deny` wins. Failing that the narrowest Rule does: by Project, then by name, then by `args`."""
    matching = [
        rule._replace(decision=Decision.ASK) if tainted and rule.trusted_only else rule
        for rule in rules
        if rule.project_root in (None, project_root)
        and _covers(rule.tool, tool)
        and (not rule.args or _fits(rule.args, arguments or {}))
    ]
    return max(matching, key=_rank).decision if matching else Decision.ASK


def is_guarded(rules: Iterable[Rule], tool: str, project_root: str) -> bool:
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
        globs = [value.replace(os.sep, "/") for value in values if isinstance(value, str)]
        path = normalize("NFC", given)  # a Folder opens a name in either normal form
        return any(wildcards.matches(normalize("NFC", glob), path) for glob in globs)
    # Python holds that True equals 1, and JSON does not.
    return any(value == given and isinstance(value, bool) == isinstance(given, bool) for value in values)
