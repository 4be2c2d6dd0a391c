"""What `wisp run` ends with on a terminal: the files changed, the cost, and the lines to type next."""

from argparse import Namespace
from contextlib import suppress
from typing import Any

from wisp.cli.terminal.output import command_line
from wisp.cli.terminal.rows import Style, counted, paint
from wisp.client.api import Client
from wisp.client.errors import ClientError
from wisp.text.review import spelled_out

_MAX_FILES_SHOWN = 10
_MAX_FILES_COUNTED = 1000
_KIND_STYLES = {"created": Style.GREEN, "deleted": Style.RED}


def summarise(client: Client, outcome: Any, args: Namespace) -> list[str]:
    """No rows for a Run that ended before it did anything."""
    if not (outcome["usage"]["totalTokens"] or outcome["toolCalls"]):
        return []
    run_id = outcome.get("joined", outcome["runId"])  # the Run that did the work, and was charged for it
    changes = _changes(client, run_id) if outcome["toolCalls"] else []
    cost = [] if "joined" in outcome else [paint(_cost(outcome["usage"]), Style.DIM)]
    flags = [f"--{flag}" for flag in ("interactive", "standalone") if getattr(args, flag)]
    flags += ["--model", args.model] if args.model else []
    lines = {"Continue": command_line(args, "run", *flags, outcome["sessionId"], "your next message")}
    if changes:
        lines["Review"] = command_line(args, "diff", run_id)
    if any(change["undoable"] and not change.get("unpinned") for change in changes):
        lines["Undo"] = command_line(args, "undo", run_id)
    # The terminal wraps these, so that they can be copied whole.
    offers = [paint(f"{verb + ':':10}", Style.DIM) + line for verb, line in lines.items()]
    return ["", *_file_rows(changes), *cost, *offers]


def _changes(client: Client, run_id: str) -> list[Any]:
    with suppress(ClientError):  # a Runtime's stop must not hide the outcome
        return list(client.get_all(f"/v1/runs/{run_id}/changes", "changes", _MAX_FILES_COUNTED)["changes"])
    return []


def _file_rows(changes: list[Any]) -> list[str]:
    if not changes:
        return []
    at_least = "At least " if len(changes) == _MAX_FILES_COUNTED else ""
    rows = [paint(f"{at_least}{counted(len(changes), 'file')} changed:", Style.BOLD)]
    for change in changes[:_MAX_FILES_SHOWN]:
        remark = "" if change["undoable"] else " (cannot be undone)"
        remark += " (perhaps not by this Run)" if change.get("unpinned") else ""
        kind = paint(f"{change['kind']:9}", _KIND_STYLES.get(change["kind"], Style.YELLOW))
        rows.append(f"  {kind}{spelled_out(change['path'])}{remark}")
    if len(changes) > _MAX_FILES_SHOWN:
        rows.append(f"  ... and {len(changes) - _MAX_FILES_SHOWN:,} more")
    return rows


def _cost(usage: Any) -> str:
    cost = f"{usage['inputTokens']:,} tokens in, {usage['outputTokens']:,} out"
    if dollars := usage.get("cost"):
        cost += ", under $0.0001" if dollars < 0.0001 else f", ${dollars:.{2 if dollars >= 1 else 4}f}"
    return f"About {cost}" if usage.get("estimated") else cost
