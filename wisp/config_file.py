"""Changing the config file."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

from wisp import home
from wisp.failures import WispError
from wisp.system import disk
from wisp.system.lock import locked
from wisp.text.jsontext import Json


@contextmanager
def editing(file: str, create: bool = False, patience: float = math.inf) -> Iterator[Json]:
    """Give the file's values, and save them if the block changes them and does not raise."""
    if not (create or os.path.exists(file)):
        raise WispError(f"{file} does not exist: write it with `wisp init` or `wisp up`")
    target = os.path.realpath(file)  # so that a link to the config stays a link
    with locked(os.path.dirname(target), patience):
        values = home.read_config(file)
        before = json.dumps(values, indent=2)
        yield values
        if (after := json.dumps(values, indent=2)) != before:
            disk.write_private(target, after + "\n")
