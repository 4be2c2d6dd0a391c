"""`wisp run`: one message, one answer."""

import hashlib
import os
import sys
import threading
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from wisp.cli.commands.run.message import request_of
from wisp.cli.connection import connect
from wisp.cli.exits import FAILED, PARKED, USAGE, Exit
from wisp.cli.options import add_project, nonempty, positive_int, seconds
from wisp.cli.terminal.decisions import ask_decisions
from wisp.cli.terminal.outcome import report_outcome, was_refused
from wisp.cli.terminal.output import note, print_result, print_text
from wisp.cli.terminal.runs import answer_of, describe_waiting
from wisp.cli.terminal.spinner import Spinner
from wisp.client.api import Client, quote_segment
from wisp.client.errors import ApiError, ClientError
from wisp.client.events import stream_events
from wisp.system import shutdown
from wisp.system.terminal import Terminal

CANCEL_TIMEOUT_SECONDS = 10
_QUEUE_POLL_SECONDS = 1
_LOOKUP_SECONDS = 2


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
        if error.status == 403 and "confirmationModes" in str(error):
            fix = """wisp config set confirmationModes '["policy", "interactive"]' && wisp restart"""
            raise Exit(FAILED, f"{error} To add it: {fix}") from None
        raise


def _send(args: Namespace, cleanup: ExitStack) -> int:
    live = sys.stdout.isatty() and not (args.json or args.output_schema)
    with _Interruption(args.timeout) as interruption:
        session_id, request = request_of(args)
        if args.standalone:
            from wisp.cli.host import standalone

            interruption.ends_runtime = cleanup.enter_context(standalone.runtime(args))
        client = connect(args)
        if session_id:
            session = client.call("GET", f"/v1/sessions/{quote_segment(session_id)}")
        else:
            session = _folder_session(client, args)
        path = f"/v1/sessions/{session['id']}"
        # A cancel stops every Run of a Session. One that was named by id may hold other callers' Runs,
        # so Ctrl-C does not cancel it.
        interruption.watch(client, session["id"], may_cancel=not (session_id or args.detach))
        try:
            if args.detach:
                accepted = client.call("POST", f"{path}/runs", request | {"wait": False})
                print_result(args, accepted, accepted["runId"])
                is_queued = accepted["status"] == "queued"
                if is_queued and (notice := _parked_ahead(client, session, accepted["runId"])):
                    note(notice)
                return 0
            outcome = _wait(client, session, request, live, shared=bool(session_id or args.resume))
        except ApiError as error:
            if error.status in (400, 403, 429) and not (session_id or session["externalKey"]):
                client.call("DELETE", path)  # it was created for this message, and would stay empty
            raise
    print_result(args, outcome, "" if live or outcome["status"] != "completed" else answer_of(outcome))
    if outcome["status"] == "parked":
        note(describe_waiting(client, outcome))
        return PARKED
    return report_outcome(client, outcome, session["projectRoot"], args.strict, interruption.cause)


def _folder_session(client: Client, args: Namespace) -> Any:
    """A Session on the current folder. --continue and --key each find theirs again by an external key."""
    root, key = args.project, None
    if args.resume:
        key = f"wisp-cli:{_digest(root)}"
    elif args.key:
        key = f"wisp-run:{_digest(root + chr(0) + args.key)}"
    body, number = {"projectRoot": root, "origin": "cli", "externalKey": key}, 1
    while True:
        try:
            return client.call("POST", "/v1/sessions", body)
        except ApiError as error:
            # 410 means that the key's Session was deleted. --continue then moves on to a numbered key.
            # --key must not, since the same message would run a second time.
            if not (error.status == 410 and args.resume):
                raise
        number += 1
        body["externalKey"] = f"{key}:{number}"


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()


def _wait(client: Client, session: Any, request: dict[str, Any], live: bool, shared: bool) -> Any:
    """The outcome, or the parked Run if nobody is there to decide. A `shared` Session may have other Runs."""
    path, interactive = f"/v1/sessions/{session['id']}/runs", "confirmationMode" in request
    with Spinner("working") as spinner:
        run_id = (
            client.call("POST", path, request | {"wait": False})["runId"] if live or interactive else None
        )
        with _watch_queue(client, session, run_id, spinner) if shared else nullcontext():
            if not run_id:
                return client.call("POST", path, request, timeout=None)
            terminal = Terminal.find() if interactive else None
            on_park = partial(ask_decisions, client, terminal, root=session["projectRoot"])
            return _follow(client, run_id, spinner, live, on_park)


