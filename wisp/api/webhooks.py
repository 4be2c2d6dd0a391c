"""Adding, listing, testing and removing webhooks."""

import re
from contextlib import aclosing
from urllib.parse import urlsplit

from wisp.api.handler import Call, Parts, listing_by
from wisp.failures import invalid, not_found
from wisp.http.client import Client
from wisp.http.connection import Origin
from wisp.http.headers import HEADER_NAME, HEADER_VALUE
from wisp.http.server import Response, json_response
from wisp.project.roots import resolve_root
from wisp.records.clock import new_id, now, rfc3339
from wisp.store.webhooks import Webhook, payload
from wisp.text.jsontext import Json
from wisp.webhooks.request import new_secret, post

_MAX_HEADER_CHARS = 16_384
# The exchange or its signature depends on these.
_OWN_HEADERS = re.compile(
    "host|connection|keep-alive|upgrade|expect|te|trailer|transfer-encoding"
    "|content-(length|type|encoding)|webhook-(id|timestamp|signature)",
    re.IGNORECASE,
)


async def add_webhook(wisp: Parts, call: Call) -> Response:
    body = call.body()
    _check_url(body["url"])
    headers = body.get("headers", {})
    _check_headers(headers)
    root = await resolve_root(body["projectRoot"]) if "projectRoot" in body else None
    events = list(dict.fromkeys(body["events"]))
    webhook = Webhook(new_id("whk"), body["url"], new_secret(), root, now(), events, headers)
    await wisp.store.webhooks.add(webhook)
    return json_response(_view(wisp, webhook) | {"secret": webhook.secret}, 201)


def _check_url(url: str) -> None:
    """No message quotes the URL, which may hold a secret."""
    if not re.fullmatch("[!-~]+", url):
        raise invalid("url must be ASCII without spaces: percent-encode its path, and punycode its host.")
    try:
        Origin.of(url).host.encode("idna")  # refuses a name with an empty or overlong label
    except ValueError:
        raise invalid("url must be an http or https URL with a valid host and port.") from None
    parts = urlsplit(url)
    if parts.port == 0:
        raise invalid("url must not have port 0.")
    if "@" in parts.netloc or "#" in url:
        raise invalid("url must have no user name, password or #fragment, since they would not be sent.")


def _check_headers(headers: dict[str, str]) -> None:
    """No message quotes a value, or a bad name, which may be a value in the wrong place."""
    if sum(len(name) + len(value) for name, value in headers.items()) > _MAX_HEADER_CHARS:
        raise invalid(f"headers must have at most {_MAX_HEADER_CHARS} characters in all.")
    for name, value in headers.items():
        if not HEADER_NAME.fullmatch(name):
            raise invalid("headers has a name that HTTP does not allow.")
        if _OWN_HEADERS.fullmatch(name):
            raise invalid(f"headers cannot set {name}, which is Wisp's own.")
        if not (value.strip() and HEADER_VALUE.fullmatch(value)):
            raise invalid("headers has a value that is empty, or not one line of ASCII.")
    if len({name.lower() for name in headers}) < len(headers):
        raise invalid("headers has one name twice.")


async def list_webhooks(wisp: Parts, call: Call) -> Response:
    return listing_by("id", call, "webhooks", [_view(wisp, each) for each in wisp.store.webhooks.all])


async def delete_webhook(wisp: Parts, call: Call) -> Response:
    await wisp.store.webhooks.remove(_find(wisp, call).id)
    return Response(204)


async def test_webhook(wisp: Parts, call: Call) -> Response:
    """Goes past the outbox, so that the answer tells of the receiver as it is now, whatever its backlog."""
    webhook = _find(wisp, call)
    async with aclosing(Client()) as client:
        body = payload("webhook.test", {"webhookId": webhook.id})
        failure = await post(client, webhook, new_id("msg"), body)
    return json_response({"ok": not failure, "error": failure.message if failure else None})


def _find(wisp: Parts, call: Call) -> Webhook:
    if not (webhook := wisp.store.webhooks.get(call.path["id"])):
        raise not_found("webhook")
    return webhook


def _view(wisp: Parts, webhook: Webhook) -> Json:
    health = wisp.store.webhooks.health(webhook.id)
    return {
        "id": webhook.id,
        "url": webhook.url,
        "events": webhook.events,
        "headerNames": list(webhook.headers),
        "projectRoot": webhook.project_root,
        "createdAt": rfc3339(webhook.created_at),
        "pending": health.pending,
        "failed": health.failed,
        "lastError": health.last_error,
    }
