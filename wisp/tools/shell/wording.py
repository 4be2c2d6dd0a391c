"""What the model is told about the shell: what it sees, and what the owner can do when that is too little."""

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from wisp import home
from wisp.project.folder import Folder
from wisp.records.hosts import Host
from wisp.records.rules import ProjectSettings
from wisp.text.jsontext import dumps
from wisp.tools.shell import git
from wisp.tools.shell.egress import Reason
from wisp.tools.shell.network import LOOPBACK, forwarded, proxy_port

NO_REPOSITORY = "fatal: not a git repository"

_MAX_PATH_LIST_BYTES = 110
_MAX_LISTED_HOSTS = 5
# As bash, sh and env say it. A name is plain, since the owner will paste it, and cannot pass for an option.
_NAME = r"([\w./][\w./+@-]{0,200})"
_NOT_FOUND = (
    rf"(?m)\d: {_NAME}: (?:command not found|not found|cannot execute: required file not found)$"
    rf"|^\S{{0,20}}env: .{_NAME}.: No such file|\d: {_NAME}: \S{{1,200}}: bad interpreter"
)
_NO_SUCH_PATH = rf"(?m)^bash: line \d+: {_NAME}: No such file or directory$"
_SEARCH = r"\b(?:[ef]?grep|rg|ag|ack)\b"
_GIT_CONFIG_REFUSED = (
    r"could not (?:write|lock) config file|\.git/(?:config|hooks).{0,200}(?:busy|[Rr]ead-only)"
)
# As curl, git, Node, Go, wget, ssh and Python's urllib3 say that they could not get through.
_HOST = r"(?P<name>[\w.-]{1,253})"
_NO_WAY = (
    rf"(?:Could not resolve host(?:name|:)|getaddrinfo (?:EAI_AGAIN|ENOTFOUND)|dial tcp: lookup) {_HOST}",
    rf"(?:unable to resolve host address|Failed to resolve) .{_HOST}",
    rf"(?:Failed to connect to|connect E(?:CONNREFUSED|NETUNREACH)) {_HOST}(?: port |:)(?P<port>\d+)",
    rf"ConnectionPool\(host='{_HOST}', port=(?P<port>\d+)\): Max retries",
)
_NO_LOOKUP = "Temporary failure in name resolution"  # all that pip says


def describe(settings: ProjectSettings, *, sandboxed: bool) -> str:
    text = (
        "Run a bash command in the Project's folder, and get its stdout and stderr. Each call is a new shell "
        "with no stdin, and what it leaves running is ended. Long output is cut, and saved to a file. "
    )
    if not sandboxed:
        return text + "There is no sandbox: it acts as the owner."
    text += (
        "It can read the Project but not change it"
        if settings.bash_read_only
        else "It can change the Project"
    )
    if settings.bash_repository:
        text += ", and read its git history" if settings.bash_read_only else " and commit"
    text += ". /tmp lasts until your final answer, and only this tool sees it. "
    text += f"Otherwise it can read only system programs, skills{_list_paths(settings)}. "
    return text + _describe_network(settings)


def _describe_network(settings: ProjectSettings) -> str:
    if settings.bash_network:
        return "It has the network."
    if not (hosts := [*map(str, (*settings.bash_hosts, *settings.bash_package_hosts))]):
        return "There is no network."
    more = f" and {len(hosts) - _MAX_LISTED_HOSTS} more" if hosts[_MAX_LISTED_HOSTS:] else ""
    return f"Its network reaches only {', '.join(hosts[:_MAX_LISTED_HOSTS])}{more}."


def _list_paths(settings: ProjectSettings) -> str:
    listed, paths = "", [*dict.fromkeys(settings.bash_read_paths)]
    while paths and len(dumps(longer := f"{listed}, {paths[0]}").encode()) <= _MAX_PATH_LIST_BYTES:
        listed, paths = longer, paths[1:]
    return listed + (f" and {len(paths)} more paths" if paths else "")


def missing_program(output: str, status: int | None, root: str, wisp_home: str) -> str | None:
    # `cd` and redirections say "No such file" too, but only a missing program gives status 127.
    found = re.search(_NOT_FOUND, output) or (status == 127 and re.search(_NO_SUCH_PATH, output))
    if not found:
        return None
    name = "".join(found.groups(""))
    program = os.path.normpath(os.path.join(root, name)) if "/" in name else name
    command = _command(wisp_home, "expose", program, "--project", root)
    return f"{name} may be installed outside the sandbox. If so, the owner can run {command}."


