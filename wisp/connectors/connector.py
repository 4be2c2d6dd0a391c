"""A Connector's definition: its name, how its server is reached, and the Projects that may use it."""

import os
import re
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from wisp.failures import invalid
from wisp.http.connection import Origin
from wisp.http.headers import HEADER_NAME, HEADER_VALUE
from wisp.records.moves import Move, is_under
from wisp.text.jsontext import Json

_NAME = re.compile(r"[a-z0-9-]{1,24}")

# Wisp sets these itself, and another value would break the exchange.
_OWN_HEADERS = re.compile(
    r"accept|accept-encoding|connection|content-(length|type)|last-event-id|transfer-encoding|upgrade"
    r"|mcp-(method|name|param-.*|protocol-version|session-id)",
    re.IGNORECASE,
)


@dataclass(frozen=True, repr=False)
class Program:
    """A server that is Wisp's child, and talks over stdio."""

    command: str
    args: list[str]
    env: dict[str, str]
    cwd: str

    def paths(self) -> list[str]:
        """Each word of the command as a path, whether or not it is meant as one."""
        words = [self.command, *self.args, *(word.partition("=")[2] for word in self.args)]
        if not os.path.dirname(self.command):
            folders = os.get_exec_path(self.env if "PATH" in self.env else None)
            words += [os.path.join(folder, self.command) for folder in folders]
        # Python imports from these folders as it does from a script's, so each is named by a script in it.
        imported = self.env["PYTHONPATH"].split(os.pathsep) if self.env.get("PYTHONPATH") else []
        if {"-m", "-c"} & {*self.args} and any(os.path.basename(word).startswith("python") for word in words):
            imported.append(self.cwd)
        words += [os.path.join(folder, "__main__.py") for folder in imported]
        return [os.path.normpath(os.path.join(self.cwd, word)) for word in words if word]


@dataclass(frozen=True, repr=False)
class Endpoint:
    """A server that speaks Streamable HTTP."""

    url: str
    headers: dict[str, str]


@dataclass(frozen=True, repr=False)
class Connector:
    name: str
    target: Program | Endpoint
    projects: list[str]
    trusted: bool = False  # its results do not taint a Session
    login: Json | None = None  # auth.py's, kept here so that one write removes it with the Connector

    @classmethod
    def from_json(cls, fields: Json) -> "Connector":
        """Raises Refusal for a definition that cannot work, without quoting a value, which may be secret."""
        if not _NAME.fullmatch(fields["name"]):
            raise invalid(f"name must match {_NAME.pattern}")
        if ("command" in fields) == ("url" in fields):
            raise invalid("exactly one of command and url is required")
        target = _program(fields) if "command" in fields else _endpoint(fields)
        return cls(
            fields["name"],
            target,
            fields.get("projects", []),
            fields.get("trusted", False),
            login=fields.get("login"),
        )

    @property
    def url(self) -> str | None:
        return self.target.url if isinstance(self.target, Endpoint) else None

    @property
    def origin(self) -> Origin | None:
        return Origin.of(self.target.url) if isinstance(self.target, Endpoint) else None

    def after(self, move: Move) -> "Connector":
        """If one of its Projects moves, so do the paths in that folder by which its program is started."""
        if not any(is_under(root, move.old) for root in self.projects):
            return self
        target = self.target
        if isinstance(target, Program):
            args = list(map(move.apply, target.args))
            target = replace(
                target, command=move.apply(target.command), args=args, cwd=move.apply(target.cwd)
            )
        return replace(self, target=target, projects=list(dict.fromkeys(map(move.apply, self.projects))))

    def to_json(self) -> Json:
        """For connectors.json, with the secrets. The API answers with `view`."""
        secrets = vars(self.target) | ({"login": self.login} if self.login else {})
        return {"name": self.name, **secrets, "projects": self.projects, "trusted": self.trusted}

    def view(self) -> Json:
        match self.target:
            case Program(command, args, env, cwd):
                how = {"transport": "stdio", "command": command, "args": args, "envNames": sorted(env)}
                how["cwd"] = cwd
            case Endpoint(url, headers):
                how = {"transport": "http", "url": url, "headerNames": sorted(headers)}
        return {"name": self.name, **how, "projects": self.projects, "trusted": self.trusted}


def _program(fields: Json) -> Program:
    program = Program(
        fields["command"],
        fields.get("args", []),
        fields.get("env", {}),
        fields.get("cwd", os.path.abspath("/")),
    )
    if "headers" in fields:
        raise invalid("headers goes with url, not with command")
    if not program.command or (os.path.dirname(program.command) and not os.path.isabs(program.command)):
        raise invalid("command must be an absolute path, or the name of a program on PATH")
    if not os.path.isabs(program.cwd) or "\0" in program.cwd:
        raise invalid("cwd must be an absolute path")
    given = {"command": [program.command], "args": program.args, "env": program.env.values()}
    for field, texts in given.items():
        if any("\0" in text for text in texts):
            raise invalid(f"{field} cannot hold a NUL character")
    if not all(re.fullmatch(r"[^=\s\0]+", name) for name in program.env):
        raise invalid("env has a name that no variable can have")
    return program


def _endpoint(fields: Json) -> Endpoint:
    if stray := fields.keys() & {"args", "env", "cwd"}:
        raise invalid(f"{min(stray)} goes with command, not with url")
    url = fields["url"].strip()
    try:
        Origin.of(url)
    except ValueError:
        raise invalid("url must be an http or https URL") from None
    if not re.fullmatch(r"[!-~]+", url):
        raise invalid("url must have its spaces and non-ASCII characters encoded")
    if "@" in urlsplit(url).netloc:
        raise invalid("url cannot hold a user name or password: put credentials in headers")
    headers = {name: value.strip() for name, value in fields.get("headers", {}).items()}
    for name, value in headers.items():
        if not HEADER_NAME.fullmatch(name):
            raise invalid("headers has a name that HTTP does not allow")
        if _OWN_HEADERS.fullmatch(name):
            raise invalid(f"headers cannot set {name[:64]}, which Wisp fills in")
        if not HEADER_VALUE.fullmatch(value):
            raise invalid("headers has a value that is not one line of ASCII")
    return Endpoint(url, headers)
