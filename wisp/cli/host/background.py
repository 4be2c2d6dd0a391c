"""Starts a home's Runtime in the background, to stay or for one command.

Client commands import this, so modules that need anyio are imported where they are used.
"""

import json
import os
import secrets
import subprocess
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from wisp import config, home
from wisp.cli.connection import connect, find_home
from wisp.cli.exits import EX_CONFIG, EX_TEMPFAIL, FAILED, USAGE, Exit
from wisp.cli.host import status
from wisp.cli.options import reject_url_and_token
from wisp.cli.terminal.output import note
from wisp.cli.terminal.spinner import Spinner
from wisp.client.errors import ClientError
from wisp.failures import ConfigError
from wisp.proxy.providers import PROVIDERS
from wisp.system import lock

BOOT_TIMEOUT_SECONDS = 300
POLL_SECONDS = 0.02
_NO_CONFIG = (
    "Wisp is not set up yet: there is no {}. In a terminal, run `wisp up --provider NAME --model MODEL`, and"
    " then try again. `wisp up --help` lists the providers, and the other ways to reach a model."
)


def _start(args: Namespace, flags: dict[str, Any], standalone: bool) -> subprocess.Popen[bytes]:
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
        # The file has the flags' values too, and a variable would keep `wisp use` from changing them.
        if key not in flags:
            env[config.variable(key)] = value if isinstance(value, str) else json.dumps(value)
    log_file = os.path.join(settings.wisp_home, home.LOG_FILE)
    command = [*process.wisp_command(), "serve", "--home", settings.wisp_home, "--log-file", log_file]
    if os.path.exists(settings.file):
        command += ["--config", settings.file]
    if standalone:
        command.append("--standalone")
    # The Runtime logs to the file, so its stderr holds only the reason for a failed start.
    return process.start_detached(command, env, standalone)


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


def ensure_reachable(args: Namespace) -> None:
    """For a command that another program runs, whose user has no terminal at hand."""
    if args.url or os.environ.get("WISP_URL"):  # a Runtime that was named by its address is not ours to start
        connect(args).call("GET", "/v1/health")  # a wrong address is reported at once
        return
    try:
        ensure_running(args, find_home(args), {})
    except ConfigError:
        if os.path.exists(config_file := home.locate(args.home, args.config).config_file):
            raise
        raise ConfigError(_NO_CONFIG.format(config_file)) from None


def _discard(child: subprocess.Popen[bytes]) -> None:
    """Kill a child that does not own the home. Otherwise it could take the home over after a `wisp stop`."""
    with child:  # which closes its pipes, and waits for it
        child.kill()


def has_booted(args: Namespace) -> bool:
    with suppress(ClientError):
        return bool(status.health(connect(args))["status"] != "booting")
    return False


@contextmanager
def standalone_runtime(args: Namespace) -> Iterator[bool]:
    """Make sure that the home has a Runtime. Gives whether it is this command's own."""
    reject_url_and_token(args)
    if os.environ.get("WISP_URL"):
        yield False
        return
    location = home.locate(args.home, args.config)
    if not (os.environ.get("WISP_AGENT_TOKEN") or home.read_config(location.config_file).get("agentToken")):
        os.environ["WISP_AGENT_TOKEN"] = secrets.token_urlsafe(32)  # so that a CI job needs no config
    child = ensure_running(args, location.home, {}, standalone=True)
    if not child:
        _require_same_model(args, location)
    try:
        yield bool(child)
    finally:
        if child:
            child.communicate()  # it drains when its stdin closes, as it would if this command were killed


def _require_same_model(args: Namespace, location: home.Location) -> None:
    """A Runtime that is already up must not take the message to another model than this command was given."""
    wanted = config.load(args.home, args.config).model_settings
    given = home.read_config(location.config_file) | config.overrides({})
    if args.model:  # the request itself names it
        given.pop("model", None)
    running = (lock.address(location.home) or {}).get("modelSettings", {})
    if others := [key for key in wanted if given.get(key) is not None and wanted[key] != running.get(key)]:
        raise Exit(
            USAGE,
            f"the Runtime of {location.home} has another {' and '.join(others)}, so nothing was sent:"
            " give this command its own --home, or leave out --standalone to use that Runtime as it is",
        )
