import sqlite3
from contextlib import closing

import anyio
import pytest

from wisp.failures import ConfigError, StorageError
from wisp.store.database import Database
from wisp.store.migrations import STEPS, migrate


@pytest.fixture
def connection(tmp_path):
    with closing(sqlite3.connect(tmp_path / "wisp.db", isolation_level=None)) as connection:
        migrate(connection)
        yield connection


def version(connection):
    return connection.execute("PRAGMA user_version").fetchone()[0]


def test_a_later_format_is_reached_in_steps_that_keep_the_data(connection):
    migrate(connection, [*STEPS, "ALTER TABLE rules ADD note", "UPDATE rules SET note = tool"])
    assert version(connection) == len(STEPS) + 2
    assert ("fs_read",) in connection.execute("SELECT note FROM rules").fetchall()


def test_a_step_that_fails_changes_nothing(connection):
    with pytest.raises(sqlite3.OperationalError):
        migrate(connection, [*STEPS, "DELETE FROM rules; DROP TABLE no_such_table"])
    assert version(connection) == len(STEPS) and connection.execute("SELECT * FROM rules").fetchall()


def test_a_newer_format_is_refused_untouched(connection, tmp_path):
    connection.execute("PRAGMA user_version = 999")
    with pytest.raises(ConfigError, match="newer release"):
        Database(str(tmp_path))
    assert version(connection) == 999


def test_a_file_that_is_no_database_is_named_and_kept(tmp_path):
    (tmp_path / "wisp.db").write_text("something else" * 100)
    with pytest.raises(ConfigError, match=r"wisp\.db cannot be opened"):
        Database(str(tmp_path))
    assert (tmp_path / "wisp.db").read_text() == "something else" * 100


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("tool", "fault"),
    [(None, sqlite3.IntegrityError), ("x" * 10**6, StorageError)],
    ids=["malformed", "too large"],
)
async def test_a_faulty_write_fails_whole_and_alone_in_a_shared_commit(tmp_path, tool, fault):
    def rule(tool):
        return "INSERT INTO rules VALUES ('/p', ?, 'ask')", (tool,)

    async def faulty():
        with pytest.raises(fault):
            await database.write(rule("b"), rule(tool))

    with closing(Database(str(tmp_path))) as database:
        await database.write(("PRAGMA max_page_count = 100", ()))
        async with anyio.create_task_group() as callers:
            callers.start_soon(database.write)  # keeps the thread busy, so that the rest share a commit
            callers.start_soon(database.write, rule("a"))
            callers.start_soon(faulty)
            callers.start_soon(database.write, rule("c"))
        assert database.rows("SELECT tool FROM rules WHERE project_root = '/p'") == [("a",), ("c",)]
