"""What choosing a model does to the config's values, for `wisp use` and `PUT /v1/model` alike. No I/O."""

from typing import NamedTuple
from urllib.parse import urlsplit

from wisp import config
from wisp.proxy.providers import Provider
from wisp.text.jsontext import Json

# The config's key for each field of `PUT /v1/model` that is a setting.
FIELDS = {"proxyUrl": "proxyUrl", "api": "proxyApi", "model": "model", "attestation": "attestationMode"}

# The keys that go stale when the API, the model, the address or the whole server changes.
_API_KEYS = {"modelParams"}
_MODEL_KEYS = {"model", "contextWindowTokens"}  # modelParams stays, since it may say who can see the data
_ADDRESS_KEYS = _API_KEYS | _MODEL_KEYS | config.MODEL_SOURCES | {"proxyApi", "proxyHeaders"}
SERVER_KEYS = _ADDRESS_KEYS | {key for key in config.KEYS if key.startswith(("attestation", "login"))}
SERVER_KEYS.add("requireLogin")


class Edit(NamedTuple):
    written: Json
    stale: set[str]  # the keys that only suited the old choice

    @property
    def keys(self) -> set[str]:
        return self.stale | self.written.keys()

    @property
    def is_new_server(self) -> bool:
        return self.stale == SERVER_KEYS

    def apply(self, values: Json) -> Json:
        """Change `values`, and give those that were dropped."""
        dropped = {key: values.pop(key) for key in [*values] if key in self.stale - self.written.keys()}
        values.update(self.written)
        return dropped


def edit_for(old: Json, given: Json, provider: Provider | None) -> Edit:
    """How to get from the `old` values to those that were `given`, with the provider's for the rest."""
    written = (provider.settings if provider else {}) | given
    edit = Edit(written, _stale_keys(old, written))
    if provider and "attestationMode" not in given and not edit.is_new_server and _is_attested(old):
        del written["attestationMode"]  # the provider's default must not undo the owner's choice
    return edit


def _stale_keys(old: Json, new: Json) -> set[str]:
    old_url = str(old.get("proxyUrl")).rstrip("/")
    if "localModel" in new and (new["localModel"] != old.get("localModel") or old.get("proxyUrl")):
        return SERVER_KEYS
    if "proxyUrl" in new and (new["proxyUrl"] != old_url or old.get("localModel")):
        return _ADDRESS_KEYS if server(new["proxyUrl"]) == server(old_url) else SERVER_KEYS
    stale = _MODEL_KEYS if "model" in new and new["model"] != old.get("model") else set()
    if "proxyApi" in new and new["proxyApi"] != (old.get("proxyApi") or "chat"):
        return stale | _API_KEYS
    return stale


def server(url: str) -> tuple[str, int] | None:
    """The host and port, the same for every spelling, so that respelling an address sheds no attestation."""
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").rstrip(".")
        port = parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return None
    return "localhost" if config.is_loopback(host) else host, port


def _is_attested(values: Json) -> bool:
    mode = values.get("attestationMode")
    return mode != "off" if mode else config.is_remote(values["proxyUrl"])
