"""Whether a Run may make a call: the Rules, its Session's taint, and its turn's grants."""

from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from wisp.concurrency.threads import in_thread
from wisp.failures import ToolError
from wisp.project.folder import Folder
from wisp.records.rules import Decision
from wisp.records.runs import Run
from wisp.records.taint import Taint
from wisp.store.store import Store
from wisp.text.jsontext import Json
from wisp.tools.files.tools import FILE_TOOLS
from wisp.tools.rules import ProjectPath, matches, rule_on
from wisp.tools.tool import Tool


class Permit(NamedTuple):
    decision: Decision
    tainted_by: Taint | None = None  # if it is `ask` only because of this
    grant: int | None = None  # if it is `allow` only because of the grant with this index


class Permits:
    """The Rules are read afresh for each call."""

    def __init__(self, store: Store, run: Run, folder: Folder) -> None:
        self._rules = store.rules
        self._grants = run.options.grants
        self._folder = folder
        # The calls' rows are the count, so it holds through parks and crashes.
        self._grants_used = Counter(store.calls.grants_used(run.turn_id) if self._grants else ())

    def by_name(self, tool: Tool) -> Decision:
        """For a call with no arguments, which decides only whether the tool is offered."""
        if tool.ends_turn:
            return Decision.ALLOW
        decision = rule_on(self._rules.all, tool, self._folder.root).decision
        return Decision.DENY if tool.needs_allow and decision is Decision.ASK else decision

    async def permit(
        self, tool: Tool, arguments: Json, taint: Taint | None, held: int | None = None
    ) -> Permit:
        """`held` is a grant that the call has taken already. Any other is only found: see `take`."""
        if tool.always_allowed:
            return Permit(Decision.ALLOW)
        if tool in FILE_TOOLS and self._names_arguments():
            arguments = arguments | {"path": await self._resolved_path(tool, arguments)}
        ruling = rule_on(self._rules.all, tool, self._folder.root, arguments)
        if not (taint and ruling.guarded):
            return Permit(ruling.decision)
        usable = [
            index
            for index, grant in enumerate(self._grants)
            if matches(grant, tool.name, arguments)
            and (index == held or self._grants_used[index] < grant.max_calls)
        ]
        if not usable:
            return Permit(Decision.ASK, tainted_by=taint)
        # The narrowest goes first, since a wider one can serve other calls too.
        narrowest = max(usable, key=lambda index: (index == held, len(self._grants[index].args or ())))
        return Permit(Decision.ALLOW, grant=narrowest)

    def take(self, grant: int | None, held: int | None) -> None:
        if grant is not None and grant != held:
            self._grants_used[grant] += 1

    def _names_arguments(self) -> bool:
        return any(rule.args for rule in self._rules.all) or any(grant.args for grant in self._grants)

    async def _resolved_path(self, tool: Tool, arguments: Json) -> object:
        if "path" not in tool.parameters["properties"]:
            return None
        with suppress(ToolError):
            if isinstance(path := arguments.get("path", ""), str):
                return ProjectPath(await in_thread(self._folder.root, self._folder.resolve, path))
        return _UNMATCHED


_UNMATCHED = object()  # no value of a Rule equals it
