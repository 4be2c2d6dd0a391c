"""`wisp sessions`."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import Any

from wisp.cli.connection import connect
from wisp.cli.options import Actions, add_limit, add_operand, add_project, nonempty
from wisp.cli.terminal.output import format_time, print_page, print_result, table
from wisp.client.api import quote_segment
from wisp.text.review import describe_taint


def define_sessions(parser: ArgumentParser) -> None:
    actions = Actions(parser)

    create = actions.add("create", _create, "find or create a Session, and print its id")
    add_project(create, "default: the current folder", default=".")
    create.add_argument("--key", type=nonempty, help="your own name for it, which finds it again")
    create.add_argument("--title", help="a name for people")

    list_action = actions.add("list", _list, "list Sessions, newest first")
    add_project(list_action, "only this Project's")
    list_action.add_argument("--origin", choices=("cli", "desktop"), help="only those of this origin")
    add_limit(list_action)

    add_operand(actions.add("show", _show, "show a Session and its history"), "session", "its id")
    add_operand(actions.add("delete", _delete, "cancel a Session's Runs and erase it"), "session", "its id")


def _create(args: Namespace) -> None:
    body = {"projectRoot": args.project, "origin": "cli", "externalKey": args.key, "title": args.title}
    session = connect(args).call("POST", "/v1/sessions", body)
    print_result(args, session, session["id"])


def _list(args: Namespace) -> None:
    filters = {"origin": args.origin, "projectRoot": args.project}
    page = connect(args).get_all("/v1/sessions", "sessions", args.limit, **filters)
    print_page(args, page, table(map(_row, page["sessions"])))


def _row(session: dict[str, Any]) -> Sequence[object]:
    updated, label = format_time(session["updatedAt"]), session["title"] or session["externalKey"]
    return session["id"], updated, session["origin"], session["projectRoot"], label


def _show(args: Namespace) -> None:
    client, path = connect(args), f"/v1/sessions/{quote_segment(args.session)}"
    session = client.call("GET", path)
    messages = client.get_all(f"{path}/history", "messages")["messages"]
    history = (_describe(message) for message in messages if message["text"] or "toolCalls" in message)
    fields = session | {"taintedBy": describe_taint(taint) if (taint := session["taintedBy"]) else None}
    print_result(args, session | {"messages": messages}, "\n\n".join([table(fields.items()), *history]))


def _describe(message: dict[str, Any]) -> str:
    head = f"{format_time(message['createdAt'])}  {message['role']}"
    if "toolCallId" in message:
        head += f" {message['toolCallId']} {'ok' if message['ok'] else 'failed'}"
    calls = [
        f"-> {call['id']} {call['name']} {json.dumps(call['arguments'], ensure_ascii=False)}"
        for call in message.get("toolCalls", ())
    ]
    return "\n".join(filter(None, [head, message["text"], *calls]))


def _delete(args: Namespace) -> None:
    connect(args).call("DELETE", f"/v1/sessions/{quote_segment(args.session)}")
    print_result(args, {"id": args.session, "deleted": True}, "")
