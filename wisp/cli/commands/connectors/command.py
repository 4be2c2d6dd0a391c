"""`wisp connectors`."""

import os
import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from functools import partial

from wisp.cli.commands.connectors.importing import import_servers
from wisp.cli.commands.connectors.programs import absolute_if_path, search_path
from wisp.cli.connection import connect
from wisp.cli.exits import FAILED, USAGE, Exit
from wisp.cli.headers import add_headers, read_headers
from wisp.cli.options import Actions, add_operand, add_project, nonempty, project_root
from wisp.cli.terminal.login import follow_link, prompt
from wisp.cli.terminal.output import note, print_result, table
from wisp.client.api import quote_segment
from wisp.client.errors import ApiError
from wisp.system import paths
from wisp.text.jsontext import Json


def define_connectors(parser: ArgumentParser) -> None:
    actions = Actions(parser)
    actions.add("list", _list, "list the Connectors")
    add = actions.add("add", _add, "add an MCP server; `add telegram` alone signs in to Telegram")
    import_ = actions.add(
        "import", import_servers, "add the servers that Claude, Codex, Cursor or VS Code lists"
    )
    enable = actions.add("enable", partial(_set_projects, enabled=True), "offer its tools in a Project")
    disable = actions.add("disable", partial(_set_projects, enabled=False), "take it out of a Project")
    trust = actions.add(
        "trust", partial(_set_trusted, trusted=True), "keep its results from tainting a Session"
    )
    distrust = actions.add("distrust", partial(_set_trusted, trusted=False), "let its results taint again")
    show = actions.add("show", _show, "start the server, and show its tools or why it is down")
    remove = actions.add("remove", _remove, "stop the server, and delete its secrets and its allow Rules")
    login = actions.add("login", _login, "log in to an HTTP server that asks for OAuth")
    logout = actions.add("logout", _logout, "erase its login, and ask the issuer to revoke it")
    for action in (add, enable, disable, trust, distrust, show, remove, login, logout):
        add_operand(action, "name", "the Connector: up to 24 of a-z, 0-9 and -")
    serve = actions.add("serve", _serve, "be a built-in MCP server on stdio; the Runtime runs this itself")
    serve.add_argument("server", choices=("telegram",), help="which one")

    repeatable: Json = {"action": "append", "default": []}
    transport = add.add_mutually_exclusive_group()
    transport.add_argument("--stdio", metavar="CMD", help="the command that runs it, in quotes")
    transport.add_argument("--http", metavar="URL", help="its Streamable HTTP endpoint")
    add.add_argument(
        "--env", **repeatable, metavar="NAME[=VALUE]", help="a variable; NAME alone copies yours"
    )
    add.add_argument(
        "--cwd", type=project_root, metavar="DIR", help="the folder that it starts in (default /)"
    )
    add_headers(add)
    add.add_argument("--trusted", action="store_true", help="its results do not taint a Session")
    add_project(add, "enable it for this Project; repeatable", **repeatable)
    add_operand(import_, "file", "such as .mcp.json, ~/.claude.json or .vscode/mcp.json")
    import_.add_argument("--yes", action="store_true", help="do not ask before adding them")
    import_.add_argument("--input", **repeatable, metavar="ID=VALUE", help="the value of a ${input:ID}")
    add_project(import_, "enable them for this Project")
    for action in (enable, disable):
        add_project(action, "repeatable; default: the current folder", **repeatable)

    method = login.add_mutually_exclusive_group()
    method.add_argument(
        "--manual", action="store_true", help="use a browser elsewhere, and paste its address"
    )
    method.add_argument(
        "--client-credentials", action="store_true", help="use no browser; reads the secret from stdin"
    )
    login.add_argument(
        "--client-id", type=nonempty, metavar="ID", help="a registered id, or a metadata document's URL"
    )
    login.add_argument("--client-secret-stdin", action="store_true", help="read its secret from stdin")
    login.add_argument("--redirect-uri", metavar="URL", help="the client's redirect, on loopback")
    login.add_argument("--scope", action="append", help="ask for this, not the server's choice; repeatable")
    login.add_argument("--allow-private", action="store_true", help="its issuer is on a private network")


def _add(args: Namespace) -> None:
    if (args.env or args.cwd) and args.stdio is None:
        raise Exit(USAGE, f"{'--env' if args.env else '--cwd'} goes with --stdio")
    if args.cwd and not os.path.isdir(args.cwd):
        raise Exit(USAGE, f"{args.cwd} is not a folder")
    if (args.header or args.header_stdin) and args.http is None:
        raise Exit(USAGE, "--header and --header-stdin go with --http")
    if args.stdio is not None:
        fields = _stdio_fields(args.stdio, dict(map(_parse_env, args.env)))
        fields |= {"cwd": args.cwd} if args.cwd else {}
    elif args.http is not None:
        fields = {"url": args.http, "headers": read_headers(args)}
    elif args.name == "telegram":
        fields = _telegram_fields(args)
    else:
        raise Exit(USAGE, "say how to reach the server: --stdio CMD or --http URL")
    body = {"name": args.name, "projects": args.project, "trusted": args.trusted, **fields}
    connector = connect(args).call("POST", "/v1/connectors", body)
    print_result(args, connector, _table([connector]))
    if not args.project:
        note(f"Enable it in a Project's folder with `wisp connectors enable {args.name}`.")
    note(f"Its tools run only where a Rule allows them: see `wisp permissions allow-connector {args.name}`.")


