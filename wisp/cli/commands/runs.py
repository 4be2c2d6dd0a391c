"""`wisp runs` and `wisp cancel`."""

import json
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from wisp.cli.commands import artifacts
from wisp.cli.connection import connect
from wisp.cli.options import Actions, add_limit, add_operand, nonempty
from wisp.cli.terminal.output import format_time, note, print_page, print_result, print_text, table
from wisp.cli.terminal.runs import answer_of, describe_decision, describe_waiting
from wisp.client.api import quote_segment
from wisp.records.clock import now, rfc3339

_UNIT_MS = {"m": 60_000, "h": 3_600_000, "d": 86_400_000}
_STATUSES = ("queued", "running", "parked", "completed", "failed", "cancelled")
_SHOWN_FIELDS = (
    "runId",
    "sessionId",
    "status",
    "createdAt",
    "endedAt",
    "token",
    "externalKey",
    "retryOf",
    "joined",
    "model",
)


def define_runs(parser: ArgumentParser) -> None:
    actions = Actions(parser)

    list_action = actions.add("list", _list, "list Runs, newest first")
    add_operand(list_action, "session", "only this Session's", nargs="?")
    list_action.add_argument("--status", choices=_STATUSES, help="only those with this status")
    when = "a UTC day, an RFC 3339 time, or an age like 30m, 12h or 2d"
    list_action.add_argument(
        "--since", type=_time, metavar="TIME", help=f"only those sent from then on: {when}"
    )
    list_action.add_argument("--until", type=_time, metavar="TIME", help="only those sent up to then")
    # Not --token, which is the common option for the caller's own secret.
    list_action.add_argument(
        "--by", type=nonempty, metavar="NAME", help="only this Service Token's, or owner"
    )
    add_limit(list_action)

    show = actions.add("show", _show, "show a Run and, if it has ended, its outcome")
    add_operand(show, "run", "its id")
    show.add_argument("--diagnostics", action="store_true", help="show the proxy's own words for its failure")

    add_operand(actions.add("events", _events, "print a Run's events until it ends"), "run", "its id")

    fetch = actions.add("artifacts", artifacts.list_or_save, "list the files that a Run left, or save them")
    add_operand(fetch, "run", "its id")
    fetch.add_argument("--save", type=nonempty, metavar="DIR", help="save them here, as the Run left them")
    fetch.add_argument("--force", action="store_true", help="replace files that are there already")


def _time(text: str) -> str:
    """An age becomes a time. The Runtime judges anything else."""
    if age := re.fullmatch("([0-9]{1,4})([mhd])", text):
        return rfc3339(now() - int(age[1]) * _UNIT_MS[age[2]])
    return nonempty(text)


def _list(args: Namespace) -> None:
    filters = {"sessionId": args.session, "status": args.status, "since": args.since, "until": args.until}
    page = connect(args).get_all("/v1/runs", "runs", args.limit, token=args.by, **filters)
    print_page(args, page, table(map(_row, page["runs"])))


def _row(run: dict[str, Any]) -> Sequence[str | None]:
    cost = run.get("usage", {}).get("cost")
    return (
        run["runId"],
        format_time(run["createdAt"]),
        run["sessionId"],
        run["status"],
        _duration(run),
        run["token"],
        None if cost is None else f"${cost:.4f}",
        _why(run),
    )


def _duration(run: dict[str, Any]) -> str | None:
    if "endedAt" not in run:
        return None
    took = datetime.fromisoformat(run["endedAt"]) - datetime.fromisoformat(run["createdAt"])
    if (seconds := max(took.total_seconds(), 0)) < 60:  # the clock may have been set back
        return f"{seconds:.1f}s"
    hours, minutes = divmod(int(seconds) // 60, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{int(seconds) % 60:02}s"


def _why(run: dict[str, Any]) -> str:
    """Why it failed, what it waits for, or why its answer is in doubt."""
    if "failure" in run:
        return str(run["failure"]["reason"])
    words = [each["toolName"] for each in run.get("confirmations", ())]
    words += [f"the caller's {each['name']}" for each in run.get("calls", ())]
    words += dict.fromkeys(each["code"] for each in run.get("warnings", ()))
    return ", ".join(words)


def _show(args: Namespace) -> None:
    path = f"/v1/runs/{quote_segment(args.run)}"
    if args.diagnostics:
        said = connect(args).call("GET", f"{path}/diagnostics")
        print_result(args, said, "HTTP {status}\n{body}".format(**said))
        return
    run = (client := connect(args)).call("GET", path)
    rows = [(name, run[name]) for name in _SHOWN_FIELDS if run.get(name)]
    if "failure" in run:
        rows.append(("failure", "{reason}: {message}".format(**run["failure"])))
    if "usage" in run:
        rows.append(("tokens", _describe_usage(run["usage"])))
    for call in run.get("toolCalls", ()):
        rows.append(("tool", f"{call['name']} {'ok' if call['ok'] else 'error'} ({describe_decision(call)})"))
    rows += [("artifact", path) for path in run.get("artifacts", ())]
    if run["status"] == "parked":
        text = describe_waiting(client, run)
    else:
        text = answer_of(run) if "output" in run else run.get("input", "")
    print_result(args, run, f"{table(rows)}\n\n{text}".rstrip())


def _describe_usage(usage: dict[str, Any]) -> str:
    more = {"cachedInputTokens": "; {} cached", "reasoningTokens": "; {} reasoning", "cost": "; ${:.6f}"}
    parts = [form.format(usage[name]) for name, form in more.items() if usage.get(name)]
    return "{inputTokens} in, {outputTokens} out".format(**usage) + "".join(parts)


def _events(args: Namespace) -> None:
    stream = connect(args).events(args.run)
    if args.json:
        events = [{"id": id, "event": name, "data": data} for id, name, data in stream]
        print_result(args, {"events": events}, "")
    else:
        for id, name, data in stream:
            print_text(f"{id or '-'}  {name}  {json.dumps(data, ensure_ascii=False)}")


def define_cancel(parser: ArgumentParser) -> None:
    parser.add_argument("target", type=nonempty, metavar="SESSION|RUN", help="its id")
    parser.set_defaults(handler=_cancel)


def _cancel(args: Namespace) -> None:
    kind = "runs" if args.target.startswith("run_") else "sessions"
    stopped = connect(args).call("POST", f"/v1/{kind}/{quote_segment(args.target)}/cancel") or {"runIds": []}
    print_result(args, stopped, "\n".join(f"cancelled {run_id}" for run_id in stopped["runIds"]))
    if not stopped["runIds"]:
        note("There was nothing to cancel.")
