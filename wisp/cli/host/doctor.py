"""`wisp doctor`: checks each part after the parts that it depends on, and suggests a fix for each fault."""

import os
import shlex
import shutil
import subprocess
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from wisp import __version__, config, home
from wisp.cli.connection import connect
from wisp.cli.exits import BAD_TOKEN, FAILED, NO_RUNTIME, USAGE, Exit, exit_code
from wisp.cli.host import service, status
from wisp.cli.rules import describe_narrowed
from wisp.cli.terminal.models import model_warnings
from wisp.cli.terminal.output import print_result
from wisp.cli.terminal.spinner import Spinner
from wisp.client.api import Client, quote_segment
from wisp.client.errors import ApiError, ClientError, NotServed
from wisp.failures import ConfigError
from wisp.system import disk, lock
from wisp.system.paths import SYSTEM_FOLDERS, is_in, real_path
from wisp.system.service import NO_MANAGER, manager

_OTHER_VARIABLES = ("WISP_URL", "WISP_TOKEN", "WISP_API_KEY")
_TOOLCHAIN = ("python3", "pytest", "node", "cargo", "go")
_RESTART = "Run `wisp restart`."
_REINSTALL = "Run `wisp install` again."
_FIX_BY_EXIT_CODE = {  # for a call to the Runtime that has failed
    FAILED: "Read the Runtime's log.",
    USAGE: "Correct that, and run `wisp doctor` again.",
    NO_RUNTIME: "Start it: `wisp up`.",
    BAD_TOKEN: "Give the token in runtime.lock.",
}


class Check(NamedTuple):
    name: str
    status: Literal["ok", "warn", "fail"]
    detail: str
    fix: str | None = None


def define_doctor(parser: ArgumentParser) -> None:
    parser.epilog = "It starts each Connector and sends the model one fixed request. A warning is no fault."
    parser.set_defaults(handler=_doctor)


def _doctor(args: Namespace) -> int:
    checks: list[Check] = []
    settings, code = None, 0
    local = not (args.url or os.environ.get("WISP_URL"))
    with Spinner("checking"):
        if local:
            try:
                settings = _load_config(args)
                checks += _check_config(settings)
            except ConfigError as error:
                fix = "The Runtime cannot start until that is corrected."
                checks.append(Check("config", "fail", str(error), fix))
        try:
            for check in _check_runtime(connect(args), settings):
                checks.append(check)
        except (Exit, ClientError) as error:
            code = exit_code(error)
            detail = error.problem if isinstance(error, NotServed) else str(error)
            fix = _FIX_BY_EXIT_CODE[code]
            if isinstance(error, ApiError) and error.code == "forbidden":
                detail = "`wisp doctor` needs the owner's token, and this is a Service Token."
                fix = _FIX_BY_EXIT_CODE[BAD_TOKEN]
            checks.append(Check("runtime", "fail", detail, fix))
        if settings:
            checks += _check_service(settings)
    passed = all(check.status != "fail" for check in checks)
    report = {"ok": passed, "checks": [check._asdict() for check in checks]}
    print_result(args, report, "\n".join(map(_format, checks)))
    return code or (0 if passed else FAILED)


def _load_config(args: Namespace) -> config.Config:
    # A Runtime that was given its token in a variable needs none in the file.
    location = home.locate(args.home, args.config)
    address = "agentToken" not in home.read_config(location.config_file) and lock.address(location.home)
    return config.load(args.home, args.config, {"agentToken": address["token"]} if address else None)


def _format(check: Check) -> str:
    text = check.detail + (f"\nfix: {check.fix}" if check.fix else "")
    return f"{check.status:6}{check.name:13}" + text.replace("\n", "\n" + " " * 19)


def _check_config(settings: config.Config) -> Iterator[Check]:
    if settings.remote_listen:
        from wisp.api import remote

        remote.check(settings)
    exists = os.path.exists(settings.file)
    yield Check("config", "ok", settings.file if exists else "from the environment")
    in_home = os.path.dirname(settings.file) == settings.wisp_home  # which only its owner can enter
    if exists and not in_home and disk.is_readable_by_others(settings.file):
        yield Check("config", "warn", "Other users may read it.", "Give it mode 600.")
    known = {*map(config.variable, config.KEYS), *_OTHER_VARIABLES}
    for name in sorted(name for name in os.environ.keys() - known if name.startswith("WISP_")):
        yield Check("config", "warn", f"{name} is not a setting, and is ignored.", "Check its spelling.")
    if status.config_has_changed(settings.file, settings.wisp_home):
        yield Check("config", "warn", "It has changed since the Runtime started.", _RESTART)


