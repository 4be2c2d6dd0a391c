"""`wisp status` and `wisp models`."""

from argparse import ArgumentParser, Namespace

from wisp.cli.client import Client
from wisp.cli.output import FAILED, NO_RUNTIME, Exit, answer, note, table

MOVES = {
    "booting": "Wait a little. If it stays so, read the Runtime's log.",
    "login_required": "Log in with `wisp login --manual`.",
    "proxy_failed": "Check that this host can reach the proxy. The Runtime keeps trying by itself.",
    "attestation_failed": "See `wisp attestation`. Nothing goes to the model until the proxy attests again.",
}


def define_status(parser: ArgumentParser) -> None:
    parser.set_defaults(act=report)


def define_models(parser: ArgumentParser) -> None:
    parser.set_defaults(act=_models)


def report(args: Namespace) -> int:
    client = Client(args)
    health = client.call("GET", "/v1/health", timeout=10)
    if not (isinstance(health, dict) and health.keys() >= {"status", "version", "kind"}):
        raise Exit(NO_RUNTIME, f"what answered at {client.url} is not a Wisp Runtime")
    unattested = client.token and client.call("GET", "/v1/attestation")["mode"] == "off"
    answer(args, health, f"{health['status']} (wisp {health['version']}, {health['kind']})")
    if "update" in health:
        note(f"Version {health['update']['version']} is available.")
    if unattested:
        note("Attestation is off.")
    if health["status"] == "ready":
        return 0
    if client.token and (fault := client.call("GET", "/v1/models", limit=1)["fault"]):
        note(fault)
    note(MOVES.get(health["status"], ""))
    return FAILED


def _models(args: Namespace) -> int:
    catalog = Client(args).collect("/v1/models", "models")
    rows = (
        (
            model["id"],
            f"{model['contextWindowTokens']} tokens" + " (a guess)" * model["contextWindowGuessed"],
            "tools" if model["supportsTools"] else "no tools",
            "default" * (model["id"] == catalog["defaultModel"]),
        )
        for model in catalog["models"]
    )
    answer(args, catalog, table(rows))
    if catalog["fault"]:
        note(catalog["fault"])
    return FAILED if catalog["fault"] else 0
