"""`wisp permissions`: the Rules that say which tools may run."""

import json
import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from typing import Any

from wisp.cli.connection import connect
from wisp.cli.exits import USAGE, Exit
from wisp.cli.options import Actions, add_operand, add_project
from wisp.cli.rules import decision_for, is_narrowed
from wisp.cli.terminal.output import note, print_result, table
from wisp.client.api import Client, quote_segment

_DECISIONS = ("allow", "ask", "deny", "default")


def define_permissions(parser: ArgumentParser) -> None:
    actions = Actions(parser)

    get = actions.add("get", _get_permissions, "show the Rules, and each tool's Decision")
    add_project(get, "as they apply to this Project")

    set_action = actions.add("set", _set_permission, "write or remove a Rule")
    add_operand(set_action, "tool", "a tool's name, or a prefix such as 'mcp__git__*'")
    set_action.add_argument("decision", choices=_DECISIONS, help="default removes the Rule")
    add_project(set_action, "in this Project alone")
    set_action.add_argument(
        "--arg",
        type=_parse_argument,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="allow only calls with this value; repeatable. NAME:=JSON gives its type too",
    )
    set_action.add_argument("--trusted-only", action="store_true", help="ask instead in a tainted Session")

    allow = actions.add("allow-connector", _allow_connector, "allow a Connector's read-only tools")
    add_operand(allow, "name", "the Connector")
    allow.add_argument("--all", action="store_true", help="also those that it does not mark read-only")
    add_project(allow, "in this Project alone")


def _get_permissions(args: Namespace) -> None:
    found = connect(args).call("GET", "/v1/permissions", projectRoot=args.project)
    tools = table((tool["name"], tool["decision"]) for tool in found["tools"])
    print_result(args, found, f"Rules\n{_rule_table(found['rules']) or 'none'}\n\nTools\n{tools}")


def _set_permission(args: Namespace) -> None:
    if (args.arg and args.decision in ("ask", "deny")) or (args.trusted_only and args.decision != "allow"):
        raise Exit(USAGE, "--arg and --trusted-only narrow an allow")
    allowed: dict[str, list[object]] = {}
    for name, values in args.arg:
        allowed.setdefault(name, []).extend(values)
    client, narrowing = connect(args), {"args": allowed or None, "trustedOnly": args.trusted_only or None}
    rule = _write_rule(client, args.tool, args.decision, args.project, **narrowing)
    print_result(args, rule, _rule_table([rule]))
    if args.decision == "default":
        return
    found = client.call("GET", "/v1/permissions")
    if args.decision != "deny" and _denied([args.tool], found["rules"], args.project):
        note("A deny Rule covers it too, and wins: `wisp permissions get` lists the Rules.")
    elif args.arg and decision_for(args.tool, found["rules"], args.project) == "allow":
        always = decision_for(args.tool, found["rules"], args.project, tainted=True) == "allow"
        until = "" if always else " until the Session is tainted"
        note(f"A wider Rule allows it with any arguments{until}: `wisp permissions get` lists the Rules.")
    built_in = not (args.tool.startswith("mcp__") or args.tool.endswith("*"))
    if built_in and args.tool not in (tool["name"] for tool in found["tools"]):
        note(f"No tool named {args.tool} is available now: `wisp permissions get` lists those that are.")


def _parse_argument(text: str) -> tuple[str, list[object]]:
    """An argument's name, and the JSON values that the text stands for."""
    name, separator, value = text.partition("=")
    if not (separator and name.removesuffix(":")):
        raise ArgumentTypeError("must look like NAME=VALUE")
    parsed = _scalar(value)
    if name.endswith(":"):
        if parsed is None:
            raise ArgumentTypeError("NAME:= takes a JSON string, number or boolean")
        return name[:-1], [parsed]
    # A command line has no types, and an id such as 4711 is a number to one tool and a string to another.
    # A path is always a string, and the Runtime refuses a file tool's Rule that says otherwise.
    is_only_text = parsed is None or isinstance(parsed, str) or json.dumps(parsed) != value or name == "path"
    return name, [value] if is_only_text else [value, parsed]


def _scalar(text: str) -> object:
    with suppress(ValueError):
        value = json.loads(text)
        if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
            return value
    return None


def _allow_connector(args: Namespace) -> None:
    client = connect(args)
    tools = client.get_all(f"/v1/connectors/{quote_segment(args.name)}/tools", "tools")["tools"]
    wanted = [tool["name"] for tool in tools if args.all or tool["readOnly"]]
    listed = client.call("GET", "/v1/permissions")["rules"]
    denied = _denied(wanted, listed, args.project)
    narrowed = [name for name in wanted if name not in denied and is_narrowed(name, listed, args.project)]
    rules = [
        _write_rule(client, name, "allow", args.project) for name in wanted if name not in denied + narrowed
    ]
    print_result(args, {"rules": rules}, _rule_table(rules))
    if denied:
        note(f"Skipped, since a Rule denies them: {', '.join(denied)}.")
    if narrowed:
        note(f"Skipped, since it would widen a narrowed Rule: {', '.join(narrowed)}.")
    if len(wanted) < len(tools):
        note(f"Skipped {len(tools) - len(wanted)} not marked read-only. --all allows those too.")


def _denied(names: list[str], listed: list[Any], root: str | None) -> list[str]:
    return [name for name in names if decision_for(name, listed, root) == "deny"]


def _write_rule(client: Client, tool: str, decision: str, root: str | None, **narrowing: object) -> Any:
    rule = {"tool": tool, "decision": decision, "projectRoot": root, **narrowing}
    return client.call("POST", "/v1/permissions/rule", rule)


def _rule_table(rules: list[Any]) -> str:
    return table(
        (rule["tool"], rule["decision"], rule.get("projectRoot", "every Project"), _narrowing(rule))
        for rule in rules
    )


def _narrowing(rule: Any) -> str:
    parts = [
        f"{name}={'|'.join(json.dumps(value, ensure_ascii=False) for value in values)}"
        for name, values in rule.get("args", {}).items()
    ]
    return " ".join([*parts, "trusted only"] if rule.get("trustedOnly") else parts)
