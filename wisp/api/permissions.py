"""The Rules, and the Decision that they give each tool."""

from pathlib import PurePath

from wisp.api.handler import Call, Parts
from wisp.failures import invalid
from wisp.http.server import Response, json_response
from wisp.project.roots import resolve_root
from wisp.records.rules import Decision, Rule
from wisp.text.jsontext import Json
from wisp.tools.rules import rule_on


async def get_permissions(wisp: Parts, call: Call) -> Response:
    root = call.query.get("projectRoot")
    if root is not None:
        root = await resolve_root(root, must_exist=False)
    tools = await wisp.tools.specs(root)
    rules = wisp.store.rules.all
    shown = [_rule(*rule) for rule in rules if not root or rule.project_root in (None, root)]
    decisions = [
        {"name": tool.name, "sends": tool.sends, **rule_on(rules, tool, root)._asdict()} for tool in tools
    ]
    upgraded = {"upgraded": True} if wisp.store.rules.are_upgraded else {}
    return json_response({"rules": shown, "tools": decisions, **upgraded})


async def set_rule(wisp: Parts, call: Call) -> Response:
    body = call.body()
    tool, decision = body["tool"], body["decision"]
    args = call.unchecked_body.get("args")  # in which a null means something
    trusted_only = body.get("trustedOnly") if decision == "allow" else None
    if (args and decision not in ("allow", "default")) or (body.get("trustedOnly") and decision != "allow"):
        raise invalid("args and trustedOnly narrow an allow, and go with no other decision.")
    check_paths(tool, args)
    # A Rule can be removed after its Project has gone.
    root = await resolve_root(body["projectRoot"], decision != "default") if "projectRoot" in body else None
    if decision == "default":
        await wisp.store.rules.remove(tool, root, args)
    else:
        await wisp.store.rules.put(Rule(tool, Decision(decision), root, args, trusted_only))
    return json_response(_rule(tool, decision, root, args, trusted_only))


def check_paths(tool: str, args: Json | None) -> None:
    """Refuses a Rule or a grant for a file tool whose `path` could match no call."""
    globs = (args or {}).get("path", ()) if tool.startswith("fs_") else ()
    if any(
        not isinstance(glob, str)
        or glob.startswith("~")
        or PurePath(glob).anchor
        or ".." in PurePath(glob).parts
        for glob in globs
    ):
        raise invalid("args.path takes globs that are relative to the Project, like notes/**.")


def _rule(tool: str, decision: str, root: str | None, args: Json | None, trusted_only: bool | None) -> Json:
    optional = {"projectRoot": root, "args": args, "trustedOnly": trusted_only}
    given = {name: value for name, value in optional.items() if value is not None}
    return {"tool": tool, "decision": decision, **given}