def _check_runtime(client: Client, settings: config.Config | None) -> Iterator[Check]:
    health = status.health(client)
    # Health needs no token. This call does, so a wrong token fails here, before anything is reported as ok.
    login = client.call("GET", "/v1/auth/status")
    summary = f"{health['status']} (wisp {health['version']}, {health['kind']}) at {client.url}"
    if health["status"] == "booting":
        yield Check("runtime", "fail", summary, status.FIXES["booting"])
        return
    yield Check("runtime", "ok", summary)
    if health["version"] != __version__:
        yield Check("runtime", "warn", f"This command is version {__version__}.", _RESTART)
    if unwritable := status.storage_error(client):
        yield Check("home", "fail", unwritable, status.STORAGE_FIX)

    catalog = client.get_all("/v1/models", "models")
    state = status.health(client)["status"]  # read again, since listing the models probes the proxy
    no_proxy = not catalog.get("hasProxy", True)
    if state == "login_required" and not no_proxy:
        yield Check("login", "fail", catalog["stateReason"] or state, status.FIXES[state])
    else:
        detail = f"logged in ({login['method']})" if login["loggedIn"] else "none is needed"
        yield Check("login", "ok", detail)
    if state == "login_required" and no_proxy:
        yield Check("proxy", "fail", "none is configured", status.NO_PROXY_FIX)
    elif state == "proxy_failed":
        yield Check("proxy", "fail", catalog["stateReason"] or state, status.FIXES[state])
    elif state == "ready":
        yield Check("proxy", "ok", f"models in its catalog: {len(catalog['models'])}")
        yield from (Check("proxy", "warn", *warning) for warning in model_warnings(catalog))
    yield from _check_attestation(client.call("GET", "/v1/attestation"))

    found = client.call("POST", "/v1/doctor")
    if state == "ready" or found["proxyError"]:
        yield _check_model(found)
    if settings and settings.bash_sandbox == "off" and not found["sandboxError"]:
        fix = "Run `wisp config unset bashSandbox` and `wisp restart`."
        yield Check("sandbox", "warn", "off: allowing bash_run grants everything", fix)
    elif found["sandboxError"]:
        yield Check("sandbox", "warn", "There is none, so bash_run is not offered.", found["sandboxError"])
    else:
        yield Check("sandbox", "ok", "bash_run can be offered")
    yield from _check_connectors(client)
    if narrowed := describe_narrowed(client, client.call("GET", "/v1/permissions")["rules"]):
        yield Check("rules", "ok", narrowed)
    yield from (_check_missing(project) for project in found["missingProjects"])
    if settings:  # the Runtime is on this machine
        yield from _check_project(client, settings)


def _check_missing(project: dict[str, Any]) -> Check:
    root, rules, connectors = project["projectRoot"], project["rules"], project["connectors"]
    named = [f"the Rule {rule['tool']} {rule['decision']}" for rule in rules]
    named += [f"the Connector {name}" for name in connectors]
    commands = [["permissions", "set", tool, "default"] for tool in sorted({rule["tool"] for rule in rules})]
    commands += [["connectors", "disable", name] for name in connectors]
    fix = [f"If it was moved, `wisp projects move {shlex.quote(root)} NEW` takes them along. To remove them:"]
    fix += [shlex.join(["wisp", *words, "--project", root]) for words in commands]
    return Check("project", "warn", f"{root} has gone, but has {', '.join(named)}.", "\n".join(fix))


def _check_project(client: Client, settings: config.Config) -> Iterator[Check]:
    """The current folder, as a Project."""
    try:
        project = client.call("GET", "/v1/projects", projectRoot=os.getcwd())
    except (FileNotFoundError, ApiError):  # the folder has gone, or cannot be a Project
        return
    if project["unread"]:
        detail = f"Other agents would read these here, and Wisp does not: {', '.join(project['unread'])}"
        yield Check("project", "warn", detail, "Put what the agent needs into this folder's AGENTS.md.")
    # The caller's shell finds these, so the owner will expect the agent's to.
    seen = [*SYSTEM_FOLDERS, project["projectRoot"], *project["bashReadPaths"], *settings.bash_read_paths]
    found = {name: path for name in _TOOLCHAIN if (path := shutil.which(name))}
    hidden = [
        name
        for name, path in found.items()
        if not is_in(real_path(os.path.dirname(path)), map(real_path, seen))
    ]
    tools = client.call("GET", "/v1/permissions", projectRoot=project["projectRoot"])["tools"]
    has_shell = any(tool["name"] == "bash_run" and tool["decision"] == "allow" for tool in tools)
    if hidden and settings.bash_sandbox != "off" and has_shell:
        detail = f"The agent's shell cannot see your {', '.join(hidden)}."
        yield Check("project", "warn", detail, f"If it needs them: wisp projects expose {' '.join(hidden)}")
    if project["untrusted"]:
        paths = ", ".join(project["untrusted"]["paths"][:20])
        detail = f"Changed during a shell call, and not obeyed: {paths}"
        yield Check("project", "warn", detail, "Run `wisp projects trust`.")


