"""What Runs have cost."""

from datetime import date

from wisp.api.handler import Call, Parts
from wisp.failures import invalid
from wisp.http.server import Response, json_response
from wisp.runs.outcome import describe_usage
from wisp.store import usage


async def get_usage(wisp: Parts, call: Call) -> Response:
    since, until = _day(call, "since", date.min), _day(call, "until", date.max)
    if since > until:
        raise invalid("since must not be after until.")
    totals = await usage.report(wisp.store.db, call.query["groupBy"], since, until)
    rows = [
        {
            "key": each.key or None,
            "runs": each.runs,
            "unpricedRuns": each.unpriced_runs,
            **describe_usage(each.usage),
        }
        for each in totals
    ]
    return json_response({"usage": rows})


def _day(call: Call, name: str, default: date) -> str:
    try:
        return str(date.fromisoformat(call.query[name]) if name in call.query else default)
    except ValueError:
        raise invalid(f"{name} must be a day, like 2026-01-31.") from None
