"""The Rules. They are few and are read at every tool call, so a copy stays in memory."""

import json

from wisp.records.rules import Decision, Rule
from wisp.store.database import Change, Database
from wisp.text.jsontext import Json


class Rules:
    def __init__(self, database: Database) -> None:
        self._db = database
        # Whether this is the first start since an upgrade that may have narrowed some.
        self.are_upgraded = bool(database.row("SELECT 1 FROM unreported WHERE what = 'narrowed rules'"))
        self.reload()

    async def note_reported(self) -> None:
        await self._db.write(("DELETE FROM unreported WHERE what = 'narrowed rules'", ()))

    async def put(self, rule: Rule) -> None:
        values = (rule.project_root or "", rule.tool, _encode(rule.args), rule.decision, rule.trusted_only)
        await self._write(("INSERT OR REPLACE INTO rules VALUES (?, ?, ?, ?, ?)", values))

    async def remove(self, tool: str, project_root: str | None, args: Json | None) -> None:
        """Without `args`, all of the tool's Rules in that scope."""
        sql = "DELETE FROM rules WHERE project_root = ? AND tool = ? AND ?3 IN ('', args)"
        await self._write((sql, (project_root or "", tool, _encode(args))))

    async def revoke(self, prefix: str) -> None:
        """Remove the `allow` Rules whose tool starts with `prefix`."""
        await self._write(("DELETE FROM rules WHERE decision = 'allow' AND instr(tool, ?) = 1", (prefix,)))

    async def _write(self, change: Change) -> None:
        await self._db.write(change)
        self.reload()

    def reload(self) -> None:
        """For a caller that has committed a change to the Rules."""
        sql = """SELECT tool, decision, project_root, args, trusted_only FROM rules
            ORDER BY project_root, tool, args"""
        self.all = tuple(
            Rule(
                tool,
                Decision(decision),
                root or None,
                json.loads(args or "null"),
                None if trusted_only is None else bool(trusted_only),
            )
            for tool, decision, root, args, trusted_only in self._db.rows(sql)
        )


def allow_from_now_on(tool: str, project_root: str | None) -> Change:
    """It replaces an `ask`, and no `deny` or `trustedOnly`, of which whoever approves may not know."""
    sql = """INSERT INTO rules VALUES (?, ?, '', 'allow', NULL)
        ON CONFLICT (project_root, tool, args) DO UPDATE SET decision = 'allow' WHERE decision = 'ask'"""
    return sql, (project_root or "", tool)


def _encode(args: Json | None) -> str:
    """The same text for the same `args`, in whatever order they were given."""
    if not args:
        return ""
    distinct = {name: sorted({json.dumps(value) for value in values}) for name, values in args.items()}
    return json.dumps({name: [*map(json.loads, texts)] for name, texts in distinct.items()}, sort_keys=True)
