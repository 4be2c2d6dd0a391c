"""Times, which are milliseconds since the epoch, and the ids that begin with one."""

import os
import time
from datetime import datetime


def now() -> int:
    return time.time_ns() // 1_000_000


def rfc3339(moment: int) -> str:
    seconds, milliseconds = divmod(moment, 1000)
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds)) + f".{milliseconds:03}Z"


def parse_rfc3339(text: str) -> int | None:
    """None unless it is a time with its zone."""
    try:
        moment = datetime.fromisoformat(text.upper())
    except ValueError:
        return None
    return round(moment.timestamp() * 1000) if moment.tzinfo else None


def new_id(prefix: str) -> str:
    """Ids begin with the time, so that an index of them grows at one end."""
    return f"{prefix}_{now():011x}{os.urandom(8).hex()}"


def new_call_id() -> str:
    """In place of a model's. Mistral takes nine letters and digits, and nothing else."""
    return os.urandom(5).hex()[:9]