@contextmanager
def _watch_queue(client: Client, session: Any, run_id: str | None, spinner: Spinner) -> Iterator[None]:
    """Say so if another Run of the Session is parked, or parks later, since that wait may last for hours."""
    done = threading.Event()

    def watch() -> None:
        with suppress(ClientError):  # the main thread's request fails in the same way, and reports it
            while not done.wait(_QUEUE_POLL_SECONDS):
                if (notice := _parked_ahead(client, session, run_id)) and not done.is_set():
                    spinner.note(notice)
                    return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _parked_ahead(client: Client, session: Any, run_id: str | None) -> str | None:
    for run in client.call("GET", "/v1/runs", sessionId=session["id"], status="parked")["runs"]:
        if run["runId"] != run_id:
            return (
                f"This Run is queued behind {run['runId']}, which waits for a decision: see `wisp confirm`."
            )
    return None


def _follow(client: Client, run_id: str, spinner: Spinner, live: bool, on_park: Callable[[Any], Any]) -> Any:
    """Read a Run's events until it ends or is left parked. If `live`, also show them."""
    deltas: list[str] = []
    shown = ""
    for _, name, data in stream_events(client, run_id):
        if not (live or name == "run.parked"):
            continue
        spinner.hide()
        if name == "text.delta":
            deltas.append(data["text"])
            print_text(data["text"], end="")
            continue
        if deltas:
            shown, deltas = "".join(deltas), []
            print_text("", end="" if shown.endswith("\n") else "\n")
        if name == "text.reset":
            shown = ""
            note("[that answer broke off]")
        elif name == "run.parked" and (parked := on_park(data)):
            return parked
        elif name == "tool_call":
            result = "ok" if data["ok"] else "refused" if was_refused(data) else "error"
            note(f"[{data['name']}: {result}, {data['durationMs']} ms]")
        elif name == "run.completed" and data["output"]["text"].strip() not in ("", shown.strip()):
            print_text(data["output"]["text"])  # the stream did not replay this text as deltas
        spinner.show()
    return data


class _Interruption:
    """Handles Ctrl-C, --timeout and SIGTERM.

    A thread sends the cancel while the command goes on waiting, because the Run may complete first, and only
    its outcome says which happened. A second Ctrl-C, or a Runtime that does not answer, ends the wait.
    """

    def __init__(self, timeout: float) -> None:
        self.cause: str | None = None
        self.ends_runtime = False  # the Runtime stops with this command
        self._timeout = timeout
        self._session: str | None = None
        self._client: Client | None = None
        self._may_cancel = False

    def __enter__(self) -> "_Interruption":
        shutdown.on_ctrl_c(lambda: self._interrupt("interrupted"))
        shutdown.on_terminate(self._terminated)
        shutdown.set_alarm(self._timeout, self._time_out)
        return self

    def __exit__(self, *_: object) -> None:
        shutdown.clear_alarm()
        self._client = None
        shutdown.on_ctrl_c(None)
        shutdown.on_terminate(None)

    def watch(self, client: Client, session: str, may_cancel: bool) -> None:
        """Call before sending the message."""
        self._client, self._session, self._may_cancel = client, session, may_cancel

    def _terminated(self) -> None:
        if self.ends_runtime:
            note("wisp: terminated; the Runtime stops too, and the same --key would continue the turn")
        elif self._client:
            note(f"wisp: terminated; {self._what_goes_on(self._client)}")
        shutdown.on_terminate(None)
        shutdown.request_stop(os.getpid())  # so that whoever sent the signal sees it end the command

    def _what_goes_on(self, client: Client) -> str:
        """A request that waits for its outcome has not learnt its Run's id, so that is looked up."""
        with suppress(ClientError):
            runs = client.call("GET", "/v1/runs", sessionId=self._session, timeout=_LOOKUP_SECONDS)["runs"]
            if len(unended := [run["runId"] for run in runs if "output" not in run]) == 1:
                return f"the Run {unended[0]} goes on until `wisp cancel {unended[0]}`"
        return f"the Run may go on: see `wisp runs list {self._session}`"

    def _time_out(self) -> None:
        self._interrupt("timed out")

    def _interrupt(self, cause: str) -> None:
        repeated = self.cause is not None
        self.cause = self.cause or cause
        if not self._session:
            raise Exit(FAILED, f"{self.cause} before the message was sent")
        if repeated or not self._may_cancel:
            state = "may go on" if repeated else "goes on"
            fix = f"`wisp cancel {self._session}` would stop it"
            raise Exit(FAILED, f"{self.cause}; the Run {state}, and {fix}")
        shutdown.set_alarm(CANCEL_TIMEOUT_SECONDS, self._time_out)
        threading.Thread(target=self._cancel, daemon=True).start()

    def _cancel(self) -> None:
        path = f"/v1/sessions/{self._session}/cancel"
        with suppress(ClientError):  # the main thread's request fails in the same way, and reports it
            # The cancel may arrive before the message, so repeat it until it has stopped a Run.
            while (client := self._client) and not client.call("POST", path):
                time.sleep(0.05)
