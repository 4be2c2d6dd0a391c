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
    assert version(connection) == len(STEPS)
    assert connection.execute("SELECT * FROM rules").fetchall()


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
        return "INSERT INTO rules VALUES ('/p', ?, '', 'ask', 0)", (tool,)

    async def faulty():
        with pytest.raises(fault):
            await database.write(rule("b"), rule(tool))

    with closing(Database(str(tmp_path))) as database:
        await database.write(("PRAGMA max_page_count = 100", ()))
        async with anyio.create_task_group() as callers:
            callers.start_soon(database.write, rule("a"))
            callers.start_soon(faulty)
            callers.start_soon(database.write, rule("c"))
        assert database.rows("SELECT tool FROM rules WHERE project_root = '/p'") == [("a",), ("c",)]


@pytest.mark.anyio
async def test_the_writes_of_one_pass_of_the_loop_share_a_commit(tmp_path):
    async def write(tool):
        await database.write(("INSERT INTO rules VALUES ('/p', ?, '', 'ask', 0)", (tool,)))

    def log_size():
        return (tmp_path / "wisp.db-wal").stat().st_size

    with closing(Database(str(tmp_path))) as database:
        sizes = [log_size()]
        for tools in "a", "bcd":
            async with anyio.create_task_group() as callers:
                for tool in tools:
                    callers.start_soon(write, tool)
            sizes.append(log_size())
        assert sizes[2] - sizes[1] == sizes[1] - sizes[0] > 0


@pytest.mark.anyio
async def test_a_write_counts_the_rows_that_it_changed(tmp_path):
    rule = "INSERT OR IGNORE INTO rules VALUES ('/p', 'a', '', 'ask', 0)", ()
    with closing(Database(str(tmp_path))) as database:
        assert [await database.write(rule, rule), await database.write(rule)] == [1, 0]


@pytest.mark.anyio
async def test_a_cancel_waits_for_a_write_and_then_takes_effect(tmp_path, connection):
    async def release():
        await anyio.wait_all_tasks_blocked()
        connection.execute("ROLLBACK")

    with closing(Database(str(tmp_path))) as database:
        connection.execute("BEGIN IMMEDIATE")  # holds the commit back until the cancel has been delivered
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(release)
            with anyio.CancelScope() as scope:
                scope.cancel()
                await database.write(("DELETE FROM rules", ()))
                left = database.rows("SELECT * FROM rules")
                await anyio.sleep_forever()
        assert left == []
        assert scope.cancelled_caught


def test_an_old_sqlite_or_one_that_refuses_a_write_ahead_log_is_named(tmp_path, monkeypatch):
    with closing(sqlite3.connect(":memory:")) as connection, pytest.raises(ConfigError, match="write-ahead"):
        migrate(connection)
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 22, 0))
    with closing(sqlite3.connect(tmp_path / "db")) as connection, pytest.raises(ConfigError, match=r"3\.24"):
        migrate(connection)
