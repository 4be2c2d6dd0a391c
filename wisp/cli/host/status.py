"""`wisp status`: the state of the Runtime, and what to do about it."""

import os
from argparse import ArgumentParser, Namespace
from typing import Any

from wisp.cli.connection import connect
from wisp.cli.exits import FAILED
from wisp.cli.terminal.output import note, print_result
from wisp.client.api import Client
from wisp.client.errors import ApiError, Unreachable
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


def define_status(parser: ArgumentParser) -> None:
    parser.set_defaults(handler=report)


def health(client: Client) -> dict[str, Any]:
    found = client.call("GET", "/v1/health", timeout=10)
    if not (isinstance(found, dict) and found.keys() >= {"status", "version", "kind"}):
        raise Unreachable(f"what answered at {client.url} is not a Wisp Runtime")
    return found


def storage_error(client: Client) -> str | None:
    cause = _get_if_allowed(client, "/v1/ready").get("storageError")
    return f"No Run can be stored, because {cause}." if cause else None


def report(args: Namespace) -> int:
    client = connect(args)
    found = health(client)
    unattested = _get_if_allowed(client, "/v1/attestation").get("mode") == "off"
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
    catalog = _get_if_allowed(client, "/v1/models", limit=1)
    if reason := catalog.get("stateReason"):
        note(reason)
    note(FIXES.get(found["status"], "") if catalog.get("hasProxy", True) else NO_PROXY_FIX)
    return FAILED


def _get_if_allowed(client: Client, path: str, **query: Any) -> Any:
    """Empty without a token, or with a Service Token that lacks the route's scope."""
    try:
        return client.call("GET", path, **query) if client.token else {}
    except ApiError as error:
        if error.status != 403:
            raise
        return {}


def config_has_changed(file: str, home_dir: str) -> bool:
    """Whether `file` was saved after the Runtime that serves `home_dir` had started."""
    try:
        saved, started = os.path.getmtime(file), os.path.getmtime(os.path.join(home_dir, lock.RUNTIME_LOCK))
    except OSError:
        return False
    # A change of model writes runtime.lock again, which then says whether other changes are waiting.
    address = lock.address(home_dir)
    return bool(address and (saved > started or address.get("restartNeeded")))


def reattest_if_failed(client: Client) -> None:
    """A failed Verdict may date from before this start or this login, so ask for a fresh one."""
    if client.call("GET", "/v1/health")["status"] == "attestation_failed":
        client.call("POST", "/v1/attestation/refresh")
