"""`wisp sessions`."""

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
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
    _add_fields(create)

    fork = actions.add("fork", _fork, "copy a Session's history into a new one, and print its id")
    add_operand(fork, "session", "the id of the one to copy")
    fork.add_argument(
        "--before", type=nonempty, metavar="RUN", help="leave out this Run's turn and later ones"
    )
    _add_fields(fork)

    list_action = actions.add("list", _list, "list Sessions, newest first")
    add_project(list_action, "only this Project's")
    list_action.add_argument("--origin", choices=("cli", "desktop"), help="only those of this origin")
    list_action.add_argument("--order", choices=("created", "updated"), help="updated: by the latest Run")
    add_limit(list_action)

    add_operand(actions.add("show", _show, "show a Session and its history"), "session", "its id")
    add_operand(actions.add("delete", _delete, "cancel a Session's Runs and erase it"), "session", "its id")


def _add_fields(parser: ArgumentParser) -> None:
    parser.add_argument("--key", type=nonempty, help="your own name for it, which finds it again")
    parser.add_argument("--title", help="a name for people")
    parser.add_argument("--instructions", metavar="TEXT", help="for its model, after the Project's")
    parser.add_argument(
        "--metadata", type=_label, action="append", metavar="NAME=VALUE", help="a label; may be repeated"
    )


def _label(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise ArgumentTypeError("must be NAME=VALUE")
    return name, value


def _create(args: Namespace) -> None:
    _find_or_make(args, projectRoot=args.project)


def _fork(args: Namespace) -> None:
    _find_or_make(args, forkOf={"sessionId": args.session, "beforeRunId": args.before})


def _find_or_make(args: Namespace, **source: object) -> None:
    body = {
        **source,
        "origin": "cli",
        "externalKey": args.key,
        "title": args.title,
        "instructions": args.instructions,
        "metadata": dict(args.metadata) if args.metadata else None,
    }
    session = connect(args).call("POST", "/v1/sessions", body)
    print_result(args, session, session["id"])


def _list(args: Namespace) -> None:
    filters = {"origin": args.origin, "projectRoot": args.project, "order": args.order}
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
    fields["metadata"] = ", ".join(f"{name}={value}" for name, value in session["metadata"].items()) or None
    fields["usage"] = _describe_usage(session["usage"])
    print_result(args, session | {"messages": messages}, "\n\n".join([table(fields.items()), *history]))


def _describe_usage(usage: dict[str, Any]) -> str:
    cost = f", ${usage['cost']:.4f}" if "cost" in usage else ""
    return f"{usage['inputTokens']} tokens in, {usage['outputTokens']} out{cost}"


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
