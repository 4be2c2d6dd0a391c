"""`wisp webhooks`: the addresses that are told when a Run ends or needs a confirmation."""

from argparse import ArgumentParser, Namespace

from wisp.cli.connection import connect
from wisp.cli.exits import FAILED
from wisp.cli.headers import add_headers, read_headers
from wisp.cli.options import Actions, add_operand, add_project
from wisp.cli.terminal.output import note, print_result, table
from wisp.client.api import FINAL_EVENTS, quote_segment

_EVENTS = (*FINAL_EVENTS, "confirmation.required", "call.required")


def define_webhooks(parser: ArgumentParser) -> None:
    actions = Actions(parser)

    add = actions.add("add", _add, "add a webhook, and print its id and its secret")
    # Not named `url`, which is the common option for the Runtime's own address.
    add_operand(add, "receiver", "the http or https URL to post to")
    summary = f"one of {', '.join(_EVENTS)}; repeatable (default: the first three)"
    add.add_argument("--event", action="append", choices=_EVENTS, metavar="EVENT", help=summary)
    add_project(add, "only for this Project's Sessions")
    add_headers(add)

    actions.add("list", _list, "list the webhooks, with what waits and what has failed")
    add_operand(actions.add("remove", _remove, "remove a webhook, and what was not yet sent"), "id", "its id")
    add_operand(actions.add("test", _test, "send a test delivery; exit 1 if it fails"), "id", "its id")


def _add(args: Namespace) -> None:
    body = {
        "url": args.receiver,
        "events": args.event or FINAL_EVENTS,
        "projectRoot": args.project,
        "headers": read_headers(args) or None,
    }
    added = connect(args).call("POST", "/v1/webhooks", body)
    print_result(args, added, table([("id", added["id"]), ("secret", added["secret"])]))
    if not args.json:
        note("Give the secret to the receiver now: it is not shown again.")


def _list(args: Namespace) -> None:
    found = connect(args).get_all("/v1/webhooks", "webhooks")
    rows = (
        (
            webhook["id"],
            webhook["url"],
            ",".join(webhook["events"]),
            webhook["projectRoot"] or "every Project",
            f"{webhook['pending']} pending",
            f"{webhook['failed']} failed",
            webhook["lastError"] or "",
        )
        for webhook in found["webhooks"]
    )
    print_result(args, found, table(rows))


def _remove(args: Namespace) -> None:
    connect(args).call("DELETE", f"/v1/webhooks/{quote_segment(args.id)}")
    print_result(args, {"id": args.id, "deleted": True}, "")


def _test(args: Namespace) -> int:
    result = connect(args).call("POST", f"/v1/webhooks/{quote_segment(args.id)}/test")
    print_result(args, result, "delivered" if result["ok"] else f"not delivered: {result['error']}")
    return 0 if result["ok"] else FAILED
