"""`wisp permissions preset coding`: all that an agent needs to work on code in one Project.

The Project's `preset` setting lists what was added, so that `--remove` leaves the owner's own settings alone.
"""

from argparse import Namespace
from typing import Any

from wisp.cli.commands.registries import Registries
from wisp.cli.commands.toolchain import own_folders
from wisp.cli.connection import connect
from wisp.cli.options import Actions, add_project
from wisp.cli.rules import is_narrowed, rules_of
from wisp.cli.terminal.output import note, print_result, shell_word, table
from wisp.client.api import Client
from wisp.records.model import ToolSpec
from wisp.records.rules import Rule
from wisp.tools.rules import rule_on

_TOOLS = ("fs_read", "fs_list", "fs_glob", "fs_grep", "fs_write", "fs_edit", "bash_run", "agent_run")
_MAX_HIDDEN = 20
_LISTS = {"bashPackageHosts": "package host", "bashReadPaths": "read"}


def define_preset(actions: Actions) -> None:
    action = actions.add("preset", _preset, "allow the file tools, the sandboxed shell, and your registries")
    action.add_argument("name", choices=("coding",))
    action.add_argument("--remove", action="store_true", help="take back what the preset added")
    add_project(action, "default: the current folder", default=".")


def _preset(args: Namespace) -> None:
    client = connect(args)
    view = client.call("GET", "/v1/projects", projectRoot=args.project)
    if args.remove:
        _remove(args, client, view)
    else:
        _apply(args, client, view)


def _apply(args: Namespace, client: Client, view: Any) -> None:
    root = args.project
    registries = Registries(own_folders(view))
    registries.ask_pip()
    registries.ask_npm()
    view = client.call("GET", "/v1/projects", projectRoot=root)  # it may have changed meanwhile
    permissions = client.call("GET", "/v1/permissions", projectRoot=root)
    earlier = _still_there(view, permissions["rules"])
    rules = rules_of(permissions["rules"])
    reasons = {tool: _why_not(tool, rules, view) for tool in _TOOLS if tool not in earlier}
    tools = [tool for tool in _TOOLS if not reasons.get(tool)]

    settings, added = _without_preset(view), {"tools": tools}
    for key, wanted in zip(_LISTS, (registries.hosts, registries.certificates), strict=True):
        added[key] = [item for item in dict.fromkeys(wanted) if item not in settings[key]]
        settings[key] += added[key]
    added["bashRegistryEnv"] = [
        name for name in registries.variables if name not in settings["bashRegistryEnv"]
    ]
    settings["bashRegistryEnv"] = registries.variables | settings["bashRegistryEnv"]
    # The list is saved first, so that no Rule can be left that `--remove` does not know of.
    view = client.call("POST", "/v1/projects/settings", {"projectRoot": root, "preset": added, **settings})
    _write_rules(client, root, tools, "allow")

    rows = [(tool, reasons.get(tool) or "allowed") for tool in _TOOLS]
    rows += [("package host", f"{host}, for {program}") for host, program in registries.hosts.items()]
    rows += [("read", f"{path}, for its certificates") for path in added["bashReadPaths"]]
    hidden = view["hiddenFiles"]
    rows += [("hidden", shell_word(path)) for path in hidden[:_MAX_HIDDEN]] or [("hidden", "no files")]
    if more := len(hidden[_MAX_HIDDEN:]):
        rows.append(("hidden", f"{more} more, which `wisp projects show` lists"))
    print_result(args, view, table([("project", root), *rows]))
    for text in registries.notes:
        note(text)
    if "bash_run" not in (tool["name"] for tool in permissions["tools"]):
        note("The shell is not offered until it has a sandbox: `wisp doctor` says how to get one.")
    note("The same command with --remove takes this back.")


def _why_not(tool: str, rules: list[Rule], view: Any) -> str | None:
    """Why the preset writes no Rule for a tool. It never overrides what the owner has said of one."""
    root = view["projectRoot"]
    decision = rule_on(rules, ToolSpec(tool, "", {}), root).decision
    if decision == "allow":
        return "allowed already"
    if decision == "deny":
        return "left alone, since a Rule denies it"
    if is_narrowed(tool, rules, root) or any(rule.tool == tool and rule.project_root for rule in rules):
        return "left alone, since you have a Rule for it"
    if tool == "bash_run" and view["bashSandbox"] == "off":
        return "not allowed, since bashSandbox is off"
    return None


def _remove(args: Namespace, client: Client, view: Any) -> None:
    root = args.project
    tools = _still_there(view, client.call("GET", "/v1/permissions", projectRoot=root)["rules"])
    rows = [("removed", "allow", tool) for tool in tools]
    rows += [("removed", kind, item) for key, kind in _LISTS.items() for item in view["preset"].get(key, ())]
    _write_rules(client, root, tools, "default")
    settings = {"projectRoot": root, "preset": {}, **_without_preset(view)}
    view = client.call("POST", "/v1/projects/settings", settings)
    print_result(args, view, table(rows) or "The preset has added nothing to this Project.")


def _still_there(view: Any, rules: list[Any]) -> list[str]:
    """The tools whose Rules are as the preset wrote them."""
    plain = {"decision": "allow", "projectRoot": view["projectRoot"]}
    return [tool for tool in view["preset"].get("tools", ()) if {"tool": tool, **plain} in rules]


def _without_preset(view: Any) -> dict[str, Any]:
    added = view["preset"]
    lists = {key: [item for item in view[key] if item not in added.get(key, ())] for key in _LISTS}
    variables = view["bashRegistryEnv"].items()
    own = {name: value for name, value in variables if name not in added.get("bashRegistryEnv", ())}
    return {**lists, "bashRegistryEnv": own}


def _write_rules(client: Client, root: str, tools: list[str], decision: str) -> None:
    for tool in tools:
        client.call("POST", "/v1/permissions/rule", {"tool": tool, "decision": decision, "projectRoot": root})
