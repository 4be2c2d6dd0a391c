"""The usage ledger: what Runs have cost, by the UTC day on which they ended.

It holds sums and no Runs, so it outlives them and grows only with the days. Each Run is added to one row for
each way of grouping, which lets a report read a row for each of its keys and days, and no others.
"""

from typing import NamedTuple

from wisp.records.clock import rfc3339
from wisp.records.model import Usage
from wisp.store.database import Change, Database

_SUM = """ON CONFLICT (grouping, day, key) DO UPDATE SET runs = runs + excluded.runs,
    input = input + excluded.input, output = output + excluded.output, cached = cached + excluded.cached,
    reasoning = reasoning + excluded.reasoning, cost = coalesce(cost + excluded.cost, cost, excluded.cost),
    unpriced = unpriced + excluded.unpriced"""
_COUNTS = "1, ?5, ?6, ?7, ?8, ?9, ?10"
_ADD = f"""INSERT INTO usage VALUES ('day', ?1, ?1, {_COUNTS}), ('model', ?1, ?2, {_COUNTS}),
    ('project', ?1, ?3, {_COUNTS}), ('token', ?1, ?4, {_COUNTS}) {_SUM}"""
_MERGE = f"""INSERT INTO usage
    SELECT grouping, day, ?2, runs, input, output, cached, reasoning, cost, unpriced
    FROM usage WHERE grouping = 'project' AND key = ?1 {_SUM}"""
PROJECTS = "SELECT DISTINCT key FROM usage WHERE grouping = 'project'"
_REPORT = """SELECT key, sum(runs), sum(unpriced), total(input), total(output), total(cached),
    total(reasoning), round(sum(cost), 10)
    FROM usage WHERE grouping = ? AND day BETWEEN ? AND ? GROUP BY key ORDER BY key"""


class Total(NamedTuple):
    key: str
    runs: int
    unpriced_runs: int  # those that used tokens, and have no cost
    usage: Usage


def add(ended_at: int, model: str, project_root: str, token_name: str, usage: Usage) -> Change:
    counts = usage.input_tokens, usage.output_tokens, usage.cached_tokens, usage.reasoning_tokens
    is_unpriced = usage.cost is None and usage.total_tokens > 0
    return _ADD, (rfc3339(ended_at)[:10], model, project_root, token_name, *counts, usage.cost, is_unpriced)


def merge_project(old: str, new: str) -> list[Change]:
    return [(_MERGE, (old, new)), ("DELETE FROM usage WHERE grouping = 'project' AND key = ?", (old,))]


async def report(database: Database, grouping: str, first_day: str, last_day: str) -> list[Total]:
    rows = await database.scan(lambda db: db.execute(_REPORT, (grouping, first_day, last_day)).fetchall())
    return [
        Total(key, runs, unpriced, Usage(int(inputs), int(outputs), int(cached), int(reasoning), cost))
        for key, runs, unpriced, inputs, outputs, cached, reasoning, cost in rows
    ]
