"""A folder that stops answering, as a dead network mount does. mount.c blocks the system calls."""

import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.counterparts import need


class Mount:
    """Start a Runtime with `env`."""

    def __init__(self, root, scratch):
        need(sys.platform == "linux" and shutil.which("cc"), "needs Linux and a C compiler")
        library = scratch / "mount.so"
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_suffix(".c")], check=True
        )
        self._hung, self._loop_log, self._wait_log = (scratch / name for name in ("hung", "loop", "wait"))
        self._loop_log.touch()
        self._wait_log.touch()
        self.env = {
            "LD_PRELOAD": library,
            "MOUNT_ROOT": root,
            "MOUNT_HUNG": self._hung,
            "MOUNT_LOOP_LOG": self._loop_log,
            "MOUNT_WAIT_LOG": self._wait_log,
        }

    def hang(self):
        self._hung.touch()

    def answer(self):
        self._hung.unlink(missing_ok=True)

    @property
    def hung_calls(self):
        """How many calls have blocked, each with its thread."""
        return len(self._wait_log.read_text().splitlines())

    @property
    def looks_on_the_loop(self):
        """The paths that the event loop has looked at. A real mount would have frozen it there."""
        return self._loop_log.read_text().splitlines()
