"""The bound on what parked Runs keep in their /tmp, since any number of them may wait for days."""

import threading
from collections.abc import Collection

from wisp.tools.shell import scratch
from wisp.tools.tool import Workspace

MAX_BYTES = 4 * 2**30  # of all together


def make_room(parked: Collection[Workspace]) -> None:
    """The largest goes first, so that Runs which keep much cost nothing to those which keep little."""
    while sum(workspace.scratch_bytes for workspace in parked) > MAX_BYTES:
        largest = max(parked, key=lambda workspace: workspace.scratch_bytes)
        # Nothing waits for this. If the Run goes on meanwhile, it gets a new folder.
        threading.Thread(target=scratch.remove, args=[largest.scratch], daemon=True).start()
        largest.scratch, largest.scratch_bytes, largest.lost_scratch = None, 0, True
