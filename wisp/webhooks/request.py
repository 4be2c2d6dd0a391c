"""One try at a delivery: a POST, signed as the Standard Webhooks specification says."""

import base64
import hmac
import os
import re
from contextlib import suppress
from typing import NamedTuple

import anyio

from wisp.http.client import Client
from wisp.http.connection import ClientResponse, TransportError
from wisp.records.clock import now
from wisp.store.webhooks import Webhook

TIMEOUT_SECONDS = 20  # the specification recommends 15 to 30
_SECRET_PREFIX = "whsec_"
_MAX_ANSWER_BYTES = 2**16


class Failure(NamedTuple):
    message: str  # quotes neither the URL's path, which may be a secret, nor the receiver's answer
    retry_after: int = 0  # seconds
    is_refusal: bool = False  # the receiver is up, and will not take this delivery


def new_secret() -> str:
    return _SECRET_PREFIX + base64.b64encode(os.urandom(32)).decode()


async def post(client: Client, webhook: Webhook, delivery_id: str, body: bytes) -> Failure | None:
    """None if the receiver took it."""
    headers = {**webhook.headers, **_headers(webhook.secret, delivery_id, body)}
    failure: Failure | None = Failure(f"no answer came within {TIMEOUT_SECONDS} s")
    try:
        with anyio.move_on_after(TIMEOUT_SECONDS):
            async with client.request("POST", webhook.url, headers, body) as response:
                failure = _failure(response)
                # The status has decided. The rest is read only so that the connection can be used again.
                with anyio.move_on_after(1), suppress(TransportError):
                    await response.read(_MAX_ANSWER_BYTES)
    except TransportError as error:
        return Failure(str(error))
    return failure


def _headers(secret: str, delivery_id: str, body: bytes) -> dict[str, str]:
    """The timestamp is this try's, since receivers refuse an old one as a replay."""
    key = base64.b64decode(secret.removeprefix(_SECRET_PREFIX))
    timestamp = now() // 1000
    signature = hmac.digest(key, f"{delivery_id}.{timestamp}.".encode() + body, "sha256")
    return {
        "content-type": "application/json",
        "webhook-id": delivery_id,
        "webhook-timestamp": str(timestamp),
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }


def _failure(response: ClientResponse) -> Failure | None:
    if response.status < 300:
        return None
    message = f"the receiver answered HTTP {response.status}"
    if response.status < 400:
        return Failure(f"{message}, and redirects are not followed")
    wait = response.headers.get("retry-after", "")
    if response.status in (429, 503) and re.fullmatch("[0-9]{1,9}", wait):
        return Failure(message, retry_after=int(wait))
    return Failure(message, is_refusal=response.status < 500 and response.status not in (408, 429))
