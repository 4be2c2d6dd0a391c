"""`wisp connectors`."""

import os
import shlex
import shutil
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from functools import partial
from typing import Any

from wisp.cli.client import Client, Refused, segment
from wisp.cli.options import Actions, add_operand, add_project, project
from wisp.cli.output import FAILED, USAGE, Exit, answer, note, table

Fields = dict[str, Any]

_MAX_HEADER_BYTES = 65536


def define_connectors(parser: ArgumentParser) -> None:
    actions = Actions(parser)
    actions.add("list", _list, "list the Connectors")
    add = actions.add("add", _add, "add an MCP server; `add telegram` alone signs in to Telegram")
    enable = actions.add("enable", partial(_set_projects, enabled=True), "offer its tools in a Project")
    disable = actions.add("disable", partial(_set_projects, enabled=False), "take it out of a Project")
    show = actions.add("show", _show, "start the server, and show its tools or why it is down")
    remove = actions.add("remove", _remove, "stop the server, and delete its secrets and its allow Rules")
    for action in (add, enable, disable, show, remove):
        add_operand(action, "name", "the Connector: up to 24 of a-z, 0-9 and -")

    many: Fields = {"action": "append", "default": []}
    how = add.add_mutually_exclusive_group()
    how.add_argument("--stdio", metavar="CMD", help="the command that runs it, in quotes")
    how.add_argument("--http", metavar="URL", help="its Streamable HTTP endpoint")
    add.add_argument("--env", **many, metavar="NAME[=VALUE]", help="a variable; NAME alone copies yours")
    add.add_argument("--header", **many, metavar="'NAME: VALUE'", help="an HTTP header")
    add.add_argument("--header-stdin", action="store_true", help="read headers from stdin, one a line")
    add_project(add, "enable it for this Project; repeatable", **many)
    for action in (enable, disable):
        add_project(action, "repeatable; default: the current folder", **many)


def _add(args: Namespace) -> None:
    if args.env and args.stdio is None:
        raise Exit(USAGE, "--env goes with --stdio")
    if (args.header or args.header_stdin) and args.http is None:
        raise Exit(USAGE, "--header and --header-stdin go with --http")
    if args.stdio is not None:
        fields = _program(args.stdio, dict(map(_variable, args.env)))
    elif args.http is not None:
        fields = {"url": args.http, "headers": dict(map(_header, args.header + _header_lines(args)))}
    elif args.name == "telegram":
        fields = _telegram(args)
    else:
        raise Exit(USAGE, "say how to reach the server: --stdio CMD or --http URL")
    body = {"name": args.name, "projects": args.project, **fields}
    view = Client(args).call("POST", "/v1/connectors", body)
    answer(args, view, _rows([view]))
    if not args.project:
        note(f"Enable it in a Project's folder with `wisp connectors enable {args.name}`.")
    note(f"Its tools run only where a Rule allows them: see `wisp permissions allow-connector {args.name}`.")


def _program(line: str, env: dict[str, str]) -> Fields:
    """The command as it would run here. The Runtime has another folder, and as a service another PATH."""
    try:
        words = [line] if os.path.isfile(line) else shlex.split(line)  # a path with spaces in it
    except ValueError as error:
        raise Exit(USAGE, f"--stdio cannot be split into words: {str(error).lower()}") from None
    if not words:
        raise Exit(USAGE, "--stdio needs a command")
    command, *arguments = map(os.path.expanduser, words)
    env["PATH"] = os.pathsep.join(filter(os.path.isabs, os.get_exec_path(os.environ | env)))
    if not (found := shutil.which(command, path=env["PATH"])):
        if "=" in command:  # a shell would take it for a variable, whose value may be a secret
            raise Exit(USAGE, "--stdio starts with a program, and its variables go in --env")
        where = "does not exist or is not executable" if "/" in command else f"is not on PATH ({env['PATH']})"
        raise Exit(USAGE, f"{command} {where}")
    # Links are kept: a virtual environment's python is one, and is another program once resolved.
    return {"command": os.path.abspath(found), "args": [*map(_anchored, arguments)], "env": env}


