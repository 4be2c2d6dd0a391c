"""A Project's skills, and those that are broken."""

from wisp.api.handler import Call, Parts, listing_by
from wisp.concurrency.threads import shared_look
from wisp.http.server import Response
from wisp.project.roots import root_for
from wisp.project.skills import find_skills


async def list_skills(wisp: Parts, call: Call) -> Response:
    folder = wisp.projects.folder(await root_for(call.caller, call.query["projectRoot"]))
    skills, broken = await shared_look(folder.root, find_skills, folder)
    rows = [{"name": skill.name, "description": skill.description, "path": skill.path} for skill in skills]
    errors = [{"name": skill.name, "path": skill.path, "error": skill.error} for skill in broken]
    return listing_by("name", call, "skills", rows, broken=errors)
