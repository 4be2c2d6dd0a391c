"""`wisp projects`: what a Project's shell may reach, and what its Runs are told."""

import os
import shlex
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path, PureWindowsPath
from typing import Any

from wisp.cli.commands.toolchain import Toolchain, own_folders
from wisp.cli.connection import connect
from wisp.cli.exits import FAILED, USAGE, Exit
from wisp.cli.options import Actions, add_operand, add_project, nonempty, project_root
from wisp.cli.terminal.output import note, print_result, screen_width, table
from wisp.client.api import Client
from wisp.records.hosts import Host
from wisp.system.paths import has_link_in, is_in, real_path
from wisp.system.terminal import Terminal
from wisp.text.review import is_hidden, wrap


def define_projects(parser: ArgumentParser) -> None:
    actions = Actions(parser)
    show = actions.add("show", _show, "show a Project's settings, and its untrusted changes")

    change = actions.add("set", _set, "change a Project's settings")
    change.add_argument("--network", choices=("on", "off"), help="on opens everything, local services too")
    hosts: dict[str, Any] = {"type": _host, "action": "append", "default": [], "metavar": "HOST[:PORT]"}
    change.add_argument("--allow-host", help="let the shell reach this host, which taints", **hosts)
    change.add_argument("--package-host", help="let it reach this package registry until tainted", **hosts)
    change.add_argument("--remove-host", help="take back a host of either kind", **hosts)
    change.add_argument("--shell", choices=("write", "read-only"), help="whether it may change the Project")
    paths: dict[str, Any] = {"type": _absolute, "metavar": "PATH"}
    change.add_argument("--read", action="append", default=[], help="let it read this too", **paths)
    change.add_argument("--repository", help="let it commit to this git folder outside the Project", **paths)
    change.add_argument(
        "--remove",
        action="append",
        default=[],
        help="take back a read path, PATH entry or repository",
        **paths,
    )
    globs: dict[str, Any] = {"action": "append", "default": [], "type": nonempty, "metavar": "GLOB"}
    change.add_argument("--hide", help="hide these files from the agent, and erase their copies", **globs)
    change.add_argument("--reveal", help="let the agent see these hidden files", **globs)
    change.add_argument("--memory", choices=("on", "off"), help="whether Runs are shown MEMORY.md")

    expose = actions.add("expose", _expose, "let the shell run programs from your PATH")
    add_operand(expose, "program", "a name on your PATH, or a path", nargs="+")
    add_project(expose, "default: the current folder", default=".")

    move = actions.add("move", _move, "follow a folder that you have moved, with all that Wisp keeps of it")
    add_operand(move, "old", "the path that it had")
    move.add_argument("new", type=project_root, metavar="NEW", help="the path that it has now")

    trust = actions.add("trust", _trust, "show the changes to instructions and skills, and accept them")
    trust.add_argument(
        "--files", action="store_true", help="list the files that taint, and clear their marks"
    )
    for action in (show, change, trust):
        summary = "the Project (default: the current folder)"
        action.add_argument(
            "project", type=project_root, nargs="?", default=".", metavar="PATH", help=summary
        )
    for action in (expose, trust):
        action.add_argument("--yes", action="store_true", help="accept without being asked")


def _move(args: Namespace) -> None:
    # Links are not resolved, since the old path may now be one to the new. It may also be from Windows.
    old = args.old if PureWindowsPath(args.old).is_absolute() else _absolute(args.old)
    moved = connect(args).call("POST", "/v1/projects/move", {"from": old, "to": args.new})
    print_result(args, moved, _visible(moved["to"]))


def _show(args: Namespace) -> None:
    view = connect(args).call("GET", "/v1/projects", projectRoot=args.project)
    text = _settings(view)
    if view["untrusted"]:
        text += f"\n\n{_difference(view['untrusted'])}\n`wisp projects trust` accepts them."
    if marked := view["markedFiles"]:
        text += f"\n\nMarked files, which taint: {len(marked)}. `wisp projects trust --files` lists them."
    print_result(args, view, text)


