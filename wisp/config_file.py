"""Changing the config file."""

import errno
import json
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from wisp import home
from wisp.failures import WispError
from wisp.system import disk, lock
from wisp.text.jsontext import Json


@contextmanager
def locked(folder: str, patience: float = math.inf) -> Iterator[None]:
    """Keep others from rewriting a file in `folder`. A lock on the file would be replaced with it."""
    descriptor, deadline = lock.open_for_locking(folder), time.monotonic() + patience
    try:
        while not lock.try_lock(descriptor):
            if time.monotonic() > deadline:
                raise OSError(errno.EBUSY, "another command is changing it")
            time.sleep(0.01)
        yield
    finally:
        os.close(descriptor)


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
