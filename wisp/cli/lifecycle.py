"""`wisp up`, `wisp stop` and `wisp restart`.

`stop` is a client command, so the schema and the Runtime's own modules are imported where they are used.
"""

import json
import os
import shlex
import subprocess
import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from wisp import home
from wisp.cli import init, service, status
from wisp.cli.client import Client, find_home
from wisp.cli.options import reject_url_and_token
from wisp.cli.output import (
    EX_CONFIG,
    EX_TEMPFAIL,
    FAILED,
    NO_RUNTIME,
    USAGE,
    Exit,
    Spinner,
    note,
    print_result,
)
from wisp.failures import ConfigError
from wisp.proxy.providers import PROVIDERS
from wisp.system import lock, shutdown
from wisp.system.service import manager

if TYPE_CHECKING:
    from wisp.config import Config

BOOT_TIMEOUT_SECONDS = 300
_POLL_SECONDS = 0.02


def define_up(parser: ArgumentParser) -> None:
    parser.epilog = "The options are those of `wisp init`, and apply when there is no config yet."
    init.add_options(parser)
    parser.set_defaults(handler=up)


def define_stop(parser: ArgumentParser) -> None:
    parser.set_defaults(handler=_stop)


def define_restart(parser: ArgumentParser) -> None:
    parser.epilog = (
        "The config is checked before anything is stopped. If no Runtime is running, it starts one."
    )
    parser.set_defaults(handler=_restart)


def up(args: Namespace) -> int:
    from wisp import config
    from wisp.cli import provider_key

    reject_url_and_token(args)
    _ignore_other_runtimes()
    location, flags = home.locate(args.home, args.config), init.flag_settings(args)
    owner = (found := lock.owner(location.home)) and found["kind"] != "standalone"
    if not owner and init.write_config(args, location):
        note(f"Wrote {location.config_file}.")
    _reject_conflicting_flags(args, location)
    if status.config_has_changed(location.config_file, location.home):
        note("The config has changed since the Runtime started. To apply it: wisp restart")
    if not owner:
        provider_key.store(config.load(args.home, args.config, flags), replace=bool(args.provider))
    ensure_running(args, location.home, flags)
    if owner and _store_key_while_running(args, flags):
        note("Restarting the Runtime, which was waiting for a login.")
        return restart(args, flags)
    return _report(args)


def _store_key_while_running(args: Namespace, flags: dict[str, Any]) -> bool:
    """Returns whether to restart now. A Runtime reads the stored key only at its start."""
    from wisp import config
    from wisp.cli import provider_key

    health = status.health(Client(args))
    needs_login = health["status"] == "login_required"
    if not (args.provider or needs_login):
        return False
    try:
        settings = config.load(args.home, args.config, flags)
    except ConfigError:
        if args.provider:
            raise
        return False  # the Runtime may have been given its settings in another shell's variables
    if not provider_key.store(settings, replace=bool(args.provider)):
        return False
    if needs_login and health["kind"] == "serve":  # it can run nothing, so a restart interrupts nothing
        return True
    note("The Runtime keeps its old login until it restarts. To apply the key: wisp restart")
    return False


def _ignore_other_runtimes() -> None:
    """Make `Client` reach this home's Runtime."""
    for variable in ("WISP_URL", "WISP_TOKEN"):
        os.environ.pop(variable, None)


def _report(args: Namespace) -> int:
    with Spinner("starting"), suppress(Exit):  # `status.report` below explains any failure
        status.reattest_if_failed(Client(args))
    if not (code := status.report(args)):
        catalog = Client(args).get_all("/v1/models", "models")
        if catalog["models"] and not catalog["defaultModel"]:
            note(status.format_models(catalog))
        for warning in status.model_warnings(catalog):
            note(" ".join(warning))
    return code


def _reject_conflicting_flags(args: Namespace, location: home.Location) -> None:
    # An existing config is never rewritten, and ignoring a flag such as --proxy would send conversations
    # somewhere other than where the user has just asked.
    from wisp import config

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
        [*process.python("wisp"), "serve", *paths, *["--standalone"] * standalone], env, standalone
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
                if _has_booted(args):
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
            time.sleep(_POLL_SECONDS)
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


def _has_booted(args: Namespace) -> bool:
    with suppress(Exit):
        return bool(status.health(Client(args))["status"] != "booting")
    return False


def _stop(args: Namespace) -> None:
    reject_url_and_token(args)
    home_dir = find_home(args)
    if not (owner := stoppable_owner(home_dir)):
        raise Exit(NO_RUNTIME, f"no Runtime is serving {home_dir}")
    _drain(home_dir, owner)
    print_result(args, {"stopped": True, "pid": owner["pid"]}, "stopped")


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
            time.sleep(_POLL_SECONDS)


def _restart(args: Namespace) -> int:
    reject_url_and_token(args)
    return restart(args, {})


def restart(args: Namespace, flags: dict[str, Any]) -> int:
    from wisp import config

    _ignore_other_runtimes()
    location = home.locate(args.home, args.config)
    owner = stoppable_owner(location.home)
    # An inactive unit beside a live Runtime means that `wisp up` started that one.
    if service.has_unit(location.home) and (manager.is_active() if owner else manager.is_enabled()):
        prepare(_service_settings(location))
        _restart_service(args)
    else:
        prepare(config.load(args.home, args.config, flags))
        if owner:
            _drain(location.home, owner)
        ensure_running(args, location.home, flags)
    return _report(args)


def prepare(settings: "Config") -> None:
    """Raise ConfigError for settings that a Runtime would refuse, and download an embedded model."""
    import anyio

    from wisp.http.client import Client as HttpClient
    from wisp.http.connection import Origin
    from wisp.proxy.channel import Channel
    from wisp.proxy.login.account import Login

    async def build() -> None:  # the constructors check the login and attestation settings, and send nothing
        client, origin = HttpClient(), Origin.of(settings.proxy_url) if settings.proxy_url else None
        Channel(settings, client, Login(settings, client, origin))

    anyio.run(build)
    if settings.remote_listen:
        from wisp.http import remote

        remote.check(settings)
    if settings.local_model:
        from wisp.proxy.local import model as local

        local.LocalModel(settings)
        local.fetch(settings.local_model)


def _service_settings(location: home.Location) -> "Config":
    """The service sees none of this shell's variables, though its unit may give it the token."""
    from wisp import config

    for key in config.KEYS.keys() - {"wispHome"}:
        os.environ.pop(config.variable(key), None)
    values = home.read_config(location.config_file)
    return config.combine(values | {"agentToken": values.get("agentToken") or "-" * 32}, location, {})


def _restart_service(args: Namespace) -> None:
    with Spinner("restarting"):
        alive = manager.restart()
        deadline = time.monotonic() + BOOT_TIMEOUT_SECONDS
        while alive and not _has_booted(args) and time.monotonic() < deadline:
            time.sleep(10 * _POLL_SECONDS)
            alive = manager.is_active()
    if not alive:
        raise Exit(FAILED, f"the service did not start again: see `{manager.LOG_COMMAND}`")
