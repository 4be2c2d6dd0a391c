"""Backup and restore with the two switches that Apple builds its SQLite with, turned on in this system's."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="calls into the SQLite that Python has loaded"
)

AS_ON_MACOS = """
import _sqlite3, ctypes

DEFENSIVE, PERSIST_WAL = 1010, 10
library = ctypes.CDLL(getattr(_sqlite3, "__file__", None))

@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
def on_open(connection, *_):
    connection = ctypes.c_void_p(connection)
    library.sqlite3_db_config(connection, DEFENSIVE, 1, None)
    library.sqlite3_file_control(connection, None, PERSIST_WAL, ctypes.byref(ctypes.c_int(1)))
    return 0

library.sqlite3_auto_extension(on_open)
"""
ASK_FOR_NO_JOURNAL = (
    "import sqlite3; print(*sqlite3.connect('').execute('PRAGMA journal_mode = OFF').fetchone())"
)


def test_a_backup_is_made_and_restored(prepare, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(AS_ON_MACOS)
    wisp, other = prepare(), prepare()
    for each in wisp, other:
        each.env["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"
    assert subprocess.check_output([sys.executable, "-c", ASK_FOR_NO_JOURNAL], env=wisp.env) == b"delete\n"

    (wisp.home / "wisp.db-backup-0123").write_text("what a kill has left")
    run = wisp.start().run(idempotencyKey="k")
    assert wisp.cli("backup", tmp_path / "backup").returncode == 0
    assert not list(wisp.home.glob("*backup*"))
    wisp.stop()
    assert (wisp.home / "wisp.db-wal").exists()

    restored = other.cli("restore", tmp_path / "backup")
    assert restored.returncode == 0, restored.stderr
    assert other.start().run(session=run["sessionId"], idempotencyKey="k") == run
