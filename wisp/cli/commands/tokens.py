"""`wisp tokens`: Service Tokens, one for each adapter or colleague."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import Any

from wisp.cli.connection import connect
from wisp.cli.options import Actions, add_operand, add_project, nonempty, positive_int, seconds
from wisp.cli.terminal.output import format_time, note, print_result, table
from wisp.client.api import quote_segment
from wisp.records.callers import Scope

_SCOPES = [scope.value for scope in Scope]


def define_tokens(parser: ArgumentParser) -> None:
    actions = Actions(parser)

    create = actions.add("create", _create, "make a Service Token, and print its secret")
    add_operand(create, "name", "what the audit and the usage call it")
    create.add_argument("--scope", action="append", required=True, choices=_SCOPES, help="repeatable")
    add_project(create, "a Project for run and confirm; repeatable", action="append")
    create.add_argument("--trusted", action="store_true", help="what it sends does not taint a Session")
    create.add_argument("--daily-tokens", type=positive_int, metavar="N", help="its budget for a UTC day")
    create.add_argument("--expires", type=nonempty, metavar="TIME", help="a UTC day, or an RFC 3339 time")

    actions.add("list", _list, "list the Service Tokens, with what each has spent today")

    rotate = actions.add("rotate", _rotate, "replace a token's secret, and print the new one")
    add_operand(rotate, "name", "its name")
    rotate.add_argument(
        "--grace", type=seconds, default=0, metavar="SECONDS", help="keep the old one this long"
    )

    add_operand(actions.add("enable", _enable, "accept a token again after a restore"), "name", "its name")
    add_operand(actions.add("revoke", _revoke, "end a token, its requests and its Runs"), "name", "its name")


def _create(args: Namespace) -> None:
    is_day = len(args.expires or "") == len("2030-01-31")
    body = {
        "name": args.name,
        "scopes": args.scope,
        "projects": args.project,
        "trusted": args.trusted,
        "dailyTokens": args.daily_tokens,
        "expiresAt": f"{args.expires}T00:00:00Z" if is_day else args.expires,
    }
    _print_secret(args, connect(args).call("POST", "/v1/tokens", body))


def _rotate(args: Namespace) -> None:
    path = f"/v1/tokens/{quote_segment(args.name)}/rotate"
    _print_secret(args, connect(args).call("POST", path, {"graceMs": round(1000 * args.grace)}))


def _enable(args: Namespace) -> None:
    print_result(args, connect(args).call("POST", f"/v1/tokens/{quote_segment(args.name)}/enable"), "")


def _print_secret(args: Namespace, token: Any) -> None:
    print_result(args, token, token["token"])
    if not args.json:
        note("Its holder sets WISP_TOKEN to this. It is not shown again.")


def _list(args: Namespace) -> None:
    found = connect(args).get_all("/v1/tokens", "tokens")
    print_result(args, found, table(map(_row, found["tokens"])))


def _row(token: Any) -> Sequence[str]:
    traits = [*token["scopes"]]
    if token["trusted"]:
        traits.append("trusted")
    if not token["enabled"]:
        traits.append("disabled")
    spent = f"{token['tokensToday']} of {token['dailyTokens'] or 'unlimited'} today"
    expiry = f"until {format_time(token['expiresAt'])}" if token["expiresAt"] else "no expiry"
    return token["name"], ",".join(traits), spent, expiry, " ".join(token["projects"])


def _revoke(args: Namespace) -> None:
    connect(args).call("DELETE", f"/v1/tokens/{quote_segment(args.name)}")
    print_result(args, {"name": args.name, "deleted": True}, "")
