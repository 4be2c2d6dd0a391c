"""`wisp permissions`: the Rules that say which tools may run."""

import json
from argparse import ArgumentParser, Namespace
from typing import Any

from wisp.cli.arguments import args_of, parse_argument, wildcard_warning
from wisp.cli.commands.preset import define_preset
from wisp.cli.connection import connect
from wisp.cli.exits import USAGE, Exit
from wisp.cli.options import Actions, add_operand, add_project
from wisp.cli.rules import connector_tools, find_connector_tool, is_narrowed, rules_of
from wisp.cli.terminal.output import note, print_result, table
from wisp.client.api import Client
from wisp.records.model import ToolSpec
from wisp.records.rules import Decision, Rule
from wisp.tools.rules import rule_on

_DECISIONS = ("allow", "ask", "deny", "default")
_EVEN_IF_TAINTED = "also in a tainted Session, where a stranger's text can then use a tool that sends"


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
        type=parse_argument,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="allow only this value; repeatable. NAME:=JSON gives its type, and NAME:=null leaves it out",
    )
    taint = set_action.add_mutually_exclusive_group()
    taint.add_argument("--trusted-only", action="store_true", help="ask instead in a tainted Session")
    taint.add_argument("--even-if-tainted", action="store_true", help=_EVEN_IF_TAINTED)

    allow = actions.add("allow-connector", _allow_connector, "allow a Connector's read-only tools")
    add_operand(allow, "name", "the Connector")
    allow.add_argument("--all", action="store_true", help="also those that it does not mark read-only")
    allow.add_argument("--even-if-tainted", action="store_true", help=_EVEN_IF_TAINTED)
    add_project(allow, "in this Project alone")

    define_preset(actions)


def _get_permissions(args: Namespace) -> None:
    found = connect(args).call("GET", "/v1/permissions", projectRoot=args.project)
    tools = table(
        (tool["name"], tool["decision"], "ask once tainted" if tool["guarded"] else "")
        for tool in found["tools"]
    )
    print_result(args, found, f"Rules\n{_rule_table(found['rules']) or 'none'}\n\nTools\n{tools}")


def _set_permission(args: Namespace) -> None:
    trusted_only = True if args.trusted_only else False if args.even_if_tainted else None
    speaks_of_taint = trusted_only is not None
    if (args.arg and args.decision in ("ask", "deny")) or (speaks_of_taint and args.decision != "allow"):
        raise Exit(USAGE, "--arg, --trusted-only and --even-if-tainted go with allow")
    client, allowed = connect(args), args_of(args.arg)
    rule = _write_rule(client, args.tool, args.decision, args.project, args=allowed, trustedOnly=trusted_only)
    print_result(args, rule, _rule_table([rule]))
    if args.decision == "default":
        return
    if warning := wildcard_warning(args.tool, allowed):
        note(warning)
    found = client.call("GET", "/v1/permissions")
    if args.decision != "deny":
        _note_other_rules(args, client, rules_of(found["rules"]))
    built_in = not (args.tool.startswith("mcp__") or args.tool.endswith("*"))
    if built_in and args.tool not in (tool["name"] for tool in found["tools"]):
        note(f"No tool named {args.tool} is available now: `wisp permissions get` lists those that are.")


def _note_other_rules(args: Namespace, client: Client, rules: list[Rule]) -> None:
    """Say so if the new Rule does less than it seems to."""
    see = "`wisp permissions get` lists the Rules."
    tool = ToolSpec(args.tool, "", {}, sends=args.tool.startswith("mcp__"))
    decision = rule_on(rules, tool, args.project).decision
    if decision is Decision.DENY:
        note(f"A deny Rule covers it too, and wins: {see}")
    elif args.arg and decision is Decision.ALLOW:
        guarded = rule_on(rules, find_connector_tool(client, args.tool) or tool, args.project).guarded
        until = " until the Session is tainted" if guarded else ""
        note(f"A wider Rule allows it with any arguments{until}: {see}")


def _allow_connector(args: Namespace) -> None:
    client, root = connect(args), args.project
    tools = connector_tools(client, args.name)
    wanted = [tool for tool in tools if args.all or tool.read_only]
    before = rules_of(client.call("GET", "/v1/permissions")["rules"])
    denied = [tool.name for tool in wanted if rule_on(before, tool, root).decision is Decision.DENY]
    narrowed = [
        tool.name for tool in wanted if tool.name not in denied and is_narrowed(tool.name, before, root)
    ]
    allowed = [tool for tool in wanted if tool.name not in denied + narrowed]
    trusted_only = False if args.even_if_tainted else None
    rules = [_write_rule(client, tool.name, "allow", root, trustedOnly=trusted_only) for tool in allowed]
    print_result(args, {"rules": rules}, _rule_table(rules))
    after = rules_of(client.call("GET", "/v1/permissions")["rules"])
    if guarded := [tool.name for tool in allowed if rule_on(after, tool, root).guarded]:
        note(f"These send, so in a tainted Session they need an approval or a grant: {', '.join(guarded)}.")
    if denied:
        note(f"Skipped, since a Rule denies them: {', '.join(denied)}.")
    if narrowed:
        note(f"Skipped, since it would widen a narrowed Rule: {', '.join(narrowed)}.")
    if len(wanted) < len(tools):
        note(f"Skipped {len(tools) - len(wanted)} not marked read-only. --all allows those too.")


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
    if "trustedOnly" in rule:
        parts.append("trusted only" if rule["trustedOnly"] else "even if tainted")
    return " ".join(parts)