def missing_repository(settings: ProjectSettings, root: str, wisp_home: str) -> str | None:
    """Blocks. For an output that has NO_REPOSITORY in it."""
    tree = git.find_work_tree(Path(root))
    if not tree or tree.repository.is_relative_to(root) or str(tree.repository) == settings.bash_repository:
        return None
    if not str(tree.repository).isprintable():
        return None
    command = _command(wisp_home, "set", root, "--repository", str(tree.repository))
    return f"The repository is outside the sandbox. Do not `git init`: the owner can run {command}."


def hidden_files(
    folder: Folder, secrets: Sequence[str], command: str, output: str, failed: bool
) -> list[str]:
    """Blocks. Programs pass over a mask in silence or fail without naming it, so those cases are told too."""
    text = f"{command}\n{output}"
    named = [path for path in secrets if os.path.basename(path) in text]
    named = [path for path in named if "/" in path and path in text] or named
    return folder.hidden_notes(named or (secrets if failed or re.search(_SEARCH, command) else []))


def git_config(output: str) -> str | None:
    if not re.search(_GIT_CONFIG_REFUSED, output):
        return None
    return (
        "Git's config and hooks are read-only here, since they run code outside the sandbox, so that change "
        "was not made. Use `git -c NAME=VALUE` for one command, or ask the owner to make it."
    )


def no_connection(host: Host, reason: Reason, root: str, wisp_home: str) -> str:
    name = str(host.shortened())
    allow = _command(wisp_home, "set", root, "--allow-host", name)
    package = _command(wisp_home, "set", root, "--package-host", name)
    match reason:
        case Reason.NOT_NAMED:
            return (
                f"The sandbox does not reach {name}. Do not try another way: the owner can run {package} if "
                f"it is a package registry, or else {allow}."
            )
        case Reason.TAINTED:
            return (
                f"The package host {name} is closed, since this Session has been shown untrusted text. It is "
                f"open to a new Session, or the owner can run {allow}."
            )
        case Reason.NOT_PUBLIC:
            return f"{name} has no public address, so no wildcard opens it. The owner can run {allow}."
        case Reason.UNREACHABLE:
            return f"{name} is allowed, but Wisp could not connect to it."


def missing_network(
    output: str, command: str, settings: ProjectSettings, root: str, wisp_home: str
) -> str | None:
    """For a connection that never came to the proxy, so that only the output tells of it."""
    if not (host := _unreached_host(output, command)):
        if _NO_LOOKUP not in output:
            return None
        allow = _command(wisp_home, "set", root, "--allow-host", "HOST")
        preset = _wisp(wisp_home, "permissions", "preset", "coding", "--project", root)
        return f"The sandbox reaches only named hosts. The owner can run {allow}, or for pip {preset}."
    if host.name not in LOOPBACK:
        if any(entry.covers(host) for entry in (*settings.bash_hosts, *settings.bash_package_hosts)):
            return f"{host.shortened()} is reached only through the HTTP proxy that $HTTPS_PROXY names."
        return no_connection(host, Reason.NOT_NAMED, root, wisp_home)
    if host.port in forwarded(settings) or host.port == proxy_port(settings):
        return None
    allow = _command(wisp_home, "set", root, "--allow-host", str(host))
    return f"This call has its own localhost. If {host} is a server outside it, the owner can run {allow}."


def _unreached_host(output: str, command: str) -> Host | None:
    for found in filter(None, (re.search(pattern, output) for pattern in _NO_WAY)):
        # A failed lookup names no port, but a URL nearby may.
        in_url = re.search(rf"[/@]{re.escape(found['name'])}:(\d+)", f"{command} {output}")
        port = found.groupdict().get("port") or (in_url[1] if in_url else 443)
        with suppress(ValueError):
            return Host.parse(f"{found['name']}:{port}")
    return None


def preset_needs_sandbox(root: str, wisp_home: str) -> str:
    remove = _wisp(wisp_home, "permissions", "preset", "coding", "--remove", "--project", root)
    return (
        "The command did not run. The coding preset allows only a sandboxed shell, and bashSandbox is off. "
        f"The owner can turn it back on, or run {remove} and then allow bash_run."
    )


def untrusted(paths: list[str], root: str, wisp_home: str) -> str:
    names = repr(paths[0][:100]) + (f" and {len(paths) - 1} more" if paths[1:] else "")
    return f"The change to {names} is not obeyed until the owner runs {_command(wisp_home, 'trust', root)}."


def _command(wisp_home: str, *words: str) -> str:
    return _wisp(wisp_home, "projects", *words)


def _wisp(wisp_home: str, *words: str) -> str:
    elsewhere = () if wisp_home == os.path.expanduser(home.DEFAULT) else ("--home", wisp_home)
    return f"`{shlex.join(['wisp', *words, *elsewhere])}`"
