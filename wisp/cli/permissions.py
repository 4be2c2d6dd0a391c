"""`wisp permissions`."""

from argparse import ArgumentParser, Namespace
from typing import Any

from wisp.cli.client import Client, segment
from wisp.cli.options import Actions, add_operand, add_project
from wisp.cli.output import answer, note, table

_DECISIONS = ("allow", "ask", "deny", "default")


def define_permissions(parser: ArgumentParser) -> None:
    actions = Actions(parser)

    get = actions.add("get", _get, "show the Rules, and each tool's Decision")
    add_project(get, "as they apply to this Project")

    write = actions.add("set", _set, "write or remove a Rule")
    add_operand(write, "tool", "a tool's name, or a prefix such as 'mcp__git__*'")
    write.add_argument("decision", choices=_DECISIONS, help="default removes the Rule")
    add_project(write, "in this Project alone")

    allow = actions.add("allow-connector", _allow_connector, "allow a Connector's read-only tools")
    add_operand(allow, "name", "the Connector")
    allow.add_argument("--all", action="store_true", help="also those that it does not mark read-only")
    add_project(allow, "in this Project alone")


def _get(args: Namespace) -> None:
    found = Client(args).call("GET", "/v1/permissions", projectRoot=args.project)
    tools = table((tool["name"], tool["decision"]) for tool in found["tools"])
    answer(args, found, f"Rules\n{_rules(found['rules']) or 'none'}\n\nTools\n{tools}")


def _set(args: Namespace) -> None:
    client = Client(args)
    rule = _write(client, args.tool, args.decision, args.project)
    answer(args, rule, _rules([rule]))
    if args.decision == "default":
        return
    found = client.call("GET", "/v1/permissions")
    if args.decision != "deny" and _denied([args.tool], found["rules"], args.project):
        note("A deny Rule covers it too, and wins: `wisp permissions get` lists the Rules.")
    built_in = not (args.tool.startswith("mcp__") or args.tool.endswith("*"))
    if built_in and args.tool not in (tool["name"] for tool in found["tools"]):
        note(f"No tool named {args.tool} is available now: `wisp permissions get` lists those that are.")


def _allow_connector(args: Namespace) -> None:
    client = Client(args)
    tools = client.collect(f"/v1/connectors/{segment(args.name)}/tools", "tools")["tools"]
    wanted = [tool["name"] for tool in tools if args.all or tool["readOnly"]]
    denied = _denied(wanted, client.call("GET", "/v1/permissions")["rules"], args.project)
    rules = [_write(client, name, "allow", args.project) for name in wanted if name not in denied]
    answer(args, {"rules": rules}, _rules(rules))
    if denied:
        note(f"Skipped, since a Rule denies them: {', '.join(denied)}.")
    if len(wanted) < len(tools):
        note(f"{len(tools) - len(wanted)} of its tools are not marked read-only. --all allows those too.")


def _denied(names: list[str], listed: list[Any], root: str | None) -> list[str]:
    from wisp.records import Decision, Rule
    from wisp.tools.rules import decide

    rules = [Rule(rule["tool"], Decision(rule["decision"]), rule.get("projectRoot")) for rule in listed]
    return [name for name in names if decide(rules, name, root) is Decision.DENY]


def _write(client: Client, tool: str, decision: str, root: str | None) -> Any:
    rule = {"tool": tool, "decision": decision, "projectRoot": root}
    return client.call("POST", "/v1/permissions/rule", rule)


def _rules(rules: list[Any]) -> str:
    return table((rule["tool"], rule["decision"], rule.get("projectRoot", "every Project")) for rule in rules)
