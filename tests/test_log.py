"""Logging is process-wide, so each test has a process of its own."""

import json
import re
import stat
import subprocess
import sys

import pytest

from tests.support.runtime import environment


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
