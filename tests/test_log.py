"""Logging is process-wide, so each test has a process of its own."""

import json
import os
import pty
import re
import resource
import select
import signal
import socket
import stat
import subprocess
import sys
import termios
import tty
from contextlib import suppress

import pytest

from tests.support.command import launch
from tests.support.runtime import environment, eventually, in_background
from wisp.system import lock

TIMEOUT = 30


def logged(code, level="debug", form="json", file=None):
    program = f"from wisp import log\nlog.setup({level!r}, {form!r}, {file!r})\n{code}"
    done = subprocess.run([sys.executable, "-c", program], env=environment(), capture_output=True, text=True)
    assert done.returncode == 0 and not done.stdout, done.stderr
    return done.stderr


def test_a_json_line_is_one_object_with_the_runs_id():
    first, second = logged(
        "log.info('a.b', n=1, gone=None); log.run_id.set('run_1'); log.warning('c')"
    ).splitlines()
    assert re.fullmatch(r'{"at": "[\d-]{10}T[\d:]{8}Z", "level": "info", "event": "a.b", "n": 1}', first)
    assert json.loads(second)["runId"] == "run_1"


def test_a_field_cannot_forge_a_line_or_reach_the_terminal():
    text = logged(r"log.info('a', word='plain', odd='x\n\x1b[2J\u2028 y=\ud83d')", form="text")
    assert text.partition(" ")[2] == 'info a word=plain odd="x\\n\\u001b[2J\\u2028 y=\\ud83d"\n'


def test_lines_below_the_level_are_left_out():
    lines = logged("log.debug('a'); log.info('b'); log.warning('c'); log.error('d')", level="warning")
    assert [json.loads(line)["event"] for line in lines.splitlines()] == ["c", "d"]


FAIL = "def fail(*_):\n    raise KeyError('zanzibar')\n"
CAUGHT = FAIL + "try:\n    fail()\nexcept KeyError as error:\n    "


@pytest.mark.parametrize(
    "code",
    [
        CAUGHT + "log.error('a', error)",
        CAUGHT + "log.error('a', ExceptionGroup('zanzibar', [error]))",
        CAUGHT + "import logging; logging.getLogger('asyncio').exception('zanzibar')",
        FAIL + "import threading; threading.Thread(target=fail).start()",
        FAIL + "type('Doomed', (), {'__del__': fail})()",
    ],
    ids=["ours", "group", "library", "thread", "finaliser"],
)
def test_an_exception_gives_its_type_and_frames_and_never_its_text(code):
    line = logged(code)
    assert "zanzibar" not in line
    assert json.loads(line)["exception"] == "KeyError" and json.loads(line)["frames"].endswith(":fail")


def test_a_python_warning_loses_its_text():
    line = logged("import warnings; warnings.warn('zanzibar')")
    assert "zanzibar" not in line and json.loads(line)["logger"] == "py.warnings"


def test_a_log_file_is_private_and_bounded(tmp_path):
    assert not logged("for _ in range(120): log.info('a', b='x' * 100_000)", file=str(tmp_path / "log"))
    files = {path.name: path.stat() for path in tmp_path.iterdir()}
    assert files.keys() == {"log", "log.1"}
    assert all(stat.S_IMODE(file.st_mode) == 0o600 and file.st_size <= 5 * 2**20 for file in files.values())


def test_a_deep_traceback_keeps_its_innermost_frames_and_fits_one_write_to_a_pipe():
    descend = "def descend(n):\n    descend(n - 1) if n else fail()\n"
    line = logged(FAIL + descend + "try:\n    descend(900)\nexcept KeyError as e:\n    log.error('a', e)")
    assert len(line) <= select.PIPE_BUF and json.loads(line)["frames"].endswith(":fail")


class Stalled:
    """A stderr that takes nothing until `resume`. The process under test gets `writer`."""

    def __init__(self, kind):
        self._kind = kind
        if kind == "terminal":
            reader, self.writer = pty.openpty()
            tty.setraw(self.writer)
            termios.tcflow(self.writer, termios.TCOOFF)  # as Ctrl-S does
        else:
            reader, self.writer = (
                (end.detach() for end in socket.socketpair()) if kind == "socket" else os.pipe()
            )
            os.set_blocking(self.writer, False)
            with suppress(BlockingIOError):
                while True:
                    os.write(self.writer, b"\n" * 4096)
            os.set_blocking(self.writer, kind != "non-blocking pipe")
        self.reader = open(reader, "rb")  # noqa: SIM115

    def resume(self):
        """The lines that arrive from now on, without the filling."""
        if self._kind == "terminal":
            termios.tcflow(self.writer, termios.TCOON)
        return (line.decode() for line in self.reader if line != b"\n")


@pytest.fixture(params=["pipe", "non-blocking pipe", "socket", "terminal"])
def stalled(request):
    yield (stderr := Stalled(request.param))
    os.close(stderr.writer)
    stderr.reader.close()


