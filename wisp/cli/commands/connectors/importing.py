"""`wisp connectors import`: turns another program's list of servers into Connectors, once a person agrees."""

import os
import re
import shlex
import sys
import unicodedata
from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass, field
from getpass import getpass

from wisp.cli.commands.connectors import server_list
from wisp.cli.commands.connectors.programs import absolute_if_path, search_path
from wisp.cli.commands.connectors.server_list import Entry, ServerList
from wisp.cli.connection import connect
from wisp.cli.exits import FAILED, USAGE, Exit
from wisp.cli.options import project_root
from wisp.cli.terminal.output import note, print_result, screen_width
from wisp.cli.terminal.redaction import mask, mask_arguments
from wisp.client.api import Client
from wisp.client.errors import ApiError
from wisp.system.paths import find_program, split_command
from wisp.system.terminal import Terminal
from wisp.text.jsontext import Json
from wisp.text.review import wrap

_MAX_NAME = 24
_TYPES = (None, "stdio", "local", "http", "streamable-http", "streamableHttp")
_USED_KEYS = {
    *("type", "command", "args", "cwd", "env", "envFile", "url", "headers", "disabled", "enabled"),
    *("env_vars", "env_http_headers", "bearer_token_env_var"),  # Codex's, which name variables
}
_OWN_HEADERS = ("accept", "accept-encoding", "connection", "content-type", "mcp-protocol-version")
_VARIABLE = re.compile(r"\$\{([^}]{0,4096})\}")


class Skipped(Exception):
    """One server cannot be imported. The text says why, and what to do."""


@dataclass
class Plan:
    """What would become of one entry."""

    source: str
    name: str
    body: Json = field(default_factory=dict)  # for the API, with the secrets
    shown: list[str] = field(default_factory=list)  # for the person, without them
    skipped: str = ""


def import_servers(args: Namespace) -> int:
    if not all("=" in each for each in args.input):
        raise Exit(USAGE, "--input takes ID=VALUE")
    if args.project and not os.path.isdir(args.project):
        raise Exit(USAGE, f"{args.project} is not a folder")
    servers = server_list.read(os.path.expanduser(args.file), args.project or project_root("."))
    client = connect(args)
    existing = {each["name"] for each in client.get_all("/v1/connectors", "connectors")["connectors"]}
    plans = _plan(servers, existing, dict(each.split("=", 1) for each in args.input))
    for plan in plans:
        _show(plan)
    wanted = [plan for plan in plans if not plan.skipped]
    if wanted and not args.yes:
        _confirm()
    for plan in wanted:
        try:
            projects = [args.project] if args.project else []
            client.call("POST", "/v1/connectors", {"name": plan.name, "projects": projects, **plan.body})
        except ApiError as error:
            plan.skipped = f"the Runtime refused it: {error}"
            _show(plan)
    added = [plan for plan in wanted if not plan.skipped]
    report = {
        "added": [{"name": plan.name, "source": plan.source} for plan in added],
        "skipped": [{"source": plan.source, "reason": plan.skipped} for plan in plans if plan.skipped],
    }
    print_result(args, report, f"Added {', '.join(plan.name for plan in added) or 'nothing'}.")
    if added:
        _advise(client, [plan.name for plan in added], args.project)
    return FAILED if added != wanted else 0


def _plan(servers: ServerList, existing: set[str], answers: dict[str, str]) -> list[Plan]:
    plans = []
    reserved, taken = {entry.name for entry in servers.entries}, set[str]()
    for entry in servers.entries:
        # Names depend on the file alone, so importing it again finds each Connector and adds no copy.
        name = "" if entry.skipped else _free_name(entry.name, taken | (reserved - {entry.name}))
        taken.add(name)
        try:
            if entry.skipped or name in existing:
                raise Skipped(entry.skipped or f"the Connector {name} exists: remove it, or rename this one")
            plans.append(Plan(entry.name, name, *_Converter(entry, servers, answers).convert()))
        except Skipped as why:
            plans.append(Plan(entry.name, name, skipped=str(why)))
    return plans


def _free_name(source: str, taken: set[str]) -> str:
    plain = unicodedata.normalize("NFKD", source).encode("ascii", "ignore").decode().lower()
    stem = re.sub("[^a-z0-9-]+", "-", plain).strip("-") or "server"
    suffixes = ["", *(f"-{number}" for number in range(2, len(taken) + 3))]
    names = (stem[: _MAX_NAME - len(suffix)].rstrip("-") + suffix for suffix in suffixes)
    return next(name for name in names if name not in taken)


