"""Changing the config file, and showing its values without their secrets."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from wisp import config, home
from wisp.cli.exits import FAILED, Exit
from wisp.system import disk, lock
from wisp.text.jsontext import Json

HIDDEN = "(hidden)"
# By name, so that it also covers a credential that was put into proxyHeaders or modelParams.
_SECRET_NAME = re.compile(r"(?i)(token|key)$|secret|password|auth|cookie")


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


def redact(values: Json) -> Json:
    """`values` as they may be printed. An unknown key is hidden too, since it may be a misspelt secret's."""
    return {
        key: _redact(key, value) if key in config.KEYS or key == "$schema" else HIDDEN
        for key, value in values.items()
    }


def _redact(name: str, value: Any) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if _SECRET_NAME.search(name):
        return HIDDEN
    if isinstance(value, dict):
        return {key: _redact(key, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_redact(name, item) for item in value]
    if isinstance(value, str) and "://" in value:  # an address's password and query
        return re.sub(r"(?<=://).*(?=@)|(?<=\?).+", HIDDEN, value)
    return value
