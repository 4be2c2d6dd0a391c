"""`wisp status`, `wisp models` and `wisp attestation`: the state of the Runtime and of its proxy."""

import json
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from wisp.cli.client import ApiError, Client
from wisp.cli.output import FAILED, NO_RUNTIME, Exit, note, print_result, table
from wisp.proxy.providers import listed_as
from wisp.system import lock

FIXES = {  # by the Runtime's state
    "booting": "Wait a little. If it stays so, read the Runtime's log.",
    "login_required": "Log in with `wisp login --manual`.",
    "proxy_failed": "Check proxyUrl, and that this host can reach the proxy. The Runtime keeps trying.",
    "attestation_failed": "See `wisp attestation`. Nothing goes to the model until the proxy attests again.",
}
STORAGE_FIX = (
    "Free some room on its disk, as `wisp sessions delete` does, or put the home back where it was."
    " No restart is needed."
)
NO_PROXY_FIX = "Set proxyUrl or localModel with `wisp use --provider NAME`, `--proxy URL` or `--local`."
_ATTESTATION_FIELDS = ("mode", "scope", "reason", "checkedAt", "transportFailures")
_MEASUREMENTS_FIX = (
    "To accept these measurements, check them against what the proxy's operator publishes,"
    " add the set to attestationMeasurements with `wisp config set`, and run `wisp restart`."
)


def define_status(parser: ArgumentParser) -> None:
    parser.set_defaults(handler=report)


def define_models(parser: ArgumentParser) -> None:
    parser.set_defaults(handler=_models)


def define_attestation(parser: ArgumentParser) -> None:
    parser.add_argument("--refresh", action="store_true", help="attest now, and show the new verdict")
    parser.set_defaults(handler=_attestation)


def health(client: Client) -> dict[str, Any]:
    found = client.call("GET", "/v1/health", timeout=10)
    if not (isinstance(found, dict) and found.keys() >= {"status", "version", "kind"}):
        raise Exit(NO_RUNTIME, f"what answered at {client.url} is not a Wisp Runtime")
    return found


def storage_error(client: Client) -> str | None:
    cause = _field(client, "/v1/ready", "storageError")
    return f"No Run can be stored, because {cause}." if cause else None


def report(args: Namespace) -> int:
    client = Client(args)
    found = health(client)
    unattested = _field(client, "/v1/attestation", "mode") == "off"
    if unwritable := storage_error(client):
        found["storageFailed"] = True
    state = "storage_failed" if unwritable and found["status"] == "ready" else found["status"]
    print_result(args, found, f"{state} (wisp {found['version']}, {found['kind']})")
    if "update" in found:
        note(f"Version {found['update']['version']} is available.")
    if unattested:
        note("Attestation is off.")
    if unwritable:
        note(f"{unwritable}\n{STORAGE_FIX}")
    if found["status"] == "ready":
        return FAILED if unwritable else 0
    if reason := _field(client, "/v1/models", "stateReason", limit=1):
        note(reason)
    note(NO_PROXY_FIX if lacks_proxy(reason) else FIXES.get(found["status"], ""))
    return FAILED


def _field(client: Client, path: str, name: str, **query: Any) -> Any:
    """None without a token, or with a Service Token that lacks the route's scope."""
    try:
        return client.call("GET", path, **query).get(name) if client.token else None
    except ApiError as error:
        if error.status != 403:
            raise
        return None


def config_has_changed(file: str, home_dir: str) -> bool:
    """Whether `file` was saved after the Runtime that serves `home_dir` had started."""
    try:
        saved, started = os.path.getmtime(file), os.path.getmtime(os.path.join(home_dir, lock.RUNTIME_LOCK))
    except OSError:
        return False
    return saved > started and bool(lock.address(home_dir))


def lacks_proxy(reason: str | None) -> bool:
    """Whether the catalog's `stateReason` says that no proxy is set. The state is then `login_required`."""
    return "no proxy is configured" in (reason or "")


def model_warnings(catalog: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Likely problems with the default model, each with its fix."""
    default = _default_model(catalog)
    if not catalog["defaultModel"]:
        yield "No model is chosen.", "Choose one of `wisp models` with `wisp use --model MODEL`."
    elif not default:
        yield f"The catalog does not list {catalog['defaultModel']}.", "Check the name with `wisp models`."
    elif default["contextWindowGuessed"]:
        yield (
            f"The context window of {default['contextWindowTokens']} tokens is a guess.",
            "Run `wisp config set contextWindowTokens N` and `wisp restart`: some servers, such as Ollama,"
            " cut longer input silently.",
        )


def _default_model(catalog: dict[str, Any]) -> Any:
    by_id = {model["id"]: model for model in catalog["models"]}
    return by_id.get(listed_as(catalog["defaultModel"] or "", by_id))


def format_models(catalog: dict[str, Any]) -> str:
    default = _default_model(catalog)
    return table(
        (
            model["id"],
            f"{model['contextWindowTokens']} tokens" + " (a guess)" * model["contextWindowGuessed"],
            "tools" if model["supportsTools"] else "no tools",
            "default" * (model is default),
        )
        for model in catalog["models"]
    )


def _models(args: Namespace) -> int:
    catalog = Client(args).get_all("/v1/models", "models")
    print_result(args, catalog, format_models(catalog))
    if catalog["stateReason"]:
        note(catalog["stateReason"])
    return FAILED if catalog["stateReason"] else 0


def reattest_if_failed(client: Client) -> None:
    """A failed Verdict may date from before this start or this login, so ask for a fresh one."""
    if client.call("GET", "/v1/health")["status"] == "attestation_failed":
        client.call("POST", "/v1/attestation/refresh")


def _attestation(args: Namespace) -> int:
    method, path = ("POST", "/v1/attestation/refresh") if args.refresh else ("GET", "/v1/attestation")
    found = Client(args).call(method, path)
    text = table(
        [("verdict", found["verdict"]), *((name, found[name]) for name in _ATTESTATION_FIELDS if found[name])]
    )
    if found["measurements"]:
        text += "\n\nmeasurements last seen\n" + json.dumps(found["measurements"], indent=2)
    print_result(args, found, text)
    for warning in found["warnings"]:
        note(warning)
    if found["measurements"] and "attestationMeasurements" in (found["reason"] or ""):
        note(_MEASUREMENTS_FIX)
    return 0 if found["verdict"] in ("verified", "graced", "off") else FAILED
