import os
import signal
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from tests.support.sleepers import Sleepers
from wisp.system import lock, process

pytestmark = pytest.mark.anyio
ENV = {"PATH": os.defpath}

HOLDER = """
import anyio, os, sys
from wisp.system import lock, process

async def main():
    async with process.spawn(["sh", "-c", sys.argv[2]], env={"PATH": os.defpath}):
        await anyio.sleep_forever()

with lock.hold(sys.argv[1], "serve"):
    anyio.run(main)
"""


def sh(script, **options):
    return process.spawn(["sh", "-c", script], env=ENV, **options)


async def read(stream):
    return b"".join([chunk async for chunk in stream])


async def test_a_child_has_its_own_pipes_folder_pid_and_exit_code(tmp_path):
    async with sh("cat; pwd; echo $$ >&2; exit 3", cwd=str(tmp_path), stdin=subprocess.PIPE) as child:
        await child.stdin.send(b"in ")
        await child.stdin.aclose()
        assert await read(child.stdout) == f"in {tmp_path}\n".encode()
        assert int(await read(child.stderr)) == child.pid
        assert (await child.wait(), child.returncode) == (3, 3)


async def test_a_child_gets_exactly_the_environment_given_however_large():
    env = {f"V{number}": "é" * 30_000 for number in range(10)}
    async with process.spawn(["env"], env=env) as child:
        assert dict(line.split("=") for line in (await read(child.stdout)).decode().split()) == env


async def test_a_child_inherits_no_descriptor_and_no_ignored_signal():
    with open(os.devnull) as other:
        os.set_inheritable(other.fileno(), True)
        async with sh("ls /proc/$$/fd; yes | head -n 1") as child:
            assert (await read(child.stdout)).split() == [b"0", b"1", b"2", b"y"]
            assert await read(child.stderr) == b""  # with SIGPIPE ignored, `yes` would complain


@pytest.mark.parametrize(
    ("argv", "cwd", "error"),
    [
        (["no-such-program"], "/", FileNotFoundError),
        (["true"], "/no/such/folder", FileNotFoundError),
        ([os.devnull], "/", PermissionError),
        (["true", "a\0b"], "/", OSError),
    ],
)
async def test_a_program_that_cannot_start_is_an_os_error(argv, cwd, error):
    with pytest.raises(error):
        async with process.spawn(argv, env=ENV, cwd=cwd):
            pass


@pytest.mark.parametrize(("method", "number"), [("terminate", signal.SIGTERM), ("kill", signal.SIGKILL)])
async def test_a_signal_reaches_the_child_and_its_tree_goes_with_it(method, number):
    sleepers = Sleepers()
    async with sh(f"{sleepers.three}; wait") as child:
        sleepers.wait_for(3)
        getattr(child, method)()
        assert await child.wait() == -number
        assert not sleepers.alive()


async def test_the_pipes_end_with_the_child_though_its_descendants_held_them():
    sleepers = Sleepers()
    async with sh(f"{sleepers.three}; read _", stdin=subprocess.PIPE) as child:
        sleepers.wait_for(3)
        await child.stdin.send(b"\n")
        with anyio.fail_after(10):
            assert (await read(child.stdout), await child.wait()) == (b"", 0)
        assert not sleepers.alive()


async def test_no_descendant_survives_a_cancelled_block_even_with_full_pipes():
    sleepers = Sleepers()
    with anyio.CancelScope() as scope:
        async with sh(f"trap '' TERM; {sleepers.three}; yes"):
            sleepers.wait_for(3)
            scope.cancel()
            await anyio.sleep_forever()
    assert not sleepers.alive()


async def test_a_cancel_at_any_moment_of_the_start_leaves_nothing_behind():
    sleepers = Sleepers()
    before = len(os.listdir("/proc/self/fd"))
    for delay in (0, 0.001, 0.01, 0.03, 0.05, 0.1):
        with anyio.move_on_after(delay):
            async with sh(f"{sleepers.three}; wait"):
                await anyio.sleep_forever()
        assert not sleepers.alive()
    await anyio.wait_all_tasks_blocked()
    assert len(os.listdir("/proc/self/fd")) <= before


def test_no_descendant_and_no_lock_survives_sigkill_of_the_runtime(tmp_path):
    sleepers = Sleepers()
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path, f"{sleepers.three}; wait"]) as runtime:
        try:
            sleepers.wait_for(3)
            assert lock.owner(str(tmp_path))["pid"] == runtime.pid
            held = [os.readlink(fd) for pid in sleepers.alive() for fd in Path(f"/proc/{pid}/fd").iterdir()]
            assert not any(lock.OWNER_LOCK in name for name in held)
        finally:
            runtime.kill()
    assert lock.owner(str(tmp_path)) is None
    assert sleepers.all_end()


async def test_a_python_child_imports_nothing_from_its_current_folder(tmp_path):
    for name in ("wisp", "runpy", "json"):
        (tmp_path / f"{name}.py").write_text("print('planted')")
    async with process.spawn(process.python("wisp.text.jsontext"), env={}, cwd=str(tmp_path)) as child:
        assert (await read(child.stdout), await child.wait()) == (b"", 0)
