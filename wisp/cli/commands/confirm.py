"""`wisp confirm`: list the calls that wait for a decision, or answer one."""

from argparse import ArgumentParser, Namespace

from wisp.cli.connection import connect
from wisp.cli.exits import USAGE, Exit
from wisp.cli.terminal.output import note, print_result
from wisp.cli.terminal.runs import answer_of, describe_waiting, project_of, report_outcome
from wisp.cli.terminal.spinner import Spinner
from wisp.client.api import quote_segment

_DECISIONS = ("approve", "deny", "allow_project", "allow_global")


def define_confirm(parser: ArgumentParser) -> None:
    parser.usage = "wisp confirm [options] [RUN ID DECISION]"
    parser.epilog = (
        "allow_project and allow_global also write a Rule that allows the tool with any arguments."
        " A call that waits because of taint takes neither."
    )
    summary = f"a parked Run, its confirmation, and one of {', '.join(_DECISIONS)}"
    parser.add_argument("words", nargs="*", metavar="RUN ID DECISION", help=summary)
    parser.add_argument("--reason", help="with deny: what the model is told")
    parser.set_defaults(handler=_confirm)


def _confirm(args: Namespace) -> int:
    words = args.words
    if words and not (len(words) == 3 and all(words) and words[2] in _DECISIONS):
        raise Exit(USAGE, f"to answer: wisp confirm RUN ID {'|'.join(_DECISIONS)}")
    if args.reason is not None and words[2:] != ["deny"]:
        raise Exit(USAGE, "--reason goes with deny")
    return _answer(args, *words) if words else _list(args)


def _list(args: Namespace) -> int:
    client = connect(args)
    page = client.get_all("/v1/runs", "runs", status="parked")
    parked = [run for run in page["runs"] if "confirmations" in run]  # `monitor` lists others too
    page["runs"] = [run for run in parked if run["confirmations"]]
    print_result(args, page, "\n\n".join(describe_waiting(client, run) for run in page["runs"]))
    if not (page["runs"] or args.json):
        note("Nothing waits for a decision.")
    if len(parked) > len(page["runs"]) and not args.json:
        note("Some Runs wait for the programs that sent them: see `wisp runs list --status parked`.")
    return 0


def _answer(args: Namespace, run_id: str, confirmation_id: str, decision: str) -> int:
    client, path = connect(args), f"/v1/runs/{quote_segment(run_id)}"
    body = {"decision": decision, "reason": args.reason}
    with Spinner("working"):
        run = client.call(
            "POST", f"{path}/confirmations/{quote_segment(confirmation_id)}", body, timeout=None
        )
    if not run.keys() & {"output", "confirmations"}:  # this token may decide, but not read the Run
        print_result(args, run, "")
        return 0
    if run["status"] == "parked":
        print_result(args, run, describe_waiting(client, run))
        return 0
    print_result(args, run, answer_of(run) if run["status"] == "completed" else "")
    return report_outcome(client, run, project_of(client, run))
