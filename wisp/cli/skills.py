"""`wisp skills`."""

from argparse import ArgumentParser, Namespace

from wisp.cli.client import Client
from wisp.cli.options import Actions, add_project
from wisp.cli.output import answer, note, table


def define_skills(parser: ArgumentParser) -> None:
    action = Actions(parser).add("list", _list, "list the skills, and report broken ones")
    add_project(action, "default: the current folder", default=".")


def _list(args: Namespace) -> None:
    found = Client(args).collect("/v1/skills", "skills", projectRoot=args.project)
    answer(args, found, table((skill["name"], skill["description"]) for skill in found["skills"]))
    for skill in found["broken"]:
        note(f"{skill['path']} is broken: {skill['error']}")
