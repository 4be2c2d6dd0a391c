"""Adding, listing, testing and removing webhooks."""

import re
from contextlib import aclosing
from urllib.parse import urlsplit

from wisp.api.app import Call, Parts, listing_by
from wisp.failures import invalid, not_found
from wisp.http.client import Client
from wisp.http.connection import Origin
from wisp.http.server import Response, json_response
from wisp.project.roots import resolve_root
from wisp.records.clock import new_id, now, rfc3339
from wisp.store.webhooks import Webhook, payload
from wisp.text.jsontext import Json
from wisp.webhooks.request import new_secret, post


async def add_webhook(wisp: Parts, call: Call) -> Response:
    body = call.body()
    _check_url(body["url"])
    root = await resolve_root(body["projectRoot"]) if "projectRoot" in body else None
    events = list(dict.fromkeys(body["events"]))
    webhook = Webhook(new_id("whk"), body["url"], new_secret(), root, now(), events)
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
        "projectRoot": webhook.project_root,
        "createdAt": rfc3339(webhook.created_at),
        "pending": health.pending,
        "failed": health.failed,
        "lastError": health.last_error,
    }
