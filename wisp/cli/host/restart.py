"""`wisp stop` and `wisp restart`, which tries the settings before it stops a Runtime for them."""

import os
import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from typing import Any

from wisp import config, home
from wisp.cli.connection import connect, find_home
from wisp.cli.exits import FAILED, NO_RUNTIME, Exit
from wisp.cli.host import service, status
from wisp.cli.host.background import BOOT_TIMEOUT_SECONDS, POLL_SECONDS, ensure_running, has_booted
from wisp.cli.rules import describe_narrowed
from wisp.cli.terminal.models import format_models, model_warnings
from wisp.cli.terminal.output import note, print_result
from wisp.cli.terminal.spinner import Spinner
from wisp.client.errors import ClientError
from wisp.system import lock, shutdown
from wisp.system.service import manager


def define_stop(parser: ArgumentParser) -> None:
    parser.set_defaults(handler=_stop)


def _stop(args: Namespace) -> None:
    home_dir = find_home(args)
    if not (owner := stoppable_owner(home_dir)):
        raise Exit(NO_RUNTIME, f"no Runtime is serving {home_dir}")
    _drain(home_dir, owner)
    print_result(args, {"stopped": True, "pid": owner["pid"]}, "stopped")


def define_restart(parser: ArgumentParser) -> None:
    parser.epilog = (
        "The config is checked before anything is stopped. If no Runtime is running, it starts one."
    )
    parser.set_defaults(handler=restart)


def ignore_other_runtimes() -> None:
    """Make `connect` reach this home's Runtime."""
    for variable in ("WISP_URL", "WISP_TOKEN"):
        os.environ.pop(variable, None)


def report_start(args: Namespace) -> int:
    with Spinner("starting"), suppress(ClientError):  # `status.report` below explains any failure
        status.reattest_if_failed(connect(args))
    if not (code := status.report(args)):
        catalog = connect(args).get_all("/v1/models", "models")
        if catalog["models"] and not catalog["defaultModel"]:
            note(format_models(catalog))
        for warning in model_warnings(catalog):
            note(" ".join(warning))
    with suppress(ClientError):
        found = (client := connect(args)).call("GET", "/v1/permissions")
        if found.get("upgraded") and (narrowed := describe_narrowed(client, found["rules"])):
            note(narrowed)
    return code


def restart(args: Namespace) -> int:
    ignore_other_runtimes()
    location = home.locate(args.home, args.config)
    owner = stoppable_owner(location.home)
    # An inactive unit beside a live Runtime means that `wisp up` started that one.
    if service.has_unit(location.home) and (manager.is_active() if owner else manager.is_enabled()):
        prepare(_service_settings(location))
        _restart_service(args)
    else:
        prepare(config.load(args.home, args.config))
        if owner:
            _drain(location.home, owner)
        ensure_running(args, location.home, {})
    return report_start(args)


def _service_settings(location: home.Location) -> config.Config:
    """The service sees none of this shell's variables, though its unit may give it the token."""
    for key in config.KEYS.keys() - {"wispHome"}:
        os.environ.pop(config.variable(key), None)
    values = home.read_config(location.config_file)
    values["agentToken"] = values.get("agentToken") or config.PLACEHOLDER_TOKEN
    return config.combine(values, location, {})


def _restart_service(args: Namespace) -> None:
    with Spinner("restarting"):
        alive = manager.restart()
        deadline = time.monotonic() + BOOT_TIMEOUT_SECONDS
        while alive and not has_booted(args) and time.monotonic() < deadline:
            time.sleep(10 * POLL_SECONDS)
            alive = manager.is_active()
    if not alive:
        raise Exit(FAILED, f"the service did not start again: see `{manager.LOG_COMMAND}`")


def prepare(settings: config.Config) -> None:
    """Raise ConfigError for settings that a Runtime would refuse, and download an embedded model."""
    import anyio

    from wisp.http.client import Client as HttpClient
    from wisp.proxy.channels import Channels

    async def build() -> None:
        Channels(settings, HttpClient(), anyio.create_task_group())

    anyio.run(build)
    if settings.remote_listen:
        from wisp.api import remote

        remote.check(settings)
    if settings.local_model:
        from wisp.proxy.local import model as local

        local.fetch(settings.local_model)


def stoppable_owner(home_dir: str) -> dict[str, Any] | None:
    """The home's Runtime, if there is one. A desktop app's is refused, since the app decides when it ends."""
    if (owner := lock.owner(home_dir)) and owner["kind"] != "serve":
        served = f"{home_dir} is served by a Runtime of kind {owner['kind']}"
        raise Exit(FAILED, f"{served}: quit the app that started it")
    return owner


def _drain(home_dir: str, owner: dict[str, Any]) -> None:
    shutdown.request_stop(owner["pid"])
    with Spinner("draining"):
        while lock.owner(home_dir) == owner:
            time.sleep(POLL_SECONDS)
