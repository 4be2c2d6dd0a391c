"""`wisp permissions` and `wisp skills`."""

from argparse import ArgumentParser, Namespace
from typing import Any

from wisp.cli.client import Client, project, segment
from wisp.cli.output import answer, note, table


def define_permissions(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION")

    get = actions.add_parser("get", help="show the Rules, and each tool's Decision")
    get.add_argument("--project", type=project, metavar="PATH", help="as they apply to this Project")
    get.set_defaults(act=_get)

    write = actions.add_parser("set", help="write or remove a Rule")
    write.add_argument("tool", metavar="TOOL", help="a tool's name, or a prefix such as 'mcp__git__*'")
    write.add_argument(
        "decision", choices=("allow", "ask", "deny", "default"), help="default removes the Rule"
    )
    write.set_defaults(act=_set)

    allow = actions.add_parser("allow-connector", help="allow the tools that a Connector marks read-only")
    allow.add_argument("name", metavar="NAME", help="the Connector")
    allow.add_argument("--all", action="store_true", help="its other tools too")
    allow.set_defaults(act=_allow_connector)

    for action in (write, allow):
        action.add_argument("--project", type=project, metavar="PATH", help="in this Project alone")


def define_skills(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION")
    listing = actions.add_parser("list", help="list the skills, and report broken ones")
    listing.add_argument(
        "--project", type=project, default=".", metavar="PATH", help="default: the current folder"
    )
    listing.set_defaults(act=_skills)


def _get(args: Namespace) -> None:
    found = Client(args).call("GET", "/v1/permissions", projectRoot=args.project)
    tools = table((tool["name"], tool["decision"]) for tool in found["tools"])
    answer(args, found, f"Rules\n{_rules(found['rules']) or 'none'}\n\nTools\n{tools}")


def _set(args: Namespace) -> None:
    client = Client(args)
    rule = _write(client, args.tool, args.decision, args.project)
    answer(args, rule, _rules([rule]))
    if args.decision == "default" or args.tool.startswith("mcp__") or args.tool.endswith("*"):
        return
    if args.tool not in (tool["name"] for tool in client.call("GET", "/v1/permissions")["tools"]):
        note(f"No tool named {args.tool} is available now: `wisp permissions get` lists those that are.")


def _allow_connector(args: Namespace) -> None:
    client = Client(args)
    tools = client.collect(f"/v1/connectors/{segment(args.name)}/tools", "tools")["tools"]
    wanted = [tool["name"] for tool in tools if args.all or tool["readOnly"]]
    denied = _denied(client, wanted, args.project)
    rules = [_write(client, name, "allow", args.project) for name in wanted if name not in denied]
    answer(args, {"rules": rules}, _rules(rules))
    if denied:
        note(f"Skipped, since a Rule denies them: {', '.join(denied)}.")
    if len(wanted) < len(tools):
        note(f"{len(tools) - len(wanted)} of its tools are not marked read-only. --all allows those too.")


def _denied(client: Client, names: list[str], root: str | None) -> list[str]:
    from wisp.records import Decision, Rule
    from wisp.tools.rules import decide

    found = client.call("GET", "/v1/permissions", projectRoot=root)["rules"]
    rules = [Rule(r["tool"], Decision(r["decision"]), None) for r in found if root or "projectRoot" not in r]
    return [name for name in names if decide(rules, name, None) is Decision.DENY]


def _write(client: Client, tool: str, decision: str, root: str | None) -> Any:
    return client.call(
        "POST", "/v1/permissions/rule", {"tool": tool, "decision": decision, "projectRoot": root}
    )


def _rules(rules: list[Any]) -> str:
    return table((rule["tool"], rule["decision"], rule.get("projectRoot", "every Project")) for rule in rules)


def _skills(args: Namespace) -> None:
    found = Client(args).collect("/v1/skills", "skills", projectRoot=args.project)
    answer(args, found, table((skill["name"], skill["description"]) for skill in found["skills"]))
    for skill in found["broken"]:
        note(f"{skill['path']} is broken: {skill['error']}")
