"""`wisp usage`."""

from argparse import ArgumentParser, Namespace

from wisp.cli.connection import connect
from wisp.cli.terminal.output import note, print_result, table

_COUNTS = {
    "runs": "runs",
    "input": "inputTokens",
    "cached": "cachedInputTokens",
    "output": "outputTokens",
    "total": "totalTokens",
}


def define_usage(parser: ArgumentParser) -> None:
    groupings = ("day", "model", "project", "token")
    parser.add_argument("--group-by", choices=groupings, default="day", help="a row for each (default day)")
    parser.add_argument("--since", metavar="DAY", help="the first UTC day, like 2026-01-01")
    parser.add_argument("--until", metavar="DAY", help="the last")
    parser.set_defaults(handler=_usage)


def _usage(args: Namespace) -> None:
    found = connect(args).call("GET", "/v1/usage", groupBy=args.group_by, since=args.since, until=args.until)
    rows = found["usage"]
    total = {name: sum(row[name] for row in rows) for name in _COUNTS.values()} | {"key": "(all)"}
    if costs := [row["cost"] for row in rows if "cost" in row]:
        total["cost"] = sum(costs)
    lines = [
        (row["key"], *map(row.get, _COUNTS.values()), f"${row['cost']:.4f}" if "cost" in row else None)
        for row in (*rows, total)
    ]
    print_result(args, found, table([(args.group_by, *_COUNTS, "cost"), *lines]) if rows else "")
    if not (rows or args.json):
        note("No Run ended in that time.")
    if costs and (unpriced := sum(row["unpricedRuns"] for row in rows)) and not args.json:
        note(f"The cost leaves out {unpriced} of the Runs, whose model had no price in modelPrices.")
