"""What the Rules, as the API lists them, say of a tool."""

from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from wisp.client.api import Client, quote_segment
from wisp.client.errors import ApiError
from wisp.records.model import ToolSpec
from wisp.records.rules import Decision, Rule
from wisp.tools.narrowed import narrowed_rules


def rules_of(listed: list[Any]) -> list[Rule]:
    return [
        Rule(r["tool"], Decision(r["decision"]), r.get("projectRoot"), r.get("args"), r.get("trustedOnly"))
        for r in listed
    ]


def rules_covering(tool: str, rules: list[Rule], root: str | None) -> list[Rule]:
    """In this Project, or with None in any, and whatever their `args`."""
    return [r for r in rules if fnmatchcase(tool, r.tool) and (not root or r.project_root in (None, root))]


def is_narrowed(tool: str, rules: list[Rule], root: str | None) -> bool:
    return any(rule.args or rule.trusted_only for rule in rules_covering(tool, rules, root))


def connector_tools(client: Client, name: str) -> list[ToolSpec]:
    return [
        ToolSpec(tool["name"], "", tool["inputSchema"], read_only=tool["readOnly"], sends=tool["sends"])
        for tool in client.get_all(f"/v1/connectors/{quote_segment(name)}/tools", "tools")["tools"]
    ]


def find_connector_tool(client: Client, name: str) -> ToolSpec | None:
    """None if it is no Connector's, or its Connector cannot be asked."""
    if name.startswith("mcp__") and not name.endswith("*"):
        with suppress(ApiError):
            return next((t for t in connector_tools(client, name.split("__")[1]) if t.name == name), None)
    return None


def describe_narrowed(client: Client, listed: list[Any]) -> str:
    """Each Rule that taint guards by default, as the command that opts out. "" if there is none."""
    offered: dict[str, list[ToolSpec] | None] = {}
    for connector in client.get_all("/v1/connectors", "connectors")["connectors"]:
        offered[connector["name"]] = None
        with suppress(ApiError):
            offered[connector["name"]] = connector_tools(client, connector["name"])
    commands = [f"  {each.command}" for each in narrowed_rules(rules_of(listed), offered)]
    heading = (
        "Since 0.3.0 these Rules are narrowed: in a tainted Session, a tool that sends needs an approval.\n"
        "For unattended work, name its recipients with --arg, in a Rule or after `wisp run --grant TOOL`.\n"
        "Failing that, to keep a Rule as it was, and let a stranger's text use its tools:"
    )
    return "\n".join([heading, *commands]) if commands else ""
