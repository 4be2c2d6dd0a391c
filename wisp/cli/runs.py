"""`wisp runs`."""

import json
from argparse import ArgumentParser, Namespace

from wisp.cli.client import Client, positive, segment
from wisp.cli.output import answer, listing, say, table, to_the_second
from wisp.cli.watch import events

_STATUSES = ("queued", "running", "completed", "failed", "cancelled")


def define_runs(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION")

    newest = actions.add_parser("list", help="list Runs, newest first")
    newest.add_argument("session", nargs="?", metavar="SESSION", help="only this Session's")
    newest.add_argument("--status", choices=_STATUSES, help="only those with this status")
    newest.add_argument("--limit", type=positive, default=50, metavar="N", help="how many (default 50)")
    newest.set_defaults(act=_list)

    for name, act, summary in (
        ("show", _show, "show a Run and, if it has ended, its outcome"),
        ("events", _events, "print a Run's events until it ends"),
    ):
        action = actions.add_parser(name, help=summary)
        action.add_argument("run", metavar="RUN", help="its id")
        action.set_defaults(act=act)


def _list(args: Namespace) -> None:
    page = Client(args).collect("/v1/runs", "runs", args.limit, sessionId=args.session, status=args.status)
    rows = (
        (
            r["runId"],
            to_the_second(r["createdAt"]),
            r["sessionId"],
            r["status"],
            r.get("failure", {}).get("reason", ""),
        )
        for r in page["runs"]
    )
    listing(args, page, table(rows))


def _show(args: Namespace) -> None:
    run = Client(args).call("GET", f"/v1/runs/{segment(args.run)}")
    facts = [
        (name, run[name])
        for name in ("runId", "sessionId", "status", "createdAt", "retryOf", "model")
        if name in run
    ]
    if "failure" in run:
        facts.append(("failure", "{reason}: {message}".format(**run["failure"])))
    if "usage" in run:
        facts.append(("tokens", "{inputTokens} in, {outputTokens} out".format(**run["usage"])))
    facts += [
        ("tool", f"{c['name']} {'ok' if c['ok'] else 'error'} ({c['decision']})")
        for c in run.get("toolCalls", ())
    ]
    facts += [("artifact", path) for path in run.get("artifacts", ())]
    answer(args, run, f"{table(facts)}\n\n{run.get('output', {}).get('text', '')}".rstrip())


def _events(args: Namespace) -> None:
    stream = events(Client(args), args.run)
    if args.json:
        answer(args, {"events": [{"id": id, "event": name, "data": data} for id, name, data in stream]}, "")
    else:
        for id, name, data in stream:
            say(f"{id or '-'}  {name}  {json.dumps(data, ensure_ascii=False)}")