class _Converter:
    """Makes one entry into a Connector's fields, and into lines that describe it."""

    def __init__(self, entry: Entry, servers: ServerList, answers: dict[str, str]) -> None:
        self._name, self._fields = entry.name, entry.fields
        self._servers = servers
        self._answers = answers  # shared, so that an input is asked for once
        self._read: set[str] = set()  # the variables of this shell that it takes

    def convert(self) -> tuple[Json, list[str]]:
        fields = self._fields
        looks_like_sse = not fields["type"] and re.search(r"/sse/?(\?|$)", fields["url"] or "")
        if fields["type"] == "sse" or looks_like_sse:
            raise Skipped('it uses HTTP+SSE: give its Streamable HTTP url (often /mcp), with "type": "http"')
        if fields["type"] not in _TYPES or not (fields["command"] or fields["url"]):
            raise Skipped("Wisp takes a command (stdio) or a url (http), and its type is neither")
        if fields.get("sandboxEnabled"):
            raise Skipped("Wisp would run it with no sandbox: remove sandboxEnabled to accept that")
        if fields.get("headersHelper") or fields.get("http_headers_helper"):
            raise Skipped("Wisp runs no headersHelper: put the values in headers")
        body, lines = self._program() if fields["command"] else self._endpoint()
        for label, names in {
            "env": body.get("env", {}).keys() - {"PATH"} | fields["env"].keys() & {"PATH"},
            "headers": body.get("headers"),
            "copied from your environment": self._read,
            "not set, so left out": set(fields["env_vars"]) - body.get("env", {}).keys(),
            "ignored": fields.keys() - _USED_KEYS,
        }.items():
            lines += [f"{label}: {', '.join(sorted(names))}"] if names else []
        return body, lines

    def _endpoint(self) -> tuple[Json, list[str]]:
        written = self._fields["url"].strip()
        if not re.match("https?://", url := self._expand(written), re.IGNORECASE):
            raise Skipped("its url must start with https:// or http://")
        headers = {
            name: self._expand(value)
            for name, value in self._fields["headers"].items()
            if value is not None and name.lower() not in _OWN_HEADERS
        }
        for name, variable in self._fields["env_http_headers"].items():
            if variable:
                headers[name] = self._from_environment(variable)
        if variable := self._fields["bearer_token_env_var"]:
            headers = {name: value for name, value in headers.items() if name.lower() != "authorization"}
            headers["Authorization"] = f"Bearer {self._from_environment(variable)}"
        shown = mask(self._expand(written, private=False))
        return {"url": url, "headers": headers}, [shown, *_exposure([url], [shown])]

    def _program(self) -> tuple[Json, list[str]]:
        fields, workspace = self._fields, self._servers.workspace
        passed_on = {name: self._from_environment(name) for name in fields["env_vars"] if name in os.environ}
        env = passed_on | self._env_file() | {k: v and self._expand(v) for k, v in fields["env"].items()}
        env = {name: value for name, value in env.items() if value is not None}
        env["PATH"] = search_path(env)
        cwd = self._path(fields["cwd"]) if fields["cwd"] else None
        if cwd and not os.path.isdir(cwd):
            raise Skipped(f"its cwd, {fields['cwd']}, is not a folder")

        def find(word: str) -> str | None:
            word = os.path.expanduser(self._expand(word))
            return find_program(
                os.path.join(cwd or workspace, word) if os.path.dirname(word) else word, env["PATH"]
            )

        def argument(word: str, private: bool) -> str:
            word = os.path.expanduser(self._expand(word, private=private, own=env))
            return word if cwd else absolute_if_path(word, workspace)

        command, words = fields["command"], fields["args"]
        if not find(command) and command.strip():  # Cursor takes a whole command line here
            with suppress(ValueError):
                command, *words = split_command(command) + words
        if not (found := find(command)):
            raise Skipped(f"{mask(command)} was not found: install it, or give its full path")
        body: Json = {
            "command": os.path.abspath(found),
            "args": [argument(w, True) for w in words],
            "env": env,
        }
        shown = mask_arguments([argument(word, False) for word in words])
        lines = [shlex.join([body["command"], *shown]), *_exposure(body["args"], shown)]
        if cwd:
            body["cwd"] = cwd
            lines.append(f"starts in {cwd}, and may load code from there")
        return body, lines

    def _env_file(self) -> dict[str, str]:
        if not (written := self._fields["envFile"]):
            return {}
        try:
            return server_list.parse_env(server_list.read_text(self._path(written)))
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise Skipped(f"its envFile, {written}, cannot be read: {cause}") from None

    def _path(self, written: str) -> str:
        return os.path.abspath(
            os.path.join(self._servers.workspace, os.path.expanduser(self._expand(written)))
        )

    def _expand(self, text: str, *, private: bool = True, own: Json | None = None) -> str:
        """Fill in the variables. Without `private`, those that may hold a secret are left as written."""
        workspace = self._servers.workspace
        public = {
            **dict.fromkeys(("workspaceFolder", "workspaceRoot", "cwd", "CLAUDE_PLUGIN_ROOT"), workspace),
            "CLAUDE_PROJECT_DIR": self._servers.project,
            **dict.fromkeys(("pathSeparator", "/"), os.sep),
            "workspaceFolderBasename": os.path.basename(workspace),
            "userHome": os.path.expanduser("~"),
        }

        def value(found: re.Match[str]) -> str:
            if (name := found[1].partition(":-")[0]) in public:
                return public[name]
            # mcp-remote and shells fill in an argument's `${NAME}` themselves, from the entry's own `env`.
            is_own = found[1] in (own or ()) and found[0] not in (self._fields["env"].get(name) or found[0])
            return self._private_value(found[1]) if private and not is_own else found[0]

        return _VARIABLE.sub(value, text) if self._servers.has_variables else text

    def _private_value(self, variable: str) -> str:
        if variable.startswith("input:"):
            return self._input(variable.removeprefix("input:"))
        name, has_default, default = variable.removeprefix("env:").partition(":-")
        if ":" in name or "${" in default:
            raise Skipped(f"Wisp cannot fill in ${{{name}}}: write its value in the file")
        if has_default and not os.environ.get(name):
            return default
        return self._from_environment(name)

    def _from_environment(self, name: str) -> str:
        if name not in os.environ:
            raise Skipped(f"the variable {name} is not set: export it, and import again")
        self._read.add(name)
        return os.environ[name]

    def _input(self, id: str) -> str:
        if id not in self._answers:
            declared = self._servers.inputs.get(id, {})
            typed = _ask_input(self._name, id, declared) if sys.stdin.isatty() else ""
            if not isinstance(answer := typed or declared.get("default"), str):
                raise Skipped(
                    f"the input {id} has no value: type it at a terminal, or pass --input {id}=VALUE"
                )
            self._answers[id] = answer
        return self._answers[id]