def _anchored(word: str) -> str:
    # A bare word such as `run` is left alone, even if a file here happens to have that name.
    is_path = ("/" in word or "." in word) and os.path.exists(word)
    return os.path.abspath(word) if is_path and not os.path.isabs(word) else word


def _variable(text: str) -> tuple[str, str]:
    name, given, value = text.partition("=")
    if not given and name not in os.environ:  # it may be a secret typed without its name, so it is not shown
        raise Exit(USAGE, "--env takes NAME=VALUE, or the NAME of a variable that is set here")
    return name, value if given else os.environ[name]


def _header(text: str) -> tuple[str, str]:
    name, given, value = text.partition(":")
    if not given:
        raise Exit(USAGE, "a header must look like 'Authorization: Bearer TOKEN'")
    return name.strip(), value


def _header_lines(args: Namespace) -> list[str]:
    if not args.header_stdin:
        return []
    data = sys.stdin.buffer.read(_MAX_HEADER_BYTES + 1)
    if len(data) > _MAX_HEADER_BYTES:
        raise Exit(USAGE, f"--header-stdin takes at most {_MAX_HEADER_BYTES} bytes")
    try:
        lines = [line for line in data.decode("utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError:
        raise Exit(USAGE, "the headers on stdin are not UTF-8") from None
    if not lines:
        raise Exit(USAGE, "--header-stdin found no header on stdin")
    return lines


def _telegram(args: Namespace) -> Fields:
    from wisp.cli.telegram import sign_in

    # Whatever would make the Runtime refuse is found first, or the sign-in would be for nothing.
    if any(view["name"] == args.name for view in _all(args)["connectors"]):
        raise Exit(FAILED, "telegram is added already: remove it to sign in again")
    if missing := [root for root in args.project if not os.path.isdir(root)]:
        raise Exit(FAILED, f"{missing[0]} is not a folder")
    return sign_in()


def _list(args: Namespace) -> None:
    page = _all(args)
    answer(args, page, _rows(page["connectors"]))
    for view in page["connectors"]:
        if view["error"]:
            note(f"{view['name']} is down: {view['error']}. See `wisp connectors show {view['name']}`.")


def _show(args: Namespace) -> None:
    client, tools, fault = Client(args), [], None
    try:
        tools = client.collect(f"{_path(args)}/tools", "tools")["tools"]
    except Refused as refusal:
        fault = refusal
    view = client.call("GET", _path(args))
    listed = table(
        (tool["name"], "read-only" if tool["readOnly"] else "", " ".join(tool["description"].split())[:80])
        for tool in tools
    )
    stderr = view["stderr"].strip() and f"The end of its stderr:\n{view['stderr'].strip()}"
    answer(args, view | {"tools": tools}, "\n\n".join(filter(None, [_rows([view]), listed, stderr])))
    if fault:
        raise fault


def _set_projects(args: Namespace, *, enabled: bool) -> None:
    client, named = Client(args), args.project or [project(".")]
    before = client.call("GET", _path(args))["projects"]
    after = before + named if enabled else [root for root in before if root not in named]
    view = client.call("PATCH", _path(args), {"projects": after})
    answer(args, view, _rows([view]))
    if after == before:
        note(f"It was not enabled for {', '.join(named)}.")


def _remove(args: Namespace) -> None:
    Client(args).call("DELETE", _path(args))
    answer(args, {"name": args.name, "deleted": True}, "")


def _all(args: Namespace) -> Fields:
    return Client(args).collect("/v1/connectors", "connectors")


def _path(args: Namespace) -> str:
    return f"/v1/connectors/{segment(args.name)}"


def _rows(views: list[Fields]) -> str:
    return table(map(_row, views))


def _row(view: Fields) -> Sequence[str]:
    target = view.get("url") or shlex.join([view["command"], *view["args"]])
    return view["name"], view["status"], target, ", ".join(view["projects"]) or "no Project"
