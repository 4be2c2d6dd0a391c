"""Reading and verifying the audit."""

from wisp.api.handler import Call, Parts, listing
from wisp.http.server import Response, json_response


async def list_audit(wisp: Parts, call: Call) -> Response:
    return listing("entries", *wisp.store.audit.page(call.page(), call.query.get("sessionId")))


async def verify_audit(wisp: Parts, _: Call) -> Response:
    return json_response(await wisp.store.audit.verify())
