"""A Runtime whose two clocks the test moves: the date, and the steady one that counts only while it runs."""

import mmap
import os

from tests.support.runtime import eventually

_SITECUSTOMIZE = """
import mmap, os, time

with open(os.environ["TEST_CLOCK"], "r+b") as file:
    shared = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
real_date, real_steady = time.time_ns, time.monotonic_ns
time.time_ns = lambda: real_date() + shared[0] * 10**9
time.monotonic_ns = lambda: real_steady() + shared[1] * 10**9
time.time = lambda: time.time_ns() / 1e9
time.monotonic = lambda: time.monotonic_ns() / 1e9

from wisp.project.changes.records import Records

async def counted(self, sweep=Records.sweep):
    await sweep(self)
    shared[2] += 1

Records.sweep = counted  # the last part of retention's sweep
"""
_DATE, _STEADY, _SWEEPS = range(3)


class Clock:
    """Make it before the Runtime starts. All times are in seconds."""

    def __init__(self, wisp, folder):
        (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        (path := folder / "clock").write_bytes(bytes(24))
        wisp.env |= {"TEST_CLOCK": str(path), "PYTHONPATH": f"{folder}{os.pathsep}{wisp.env['PYTHONPATH']}"}
        with path.open("r+b") as file:
            self._shared = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self._wisp = wisp
        self.passed = 0  # in truth
        self.error = 0

    def set_wrong_by(self, seconds):
        self._shared[_DATE] += seconds - self.error
        self.error = seconds

    def suspend(self, seconds):
        self.passed += seconds
        self._shared[_DATE] += seconds

    def run_for(self, seconds=61):
        """Returns once retention has swept, which it does each minute."""
        self._wake()  # so that the last sweep has gone to sleep
        sweeps = self._shared[_SWEEPS]
        self.suspend(seconds)
        self._shared[_STEADY] += seconds
        self._wake()
        eventually(lambda: self._shared[_SWEEPS] > sweeps)

    def _wake(self):
        self._wisp.get("/v1/health")
