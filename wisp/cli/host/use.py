"""`wisp use`: change the model, and drop the settings that only suited the old one."""

import json
import os
from argparse import ArgumentParser, Namespace
from urllib.parse import urlsplit

from wisp import config, home
from wisp.cli.exits import USAGE, Exit
from wisp.cli.host import config_file, init, provider_key
from wisp.cli.host.restart import prepare, restart, stoppable_owner
from wisp.cli.host.up import up
from wisp.cli.terminal.output import note, print_result
from wisp.cli.terminal.redaction import redact
from wisp.failures import ConfigError
from wisp.text.jsontext import Json

# The keys that go stale when the API, the model, the address or the whole server changes.
_API_KEYS = {"modelParams"}
_MODEL_KEYS = {"model", "contextWindowTokens"}  # modelParams stays, since it may say who can see the data
_ADDRESS_KEYS = _API_KEYS | _MODEL_KEYS | config.MODEL_SOURCES | {"proxyApi", "proxyHeaders"}
_SERVER_KEYS = _ADDRESS_KEYS | {key for key in config.KEYS if key.startswith(("attestation", "login"))}
_SERVER_KEYS.add("requireLogin")


def define_use(parser: ArgumentParser) -> None:
    parser.epilog = "Settings that belonged to the old model or proxy are dropped, and listed on stderr."
    init.add_model_options(parser)
    parser.set_defaults(handler=_use, port=None)


def _use(args: Namespace) -> int:
    if not (flags := init.flag_settings(args)):
        args.parser.error("say what to use, with --provider, --proxy, --local or --model")
    location = home.locate(args.home, args.config)
    running = stoppable_owner(location.home)
    if not (running or os.path.lexists(location.config_file)):
        return up(args)  # a first start, with nothing to change yet

    with config_file.editing(location.config_file) as values:
        stale = _stale_keys(config.resolve_paths(values, location.config_folder), flags)
        same_server = "attestationMode" not in stale
        if same_server and args.provider and not args.attestation and _is_attested(values):
            del flags["attestationMode"]  # the provider's default must not undo the user's choice
            note("Attestation stays enforced for this proxy. Only `--attestation off` turns it off.")
        _reject_overrides(stale | flags.keys())
        dropped = {key: values.pop(key) for key in [*values] if key in stale - flags.keys()}
        values.update(flags)
        settings = _build(values, location)
        if settings.attestation_mode == "enforce" and not (same_server or args.attestation):
            values["attestationMode"] = init.ask_about_attestation()
            settings = _build(values, location)
        prepare(settings)

    note(f"Wrote {location.config_file}.")
    for key, value in redact(dropped).items():
        note(f"Dropped {key}, which was {json.dumps(value, ensure_ascii=False)}.")
    provider_key.store(settings, replace=bool(args.provider))
    if running:
        return restart(args, {})
    print_result(args, {"config": location.config_file}, "")
    note(
        "No Runtime is running. `wisp up` starts one" + ("." if settings.model else ", and lists the models.")
    )
    return 0


def _stale_keys(old: Json, flags: Json) -> set[str]:
    old_url = str(old.get("proxyUrl")).rstrip("/")
    if "localModel" in flags and (flags["localModel"] != old.get("localModel") or old.get("proxyUrl")):
        return _SERVER_KEYS
    if "proxyUrl" in flags and (flags["proxyUrl"] != old_url or old.get("localModel")):
        return _ADDRESS_KEYS if _server(flags["proxyUrl"]) == _server(old_url) else _SERVER_KEYS
    stale = _MODEL_KEYS if "model" in flags and flags["model"] != old.get("model") else set()
    if "proxyApi" in flags and flags["proxyApi"] != (old.get("proxyApi") or "chat"):
        return stale | _API_KEYS
    return stale


def _server(url: str) -> tuple[str, int] | None:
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


def _reject_overrides(keys: set[str]) -> None:
    # A variable beats the file, so the Runtime would get a mix of the old settings and the new.
    if overridden := sorted(map(config.variable, keys & config.overrides({}).keys())):
        raise Exit(USAGE, f"unset {' and '.join(overridden)} first: a variable beats what `wisp use` writes")


def _build(values: Json, location: home.Location) -> config.Config:
    try:
        return config.combine(values, location, {})
    except ConfigError as error:
        raise Exit(USAGE, f"{error}; nothing was changed") from None
