"""`wisp skills`."""

from argparse import ArgumentParser, Namespace

from wisp.cli.connection import connect
from wisp.cli.options import Actions, add_project
from wisp.cli.terminal.output import note, print_result, table


def define_skills(parser: ArgumentParser) -> None:
    action = Actions(parser).add("list", _list_skills, "list the skills, and report broken ones")
    add_project(action, "default: the current folder", default=".")


def _list_skills(args: Namespace) -> None:
    found = connect(args).get_all("/v1/skills", "skills", projectRoot=args.project)
    print_result(args, found, table((skill["name"], skill["description"]) for skill in found["skills"]))
    for skill in found["broken"]:
        note(f"{skill['path']} is broken: {skill['error']}")