def _check_attestation(gate: dict[str, Any]) -> Iterator[Check]:
    detail = ": ".join(filter(None, (gate["verdict"], gate["reason"])))
    if gate["verdict"] in ("unreachable", "rejected"):
        yield Check("attestation", "fail", detail, status.FIXES["attestation_failed"])
    elif gate["verdict"] in ("graced", "pending"):
        yield Check("attestation", "warn", detail, "See `wisp attestation --refresh`.")
    else:
        yield Check("attestation", "ok", detail)
    yield from (Check("attestation", "warn", text, "See `wisp attestation`.") for text in gate["warnings"])


def _check_model(found: dict[str, Any]) -> Check:
    if found["modelError"]:
        quoted = f"\nThe proxy said: {found['proxyError']}" if found["proxyError"] else ""
        fix = "Check proxyUrl, model and modelParams in `wisp config get`, and the account at the proxy."
        return Check("model", "fail", found["modelError"] + quoted, fix)
    if found["calledTool"]:
        return Check("model", "ok", f"{found['model']} answered, and called a tool")
    fix = "Choose a model that can call tools, and turn tool calling on in its server."
    return Check("model", "warn", f"{found['model']} answered, but called no tool", fix)


def _check_connectors(client: Client) -> Iterator[Check]:
    connectors = client.get_all("/v1/connectors", "connectors")["connectors"]
    if not connectors:
        yield Check("connectors", "ok", "none")
    for connector in connectors:
        name, path = connector["name"], f"/v1/connectors/{quote_segment(connector['name'])}"
        try:
            tools = client.get_all(f"{path}/tools", "tools")["tools"]
        except ApiError as error:
            quoted = client.call("GET", path)["stderr"].strip().splitlines()[-5:]
            fix = f"Repair its server, or `wisp connectors remove {name}` and add it again."
            yield Check("connectors", "fail", "\n".join([str(error), *quoted]), fix)
            continue
        if connector["projects"]:
            yield Check("connectors", "ok", f"{name}: {len(tools)} tools")
        else:
            fix = f"Run `wisp connectors enable {name} --project PATH`."
            yield Check("connectors", "warn", f"{name} works, but no Project has it.", fix)


def _check_service(settings: config.Config) -> Iterator[Check]:
    shim, unit = service.shim_path(settings.wisp_home), manager.Unit()
    has_unit = unit.starts(shim)
    if not (has_unit or shim.exists()):
        yield Check("service", "ok", NO_MANAGER or "not installed; `wisp install` sets it up")
        return
    try:
        version = subprocess.run([shim, "--version"], env={}, capture_output=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        version = b""
    if version.split()[-1:] != [__version__.encode()]:
        yield Check("service", "fail", f"{shim} does not start this version of Wisp.", _REINSTALL)
    elif not has_unit:
        yield Check("service", "ok", f"{shim} works, and there is no unit for this home")
    elif 1000 * unit.stop_seconds() <= settings.shutdown_drain_timeout_ms:
        yield Check(
            "service", "fail", f"{manager.NAME} would kill the Runtime before its drain ends.", _REINSTALL
        )
    elif not manager.is_enabled():
        fix = f"Run `{manager.ENABLE_NOW_COMMAND}`."
        yield Check("service", "warn", "written, but not enabled", fix)
    elif not manager.is_active():
        yield Check("service", "warn", "enabled, but not running", f"See `{manager.LOG_COMMAND}`.")
    elif manager.LINGER_COMMAND and not manager.lingers():
        yield Check("service", "warn", "It stops when you log out.", f"Run `{manager.LINGER_COMMAND}`.")
    else:
        yield Check("service", "ok", "enabled and running")
