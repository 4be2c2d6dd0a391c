"""`wisp config get`, `set` and `unset`."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from wisp import config, config_file, home
from wisp.cli.exits import FAILED, USAGE, Exit
from wisp.cli.host import service
from wisp.cli.options import Actions, add_operand
from wisp.cli.terminal.output import note, print_result
from wisp.cli.terminal.redaction import HIDDEN, redact
from wisp.failures import ConfigError
from wisp.system import lock
from wisp.text.decoding import as_text


def define_config(parser: ArgumentParser) -> None:
    actions, key_help = Actions(parser), "a setting, such as logLevel"
    add_operand(actions.add("get", _get, "print the config, or one setting"), "key", key_help, nargs="?")
    setter = actions.add("set", _set, "check a setting and write it")
    add_operand(setter, "key", key_help)
    add_operand(setter, "value", "an array or object as JSON; - reads stdin, which `ps` does not show")
    unsetter = actions.add("unset", _unset, "remove a setting, so that its default applies")
    add_operand(unsetter, "key", key_help)


def _get(args: Namespace) -> None:
    values = home.read_config(file := home.find_config(args.home, args.config))
    if not (key := args.key):
        print_result(args, shown := redact(values), _format(shown))
        return
    _require_known(key)
    value = config.KEYS.get(key, {}).get("default") if values.get(key) is None else values[key]
    if (shown := redact({key: value})[key]) == HIDDEN:
        raise Exit(FAILED, f"{key} is a secret, and is never printed: it is in {file}")
    print_result(args, shown, "" if shown is None else _format(shown))
    if shown is None:
        note(f"{key} is not set.")
    _note_override(key)


def _set(args: Namespace) -> None:
    _require_known(args.key)
    text = args.value
    if text == "-":
        if (text := as_text(sys.stdin.buffer.read())) is None:
            raise Exit(USAGE, "stdin is not UTF-8 text")
        text = text.strip()
    try:
        # On a command line a relative path starts at the current folder, but in the file at the file's.
        value = config.resolve_paths({args.key: config.parse(args.key, text)}, "")[args.key]
        value = home.absolute(value) if args.key == "wispHome" and value else value
    except ConfigError as error:
        raise Exit(USAGE, str(error)) from None
    _change(args, value)


def _unset(args: Namespace) -> None:
    values = home.read_config(home.find_config(args.home, args.config))
    if args.key not in values:  # an unknown key has to be removable
        _require_known(args.key)
    _change(args, None)


def _change(args: Namespace, value: Any) -> None:
    """Set the key, or for None remove it."""
    key, file, home_dir = args.key, home.find_config(args.home, args.config), None
    with suppress(ConfigError):  # wispHome itself may be what is being repaired
        home_dir = home.locate(args.home, args.config).home
    running = home_dir and lock.owner(home_dir)
    if key == "wispHome" and running:
        raise Exit(
            FAILED, "no command would find the Runtime once wispHome has changed: run `wisp stop` first"
        )
    if key == "wispHome" and value and config.is_found_by_variable(args.home, args.config):
        raise Exit(USAGE, f"wispHome cannot be set in {file}, which was itself found through WISP_HOME")

    with config_file.editing(file) as values:
        old_faults, before = config.faults(values, file), json.dumps(values)
        if value is None:
            values.pop(key, None)
        else:
            values[key] = value
        # Faults that were there before do not stop a change, or two of them could never be repaired.
        faults = config.faults(values, file, last=key)
        for name, fault in faults.items():
            if name == key or name not in old_faults:
                raise Exit(USAGE, f"{fault}; nothing was changed")
    changed = json.dumps(values) != before

    print_result(args, {"config": file, "changed": changed, "restartNeeded": bool(changed and running)}, "")
    for fault in faults.values():
        note(f"Still to repair: {fault}")
    _note_override(key)
    if changed and home_dir and key == "shutdownDrainTimeoutMs" and service.has_unit(home_dir):
        note("Run `wisp install` again, so that the service waits for the new drain window.")
    if changed and running:
        note("The Runtime reads its config at the start. To apply this: wisp restart")


def _require_known(key: str) -> None:
    if key not in config.KEYS and key != "$schema":
        hint = "".join(f"; did you mean {match}?" for match in get_close_matches(key, config.KEYS, 1))
        # In KEY=VALUE, the value may be a secret.
        raise Exit(USAGE, "write KEY VALUE, with no =" if "=" in key else f"{key} is not a setting{hint}")


def _note_override(key: str) -> None:
    if os.environ.get(variable := config.variable(key), "").strip():
        note(f"{variable} is set here, and beats the file.")


def _format(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
