"""The `wisp` command as a person meets it: in an account of their own, in the background, at a terminal."""

import fcntl
import json
import os
import pty
import select
import signal
import subprocess
import termios
from contextlib import suppress

import pytest

from tests.support.runtime import PATIENCE, WISP, environment
from wisp.system import lock

# Stands in for systemctl, so that no test reaches the machine's own. It refuses what `refuses` lists.
_SYSTEMCTL = """#!/bin/sh
here=${0%/*}
echo "$*" >> "$here/calls"
! grep -qx -e "$2" -e all "$here/refuses"
"""


class Account:
    """A user with an empty home folder, who works in `project`."""

    def __init__(self, folder, project):
        self.folder, self.project, self.home = folder, project, folder / ".wisp"
        self.unit = folder / ".config/systemd/user/wisp.service"
        (programs := folder / "programs").mkdir(parents=True)
        (programs / "systemctl").write_text(_SYSTEMCTL)
        (programs / "systemctl").chmod(0o755)
        (programs / "calls").touch()
        self.systemd_refuses("all")
        self.env = environment(
            HOME=folder, XDG_CONFIG_HOME=folder / ".config", PATH=f"{programs}:{os.environ['PATH']}"
        )

    def systemd_refuses(self, *verbs):
        (self.folder / "programs/refuses").write_text("".join(f"{verb}\n" for verb in verbs))

    @property
    def systemctl_calls(self):
        return (self.folder / "programs/calls").read_text().replace("--user ", "").splitlines()

    @property
    def config(self):
        return json.loads((self.home / "runtime.json").read_text())

    def configure(self, **values):
        (self.home / "runtime.json").write_text(json.dumps(self.config | values))

    def cli(self, *args, env=None, command=WISP):
        return finish(launch(self, *args, env=env, command=command))


@pytest.fixture
def user(tmp_path, project):
    """An Account. The Runtimes that its commands leave in the background are ended afterwards."""
    yield Account(tmp_path / "user", project)
    for file in tmp_path.rglob(lock.OWNER_LOCK):
        if owner := lock.owner(str(file.parent)):
            with suppress(ProcessLookupError):
                os.kill(owner["pid"], signal.SIGKILL)


def launch(who, *args, env=None, command=WISP, **streams):
    """Start `wisp ARGS` for a Runtime or an Account, and do not wait."""
    return subprocess.Popen(
        [*command, *args],
        env=who.env | (env or {}),
        cwd=who.project,
        text=True,
        **{"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        | {"preexec_fn": _hear_ctrl_c}
        | streams,
    )


def _hear_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the tests may run as a background job, which ignores it


def finish(process):
    try:
        stdout, stderr = process.communicate(timeout=2 * PATIENCE)
    finally:
        process.kill()
    assert "Traceback" not in (stderr or ""), stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def refused(done, code, *words):
    """Checks that a command ended with `code`, no answer, and one line that holds `words`."""
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (code, "", 1), done
    assert all(word in done.stderr for word in words), done.stderr


class Terminal:
    """`wisp ARGS` with the named streams on a pseudo-terminal.

    With `controlling`, it is also the process's /dev/tty, and a typed Ctrl-C is a signal.
    """

    def __init__(
        self, who, *args, streams=("stdin", "stdout", "stderr"), controlling=False, size=None, **more
    ):
        def take_terminal():
            _hear_ctrl_c()
            os.setsid()
            fcntl.ioctl(far, termios.TIOCSCTTY, 0)

        self._near, far = pty.openpty()
        if size:
            termios.tcsetwinsize(far, size)
        if controlling:  # with no stream on it, only this descriptor keeps the terminal open
            more |= {"preexec_fn": take_terminal, "pass_fds": [far]}
        more["env"] = {"NO_COLOR": "1"} | (more.get("env") or {})
        self.process = launch(who, *args, **dict.fromkeys(streams, far), **more)
        os.close(far)
        self._seen = b""

    def _read(self):
        assert select.select([self._near], [], [], PATIENCE)[0], self._seen
        with suppress(OSError):  # how Linux says that the far end has closed
            self._seen += (data := os.read(self._near, 4096))
            return data
        return b""

    def expect(self, text, times=1):
        while self._seen.count(text.encode()) < times:
            assert self._read(), self._seen
        return self._seen.decode(errors="replace")

    def type(self, text):
        os.write(self._near, text.encode())

    def finish(self):
        """The finished process, with `screen`: the lines that are left for a person to see."""
        while self._read():
            pass
        os.close(self._near)
        done = finish(self.process)
        done.screen = [_overwritten(line) for line in self._seen.decode().split("\r\n")]
        return done


def _overwritten(line):
    shown = ""
    for part in line.split("\r"):
        shown = part + shown[len(part) :]
    return shown.rstrip()
