"""The Rules that taint guards unasked, and that before 0.3.0 held in any Session. No I/O."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from wisp.records.model import ToolSpec
from wisp.records.rules import Decision, Rule
from wisp.tools.rules import matches, rule_on

# These send nothing, but a plain `allow` no longer lifts a wider `trustedOnly` from them.
_WRITERS = [ToolSpec(name, "", {}) for name in ("fs_write", "fs_edit", "bash_run")]


class Narrowed(NamedTuple):
    rule: Rule
    tools: list[str]

    @property
    def command(self) -> str:
        """It makes the Rule hold in a tainted Session too."""
        project = ["--project", self.rule.project_root] if self.rule.project_root else []
        return shlex.join(
            ["wisp", "permissions", "set", self.rule.tool, "allow", "--even-if-tainted", *project]
        )


def narrowed_rules(
    rules: Sequence[Rule], offered: Mapping[str, Sequence[ToolSpec] | None]
) -> Iterator[Narrowed]:
    """`offered` has each Connector's tools, or None if it is down. All of its tools then count as sending."""
    tools = [*_WRITERS]
    for connector, specs in offered.items():
        tools += _stand_ins(connector, rules) if specs is None else specs
    unguarded = [rule._replace(trusted_only=bool(rule.trusted_only)) for rule in rules]
    for rule in rules:
        if rule.decision is not Decision.ALLOW or rule.args or rule.trusted_only is not None:
            continue
        names = [
            tool.name
            for tool in tools
            if matches(rule, tool.name, None)
            and rule_on(rules, tool, rule.project_root).guarded
            and not rule_on(unguarded, tool, rule.project_root).guarded
        ]
        if names:
            yield Narrowed(rule, names)


def _stand_ins(connector: str, rules: Sequence[Rule]) -> list[ToolSpec]:
    prefix = f"mcp__{connector}__"
    names = {f"{prefix}*", *(rule.tool for rule in rules if rule.tool.startswith(prefix))}
    return [ToolSpec(name, "", {}, sends=True) for name in sorted(names)]
