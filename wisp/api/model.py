"""What a settings screen needs: the providers, and reading and changing the model."""

import anyio

from wisp.api.handler import Call, Parts, listing_by
from wisp.failures import StorageError, invalid
from wisp.http.connection import Origin
from wisp.http.server import Response, json_response
from wisp.proxy.channel import Channel
from wisp.proxy.choice import FIELDS
from wisp.proxy.login import require_key
from wisp.proxy.providers import PROVIDERS, name_at
from wisp.store.health import storage_error
from wisp.text.jsontext import Json

_BOOT_SECONDS = 10


async def list_providers(wisp: Parts, call: Call) -> Response:
    rows = [
        {
            "name": name,
            "proxyUrl": provider.url,
            "api": provider.api,
            "needsKey": provider.key_variable is not None,
            "hasLogin": wisp.channels.logins.file.has_login(Origin.of(provider.url)),
        }
        for name, provider in PROVIDERS.items()
    ]
    return listing_by("name", call, "providers", rows)


async def get_model(wisp: Parts, _: Call) -> Response:
    return json_response(_view(wisp.channel))


async def set_model(wisp: Parts, call: Call) -> Response:
    if not (body := call.body()):
        raise invalid("Send at least one field.")
    if "provider" in body and "proxyUrl" in body:
        raise invalid("Send provider or proxyUrl, not both.")
    if "provider" in body and body["provider"] not in PROVIDERS:
        raise invalid(f"provider must be one of {', '.join(PROVIDERS)}.")
    key = require_key(body["apiKey"]) if "apiKey" in body else None
    given = {setting: body[field] for field, setting in FIELDS.items() if field in body}
    if "proxyUrl" in given:
        given["proxyUrl"] = given["proxyUrl"].rstrip("/")
    if cause := await storage_error(wisp.store):  # the home's path may lead to another Runtime's by now
        raise StorageError(cause)
    dropped = await wisp.switcher.switch(given, PROVIDERS.get(body.get("provider", "")), key)
    with wisp.channels.lease() as channel, anyio.move_on_after(_BOOT_SECONDS):
        await channel.monitor.wait_until_booted()
    return json_response(_view(channel) | {"dropped": dropped})


def _view(channel: Channel) -> Json:
    config = channel.config
    return {
        "provider": name_at(config.proxy_url),
        "proxyUrl": config.proxy_url,
        "localModel": config.local_model,
        "api": config.proxy_api,
        "model": config.model,
        "attestation": config.attestation_mode,
        "status": channel.monitor.state,
    }