def _exposure(stored: list[str], shown: list[str]) -> list[str]:
    return ["`wisp connectors list` will show this line unmasked"] if stored != shown else []


def _print(line: str, margin: str = "") -> None:
    """The file may be a stranger's, so its text can neither hide characters nor start a row of its own."""
    note("\n".join(wrap(line, screen_width(), margin)))


def _show(plan: Plan) -> None:
    if plan.skipped:
        _print(f"skip {plan.source}")
    else:
        renamed = "" if plan.name == plan.source else f", renamed from {plan.source}"
        _print(f"add {plan.name}{renamed}")
    for line in [plan.skipped] if plan.skipped else plan.shown:
        _print(line, "  | ")


def _ask_input(server: str, id: str, declared: Json) -> str:
    _print(f"{server} needs the input {id}. Enter alone takes its default, or skips the server.")
    options = declared["options"] if isinstance(declared.get("options"), list) else []
    values = [str(each.get("value") if isinstance(each, dict) else each) for each in options]
    for line in filter(None, [declared.get("description"), values and f"one of: {', '.join(values)}"]):
        _print(str(line), "  | ")
    try:
        return getpass("Value (not shown): ", sys.stderr).strip()  # many files do not mark their passwords
    except EOFError:
        return ""


def _confirm() -> None:
    if not (sys.stdin.isatty() and (terminal := Terminal.find())):
        raise Exit(USAGE, "nothing was added: there is no terminal to ask on, so pass --yes")
    if not terminal.agrees("A command runs as you, with no sandbox. Add these?"):
        raise Exit(FAILED, "nothing was added")


def _advise(client: Client, names: list[str], project: str | None) -> None:
    if not project:
        note("Enable each in a Project's folder with `wisp connectors enable NAME`.")
    note("No Rule was written: see `wisp permissions allow-connector NAME`.")
    for rule in client.call("GET", "/v1/permissions")["rules"]:
        tool, prefixes = rule["tool"], tuple(f"mcp__{name}__" for name in names)
        is_wider = tool.endswith("*") and any(prefix.startswith(tool[:-1]) for prefix in prefixes)
        if rule["decision"] == "allow" and (is_wider or tool.startswith(prefixes)):
            note(f"An earlier Rule allows {tool}, which covers tools that were just added.")
