"""`--grant TOOL`, and the options after it that belong to it."""

from argparse import ArgumentParser, Namespace

from wisp.cli.arguments import Argument, args_of, parse_argument, wildcard_warning
from wisp.cli.exits import USAGE, Exit
from wisp.cli.options import nonempty, positive_int
from wisp.cli.terminal.output import note
from wisp.text.jsontext import Json


def add_grant_options(parser: ArgumentParser) -> None:
    # All three go into one list, since their order says which grant each belongs to.
    for option, parse, metavar, summary in (
        ("--grant", nonempty, "TOOL", "let one call that a Rule allows run though the Session is tainted"),
        ("--arg", parse_argument, "NAME=VALUE", "after --grant: only with this value; repeatable"),
        ("--max-calls", positive_int, "N", "after --grant: this many calls, and not one"),
    ):
        parser.add_argument(
            option, type=parse, dest="grant_words", action="append", default=[], metavar=metavar, help=summary
        )


def grants_of(args: Namespace) -> list[Json] | None:
    grants: list[Json] = []
    for word in args.grant_words:
        if isinstance(word, str):
            grants.append({"tool": word, "args": []})
        elif not grants:
            raise Exit(USAGE, "--arg and --max-calls come after the --grant that they belong to")
        elif isinstance(word, Argument):
            grants[-1]["args"].append(word)
        else:
            grants[-1]["maxCalls"] = word
    for grant in grants:
        grant["args"] = args_of(grant["args"])
        if warning := wildcard_warning(grant["tool"], grant["args"]):
            note(warning)
    return grants or None
