"""`wisp init`."""

import json
import os
import secrets
import sys
from argparse import ArgumentParser, Namespace
from typing import Any

from wisp import config, home
from wisp.cli.exits import FAILED, USAGE, Exit
from wisp.cli.options import add_local
from wisp.cli.terminal.output import note, print_result
from wisp.failures import ConfigError
from wisp.proxy.providers import PROVIDERS
from wisp.system import disk

_ATTESTATION_PROMPT = """\
Does this proxy prove what it runs, with a TDX attestation? NEAR AI does; OpenAI and OpenRouter do not.
Answer enforce or off: """


def define_init(parser: ArgumentParser) -> None:
    add_options(parser)
    parser.set_defaults(handler=_init)


def add_options(parser: ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument("--port", type=int, help="0 takes a free one (default 3008)")


def add_model_options(parser: ArgumentParser) -> None:
    parser.add_argument("--provider", choices=[*PROVIDERS], metavar="NAME", help="one of %(choices)s")
    parser.add_argument("--proxy", metavar="URL", help="the model's address, like http://127.0.0.1:8080/v1")
    parser.add_argument("--api", choices=("chat", "responses", "messages"), help="the API that it speaks")
    parser.add_argument("--model", help="the model to ask it for")
    add_local(parser)
    parser.add_argument("--attestation", choices=("enforce", "off"), help="make the proxy prove what it runs")


def flag_settings(args: Namespace) -> dict[str, Any]:
    """The settings that the flags stand for, by their keys in the config."""
    provider = PROVIDERS.get(args.provider)
    return (provider.settings if provider else {}) | given_settings(args)


def given_settings(args: Namespace) -> dict[str, Any]:
    """Those without the provider's defaults."""
    values = {
        "proxyUrl": args.proxy and args.proxy.rstrip("/"),
        "proxyApi": args.api,
        "localModel": args.local,
        "model": args.model,
        "attestationMode": args.attestation,
        "port": args.port,
    }
    if args.provider and (args.proxy is not None or args.local is not None):
        raise Exit(USAGE, "--provider has its own address: give only one of it, --proxy and --local")
    return config.resolve_paths({key: value for key, value in values.items() if value is not None}, "")


def _init(args: Namespace) -> None:
    location = home.locate(args.home, args.config)
    if not write_config(args, location):
        raise Exit(
            FAILED, f"{location.config_file} exists already: change it with `wisp use` or `wisp config`"
        )
    print_result(args, {"config": location.config_file}, location.config_file)
    if provider := PROVIDERS.get(args.provider):
        if provider.key_variable:
            note(f"`wisp up` stores the key in {provider.key_variable} as the login.")
        if not args.model:
            note("No model is chosen. `wisp up` lists them, and `wisp use --model MODEL` chooses one.")
    elif args.proxy:
        note(
            "If the proxy states no context window, Wisp will guess one: `wisp models` shows which."
            " `wisp config set contextWindowTokens N` replaces the guess."
        )
    elif not args.local:
        note("There is no model yet: choose one with `wisp use --provider NAME`, `--proxy URL` or `--local`.")


def write_config(args: Namespace, location: home.Location) -> bool:
    """Write a new config. Returns False, and changes nothing, if the file exists."""
    if os.path.lexists(location.config_file):
        return False
    values = {"agentToken": secrets.token_urlsafe(32), **flag_settings(args)}
    values["confirmationModes"] = ["policy", "interactive"]
    try:
        settings = config.build(values, location)
    except ConfigError as error:
        raise Exit(USAGE, str(error)) from None
    if settings.local_model:  # LocalModel raises if it cannot work, before the config is written
        from wisp.proxy.local.model import LocalModel

        LocalModel(settings)
    if settings.attestation_mode == "enforce" and not args.attestation:
        values["attestationMode"] = ask_about_attestation()
    if (folder := location.config_folder) == location.home:
        disk.make_private_folder(folder)
    else:
        disk.make_folder(folder)
    try:
        disk.write_private(location.config_file, json.dumps(values, indent=2) + "\n", replace=False)
    except FileExistsError:
        return False
    return True


def ask_about_attestation() -> str:
    while sys.stdin.isatty():
        print(_ATTESTATION_PROMPT, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            break
        if (mode := line.strip().lower()) in ("enforce", "off"):
            return mode
    raise Exit(USAGE, "for a remote proxy, say --attestation enforce, or --attestation off if it offers none")
