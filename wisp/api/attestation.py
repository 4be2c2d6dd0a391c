"""The attestation gate's verdict."""

from wisp.api.handler import Call, Parts
from wisp.http.server import Response, json_response
from wisp.text.jsontext import Json


def view(wisp: Parts) -> Json:
    if wisp.channel.attestor:
        return wisp.channel.attestor.status()
    off = {"mode": "off", "verdict": "off", "transportFailures": 0, "warnings": [], "customRoot": False}
    return off | dict.fromkeys(("scope", "reason", "checkedAt", "measurements"))


async def get_attestation(wisp: Parts, _: Call) -> Response:
    return json_response(view(wisp))


async def refresh_attestation(wisp: Parts, _: Call) -> Response:
    with wisp.channels.lease() as channel:
        await channel.attest()
    return json_response(view(wisp))
