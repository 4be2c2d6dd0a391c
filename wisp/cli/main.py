"""The `wisp` command. It is one more client of the HTTP API.

Cron starts it often, so a command's module is imported only when it is named, and the client commands
import nothing beyond the standard library.
"""

import argparse
import io
import os
import sys
from difflib import get_close_matches
from importlib import import_module
from typing import Any, NoReturn

from wisp import __version__
from wisp.cli.exits import FAILED, USAGE, Exit, exit_code
from wisp.cli.options import reject_empty_options, reject_url_and_token
from wisp.cli.terminal.output import note
from wisp.failures import WispError
from wisp.system import user

# Each command's module and summary. The module has `define_<command>(parser)`, which adds the options and
# sets `handler`: a function that takes the parsed arguments and may return an exit code.
COMMANDS = {
    "up": ("host.up", "start a Runtime in the background, writing a config first if there is none"),
    "run": ("commands.run.command", "send a message and print the answer"),
    "confirm": ("commands.confirm", "list the calls that wait for a decision, or answer one"),
    "diff": ("commands.changes", "show what a Run did to files"),
    "undo": ("commands.changes", "take back what a Run did to files"),
    "redo": ("commands.changes", "make the changes of an undone Run again"),
    "status": ("host.status", "say which state the Runtime is in"),
    "stop": ("host.restart", "drain the Runtime and wait until it has stopped"),
    "restart": ("host.restart", "drain the Runtime and start it again, as a service too"),
    "use": ("host.use", "change the provider or the model, of a running Runtime too"),
    "config": ("host.settings", "show or change a setting"),
    "serve": ("host.serve", "run the Runtime in the foreground"),
    "acp": ("commands.acp", "be an editor's agent, over the Agent Client Protocol on stdio"),
    "mcp": ("commands.mcp", "take tasks from another agent, as an MCP server on stdio"),
    "init": ("host.init", "write runtime.json with a new token"),
    "sessions": ("commands.sessions", "create, fork, list, show or delete Sessions"),
    "cancel": ("commands.runs", "cancel one Run, or all of a Session's"),
    "runs": ("commands.runs", "list Runs, or show one, its events or its artifacts"),
    "files": ("commands.files", "send a file to a Session's Project, or fetch one"),
    "models": ("commands.proxy", "list the proxy's models"),
    "projects": ("commands.projects", "set what a Project's shell may reach, and trust its instructions"),
    "skills": ("commands.skills", "list a Project's skills"),
    "permissions": ("commands.permissions", "show or change the Rules that say which tools may run"),
    "connectors": ("commands.connectors.command", "add and manage MCP servers"),
    "tokens": ("commands.tokens", "create, list, rotate, enable or revoke Service Tokens"),
    "usage": ("commands.usage", "show what Runs have cost"),
    "webhooks": ("commands.webhooks", "add, list, test or remove the addresses told when a Run ends"),
    "audit": ("commands.audit", "list tool calls, or verify their record"),
    "login": ("commands.proxy", "log in to the proxy"),
    "logout": ("commands.proxy", "forget the login"),
    "attestation": ("commands.proxy", "show what the proxy has proved about itself"),
    "backup": ("host.backup", "save the home, with its secrets, to one file while Runs go on"),
    "restore": ("host.backup", "fill an empty home from a backup"),
    "install": ("host.service", "write the cron shim and the systemd unit or launchd agent"),
    "uninstall": ("host.service", "remove the shim and the unit, and keep the data"),
    "doctor": ("host.doctor", "check the whole setup, and say how to fix each fault"),
}
# These work on a home's files, and so cannot reach a Runtime by its address.
_ON_A_HOME = ("up", "stop", "restart", "use", "config", "serve", "init", "restore", "install", "uninstall")
# Commands of similar programs, for the "did you mean" hint.
_SYNONYMS = {"start": "up", "down": "stop", "ask": "run", "help": "--help", "version": "--version"}
_EPILOG = """\
first steps:
  wisp up --local tiny    # or: wisp up --provider NAME --model MODEL
  wisp run "What is the capital of France?"

exit codes: 0 done, 1 failed or refused, 2 bad command line,
  3 waiting for a decision, 4 no Runtime, 5 token refused, 75 disk full,
  78 bad config or damaged home"""


