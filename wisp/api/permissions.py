"""What a Project's agent has: its tools under the Rules, and its skills."""

import anyio

from wisp.api.call import Call, Parts, listing_by
from wisp.http.server import Response, json_response
from wisp.jsontext import Json
from wisp.project.skills import find_skills
from wisp.records import Decision
from wisp.runs.projects import resolve_root
from wisp.tools.rules import decide


async def get_permissions(wisp: Parts, call: Call) -> Response:
    root = resolve_root(call.query["projectRoot"], must_exist=False) if "projectRoot" in call.query else None
    tools, _ = await wisp.supply.tools_for(root)
    rules = wisp.store.rules.all
    return json_response(
        {
            "rules": [
                _rule(r.tool, r.decision, r.project_root)
                for r in rules
                if not root or r.project_root in (None, root)
            ],
            "tools": [{"name": tool.name, "decision": decide(rules, tool.name, root)} for tool in tools],
        }
    )


async def set_rule(wisp: Parts, call: Call) -> Response:
    body = call.body()
    decision = None if body["decision"] == "default" else Decision(body["decision"])
    # A Rule can be removed after its Project has gone.
    root = resolve_root(body["projectRoot"], must_exist=bool(decision)) if "projectRoot" in body else None
    await wisp.store.rules.set(body["tool"], root, decision)
    return json_response(_rule(body["tool"], body["decision"], root))


def _rule(tool: str, decision: str, root: str | None) -> Json:
    return {"tool": tool, "decision": decision} | ({"projectRoot": root} if root else {})


async def list_skills(wisp: Parts, call: Call) -> Response:
    folder = wisp.projects.folder(resolve_root(call.query["projectRoot"]))
    skills, broken = await anyio.to_thread.run_sync(find_skills, folder)
    rows = [{"name": skill.name, "description": skill.description, "path": skill.path} for skill in skills]
    faults = [{"name": skill.name, "path": skill.path, "error": skill.error} for skill in broken]
    return listing_by("name", call, "skills", rows, broken=faults)
