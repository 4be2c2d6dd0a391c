"""`wisp run`: one message, one answer."""

import hashlib
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

from wisp.cli.commands.run.interruption import Interruption
from wisp.cli.commands.run.message import request_of
from wisp.cli.connection import connect
from wisp.cli.exits import FAILED, PARKED, USAGE, Exit
from wisp.cli.options import add_project, nonempty, positive_int, seconds
from wisp.cli.terminal.decisions import ask_decisions
from wisp.cli.terminal.outcome import report_outcome
from wisp.cli.terminal.output import note, print_result
from wisp.cli.terminal.progress import follow, parked_ahead, watch_queue
from wisp.cli.terminal.runs import answer_of, describe_waiting
from wisp.cli.terminal.spinner import Spinner
from wisp.client.api import Client, quote_segment
from wisp.client.errors import ApiError
from wisp.system.terminal import Terminal


def define_run(parser: ArgumentParser) -> None:
    parser.usage = "wisp run [options] [SESSION] PROMPT"
    parser.epilog = "With no SESSION, a new one is made on the current folder. A PROMPT of - reads stdin."
    add = parser.add_argument
    add("words", nargs="*", metavar="[SESSION] PROMPT", help="a Session's id, and the message")
    add("--skill", type=nonempty, metavar="NAME", help="run a skill; the prompt is its arguments")
    add("--model", type=nonempty, help="prefer this model")
    add("--key", type=nonempty, help="an idempotency key: the same line again meets the same Run")
    add(
        "--file",
        action="append",
        default=[],
        metavar="PATH",
        help="attach a file, or - for stdin; repeatable",
    )
    add("--continue", action="store_true", dest="resume", help="use this folder's own Session")
    add("--interactive", action="store_true", help="ask before a call that no Rule allows")
    add("--detach", action="store_true", help="print the Run's id and do not wait")
    add("--timeout", type=seconds, default=0, metavar="SECONDS", help="cancel after this long")
    add("--output-schema", type=nonempty, metavar="FILE", help="print JSON that satisfies this JSON Schema")
    add("--max-steps", type=positive_int, metavar="N", help="fail after this many replies of the model")
    add("--max-total-tokens", type=positive_int, metavar="N", help="fail once this many are spent")
    add("--max-time", type=seconds, metavar="SECONDS", help="fail after running this long, even if detached")
    add("--standalone", action="store_true", help="if no Runtime is up, start one for this command")
    add_project(parser, "in place of the current folder", default=".")
    add("--strict", action="store_true", help="exit 1 after a refused tool or a warning")
    parser.set_defaults(handler=_run)


def _run(args: Namespace) -> int:
    if args.detach and (args.timeout or args.strict or args.standalone):
        raise Exit(USAGE, "--detach does not wait, so it cannot go with --timeout, --strict or --standalone")
    try:
        with ExitStack() as cleanup:
            return _send(args, cleanup)
    except ApiError as error:
        print_result(args, error.document, "")
        if error.code == "confirmation_mode_not_allowed":
            fix = """wisp config set confirmationModes '["policy", "interactive"]' && wisp restart"""
            raise Exit(FAILED, f"{error} To add it: {fix}") from None
        raise


def _send(args: Namespace, cleanup: ExitStack) -> int:
    live = sys.stdout.isatty() and not (args.json or args.output_schema)
    with Interruption(args.timeout) as interruption:
        session_id, request = request_of(args)
        if args.standalone:
            from wisp.cli.host import standalone

            interruption.ends_runtime = cleanup.enter_context(standalone.runtime(args))
        client, root = connect(args), args.project
        is_shared = bool(session_id or args.resume)  # the Session may have other Runs
        if session_id:
            root = client.call("GET", f"/v1/sessions/{quote_segment(session_id)}")["projectRoot"]
        elif args.key:
            # The Runtime binds a key to the way its Session was named. Homes hold keys that were bound by
            # id, and through `POST /v1/runs` the same line would be a conflict in place of a replay.
            session_id = _in_folder(args, partial(client.call, "POST", "/v1/sessions"))["id"]
        interruption.sending()
        receipt = _start(client, args, session_id, request | {"wait": False})
        interruption.accepted(client, receipt["runId"])
        if args.detach and not interruption.cause:
            print_result(args, receipt, receipt["runId"])
            if receipt["status"] == "queued" and (notice := parked_ahead(client, receipt)):
                note(notice)
            return 0
        on_park = partial(ask_decisions, client, Terminal.find() if args.interactive else None, root=root)
        with (
            Spinner("working") as spinner,
            watch_queue(client, receipt, spinner) if is_shared else nullcontext(),
        ):
            outcome = follow(client, receipt["runId"], spinner, live, on_park)
    print_result(args, outcome, "" if live or outcome["status"] != "completed" else answer_of(outcome))
    if outcome["status"] == "parked":
        note(describe_waiting(client, outcome))
        return PARKED
    return report_outcome(client, outcome, root, args.strict, interruption.cause)


def _start(client: Client, args: Namespace, session_id: str | None, request: dict[str, Any]) -> Any:
    if session_id:
        return client.call("POST", f"/v1/sessions/{quote_segment(session_id)}/runs", request)
    return _in_folder(args, lambda session: client.call("POST", "/v1/runs", request | {"session": session}))


def _in_folder(args: Namespace, post: Callable[[dict[str, Any]], Any]) -> Any:
    """Post the fields of the folder's Session. --continue and --key find theirs by an external key."""
    root, key = args.project, None
    if args.resume:
        key = f"wisp-cli:{_digest(root)}"
    elif args.key:
        key = f"wisp-run:{_digest(root + chr(0) + args.key)}"
    session, number = {"projectRoot": root, "origin": "cli", "externalKey": key}, 1
    while True:
        try:
            return post(session)
        except ApiError as error:
            # --continue moves on to a numbered key. --key must not, since its message would run again.
            if not (error.code == "session_deleted" and args.resume):
                raise
        number += 1
        session["externalKey"] = f"{key}:{number}"


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()
