"""Changing the config file."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from wisp import home
from wisp.cli.exits import FAILED, Exit
from wisp.system import disk, lock
from wisp.text.jsontext import Json


@contextmanager
def locked(folder: str) -> Iterator[None]:
    """Keep other commands from rewriting a file in `folder`. A lock on the file would be replaced with it."""
    descriptor = lock.open_for_locking(folder)
    try:
        while not lock.try_lock(descriptor):
            time.sleep(0.01)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def editing(file: str) -> Iterator[Json]:
    """Give the file's values, and save them if the block changes them and does not raise."""
    if not os.path.exists(file):
        raise Exit(FAILED, f"{file} does not exist: write it with `wisp init` or `wisp up`")
    target = os.path.realpath(file)  # so that a link to the config stays a link
    with locked(os.path.dirname(target)):
        values = home.read_config(file)
        before = json.dumps(values, indent=2)
        yield values
        if (after := json.dumps(values, indent=2)) != before:
            disk.write_private(target, after + "\n")
