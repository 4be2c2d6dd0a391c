"""`wisp audit`."""

from argparse import ArgumentParser, Namespace

from wisp.cli.connection import connect
from wisp.cli.exits import FAILED
from wisp.cli.options import add_limit, add_operand
from wisp.cli.terminal.output import format_time, print_page, print_result
from wisp.cli.terminal.runs import describe_decision


def define_audit(parser: ArgumentParser) -> None:
    add_operand(parser, "session", "only this Session's calls", nargs="?")
    add_limit(parser)
    parser.add_argument("--verify", action="store_true", help="check every row; exit 1 if one was altered")
    parser.set_defaults(handler=lambda args: _verify_audit(args) if args.verify else _list_audit(args))


def _list_audit(args: Namespace) -> None:
    page = connect(args).get_all("/v1/audit", "entries", args.limit, sessionId=args.session)
    width = max((len(entry["tool"]) for entry in page["entries"]), default=0)
    lines = (
        f"{format_time(e['at'])}  {e['tool']:{width}} {'ok' if e['ok'] else 'error':5}"
        f" {e['durationMs']:4}ms  {describe_decision(e)}"
        for e in page["entries"]
    )
    print_page(args, page, "\n".join(lines))


def _verify_audit(args: Namespace) -> int:
    result = connect(args).call("GET", "/v1/audit/verify", timeout=None)
    if bad := result["firstBad"]:
        summary = f"row {bad['seq']} in audit/{bad['file']} was {bad['problem']}"
    else:
        summary = f"ok: {result['rows']} rows"
    print_result(args, result, f"{summary}\nnewest hash: {result['newestHash'] or 'none'}")
    return FAILED if bad else 0
