"""The Account Login."""

from wisp.api.handler import Call, Parts
from wisp.failures import invalid
from wisp.http.server import Response, json_response


async def start_login(wisp: Parts, call: Call) -> Response:
    body = call.body()
    if "apiKey" not in body:
        return json_response({"url": await wisp.login.begin(body.get("manual", False))})
    if "manual" in body:
        raise invalid("Send apiKey or manual, not both.")
    with wisp.channels.lease() as channel:
        await channel.login.use_key(body["apiKey"], channel.refuses)
    return await get_login(wisp, call)


async def complete_login(wisp: Parts, call: Call) -> Response:
    await wisp.login.complete(call.body()["redirectUrl"])
    return await get_login(wisp, call)


async def get_login(wisp: Parts, _: Call) -> Response:
    return json_response(wisp.login.status())


async def log_out(wisp: Parts, call: Call) -> Response:
    await wisp.login.logout()
    return await get_login(wisp, call)
