"""The checks that only the Runtime can make: its sandbox, its Projects, and a request to the model."""

import os
from collections import defaultdict

import anyio

from wisp.api.handler import Call, Parts
from wisp.concurrency.threads import in_thread
from wisp.failures import RunFailure
from wisp.http.server import Response, json_response
from wisp.records.messages import Message, Role
from wisp.records.model import ModelRequest, ToolSpec
from wisp.text.jsontext import Json

_TIMEOUT_SECONDS = 120
_MAX_ERROR_CHARS = 4000
_MESSAGE = Message(0, Role.USER, "Call the ping tool. If you have no tools, answer with one word.", 0)
_PING = ToolSpec("ping", "Checks that tools work.", {"type": "object", "properties": {}})


async def run_doctor(wisp: Parts, _: Call) -> Response:
    found = {
        "sandboxError": await wisp.tools.probe_sandbox(),
        "missingProjects": await _missing_projects(wisp),
    }
    return json_response(found | await _try_model(wisp))


async def _missing_projects(wisp: Parts) -> list[Json]:
    """Rules and Connectors go by a Project's real path, so they do not follow it, even through a link."""
    projects: dict[str, Json] = defaultdict(lambda: {"rules": [], "connectors": []})
    for rule in wisp.store.rules.all:
        if rule.project_root:
            projects[rule.project_root]["rules"].append({"tool": rule.tool, "decision": rule.decision})
    for name, connector in wisp.connectors.by_name.items():
        for root in connector.projects:
            projects[root]["connectors"].append(name)
    gone = [root for root in projects if await in_thread(root, _is_gone, root)]
    return [{"projectRoot": root, **projects[root]} for root in sorted(gone)]


def _is_gone(root: str) -> bool:
    return not os.path.isdir(root) or os.path.realpath(root) != root


async def _try_model(wisp: Parts) -> Json:
    found: Json = {"model": None, "calledTool": False, "modelError": None, "proxyError": None}
    try:
        with wisp.channels.lease() as channel, anyio.fail_after(_TIMEOUT_SECONDS):
            model = await channel.choose(None)
            found["model"] = model.id
            tools = [_PING] if model.supports_tools else []
            request = ModelRequest(
                model.id, "", [_MESSAGE], tools, channel.config.model_params, output_limit=model.output_limit
            )
            reply = await channel.complete(request)
            found["calledTool"] = bool(reply.calls)
    except TimeoutError:
        found["modelError"] = f"The model did not answer within {_TIMEOUT_SECONDS} s."
    except RunFailure as failure:
        found["modelError"] = str(failure)
        if failure.diagnostics and failure.diagnostics.body:
            found["proxyError"] = failure.diagnostics.body[:_MAX_ERROR_CHARS]
    return found
