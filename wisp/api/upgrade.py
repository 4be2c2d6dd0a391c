"""Tells the log, once, which Rules an upgrade has narrowed."""

from collections.abc import Sequence
from contextlib import suppress

from wisp import log
from wisp.api.handler import Parts
from wisp.failures import Refusal
from wisp.records.model import ToolSpec
from wisp.tools.narrowed import narrowed_rules


async def report_narrowed_rules(wisp: Parts) -> None:
    offered: dict[str, Sequence[ToolSpec] | None] = dict.fromkeys(wisp.connectors.by_name)
    for name in offered:
        with suppress(Refusal):
            offered[name] = await wisp.connectors.tools(name)
    for each in narrowed_rules(wisp.store.rules.all, offered):
        log.warning(
            "rule.narrowed", tool=each.rule.tool, projectRoot=each.rule.project_root, toKeep=each.command
        )
    await wisp.store.rules.note_reported()
