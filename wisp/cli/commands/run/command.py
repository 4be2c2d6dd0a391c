"""`wisp run`: one message, one answer."""

import hashlib
import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from wisp.cli.commands.run.grants import add_grant_options
from wisp.cli.commands.run.interruption import Interruption
from wisp.cli.commands.run.message import names_session, note_unread_stdin, request_of
from wisp.cli.connection import connect
from wisp.cli.exits import FAILED, PARKED, USAGE, Exit
from wisp.cli.host.background import standalone_runtime
from wisp.cli.options import add_project, dollars, nonempty, positive_int, seconds
from wisp.cli.terminal.decisions import ask_decisions
from wisp.cli.terminal.output import note, print_result
from wisp.cli.terminal.progress import follow, parked_ahead, watch_queue
from wisp.cli.terminal.runs import answer_of, describe_waiting, report_outcome
from wisp.cli.terminal.spinner import Spinner
from wisp.cli.terminal.summary import summarise
from wisp.client.api import Client, quote_segment
from wisp.client.errors import ApiError
from wisp.client.turn import Turn
from wisp.records.keys import random_key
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
    add("--steer", action="store_true", help="if the Session is busy, join its live Run and do not queue")
    add("--interactive", action="store_true", help="ask before a call that no Rule allows")
    add_grant_options(parser)
    add("--detach", action="store_true", help="print the Run's id and do not wait")
    add("--timeout", type=seconds, default=0, metavar="SECONDS", help="cancel after this long")
    add("--output-schema", type=nonempty, metavar="FILE", help="print JSON that satisfies this JSON Schema")
    add("--max-steps", type=positive_int, metavar="N", help="fail after this many replies of the model")
    add("--max-total-tokens", type=positive_int, metavar="N", help="fail once this many are spent")
    add("--max-cost", type=dollars, metavar="DOLLARS", help="fail once this much is spent")
    add("--max-time", type=seconds, metavar="SECONDS", help="fail after running this long, even if detached")
    add("--standalone", action="store_true", help="if no Runtime is up, start one for this command")
    add_project(parser, "in place of the current folder", default=".")
    add("--strict", action="store_true", help="exit 1 after a refused tool or a warning")
    parser.set_defaults(handler=_run)


def _run(args: Namespace) -> int:
    if args.detach and (args.timeout or args.strict or args.standalone):
        raise Exit(USAGE, "--detach does not wait, so it cannot go with --timeout, --strict or --standalone")
    if args.steer and not (args.resume or names_session(args.words)):
        raise Exit(USAGE, "--steer needs the Session to steer: name it, or use --continue")
    try:
        with ExitStack() as cleanup:
            # By the end, a slow command before the pipe has had time to write.
            if not note_unread_stdin(args):
                cleanup.callback(note_unread_stdin, args)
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
            interruption.ends_runtime = cleanup.enter_context(standalone_runtime(args))
        message = _address(connect(args), args, session_id, request)
        client = message.client
        interruption.watch(client, lambda: message.turn.receipt()["runId"])
        if args.detach and message.turn.receipt() and not interruption.cause:
            _print_receipt(args, message)
            return 0
        outcome = _wait(args, message, live)
    print_result(args, outcome, "" if live or outcome["status"] != "completed" else answer_of(outcome))
    if outcome["status"] == "parked":
        note(describe_waiting(client, outcome))
        return PARKED
    if "joined" in outcome:
        note(f"This message joined {outcome['joined']}, so the outcome is that Run's.")
    summary = summarise(client, outcome, args) if live else []
    return report_outcome(client, outcome, message.root, args.strict, interruption.cause, summary)


class _Message(NamedTuple):
    client: Client
    turn: Turn
    root: str
    session_id: str | None = None  # None if the request makes its Session


def _address(client: Client, args: Namespace, session_id: str | None, request: dict[str, Any]) -> _Message:
    body = {"idempotencyKey": random_key()} | request
    fields = {"projectRoot": args.project, "origin": "cli"}
    if session_id:
        session = client.call("GET", f"/v1/sessions/{quote_segment(session_id)}")
    elif args.resume or args.key:
        # A key is bound with the way that its Session was named, and the keys that homes hold name it by id.
        session = _folder_session(client, args, fields)
    else:
        return _Message(client, Turn(client, "/v1/runs", body | {"session": fields}), args.project)
    if args.resume:
        _note_empty_session(client, session)
    turn = Turn(client, f"/v1/sessions/{session['id']}/runs", body)
    return _Message(client, turn, session["projectRoot"], session["id"])


def _note_empty_session(client: Client, session: Any) -> None:
    """In other programs --continue means the last conversation, so say so where the two differ."""
    if client.call("GET", "/v1/runs", sessionId=session["id"], limit=1)["runs"]:
        return
    if client.call("GET", f"/v1/sessions/{session['id']}/history", limit=1)["messages"]:  # it outlasts Runs
        return
    page = client.call("GET", "/v1/sessions", projectRoot=session["projectRoot"], origin="cli")
    for other in page["sessions"]:
        if other["externalKey"] is None and other.get("token") == session.get("token"):
            note(
                "--continue uses this folder's own Session, which is empty so far."
                f' To go on with the last one instead: wisp run {other["id"]} "PROMPT"'
            )
            return


def _folder_session(client: Client, args: Namespace, fields: dict[str, Any]) -> Any:
    """--continue and --key each find their Session on the folder again by an external key."""
    root = client.call("GET", "/v1/projects/key-root", projectRoot=args.project)["keyRoot"]
    key = f"wisp-cli:{_digest(root)}" if args.resume else f"wisp-run:{_digest(root + chr(0) + args.key)}"
    body, number = fields | {"externalKey": key}, 1
    while True:
        try:
            return client.call("POST", "/v1/sessions", body)
        except ApiError as error:
            # --continue moves on to a numbered key. --key must not, since its message would run again.
            if not (error.code == "session_deleted" and args.resume):
                raise
        number += 1
        body["externalKey"] = f"{key}:{number}"


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()


def _print_receipt(args: Namespace, message: _Message) -> None:
    receipt = message.turn.receipt()
    print_result(args, receipt, receipt["runId"])
    is_queued = receipt["status"] == "queued"
    if is_queued and (notice := parked_ahead(message.client, receipt["sessionId"], receipt["runId"])):
        note(notice)


def _wait(args: Namespace, message: _Message, live: bool) -> Any:
    """The outcome, or the parked Run if nobody is there to decide."""
    client = message.client
    with ExitStack() as waiting:
        spinner = waiting.enter_context(Spinner("working"))
        run_id = message.turn.receipt()["runId"] if live or args.interactive else None
        if message.session_id:
            waiting.enter_context(watch_queue(client, message.session_id, run_id, spinner))
        if not run_id:
            # One request both sends and waits, since a Runtime that has begun to drain takes no second one.
            return message.turn.finish()
        terminal = Terminal.find() if args.interactive else None
        on_park = partial(ask_decisions, client, terminal, root=message.root)
        return follow(client, run_id, spinner, live, on_park)
