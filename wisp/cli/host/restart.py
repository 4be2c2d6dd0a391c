"""`wisp restart`."""

import os
import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from typing import Any

from wisp import config, home
from wisp.cli.connection import connect
from wisp.cli.exits import FAILED, Exit
from wisp.cli.host import service, status
from wisp.cli.host.background import (
    BOOT_TIMEOUT_SECONDS,
    POLL_SECONDS,
    drain,
    ensure_running,
    has_booted,
    stoppable_owner,
)
from wisp.cli.host.trial import prepare
from wisp.cli.options import reject_url_and_token
from wisp.cli.terminal.models import format_models, model_warnings
from wisp.cli.terminal.output import note
from wisp.cli.terminal.spinner import Spinner
from wisp.client.errors import ClientError
from wisp.system.service import manager


def define_restart(parser: ArgumentParser) -> None:
    parser.epilog = (
        "The config is checked before anything is stopped. If no Runtime is running, it starts one."
    )
    parser.set_defaults(handler=_restart)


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
    return code


def _restart(args: Namespace) -> int:
    reject_url_and_token(args)
    return restart(args, {})


def restart(args: Namespace, flags: dict[str, Any]) -> int:

    ignore_other_runtimes()
    location = home.locate(args.home, args.config)
    owner = stoppable_owner(location.home)
    # An inactive unit beside a live Runtime means that `wisp up` started that one.
    if service.has_unit(location.home) and (manager.is_active() if owner else manager.is_enabled()):
        prepare(_service_settings(location))
        _restart_service(args)
    else:
        prepare(config.load(args.home, args.config, flags))
        if owner:
            drain(location.home, owner)
        ensure_running(args, location.home, flags)
    return report_start(args)


def _service_settings(location: home.Location) -> config.Config:
    """The service sees none of this shell's variables, though its unit may give it the token."""

    for key in config.KEYS.keys() - {"wispHome"}:
        os.environ.pop(config.variable(key), None)
    values = home.read_config(location.config_file)
    return config.combine(values | {"agentToken": values.get("agentToken") or "-" * 32}, location, {})


def _restart_service(args: Namespace) -> None:
    with Spinner("restarting"):
        alive = manager.restart()
        deadline = time.monotonic() + BOOT_TIMEOUT_SECONDS
        while alive and not has_booted(args) and time.monotonic() < deadline:
            time.sleep(10 * POLL_SECONDS)
            alive = manager.is_active()
    if not alive:
        raise Exit(FAILED, f"the service did not start again: see `{manager.LOG_COMMAND}`")