def _set(args: Namespace) -> None:
    client = connect(args)
    view = client.call("GET", "/v1/projects", projectRoot=args.project)
    switches = {"bashNetwork": args.network, "bashReadOnly": args.shell, "memory": args.memory}
    changes: dict[str, Any] = {key: word in ("on", "read-only") for key, word in switches.items() if word}
    for path in filter(None, (*args.read, args.repository)):
        if not os.path.exists(path):
            raise Exit(FAILED, f"{_visible(path)} does not exist")
        if has_link_in(Path(path), own_folders(view)):
            target = _visible(real_path(path))
            raise Exit(
                FAILED, f"{_visible(path)} passes through a link that the agent can change, to {target}"
            )
    for path in args.remove:
        if path not in (*view["bashReadPaths"], *view["bashPath"], view["bashRepository"]):
            raise Exit(FAILED, f"{_visible(path)} is not among the paths that `wisp projects show` lists")
    if args.read or args.remove:
        kept = [path for path in view["bashReadPaths"] if path not in args.remove]
        changes["bashReadPaths"] = kept + args.read
        changes["bashPath"] = [path for path in view["bashPath"] if not is_in(Path(path), args.remove)]
    if args.repository or view["bashRepository"] in args.remove:
        changes["bashRepository"] = args.repository or ""
    if args.hide or args.reveal:
        hidden = [glob for glob in view["hidden"] if not _covers(args.reveal, glob)]
        revealed = [glob for glob in view["revealed"] if not _covers(args.hide, glob)]
        changes |= {"hidden": hidden + args.hide, "revealed": revealed + args.reveal}
    changes |= _host_changes(args, view)
    if not changes:
        raise Exit(USAGE, "name a setting to change; see `wisp projects set --help`")
    _save(args, client, changes)
    if args.network == "on":
        note(
            "This opens everything: the internet, your local network and this machine's own services. "
            "--allow-host opens one host."
        )


def _host_changes(args: Namespace, view: Any) -> dict[str, Any]:
    for host in args.remove_host:
        if host not in (*view["bashHosts"], *view["bashPackageHosts"]):
            raise Exit(FAILED, f"{host} is not among the hosts that `wisp projects show` lists")
    if not (args.allow_host or args.package_host or args.remove_host):
        return {}
    changes: dict[str, Any] = {
        key: [host for host in view[key] if host not in args.remove_host] + added
        for key, added in (("bashHosts", args.allow_host), ("bashPackageHosts", args.package_host))
    }
    if from_preset := view["preset"].get("bashPackageHosts"):  # one that the owner names is now the owner's
        kept = [host for host in from_preset if host not in (*args.package_host, *args.remove_host)]
        changes["preset"] = view["preset"] | {"bashPackageHosts": kept}
    return changes


def _covers(globs: list[str], earlier: str) -> bool:
    """Whether one of `globs` takes back what an earlier one said."""
    path = earlier.strip("/")
    return any(
        glob == earlier or fnmatch(name, glob.removeprefix("./").strip("/"))
        for glob in globs
        for name in (path, os.path.basename(path))
    )


def _expose(args: Namespace) -> None:
    client = connect(args)
    view = client.call("GET", "/v1/projects", projectRoot=args.project)
    toolchain = Toolchain(own_folders(view))
    for program in args.program:
        toolchain.add(program)
    read = [str(path) for path in toolchain.read if not is_in(path, view["bashReadPaths"])]
    search = [str(path) for path in toolchain.search_path if str(path) not in view["bashPath"]]
    for path in toolchain.suggested:
        if not is_in(path, (*view["bashReadPaths"], *read)):
            note("A file in the Project, which the agent may have written, asks for more. If you agree:")
            note("  " + _visible(shlex.join(["wisp", "projects", "set", args.project, "--read", str(path)])))
    if not (read or search):
        note("There is nothing to add.")
        print_result(args, view, "")
        return
    rows = [("read", _with_target(path)) for path in read] + [("PATH", _visible(path)) for path in search]
    _confirm(args, table(rows), f"Add these to the shell of {_visible(args.project)}?")
    view = client.call("GET", "/v1/projects", projectRoot=args.project)  # it may have changed meanwhile
    _save(
        args, client, {"bashReadPaths": view["bashReadPaths"] + read, "bashPath": search + view["bashPath"]}
    )


