"""`wisp install` and `wisp uninstall`: a shim for cron, and a user's service that starts through it."""

import os
import shlex
import subprocess
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path

from wisp import config, home
from wisp.cli.connection import find_home
from wisp.cli.exits import EX_CONFIG, EX_TEMPFAIL, FAILED, Exit
from wisp.cli.terminal.output import note, print_result
from wisp.system import disk, lock
from wisp.system.service import NO_MANAGER, manager

_NETWORK_VARIABLES = ("HTTPS_PROXY", "NO_PROXY", "SSL_CERT_FILE")
STOP_MARGIN_SECONDS = 15  # after the drain window, for the last outcomes to be sent and children to end


def define_install(parser: ArgumentParser) -> None:
    parser.epilog = "Run it again after moving Wisp or Python, or changing shutdownDrainTimeoutMs."
    parser.set_defaults(handler=_install)


def define_uninstall(parser: ArgumentParser) -> None:
    parser.set_defaults(handler=_uninstall)


def shim_path(home_dir: str) -> Path:
    return Path(home_dir, "bin", "wisp")


def has_unit(home_dir: str) -> bool:
    return manager.Unit().starts(shim_path(home_dir))


def _install(args: Namespace) -> None:
    if NO_MANAGER:
        raise Exit(FAILED, NO_MANAGER)
    # Installing needs no token, so a placeholder lets the config load. Starting the service does need one,
    # and in the file, because the service does not see this shell's variables.
    settings = config.load(args.home, args.config, {"agentToken": config.PLACEHOLDER_TOKEN})
    configured = len(str(home.read_config(settings.file).get("agentToken"))) >= 32
    home_dir, shim, unit = settings.wisp_home, shim_path(settings.wisp_home), manager.Unit()
    disk.make_private_folder(home_dir)
    disk.make_private_folder(str(shim.parent))
    disk.write_private(str(shim), _shim_text(home_dir, settings.file), mode=0o700)
    if unit.path.exists() and not unit.starts(shim):
        raise Exit(FAILED, f"wrote {shim}, but left {unit.path}, which is not this home's: remove it first")
    arguments = ["serve", "--home", home_dir]
    if os.path.exists(settings.file):
        arguments += ["--config", settings.file]
    logging = [] if manager.KEEPS_LOG else ["--log-file", os.path.join(home_dir, home.LOG_FILE)]
    unit.write(shim, arguments + logging, settings.shutdown_drain_timeout_ms // 1000 + STOP_MARGIN_SECONDS)

    enabled = manager.enable()
    owner = lock.owner(home_dir)  # a second Runtime would exit 78
    if can_start := enabled and configured and not owner:
        _try_start([str(shim), *arguments])
    started = can_start and manager.start()
    result = {"shim": str(shim), "unit": str(unit.path), "enabled": enabled, "started": started}
    print_result(args, result, f"{shim}\n{unit.path}")
    if not enabled:
        note(f"The user's {manager.NAME} did not answer, so the service is written but not enabled.")
    command = shlex.quote(str(shim))
    steps = {
        f"{command} init --provider NAME  # or put agentToken in {settings.file}": not configured,
        manager.ENABLE_COMMAND: not enabled,
        f"{command} stop": owner,
        manager.START_COMMAND: not started,
    }
    remaining = [step for step, needed in steps.items() if needed]
    note("\n  ".join(["Left to do:", *remaining]) if remaining else "The service is enabled and started.")
    if manager.LINGER_COMMAND:
        note(f"To keep it running after you log out, enable lingering: {manager.LINGER_COMMAND}")
    if unseen := ", ".join(sorted(filter(_configures_runtime, os.environ))):
        note(f"The service will not see {unseen}: use `wisp config set`, or `{manager.EDIT_COMMAND}`.")


def _try_start(command: list[str]) -> None:
    """A service counts as started once its process exists, so one that cannot start is found here."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("WISP_")}
    trial = subprocess.run(["/bin/sh", *command, "--check"], env=env, cwd="/", capture_output=True)
    if trial.returncode:
        cause = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2].removeprefix("wisp: ")
        code = trial.returncode if trial.returncode in (EX_CONFIG, EX_TEMPFAIL) else FAILED
        raise Exit(code, f"the service is enabled but cannot start: {cause}; then run `wisp install` again")


def _configures_runtime(variable: str) -> bool:
    if variable in ("WISP_HOME", "WISP_URL", "WISP_TOKEN"):
        return False
    return variable.startswith(("WISP_", "OTEL_")) or variable.upper() in _NETWORK_VARIABLES


def _shim_text(home_dir: str, config_file: str) -> str:
    from wisp.system import process  # which imports anyio

    # WISP_HOME is enough only if the config is the home's runtime.json and does not set wispHome.
    in_the_home = config_file == os.path.join(home_dir, home.CONFIG_FILE)
    home_is_enough = in_the_home and "wispHome" not in home.read_config(config_file)
    return process.shim_script(home_dir, None if home_is_enough else config_file)


def _uninstall(args: Namespace) -> None:
    home_dir = find_home(args)
    shim, unit, removed = shim_path(home_dir), manager.Unit(), []
    if unit.starts(shim):
        unit.remove()
        removed.append(str(unit.path))
    elif unit.path.exists():
        note(f"{unit.path} is not this home's, and stays.")
    if shim.exists():
        shim.unlink()
        removed.append(str(shim))
        with suppress(OSError):  # the user keeps something else there
            shim.parent.rmdir()
    print_result(args, {"removed": removed}, "\n".join(f"removed {path}" for path in removed))
    note(f"The data in {home_dir} is kept." if removed else "Nothing was installed.")
    if lock.owner(home_dir):
        note("A Runtime is still serving it: `wisp stop` ends that.")
