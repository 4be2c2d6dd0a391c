"""`wisp up`."""

import shlex
from argparse import ArgumentParser, Namespace
from typing import Any

from wisp import config, home
from wisp.cli.connection import connect
from wisp.cli.exits import USAGE, Exit
from wisp.cli.host import init, provider_key, status
from wisp.cli.host.background import ensure_running
from wisp.cli.host.restart import ignore_other_runtimes, report_start
from wisp.cli.terminal.output import note
from wisp.failures import ConfigError
from wisp.system import lock


def define_up(parser: ArgumentParser) -> None:
    parser.epilog = "The options are those of `wisp init`, and apply when there is no config yet."
    init.add_options(parser)
    parser.set_defaults(handler=up)


def up(args: Namespace) -> int:
    ignore_other_runtimes()
    location, flags = home.locate(args.home, args.config), init.flag_settings(args)
    owner = (found := lock.owner(location.home)) and found["kind"] != "standalone"
    if not owner and init.write_config(args, location):
        note(f"Wrote {location.config_file}.")
    _reject_conflicting_flags(args, location)
    if status.config_has_changed(location.config_file, location.home):
        note("The config has changed since the Runtime started. To apply it: wisp restart")
    if not owner:
        settings = config.load(args.home, args.config, flags)
        if key := provider_key.find(settings, replace=bool(args.provider)):
            provider_key.store(location.home, key)
    ensure_running(args, location.home, flags)
    if owner:
        _send_key(args, flags)
    return report_start(args)


def _send_key(args: Namespace, flags: dict[str, Any]) -> None:
    client = connect(args)
    if not (args.provider or status.health(client)["status"] == "login_required"):
        return
    try:
        settings = config.load(args.home, args.config, flags)
    except ConfigError:
        if args.provider:
            raise
        return  # the Runtime may have been given its settings in another shell's variables
    if key := provider_key.find(settings, replace=bool(args.provider)):
        client.call("PUT", "/v1/model", {"proxyUrl": key.url, "apiKey": key.value})
        key.note_stored()


def _reject_conflicting_flags(args: Namespace, location: home.Location) -> None:
    # An existing config is never rewritten, and ignoring a flag such as --proxy would send conversations
    # somewhere other than where the user has just asked.
    stored = config.resolve_paths(home.read_config(location.config_file), location.config_folder)
    conflicts = {
        key
        for key, value in init.flag_settings(args).items()
        if stored.get(key, config.KEYS[key].get("default")) not in (value, f"{value}/")
    }
    if not conflicts:
        return
    steps = [f"wisp config set port {args.port}"] if "port" in conflicts else []
    if conflicts - {"port"}:
        names = ("provider", "proxy", "api", "local", "model", "attestation")
        given = (f"--{name} {shlex.quote(value)}" for name in names if (value := getattr(args, name)))
        steps.append(f"wisp use {' '.join(given)}")
    elif lock.owner(location.home):
        steps.append("wisp restart")
    if not lock.owner(location.home):
        steps.append("wisp up")
    problem = f"the flags disagree with {location.config_file}, which `wisp up` never rewrites"
    raise Exit(USAGE, f"{problem}: run `{' && '.join(steps)}`")