def _stdio_fields(line: str, env: dict[str, str]) -> Json:
    """The Connector's `command`, `args` and `env`, resolved against this shell's folder and PATH.

    The Runtime cannot do that itself: it runs in another folder and, as a service, with another PATH.
    """
    try:
        words = [line] if os.path.isfile(line) else paths.split_command(line)  # a path with spaces in it
    except ValueError as error:
        raise Exit(USAGE, f"--stdio cannot be split into words: {str(error).lower()}") from None
    if not words:
        raise Exit(USAGE, "--stdio needs a command")
    command, *arguments = map(os.path.expanduser, words)
    env["PATH"] = search_path(env)
    if not (found := paths.find_program(command, env["PATH"])):
        if "=" in command:  # a shell would take it for a variable, whose value may be a secret
            raise Exit(USAGE, "--stdio starts with a program, and its variables go in --env")
        where = "does not exist or is not executable" if "/" in command else f"is not on PATH ({env['PATH']})"
        raise Exit(USAGE, f"{command} {where}")
    # Symbolic links are not resolved: a virtual environment's python is one, and would lose its packages.
    return {"command": os.path.abspath(found), "args": [*map(absolute_if_path, arguments)], "env": env}


def _parse_env(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not separator and name not in os.environ:
        # The message does not echo the text, which may be a secret typed without its name.
        raise Exit(USAGE, "--env takes NAME=VALUE, or the NAME of a variable that is set here")
    return name, value if separator else os.environ[name]


def _telegram_fields(args: Namespace) -> Json:
    from wisp.cli.terminal.telegram import sign_in

    # Check first what would make the Runtime reject the Connector, so that the user does not sign in in vain.
    if any(connector["name"] == args.name for connector in _get_connectors(args)["connectors"]):
        raise Exit(FAILED, "telegram is added already: remove it to sign in again")
    if missing := [root for root in args.project if not os.path.isdir(root)]:
        raise Exit(FAILED, f"{missing[0]} is not a folder")
    return sign_in()


def _serve(_: Namespace) -> None:
    from wisp.connectors.telegram import server

    server.main()


def _list(args: Namespace) -> None:
    page = _get_connectors(args)
    print_result(args, page, _table(page["connectors"]))
    for connector in page["connectors"]:
        name = connector["name"]
        if connector["error"]:
            note(f"{name} is down: {connector['error']}. See `wisp connectors show {name}`.")
        elif connector["loginRequired"]:
            note(f"{name} has refused its login for a request: run `wisp connectors login {name}`.")


def _show(args: Namespace) -> None:
    client, tools, failure = connect(args), [], None
    try:
        tools = client.get_all(f"{_path(args)}/tools", "tools")["tools"]
    except ApiError as error:
        failure = error
    connector = client.call("GET", _path(args))
    listed = table(
        (tool["name"], "read-only" if tool["readOnly"] else "", " ".join(tool["description"].split())[:80])
        for tool in tools
    )
    stderr = connector["stderr"].strip() and f"The end of its stderr:\n{connector['stderr'].strip()}"
    print_result(
        args, connector | {"tools": tools}, "\n\n".join(filter(None, [_table([connector]), listed, stderr]))
    )
    if failure:
        raise failure


def _set_projects(args: Namespace, *, enabled: bool) -> None:
    client, roots = connect(args), args.project or [project_root(".")]
    before = client.call("GET", _path(args))["projects"]
    after = before + roots if enabled else [root for root in before if root not in roots]
    connector = client.call("PATCH", _path(args), {"projects": after})
    print_result(args, connector, _table([connector]))
    if after == before:
        note(f"It was not enabled for {', '.join(roots)}.")


def _set_trusted(args: Namespace, *, trusted: bool) -> None:
    connector = connect(args).call("PATCH", _path(args), {"trusted": trusted})
    print_result(args, connector, _table([connector]))


def _remove(args: Namespace) -> None:
    connect(args).call("DELETE", _path(args))
    print_result(args, {"name": args.name, "deleted": True}, "")


def _login(args: Namespace) -> None:
    has_secret = args.client_secret_stdin or args.client_credentials
    if has_secret and not args.client_id:
        raise Exit(USAGE, "--client-secret-stdin and --client-credentials go with --client-id")
    client, path = connect(args), _path(args)
    client.call("GET", f"{path}/login")  # so that nobody types a secret for a Connector that cannot use it
    body: Json = {
        "manual": args.manual,
        "clientId": args.client_id,
        "clientSecret": has_secret and prompt("client secret", secret=True),
        "clientCredentials": args.client_credentials,
        "redirectUri": args.redirect_uri,
        "scopes": " ".join(args.scope or []).split(),
        "allowPrivate": args.allow_private,
    }
    status = client.call("POST", f"{path}/login", {name: value for name, value in body.items() if value})
    if "url" in status:
        command = f"wisp connectors login {args.name}"
        follow_link(client, status["url"], args.manual, command, f"{path}/login", f"{path}/login/complete")
        status = client.call("GET", f"{path}/login")
    client.call("GET", f"{path}/tools", limit=1)  # fails if the server does not take the new token
    print_result(args, status, f"logged in at {status['issuer']}")
    if status["scopes"]:
        note(f"Scopes asked for: {' '.join(status['scopes'])}")


def _logout(args: Namespace) -> None:
    print_result(args, connect(args).call("DELETE", f"{_path(args)}/login"), "logged out")


def _get_connectors(args: Namespace) -> Json:
    return connect(args).get_all("/v1/connectors", "connectors")


def _path(args: Namespace) -> str:
    return f"/v1/connectors/{quote_segment(args.name)}"


def _table(connectors: list[Json]) -> str:
    return table(map(_row, connectors))


def _row(connector: Json) -> Sequence[str]:
    target = connector.get("url") or shlex.join([connector["command"], *connector["args"]])
    projects = ", ".join(connector["projects"]) or "no Project"
    return (
        connector["name"],
        connector["status"],
        target,
        projects,
        "trusted" if connector["trusted"] else "",
    )
