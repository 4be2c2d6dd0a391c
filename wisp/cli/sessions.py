"""`wisp sessions` and `wisp cancel`."""

from argparse import ArgumentParser, Namespace

from wisp.cli.client import Client, nonempty, positive, project, segment
from wisp.cli.output import answer, listing, note, table, to_the_second


def define_sessions(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION")

    create = actions.add_parser("create", help="find or create a Session, and print its id")
    create.add_argument(
        "--project", type=project, default=".", metavar="PATH", help="default: the current folder"
    )
    create.add_argument(
        "--key", type=nonempty, help="your own name for it; the same key always gives the same Session"
    )
    create.add_argument("--title", help="a name for people")
    create.set_defaults(act=_create)

    newest = actions.add_parser("list", help="list Sessions, newest first")
    newest.add_argument("--project", type=project, metavar="PATH", help="only this Project's")
    newest.add_argument("--origin", choices=("cli", "desktop"), help="only those of this origin")
    newest.add_argument("--limit", type=positive, default=50, metavar="N", help="how many (default 50)")
    newest.set_defaults(act=_list)

    for name, act, summary in (
        ("show", _show, "show a Session and its history"),
        ("delete", _delete, "cancel a Session's Runs and erase it"),
    ):
        action = actions.add_parser(name, help=summary)
        action.add_argument("session", metavar="SESSION", help="its id")
        action.set_defaults(act=act)


def define_cancel(parser: ArgumentParser) -> None:
    parser.add_argument("session", metavar="SESSION", help="its id")
    parser.set_defaults(act=_cancel)


def _create(args: Namespace) -> None:
    body = {"projectRoot": args.project, "origin": "cli", "externalKey": args.key, "title": args.title}
    session = Client(args).call("POST", "/v1/sessions", body)
    answer(args, session, session["id"])


def _list(args: Namespace) -> None:
    page = Client(args).collect(
        "/v1/sessions", "sessions", args.limit, origin=args.origin, projectRoot=args.project
    )
    rows = (
        (
            s["id"],
            to_the_second(s["updatedAt"]),
            s["origin"],
            s["projectRoot"],
            s["title"] or s["externalKey"],
        )
        for s in page["sessions"]
    )
    listing(args, page, table(rows))


def _show(args: Namespace) -> None:
    client, path = Client(args), f"/v1/sessions/{segment(args.session)}"
    session = client.call("GET", path)
    messages = client.collect(f"{path}/history", "messages")["messages"]
    said = (f"{to_the_second(m['createdAt'])}  {m['role']}\n{m['text']}" for m in messages if m["text"])
    answer(args, session | {"messages": messages}, "\n\n".join([table(session.items()), *said]))


def _delete(args: Namespace) -> None:
    Client(args).call("DELETE", f"/v1/sessions/{segment(args.session)}")
    answer(args, {"id": args.session, "deleted": True}, "")


def _cancel(args: Namespace) -> None:
    stopped = Client(args).call("POST", f"/v1/sessions/{segment(args.session)}/cancel") or {"runIds": []}
    answer(args, stopped, "\n".join(f"cancelled {run_id}" for run_id in stopped["runIds"]))
    if not stopped["runIds"]:
        note("There was nothing to cancel.")
