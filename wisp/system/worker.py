"""The loop of a worker process. `concurrency/workers.py` is the Runtime's side.

A job is one line of JSON on stdin. Each of its answers is one on stdout, and an empty line ends them.
"""

import json
import sys
from collections.abc import Callable
from typing import Any

from wisp.system import limits


def serve(work: Callable[[Any], None], max_memory_bytes: int) -> None:
    """Call `work` with each job. If it raises, the process ends, so no later job meets what it left."""
    limits.disable_core_dumps()
    limits.limit_memory(max_memory_bytes)
    for line in sys.stdin.buffer:
        work(json.loads(line))
        _write_line("")


def answer(value: object) -> None:
    """It is sent at once, since the process may be killed at any moment."""
    _write_line(json.dumps(value))


def _write_line(text: str) -> None:
    sys.stdout.buffer.write(text.encode() + b"\n")
    sys.stdout.buffer.flush()
