"""What a command may use of the machine, and that its sandbox ends whenever the Runtime does."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import anyio
import pytest

from tests.support.counterparts import need
from tests.support.proxy import call
from tests.support.runtime import CHECKOUT, eventually
from tests.support.shell import Bench
from tests.support.sleepers import Sleepers
from wisp.system import bubblewrap
from wisp.system.limits import Caps

need(shutil.which("bwrap"), "bubblewrap is not installed")
pytestmark = pytest.mark.anyio
MIB = 2**20


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def naming(text):
    """The live processes that have `text` among their arguments."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if text.encode() in (folder / "cmdline").read_bytes().split(b"\0"):
                found.append(folder.name)
    return found


@pytest.mark.parametrize("sandbox", ["required", "off"])
async def test_a_command_is_the_first_to_be_killed_and_has_a_cap_on_memory(bench, sandbox):
    bench.settings = {"bashSandbox": sandbox, "bashMaxMemoryBytes": 64 * MIB}
    assert await bench.run("cat /proc/self/oom_score_adj") == "1000\n"
    await bench.run("dd if=/dev/zero of=/dev/null bs=32M count=1")
    assert "memory exhausted" in await bench.refusal("dd if=/dev/zero of=/dev/null bs=65M count=1")


async def test_a_command_cannot_lift_its_caps(bench):
    for attempt in ("ulimit -d unlimited", "ulimit -u 2000", "echo 0 >/proc/self/oom_score_adj"):
        assert "exit status 1" in await bench.refusal(attempt)


async def test_the_cap_on_processes_counts_one_command_alone(bench):
    bench.settings["bashMaxProcesses"] = 16
    assert await bench.run("ulimit -u") == "16\n"
    many = "sh -c 'for n in $(seq {}); do sleep 60 & done'"
    await bench.run(many.format(10))
    if os.geteuid():  # the kernel exempts root
        assert "fork" in await bench.refusal(many.format(20))


async def test_once_a_sandbox_has_exited_nothing_in_it_writes(tmp_path):
    """The writers hold no pipe whose end could be waited for."""
    log = tmp_path / "log"
    writers = f"for n in {{1..20}}; do (while :; do echo >>{log}; done) >&- 2>&- & done"
    program = ["bash", "-c", f"{writers}; until [ -s {log} ]; do :; done"]
    bwrap = ["bwrap", "--unshare-all", "--die-with-parent", "--dev-bind", "/", "/", "--"]
    for _ in range(3):
        log.write_text("")
        async with bubblewrap.spawn(bwrap, program, {"PATH": os.defpath}, [], Caps(2**30, None)) as sandboxed:
            assert await sandboxed.wait() == 0
            assert not os.path.exists(f"/proc/{sandboxed.pid}")  # which is the last to go
            size = log.stat().st_size
        assert log.stat().st_size == size > 0


async def test_a_cancel_at_any_moment_of_the_start_leaves_nothing_behind(bench):
    sleepers = Sleepers()
    async with bench.one_run():
        await bench.run("true")
        for milliseconds in range(0, 60, 3):
            with anyio.move_on_after(milliseconds / 1000):
                await bench.run(f"{sleepers.three}; wait")
            assert not sleepers.alive()
    eventually(lambda: not naming(str(bench.root)))


AT_ONCE = "bubblewrap._first_pid = die"
WHILE_HELD = "bubblewrap.limits.cap_command = die"
# A full pipe holds bubblewrap after it has made the first process, and before it lets that go on.
HALF_WAY = """
def full_pipe(*stacks, real=bubblewrap._pipe):
    bubblewrap._pipe, ends = real, real(*stacks)
    os.write(ends[1], bytes(fcntl.fcntl(ends[1], fcntl.F_GETPIPE_SZ)))
    return ends

def when_held(_):
    def is_bwrap_asleep(pid):
        return "(bwrap) S" in pathlib.Path(f"/proc/{pid}/stat").read_text()

    eventually(lambda: sum(map(is_bwrap_asleep, naming(sys.argv[1] + "/project"))) == 2)
    die()

bubblewrap._pipe, bubblewrap._first_pid = full_pipe, when_held
"""


@pytest.mark.parametrize("moment", [AT_ONCE, HALF_WAY, WHILE_HELD], ids=["at once", "half-way", "held"])
def test_a_runtime_that_is_killed_during_the_start_leaves_nothing_behind(tmp_path, moment):
    program = f"""
import anyio, fcntl, os, pathlib, sys
from tests.real.test_caps import Bench, bubblewrap, eventually, naming

die = lambda *_: os.kill(os.getpid(), 9)
{moment}
anyio.run(Bench(pathlib.Path(sys.argv[1])).run, "touch ran")
"""
    assert subprocess.run([sys.executable, "-c", program, tmp_path], cwd=CHECKOUT).returncode == -9
    eventually(lambda: not naming(str(tmp_path / "project")))
    assert not (tmp_path / "project/ran").exists()


def test_parked_runs_keep_only_so_much_in_tmp_and_the_largest_loses_it(start, proxy, tmp_path):
    (tmp_path / "site").mkdir()
    lower = f"from wisp.tools.shell import parked; parked.MAX_BYTES = {3 * MIB}"
    (tmp_path / "site/sitecustomize.py").write_text(lower)
    wisp = start(
        env={"PYTHONPATH": f"{tmp_path / 'site'}:{CHECKOUT}"}, confirmationModes=["policy", "interactive"]
    )
    wisp.rule("bash_run")
    runs = []
    for size in ("2500K", "1000K"):
        fill = call("bash_run", command=f"head -c {size} /dev/urandom >/tmp/kept")
        proxy.script(fill, call("fs_write", path=size, content=""))
        runs.append(wisp.run(confirmationMode="interactive"))
    eventually(lambda: len([*wisp.home.glob("shell-tmp-*")]) == 1)
    told = []
    for run in runs:
        proxy.script(call("bash_run", command="test -e /tmp/kept && echo here"), "done")
        path = f"/v1/runs/{run['runId']}/confirmations/{run['confirmations'][0]['id']}"
        assert wisp.post(path, {"decision": "approve"})["status"] == "completed"
        told.append(proxy.results[-1])
    assert "/tmp was emptied before this command" in told[0]
    assert "here" in told[1]
    assert "emptied" not in told[1]
    assert not [*wisp.home.glob("shell-tmp-*")]
