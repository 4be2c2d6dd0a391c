"""`--arg NAME=VALUE`, which narrows a Rule or a grant: reading it, and writing it for someone to paste."""

import json
import math
import re
import shlex
from argparse import ArgumentTypeError
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from wisp.text.jsontext import Json
from wisp.text.review import is_hidden

_MAX_NAMES = 32  # the Runtime's limit
_MAX_PASTED_CHARS = 2000  # more would not be read before it is pasted


class Argument(NamedTuple):
    name: str
    values: list[object]  # the JSON values that its text stands for


def parse_argument(text: str) -> Argument:
    name, separator, value = text.partition("=")
    if not (separator and name.removesuffix(":")):
        raise ArgumentTypeError("must look like NAME=VALUE")
    parsed = _scalar(value)
    if name.endswith(":"):
        if parsed is None and value != "null":
            raise ArgumentTypeError("NAME:= takes a JSON string, number, boolean or null")
        return Argument(name[:-1], [parsed])
    # A command line has no types, and an id such as 4711 is a number to one tool and a string to another.
    # A path is always a string, and the Runtime refuses a file tool's Rule that says otherwise.
    is_only_text = parsed is None or isinstance(parsed, str) or json.dumps(parsed) != value or name == "path"
    return Argument(name, [value] if is_only_text else [value, parsed])


def _scalar(text: str) -> object:
    with suppress(ValueError):
        value = json.loads(text)
        if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
            return value
    return None


def args_of(arguments: Iterable[Argument]) -> Json | None:
    args: Json = {}
    for name, values in arguments:
        args.setdefault(name, []).extend(values)
    return args or None


def wildcard_warning(tool: str, args: Json | None) -> str | None:
    """For a `*` that was probably meant as a pattern, where there are none."""
    for name, values in (args or {}).items():
        has_star = any(isinstance(value, str) and value.strip("*") != value for value in values)
        if has_star and not (name == "path" and tool.startswith("fs_")):
            subject = "A command" if name == "command" else f"The value of {name}"
            return f"{subject} matches only whole, and * is no wildcard in it: give an --arg for each."
    return None


def as_options(arguments: Json) -> str | None:
    """The `--arg`s that allow these values and no others, quoted for a shell. None if there are no such."""
    words = []
    for name, given in arguments.items():
        values = given if isinstance(given, list) else [given]
        if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII) or any(isinstance(v, list | dict) for v in values):
            return None
        words += [f"--arg {shlex.quote(_as_text(name, value))}" for value in values or [None]]
    options = " ".join(words)
    return options if 0 < len(options) <= _MAX_PASTED_CHARS and len(arguments) <= _MAX_NAMES else None


def _as_text(name: str, value: object) -> str:
    if isinstance(value, str) and not any(map(is_hidden, value)):
        return f"{name}={value}"
    return f"{name}:={json.dumps(value)}"  # which spells out whatever a terminal would obey or hide
