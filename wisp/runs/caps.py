"""Counts what each Service Token holds, and refuses it more than its caps allow. The owner has no caps.

A Run counts from its admission to its end, since one that is running may park at any time. Its message
counts as bytes in flight until it ends or parks, since one that is queued will be read into memory.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable

from wisp.config import Config
from wisp.context import sizes
from wisp.failures import Refusal
from wisp.records.messages import Content
from wisp.records.runs import Options, Run
from wisp.text.jsontext import dumps

MAX_FORK_BYTES = 32 * 2**20  # as for a message, because all other writes wait while a fork is copied
RETRY_SOON = ("Retry-After", "1")

_HOUR_SECONDS = 3600


class Caps:
    def __init__(self, config: Config, parked: Iterable[tuple[str, str]]) -> None:
        """`parked` has the token and the id of each Run that was parked before the start."""
        self._config = config
        # All three are by token.
        self._runs = defaultdict[str, dict[str, int]](dict)  # the bytes of each Run
        self._request_bytes = Counter[str]()
        self._forks_paid_at: dict[str, float] = {}  # when it has its whole hour's bytes again
        for token_id, run_id in parked:
            self._runs[token_id][run_id] = 0

    def admit(self, run: Run, message: Content | None) -> None:
        """Count a Run that a token has sent, until `leave`. Raises Refusal."""
        runs, size = self._runs[run.sender], _size_of(message, run.options)
        if len(runs) >= self._config.max_runs_per_token:
            advice = (
                f"The Service Token has {len(runs)} Runs that have not ended, and may have no more"
                " (maxRunsPerToken): wait for one, or cancel one."
            )
            raise Refusal(429, "too_many_runs", advice, RETRY_SOON)
        self._check_bytes(sum(runs.values()), size)  # its own request is among `_request_bytes` already
        runs[run.id] = size

    def leave(self, run: Run, is_parked: bool) -> None:
        if run.id not in (runs := self._runs.get(run.sender, {})):  # the owner's, or a child
            return
        if is_parked:
            runs[run.id] = 0
        else:
            del runs[run.id]

    def count_runs(self, token_id: str) -> int:
        return len(self._runs[token_id])

    def check_room(self, token_id: str, size: int, besides: int = 0) -> None:
        """Raises Refusal unless a request that holds `besides` so far may hold `size` bytes instead."""
        held = self._request_bytes[token_id] + sum(self._runs[token_id].values())
        self._check_bytes(held - besides, size)

    def add_bytes(self, token_id: str, change: int) -> None:
        self._request_bytes[token_id] += change

    def _check_bytes(self, held: int, size: int) -> None:
        """One thing alone is never refused, as no wait would help it."""
        if held and held + size > self._config.max_bytes_per_token:
            advice = (
                "The Service Token has too many bytes in flight (maxBytesPerToken):"
                " wait for one of its transfers or Runs to end."
            )
            raise Refusal(429, "too_many_bytes", advice, RETRY_SOON)

    def admit_fork(self, token_id: str, size: int) -> None:
        """A token may spend an hour's bytes at once, and gets them back evenly. Raises Refusal."""
        hourly, at = self._config.max_fork_bytes_per_token, time.monotonic()
        if size > (most := min(MAX_FORK_BYTES, hourly)):
            advice = f"A Service Token can fork at most {most} bytes of history: fork before an earlier Run."
            raise Refusal(409, "fork_too_large", advice)
        paid_at = max(self._forks_paid_at.get(token_id, at), at) + _HOUR_SECONDS * size / hourly
        if (early := paid_at - (at + _HOUR_SECONDS)) > 0:
            advice = "The Service Token's forks have copied all that they may for now (maxForkBytesPerToken)."
            raise Refusal(429, "too_many_forks", advice, ("Retry-After", str(math.ceil(early))))
        self._forks_paid_at[token_id] = paid_at


def _size_of(message: Content | None, options: Options) -> int:
    texts = [dumps(options)] if options != Options() else []
    if message:
        texts += [message.text, *(part if isinstance(part, str) else part.url for part in message.parts)]
    return sum(map(sizes.size, texts))
