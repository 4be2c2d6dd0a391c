"""`wisp audit`."""

from argparse import ArgumentParser, Namespace

from wisp.cli.client import Client
from wisp.cli.options import add_limit, add_operand
from wisp.cli.output import FAILED, answer, listing, to_the_second


def define_audit(parser: ArgumentParser) -> None:
    add_operand(parser, "session", "only this Session's calls", nargs="?")
    add_limit(parser)
    parser.add_argument("--verify", action="store_true", help="check every row; exit 1 if one was altered")
    parser.set_defaults(act=lambda args: _verify(args) if args.verify else _list(args))


def _list(args: Namespace) -> None:
    page = Client(args).collect("/v1/audit", "entries", args.limit, sessionId=args.session)
    width = max((len(entry["tool"]) for entry in page["entries"]), default=0)
    lines = (
        f"{to_the_second(e['at'])}  {e['tool']:{width}} {'ok' if e['ok'] else 'error':5}"
        f" {e['durationMs']:4}ms  {e['decision']}"
        for e in page["entries"]
    )
    listing(args, page, "\n".join(lines))


def _verify(args: Namespace) -> int:
    result = Client(args).call("GET", "/v1/audit/verify", timeout=None)
    if bad := result["firstBad"]:
        verdict = f"row {bad['seq']} in audit/{bad['file']} was {bad['problem']}"
    else:
        verdict = f"ok: {result['rows']} rows"
    answer(args, result, f"{verdict}\nnewest hash: {result['newestHash'] or 'none'}")
    return FAILED if bad else 0