class _CommandLine(argparse.ArgumentParser):
    """Takes the common options at every level, so that they may stand anywhere on the line."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter)
        common = self.add_argument_group("common options", argument_default=argparse.SUPPRESS)
        common.add_argument("--home", metavar="DIR", help="the data directory (WISP_HOME; default ~/.wisp)")
        common.add_argument("--config", metavar="FILE", help="the config (default: runtime.json in the home)")
        common.add_argument("--url", help="the Runtime's address, in place of runtime.lock's (WISP_URL)")
        common.add_argument("--token", help="its token (WISP_TOKEN, which `ps` does not show)")
        common.add_argument("--json", action="store_true", help="print one JSON document")
        self.set_defaults(parser=self)  # a subcommand overrides this, so errors point to its own help

    def error(self, message: str) -> NoReturn:
        raise Exit(USAGE, f"{message}; see `{self.prog} --help`")

    def reject_unknown(self, word: str) -> NoReturn:
        flag = word.partition("=")[0]  # the value is never echoed, since it may be a secret
        known = [option[2:] for option in self._option_string_actions]
        if flag.startswith("--") and (match := _closest_match(flag[2:], known)):
            raise Exit(USAGE, f"unrecognized argument: {flag}; did you mean --{match}?")
        self.error(f"unrecognized argument: {flag}")


def _closest_match(word: str, known: list[str]) -> str | None:
    return next(iter(get_close_matches(word, known, 1)), None)


def _parse(argv: list[str]) -> argparse.Namespace:
    if argv and argv[0] not in COMMANDS:
        if argv[0].isalpha():
            match = _SYNONYMS.get(argv[0]) or _closest_match(argv[0], [*COMMANDS])
            hint = f"did you mean {match}?" if match else "see `wisp --help`"
            raise Exit(USAGE, f"{argv[0]} is not a command; {hint}")
        if " " in argv[0] and not argv[0].startswith("-"):
            raise Exit(USAGE, 'to send a message: wisp run "PROMPT"')
    parser = _CommandLine(prog="wisp", description="A headless agent runtime.", epilog=_EPILOG)
    parser.add_argument("--version", action="version", version=f"wisp {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")
    for name in argv[:1] if argv and argv[0] in COMMANDS else COMMANDS:
        module, summary = COMMANDS[name]
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name in argv:
            getattr(import_module(f"wisp.cli.{module}"), f"define_{name}")(command)
    defaults = argparse.Namespace(home=None, config=None, url=None, token=None, json=False)
    args, unknown = parser.parse_known_args(argv, defaults)
    if "words" in args:  # argparse loses the positionals that follow an option
        end = unknown.index("--") if "--" in unknown else len(unknown)
        args.words += unknown[:end] + unknown[end + 1 :]
        unknown = [word for word in unknown[:end] if word.startswith("-") and word != "-" and " " not in word]
    if unknown:
        args.parser.reject_unknown(unknown[0])
    if "handler" not in args:
        args.parser.print_help(sys.stderr)
        parser.exit(USAGE)
    reject_empty_options(args)
    if args.command in _ON_A_HOME:
        reject_url_and_token(args)
    return args


def main() -> int:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        # If a standard stream is closed, the next file to be opened would get its descriptor.
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode))
    for stream, errors in (
        (sys.stdin, sys.stdin.errors),
        (sys.stdout, "replace"),
        (sys.stderr, "backslashreplace"),
    ):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=user.STREAM_ENCODING, errors=errors)
    try:
        args = _parse(sys.argv[1:])
        code: int | None = args.handler(args)
        sys.stdout.flush()
    except WispError as error:
        note(f"wisp: {error}")
        return exit_code(error)
    except KeyboardInterrupt:
        note("wisp: interrupted")
        return FAILED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # else Python's own flush at exit fails again
        return FAILED
    except OSError as error:
        cause = error.strerror or error
        note(f"wisp: {error.filename}: {cause}" if error.filename else f"wisp: {cause}")
        return FAILED
    return code or 0
