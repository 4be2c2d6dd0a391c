"""`wisp use`: change the model, through the Runtime if it can do that, and otherwise in the config."""

import json
import os
from argparse import ArgumentParser, Namespace

from wisp import config, config_file, home
from wisp.cli.connection import connect
from wisp.cli.exits import USAGE, Exit
from wisp.cli.host import init, provider_key
from wisp.cli.host.restart import ignore_other_runtimes, prepare, report_start, restart, stoppable_owner
from wisp.cli.host.up import up
from wisp.cli.terminal.output import note, print_result
from wisp.cli.terminal.redaction import redact
from wisp.cli.terminal.spinner import Spinner
from wisp.client.errors import ApiError
from wisp.failures import ConfigError
from wisp.proxy import choice
from wisp.proxy.providers import PROVIDERS
from wisp.system import lock
from wisp.text.jsontext import Json

# A new start sheds the Runtime's flags and variables, and can wait for `wisp login` at the new proxy.
_NEEDS_A_START = ("config_conflict", "login_required")


def define_use(parser: ArgumentParser) -> None:
    parser.epilog = "Settings that belonged to the old model or proxy are dropped, and listed on stderr."
    init.add_model_options(parser)
    parser.set_defaults(handler=_use, port=None)


def _use(args: Namespace) -> int:
    if not init.flag_settings(args):
        args.parser.error("say what to use, with --provider, --proxy, --local or --model")
    ignore_other_runtimes()
    location = home.locate(args.home, args.config)
    if not (lock.owner(location.home) or os.path.lexists(location.config_file)):
        return up(args)  # a first start, with nothing to change yet

    values = home.read_config(location.config_file)
    edit = _plan(args, values, location)
    dropped = edit.apply(values)
    settings = _build(values, location)
    key = provider_key.find(settings, replace=bool(args.provider))
    address = lock.address(location.home)
    if address and address.get("config") == location.config_file and settings.proxy_url:
        try:
            _put(args, edit, key)
        except ApiError as error:
            if error.code not in _NEEDS_A_START or address["kind"] != "serve":
                raise
        else:
            _note_changes(location, dropped, key)
            return report_start(args)

    running = stoppable_owner(location.home)
    prepare(settings)
    with config_file.editing(location.config_file) as values:
        dropped = edit.apply(values)
    _note_changes(location, dropped, None)
    if key:
        provider_key.store(location.home, key)
    if running:
        note("This change needs a restart.")
        return restart(args)
    print_result(args, {"config": location.config_file}, "")
    also = "" if settings.model else ", and lists the models"
    note(f"No Runtime is running. `wisp up` starts one{also}.")
    return 0


def _plan(args: Namespace, values: Json, location: home.Location) -> choice.Edit:
    old = config.resolve_paths(values, location.config_folder)
    edit = choice.edit_for(old, init.given_settings(args), PROVIDERS.get(args.provider))
    if args.provider and "attestationMode" not in edit.written:
        note("Attestation stays enforced for this proxy. Only `--attestation off` turns it off.")
    # A variable beats the file, so the Runtime would get a mix of the old settings and the new.
    if overridden := sorted(map(config.variable, edit.keys & config.overrides({}).keys())):
        raise Exit(USAGE, f"unset {' and '.join(overridden)} first: a variable beats what `wisp use` writes")
    edit.apply(old)
    if _build(old, location).attestation_mode == "enforce" and edit.is_new_server and not args.attestation:
        edit.written["attestationMode"] = init.ask_about_attestation()
    return edit


def _put(args: Namespace, edit: choice.Edit, key: provider_key.Key | None) -> None:
    body = {field: edit.written[name] for field, name in choice.FIELDS.items() if name in edit.written}
    if key:
        body |= {"proxyUrl": key.url, "apiKey": key.value}
    with Spinner("trying"):
        connect(args).call("PUT", "/v1/model", body)


def _note_changes(location: home.Location, dropped: Json, key: provider_key.Key | None) -> None:
    note(f"Wrote {location.config_file}.")
    for name, value in redact(dropped).items():
        note(f"Dropped {name}, which was {json.dumps(value, ensure_ascii=False)}.")
    if key:
        key.note_stored()


def _build(values: Json, location: home.Location) -> config.Config:
    if lock.owner(location.home):  # an app may have given its Runtime the token in a variable
        values = {"agentToken": config.PLACEHOLDER_TOKEN} | values
    try:
        return config.combine(values, location, {})
    except ConfigError as error:
        raise Exit(USAGE, f"{error}; nothing was changed") from None