@pytest.fixture
def logger():
    """Starts a process that logs as many numbered lines as it is told to, and then prints its drop count."""
    program = """
import itertools, sys
from wisp import log, metrics
log.EXIT_TIMEOUT_SECONDS = float(sys.argv[1])
log.setup("info", "json", *sys.argv[2:])
numbers = itertools.count()
for count in sys.stdin:
    for n in itertools.islice(numbers, int(count)):
        log.info("a", n=n, padding="x" * 900)
    print([*metrics.LOG_LINES_DROPPED.lines()][-1].split()[1], flush=True)
"""
    started = []

    def start(stderr, *file, exit_timeout=4 * TIMEOUT):
        command = [sys.executable, "-c", program, str(exit_timeout), *file]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
        started.append(subprocess.Popen(command, env=environment(), text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def log_lines(process, count):
    """Returns how many lines the process has dropped so far."""
    print(count, file=process.stdin, flush=True)
    return int(in_background(process.stdout.readline).result(TIMEOUT))


def test_lines_that_nobody_reads_are_dropped_whole_and_the_gap_is_marked(logger, stalled):
    blocking = os.get_blocking(stalled.writer)
    dropped = log_lines(process := logger(stalled.writer), 2000)
    assert 0 < dropped < 1000 and os.get_blocking(stalled.writer) == blocking
    lines = map(json.loads, stalled.resume())
    assert [next(lines)["n"] for _ in range(2000 - dropped)] == [*range(2000 - dropped)]
    assert next(lines).items() >= {"level": "warning", "event": "log.dropped", "lines": dropped}.items()
    assert log_lines(process, 1) == dropped and next(lines)["n"] == 2000


def test_a_reader_that_is_late_loses_nothing_even_at_exit(logger, stalled):
    process = logger(stalled.writer)
    assert log_lines(process, 900) == 0
    process.stdin.close()
    lines = map(json.loads, stalled.resume())
    assert in_background(lambda: [next(lines)["n"] for _ in range(900)]).result(TIMEOUT) == [*range(900)]
    assert process.wait(TIMEOUT) == 0


def test_an_exit_leaves_no_half_line_in_a_pipe(logger):
    process = logger(subprocess.PIPE, exit_timeout=0)
    log_lines(process, 500)
    taken = b""
    while len(taken) < 2**17:  # past what the pipe held, so the rest comes from the backlog
        taken += os.read(process.stderr.fileno(), 4096)
    process.stdin.close()
    assert process.wait(TIMEOUT) == 0
    text = taken.decode() + process.stderr.read()
    assert text.endswith("\n") and len([*map(json.loads, text.splitlines())]) < 500


def test_a_closed_pipe_does_not_delay_the_exit(logger):
    (process := logger(subprocess.PIPE)).stderr.close()
    assert log_lines(process, 2000) > 0
    process.stdin.close()
    assert process.wait(TIMEOUT) == 0


def test_a_log_file_that_is_a_pipe_does_not_block_either(logger):
    assert log_lines(logger(subprocess.PIPE, "/dev/stderr"), 2000) > 0


def test_a_line_that_a_full_disk_cut_short_is_finished_once_there_is_room(logger, tmp_path):
    process, file = logger(None, tmp_path / "log"), tmp_path / "log"
    log_lines(process, 0)
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1500, hard))
    dropped = log_lines(process, 2000)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (soft, hard))
    eventually(lambda: "log.dropped" in file.read_text())
    *kept, notice = map(json.loads, file.read_text().splitlines())
    assert [line["n"] for line in kept] == [*range(2000 - dropped)] and notice["lines"] == dropped


def test_a_runtime_whose_stderr_is_stalled_serves_counts_and_obeys_sigterm(prepare, stalled):
    wisp = prepare()
    program = "import sys, wisp.cli, wisp.log; wisp.log.MAX_BACKLOG_BYTES = 1; sys.exit(wisp.cli.main())"
    command = [sys.executable, "-c", program]
    wisp.process = launch(
        wisp, "serve", "--sidecar", command=command, stdin=subprocess.PIPE, stderr=stalled.writer
    )
    wisp.url = eventually(lambda: lock.address(str(wisp.home)))["url"]
    assert in_background(wisp.run).result(TIMEOUT)["status"] == "completed"
    assert re.search(rb"^wisp_log_lines_dropped_total [1-9]", wisp.request("GET", "/v1/metrics").data, re.M)
    assert wisp.stop(signal.SIGTERM) == 0


@pytest.mark.parametrize("stalled", ["pipe"], indirect=True)
@pytest.mark.parametrize("fails", ["before the log is set up", "after"])
def test_a_runtime_that_cannot_start_exits_though_nobody_reads_why(prepare, stalled, fails):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        wisp = prepare(port=taken.getsockname()[1] if fails == "after" else -1)
        wisp.process = launch(wisp, "serve", stderr=stalled.writer)
        assert wisp.process.wait(TIMEOUT) == 78
