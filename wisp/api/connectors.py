"""Connectors, their tools and their logins."""

from wisp.api.handler import Call, Parts, listing_by
from wisp.http.server import Response, json_response


async def list_connectors(wisp: Parts, call: Call) -> Response:
    return listing_by("name", call, "connectors", wisp.connectors.views())


async def add_connector(wisp: Parts, call: Call) -> Response:
    return json_response(await wisp.connectors.add(call.body()), 201)


async def get_connector(wisp: Parts, call: Call) -> Response:
    return json_response(wisp.connectors.view(call.path["name"]))


async def update_connector(wisp: Parts, call: Call) -> Response:
    return json_response(await wisp.connectors.update(call.path["name"], call.body()))


async def delete_connector(wisp: Parts, call: Call) -> Response:
    name = wisp.connectors.view(call.path["name"])["name"]
    # The Rules go first: after a crash in between, no later Connector of this name can inherit them.
    await wisp.store.rules.revoke(f"mcp__{name}__")
    await wisp.connectors.remove(name)
    return Response(204)


async def list_connector_tools(wisp: Parts, call: Call) -> Response:
    tools = [
        {
            "name": tool.name,
            "description": tool.description,
            "readOnly": tool.read_only,
            "sends": tool.sends,
            "inputSchema": tool.parameters,
        }
        for tool in await wisp.connectors.tools(call.path["name"])
    ]
    return listing_by("name", call, "tools", tools)


async def get_connector_login(wisp: Parts, call: Call) -> Response:
    return json_response(wisp.connectors.login(call.path["name"]).status())


async def start_connector_login(wisp: Parts, call: Call) -> Response:
    return json_response(await wisp.connectors.login(call.path["name"]).begin(call.body()))


async def complete_connector_login(wisp: Parts, call: Call) -> Response:
    login = wisp.connectors.login(call.path["name"])
    await login.complete(call.body()["redirectUrl"])
    return json_response(login.status())


async def delete_connector_login(wisp: Parts, call: Call) -> Response:
    login = wisp.connectors.login(call.path["name"])
    await login.logout()
    return json_response(login.status())
