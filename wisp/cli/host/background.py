"""Starts a home's Runtime in the background, and drains it.

Client commands import this, so the Runtime's own modules are imported where they are used.
"""

import json
import os
import subprocess
import time
from argparse import Namespace
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from wisp import home
from wisp.cli.connection import connect
from wisp.cli.exits import EX_CONFIG, EX_TEMPFAIL, FAILED, Exit
from wisp.cli.host import status
from wisp.cli.terminal.output import note
from wisp.cli.terminal.spinner import Spinner
from wisp.client.errors import ClientError
from wisp.proxy.providers import PROVIDERS
from wisp.system import lock, shutdown

if TYPE_CHECKING:
    pass

BOOT_TIMEOUT_SECONDS = 300
POLL_SECONDS = 0.02


def _start(args: Namespace, flags: dict[str, Any], standalone: bool) -> subprocess.Popen[bytes]:
    from wisp import config
    from wisp.system import process

    settings = config.load(args.home, args.config, flags)
    if settings.local_model:
        from wisp.proxy.local import model as local

        local.fetch(settings.local_model)
        if settings.local_model == "tiny":
            note("tiny is for trying Wisp out: it is too small for real work, and it has no tools.")
    # The Runtime starts in /, so it is given its variables with their paths made absolute. It reads
    # no provider's variable, so it has no reason to hold those keys.
    variables = {*map(config.variable, config.KEYS), *(each.key_variable for each in PROVIDERS.values())}
    env = {name: value for name, value in os.environ.items() if name not in variables}
    for key, value in config.overrides(flags).items():
        env[config.variable(key)] = value if isinstance(value, str) else json.dumps(value)
    log_file = os.path.join(settings.wisp_home, home.LOG_FILE)
    paths = ["--home", settings.wisp_home, "--log-file", log_file]
    paths += ["--config", settings.file] * os.path.exists(settings.file)
    # The Runtime logs to the file, so its stderr holds only the reason for a failed start.
    return process.start_detached(
        [*process.wisp_command(), "serve", *paths, *["--standalone"] * standalone], env, standalone
    )


def ensure_running(
    args: Namespace, home_dir: str, flags: dict[str, Any], standalone: bool = False
) -> subprocess.Popen[bytes] | None:
    """Wait for the home's Runtime to boot. Start one if there is none, or once a draining one has gone.

    Another command's standalone Runtime would stop under this one, so that is waited out too.
    Returns its process, if this started it. A `standalone` one stops when that process's stdin closes.
    """
    child, deadline = None, time.monotonic() + BOOT_TIMEOUT_SECONDS
    spinner = Spinner("starting")
    try:
        spinner.show()
        while time.monotonic() < deadline:
            owner = lock.owner(home_dir)
            if owner and owner["kind"] == "standalone" and not (child and child.pid == owner["pid"]):
                if child:
                    _discard(child)
                child, deadline = None, time.monotonic() + BOOT_TIMEOUT_SECONDS
            elif owner:  # our child, or the child of a simultaneous `wisp up`
                if has_booted(args):
                    break
            elif child is None:
                spinner.hide()
                child, deadline = _start(args, flags, standalone), time.monotonic() + BOOT_TIMEOUT_SECONDS
                spinner.show()
            elif child.poll() is not None and not lock.owner(home_dir):
                reason = child.communicate()[1].decode(errors="replace").strip().removeprefix("wisp: ")
                code = child.returncode if child.returncode in (EX_CONFIG, EX_TEMPFAIL) else FAILED
                raise Exit(
                    code, reason or f"the Runtime stopped: see {os.path.join(home_dir, home.LOG_FILE)}"
                )
            time.sleep(POLL_SECONDS)
    finally:
        spinner.hide()
        if child and (lock.owner(home_dir) or {}).get("pid") != child.pid:
            _discard(child)
            child = None
    return child


def _discard(child: subprocess.Popen[bytes]) -> None:
    """Kill a child that does not own the home. Otherwise it could take the home over after a `wisp stop`."""
    with child:  # which closes its pipes, and waits for it
        child.kill()


def has_booted(args: Namespace) -> bool:
    with suppress(ClientError):
        return bool(status.health(connect(args))["status"] != "booting")
    return False


def stoppable_owner(home_dir: str) -> dict[str, Any] | None:
    """The home's Runtime, if there is one. A desktop app's is refused, since the app decides when it ends."""
    if (owner := lock.owner(home_dir)) and owner["kind"] != "serve":
        served = f"{home_dir} is served by a Runtime of kind {owner['kind']}"
        raise Exit(FAILED, f"{served}: quit the app that started it")
    return owner


def drain(home_dir: str, owner: dict[str, Any]) -> None:
    shutdown.request_stop(owner["pid"])
    with Spinner("draining"):
        while lock.owner(home_dir) == owner:
            time.sleep(POLL_SECONDS)