def _trust(args: Namespace) -> None:
    client = connect(args)
    view = client.call("GET", "/v1/projects", projectRoot=args.project)
    if args.files:
        _clear_marks(args, client, view)
        return
    if not (untrusted := view["untrusted"]):
        print_result(args, view, "Nothing is untrusted.")
        return
    lines = untrusted["diff"].count("\n")  # said last, since the start may have scrolled away
    _confirm(args, _difference(untrusted), f"Let Runs obey all {lines} lines of this difference?")
    body = {"projectRoot": args.project, "digest": untrusted["digest"]}
    print_result(args, client.call("POST", "/v1/projects/trust", body), "Trusted.")


def _clear_marks(args: Namespace, client: Client, view: Any) -> None:
    if not (paths := view["markedFiles"]):
        print_result(args, view, "No file is marked.")
        return
    whole = ["The mark on . covers the whole Project."] if "." in paths else []
    shown = [*_quote(paths), "These may hold a stranger's text, and taint whoever is shown them.", *whole]
    _confirm(args, "\n".join(shown), f"Vouch for all {len(paths)}, and clear their marks?")
    body = {"projectRoot": args.project, "paths": paths}
    print_result(args, client.call("POST", "/v1/projects/marks/clear", body), "Cleared.")


def _confirm(args: Namespace, shown: str, question: str) -> None:
    note(shown)
    if args.yes:
        return
    if not (sys.stdin.isatty() and sys.stderr.isatty() and (terminal := Terminal.find())):
        raise Exit(FAILED, "nothing was changed: run this at a terminal, or add --yes")
    if not terminal.agrees(question):
        raise Exit(FAILED, "nothing was changed")


def _save(args: Namespace, client: Client, changes: dict[str, Any]) -> None:
    view = client.call("POST", "/v1/projects/settings", {"projectRoot": args.project, **changes})
    print_result(args, view, _settings(view))


def _host(text: str) -> str:
    try:
        return str(Host.parse(text.strip()))
    except ValueError:
        examples = "example.org, localhost:8080, [::1]:8080 or '*.example.org'"
        raise ArgumentTypeError(f"must be a host with no scheme or path, such as {examples}") from None


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(nonempty(path)))


def _settings(view: Any) -> str:
    rows = [
        ("project", view["projectRoot"]),
        ("network", "on" if view["bashNetwork"] else "off"),
        *(("host", host) for host in view["bashHosts"]),
        *(("package host", host) for host in view["bashPackageHosts"]),
        ("shell", "read-only" if view["bashReadOnly"] else "write"),
        *(("read", path) for path in view["bashReadPaths"]),
        *(("PATH", path) for path in view["bashPath"]),
        ("repository", view["bashRepository"] or "-"),
        ("memory", "on" if view["memory"] else "off"),
        *(("hide", glob) for glob in view["hidden"]),
        *(("reveal", glob) for glob in view["revealed"]),
        *(("hidden", path) for path in view["hiddenFiles"]),
    ]
    return table((name, _visible(value)) for name, value in rows)


def _with_target(path: str) -> str:
    real = str(real_path(path))
    return _visible(path if real == path else f"{path} -> {real}")


def _difference(untrusted: Any) -> str:
    diff = untrusted["diff"]
    for path in untrusted["paths"]:
        if "\n" in path:  # or the name could pass for further lines of the diff
            diff = diff.replace(path, _visible(path))
    quoted = [*_quote(diff.removesuffix("\n").split("\n")), "These changes are not trusted:"]
    return "\n".join([*quoted, *_quote(untrusted["paths"])])


def _quote(lines: list[str]) -> Iterator[str]:
    """Put a margin before each row of the screen, so that no text can pass for this command's own."""
    for line in lines:
        yield from wrap(_visible(line.expandtabs(4).rstrip(" ")), screen_width(), margin="| ")


def _visible(text: object) -> str:
    return "".join(ascii(char)[1:-1] if is_hidden(char) else char for char in str(text))
